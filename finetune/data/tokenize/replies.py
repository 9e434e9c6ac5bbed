"""Finds the replies in a template's text, by comparing its renders. No generation tags are needed."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from finetune.data.tokenize.jinja import ChatTemplate, for_template, text_after
from finetune.data.tokenize.samples import Part
from finetune.data.tokenize.shared import any_of
from finetune.data.types import Message, RowError, Tools, is_trained

if TYPE_CHECKING:
    from finetune.data.tokenize.inline_thoughts import Habits


class ReplyFinder:
    def __init__(self, template: ChatTemplate, stops: list[str]) -> None:
        self.template = template
        self.end = stops[0]
        self.stop = any_of(stops)
        self.header = text_after(template, "user")
        self.footer = text_after(template, "assistant")
        self.turn_opening = self.stop.split(self.header)[-1].lstrip()
        self.epilogue = self._epilogue_of(self.footer)
        self.epilogue_with_tools = self._epilogue_of(text_after(template, "assistant", with_tools=True))

    def _epilogue_of(self, footer: str) -> str:
        """What a template adds to any conversation, such as Command R's closing instruction."""
        stop = self.stop.search(footer)
        epilogue = footer[stop.end() :] if stop else ""
        return epilogue if epilogue.strip() else ""

    @cached_property
    def thought_habits(self) -> "Habits":
        from finetune.data.tokenize.inline_thoughts import habits_of

        return habits_of(self.template)

    def parts(self, messages: list[Message], tools: Tools) -> list[Part]:
        trained = [i for i, message in enumerate(messages) if is_trained(message)]
        messages = [for_template(message) for message in messages[: trained[-1] + 1]]
        if len(trained) > 1:
            return self._parts_of_several(messages, tools, trained)
        prompt, reply = self.last_turn(messages, tools)
        text = prompt + reply
        return [Part(text, [(len(prompt), len(text))], trained)]

    @cached_property
    def _parts_of_several(self) -> Callable[[list[Message], Tools, list[int]], list[Part]]:
        from finetune.data.tokenize.several_replies import SeveralReplies

        return SeveralReplies(self.template, self.header, self.stop, self.last_turn).parts

    def last_turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The serving prompt of the last message, and the text that the model should answer with."""
        if len(messages) == 1:
            raise RowError(
                "The first message is a trained reply, which has no prompt. Put a message before it."
            )
        prompt = self.template.render(messages[:-1], tools, prompt=True)
        reply = self._reply_after(prompt, messages, tools)
        if "reasoning_content" in messages[-1] or "</think>" in messages[-1]["content"]:
            reply = self._with_thought(prompt, reply, messages, tools)
        return prompt, reply

    def _with_thought(self, prompt: str, reply: str, messages: list[Message], tools: Tools) -> str:
        """R1-Distill's templates write every reply as history, without the reasoning that the model wrote."""
        from finetune.data.tokenize.inline_thoughts import split_thought, with_thought

        *history, last = messages
        thought, answer = split_thought(last)
        if answer != last["content"]:
            if self.thought_habits.keeps_inline:
                return reply
            reply = self._reply_after(prompt, [*history, last | {"content": answer}], tools)
        return with_thought(prompt, reply, thought.strip(), self.thought_habits) if thought else reply

    def _reply_after(self, prompt: str, messages: list[Message], tools: Tools) -> str:
        whole = self.template.render(messages, tools)
        # DiffusionGemma's prompt goes on in the same turn after a result, but its history opens a new one.
        unwanted = self.turn_opening if messages[-2]["role"] == "tool" else ""
        if whole.startswith(prompt):
            reply = whole[len(prompt) :].removeprefix(unwanted)
        else:
            from finetune.data.tokenize.realign import realigned_reply

            reply = realigned_reply(self.template, messages, tools, unwanted)
        reply = reply.removesuffix(self.epilogue_with_tools if tools else self.epilogue)
        stop = self.stop.search(reply)
        if stop:
            return reply[: stop.end()]
        return reply.removesuffix(self.footer) + self.end

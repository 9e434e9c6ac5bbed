"""Finds the replies in a template's text, by comparing its renders. No generation tags are needed."""

from collections.abc import Callable
from functools import cached_property

from finetune.data.tokenize.jinja import ChatTemplate, for_template, text_after
from finetune.data.tokenize.samples import Part
from finetune.data.tokenize.shared import any_of
from finetune.data.types import Message, RowError, Tools, is_trained


class ReplyFinder:
    def __init__(self, template: ChatTemplate, stops: list[str]) -> None:
        self.template = template
        self.end = stops[0]
        self.stop = any_of(stops)
        self.header = text_after(template, "user")
        self.footer = text_after(template, "assistant")

    def parts(self, messages: list[Message], tools: Tools) -> list[Part]:
        trained = [i for i, message in enumerate(messages) if is_trained(message)]
        messages = [for_template(message) for message in messages[: trained[-1] + 1]]
        if len(trained) > 1:
            return self._parts_of_several(messages, tools, trained)
        prompt, reply = self.last_turn(messages, tools)
        text = prompt + reply
        return [Part(text, [(len(prompt), len(text))])]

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
        whole = self.template.render(messages, tools)
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
        else:
            from finetune.data.tokenize.realign import realigned_reply

            reply = realigned_reply(self.template, messages, tools)
        stop = self.stop.search(reply)
        if stop:
            return prompt, reply[: stop.end()]
        return prompt, reply.removesuffix(self.footer) + self.end

"""Finds the replies in a template's text, by comparing the chat's rendering with each reply's prompt."""

import re
from functools import cached_property
from os.path import commonprefix

from finetune.data.tokenize.jinja import (
    MARK,
    MARKED_REPLY,
    PROBE_TOOL,
    ChatTemplate,
    template_error,
    tool_chat,
)
from finetune.data.tokenize.reasoning import ReasoningBehaviour, has_reasoning, opens_thought, split_thought
from finetune.data.tokenize.shared import any_of, check_split_size
from finetune.data.tokenize.vocabulary import Part
from finetune.data.types import Message, RowError, Tools, is_trained

GEMMA_OPENS = "<|channel>thought\n"
GEMMA_CLOSES = "<channel|>"
COHERE_EMPTY = "<|START_THINKING|><|END_THINKING|>"
THOUGHT_TAGS = any_of(["<think>", "</think>", GEMMA_OPENS, GEMMA_CLOSES, COHERE_EMPTY])
# Splits text for finding a common prefix. A tag is one word, so `<think>` and `</think>` do not share `<`.
WORD = re.compile(r"<[^<>\s]+>|\w+|\S")


class ReplyFinder:
    def __init__(self, template: ChatTemplate, stops: list[str]) -> None:
        self.template = template
        self.reasoning = ReasoningBehaviour(template)
        self.end_token = stops[0]
        self.stop = any_of(stops)
        self.footer = template.footer()
        self.turn_opening = self.stop.split(template.header)[-1].lstrip()
        self.epilogue = self._epilogue_in(self.footer)
        self.epilogue_with_tools = self._epilogue_in(template.footer(with_tools=True))

    def _epilogue_in(self, footer: str) -> str:
        """What a template adds to every conversation, such as Command R's closing instruction."""
        _, *rest = self.stop.split(footer, maxsplit=1)
        return rest[0] if rest and rest[0].strip() else ""

    def parts(self, messages: list[Message], tools: Tools) -> list[Part]:
        """Renders the row as training sequences, with several replies in one wherever the template allows."""
        trained = [index for index, message in enumerate(messages) if is_trained(message)]
        messages = messages[: trained[-1] + 1]
        if len(trained) == 1:  # fast path for the usual row
            prompt, reply = self._last_turn(messages, tools)
            return [Part(prompt + reply, {trained[0]: (len(prompt), len(prompt) + len(reply))})]
        if self._only_appends and (part := self._in_one_render(messages, tools)):
            # The probes cannot foresee everything, so confirm the first reply, which is the cheapest.
            prompt, reply = self._last_turn(messages[: trained[0] + 1], tools)
            if part.text.startswith(prompt + reply) and part.replies[trained[0]][0] == len(prompt):
                return [part]
        return self._turn_by_turn(messages, tools)

    def _turn_by_turn(self, messages: list[Message], tools: Tools) -> list[Part]:
        """The general way: renders the chat up to each reply, reusing a longer part that starts the same."""
        trained = [index for index, message in enumerate(messages) if is_trained(message)]
        parts: list[Part] = []
        for index in reversed(trained):
            check_split_size(len(trained), sum(len(part.text) for part in parts))
            prompt, reply = self._last_turn(messages[: index + 1], tools)
            text = prompt + reply
            part = next((part for part in parts if part.text.startswith(text)), Part(text, {}))
            if not part.replies:
                parts.append(part)
            part.replies[index] = len(prompt), len(text)
        return parts[::-1]

    def _in_one_render(self, messages: list[Message], tools: Tools) -> Part | None:
        """The shortcut for templates that only append: a reply runs from a header to a stop token."""
        text = self.template.render(messages, tools)
        indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        starts = [found.end() for found in re.finditer(re.escape(self.template.header), text)]
        if len(starts) != len(indices):
            return None
        replies = {}
        for index, start, limit in zip(indices, starts, [*starts[1:], len(text)], strict=True):
            if is_trained(messages[index]):
                stop = self.stop.search(text, start, limit)
                if not stop:
                    return None
                replies[index] = start, stop.end()
        return Part(text[: replies[indices[-1]][1]], replies)

    @cached_property
    def _only_appends(self) -> bool:
        """Whether the template never rewrites history: no probe is split, and `_in_one_render` is right."""
        for messages, tools in history_probes():
            try:
                part = self._in_one_render(messages, tools)
            except RowError:
                continue  # the template refuses this probe, so it tells us nothing
            try:
                parts = self._turn_by_turn(messages, tools)
            except RowError:
                parts = []
            if len(parts) > 1 or (part and [part] != parts):
                return False
        return bool(self.template.header)

    def _last_turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The serving prompt of the last message, and the text that the model should answer with."""
        *history, last = messages
        if not history:
            raise RowError("The first message is a trained reply, with no prompt. Put a message before it.")
        prompt = self.template.render(history, tools, prompt=True)
        reply = self._reply_after(prompt, messages, tools)
        thought, answer = split_thought(last)
        if answer != last["content"]:
            if self.reasoning.keeps_inline:
                return prompt, reply
            reply = self._reply_after(prompt, [*history, last | {"content": answer}], tools)
        # R1-Distill's templates strip the reasoning even from the last reply, so put it back.
        return prompt, self.reasoning.insert(thought.strip(), prompt, reply) if thought else reply

    def _reply_after(self, prompt: str, messages: list[Message], tools: Tools) -> str:
        whole = self.template.render(messages, tools)
        # After a tool's result, DiffusionGemma's prompt stays in the turn, but its history opens a new one.
        extra_header = self.turn_opening if messages[-2]["role"] == "tool" else ""
        if whole.startswith(prompt):
            reply = whole[len(prompt) :].removeprefix(extra_header)
        else:
            reply = self._realigned_reply(messages, tools, extra_header)
        reply = reply.removesuffix(self.epilogue_with_tools if tools else self.epilogue)
        stop = self.stop.search(reply)
        return reply[: stop.end()] if stop else reply.removesuffix(self.footer) + self.end_token

    def _realigned_reply(self, messages: list[Message], tools: Tools, extra_header: str) -> str:
        """Finds a reply that changes the text before it, by comparing only from the previous message."""
        render = self.template.render
        history, reply = _with_marked_end(messages[:-1]), messages[-1]
        _, in_prompt, header = render(history, tools, prompt=True).rpartition(MARK)
        _, in_whole, rest = render([*history, reply], tools).rpartition(MARK)
        if not (in_prompt and in_whole):
            detail = f"a {history[-1]['role']} message"
            raise template_error("drops the message before a reply", "Remove that message", detail)
        only_in_prompt, rest = _after_shared_words(header, rest)
        if THOUGHT_TAGS.sub("", only_in_prompt).strip():
            reply_header = render([*history, MARKED_REPLY], tools).rpartition(MARK)[0].rpartition(MARK)[2]
            rest = _without_header(rest, header, reply_header)
        rest = rest.removeprefix(extra_header)
        if opens_thought(header):
            closing = "\n</think>\n\n" if header.endswith("\n") else "</think>"
            return rest if "</think>" in rest else closing + rest
        if header.endswith(GEMMA_OPENS):  # Gemma's prompt opens a thought after a tool result
            return rest.removeprefix(GEMMA_OPENS) if GEMMA_CLOSES in rest else GEMMA_CLOSES + rest
        if only_in_prompt.strip() and has_reasoning(reply):
            raise reasoning_ruled_out(self.template, header)
        return rest


def reasoning_ruled_out(template: ChatTemplate, header: str) -> RowError:
    advice = template.how_to_reason or "Switch reasoning on in `chat_template_kwargs`"
    problem = "rules reasoning out, but the reply has some"
    return template_error(
        problem, f"{advice}, remove it from the row", f"the prompt ends with {header[-60:]!r}"
    )


def _with_marked_end(history: list[Message]) -> list[Message]:
    """Appends MARK to the last message, and to any text beside its calls, which Gemma 4 writes later."""
    marked = list(history)
    for index, message in reversed(list(enumerate(history))):
        if index == len(history) - 1 or (message.get("tool_calls") and message["content"].strip()):
            marked[index] = message | {"content": message["content"] + MARK}
        if message["role"] != "tool":
            break
    return marked


def _after_shared_words(header: str, text: str) -> tuple[str, str]:
    """`header` and `text` without their common prefix, compared word by word, ignoring white space."""
    ends = 0, 0
    for first, second in zip(WORD.finditer(header), WORD.finditer(text), strict=False):
        if first[0] != second[0]:
            break
        ends = first.end(), second.end()
    header, text = header[ends[0] :], text[ends[1] :]
    common = commonprefix([header, text])
    spaces = len(common) - len(common.lstrip())
    return header[spaces:], text[spaces:]


def _without_header(text: str, prompt_header: str, reply_header: str) -> str:
    """Strips from `text` the words of `reply_header` that `prompt_header` lacks. Both must end alike."""
    unshared = THOUGHT_TAGS.split(_after_shared_words(prompt_header, reply_header)[1])[0]
    if not unshared.strip():
        return text
    ends_alike = WORD.findall(THOUGHT_TAGS.sub("", prompt_header))[-1] == WORD.findall(unshared)[-1]
    if not (ends_alike and text.startswith(unshared.rstrip())):
        problem = "writes one header in its prompt and another before a reply, whose start is then unclear"
        raise template_error(
            problem, "Make them the same", f"{prompt_header[-60:]!r} and {reply_header[-60:]!r}"
        )
    return _after_shared_words(unshared, text)[1]


def history_probes() -> list[tuple[list[Message], Tools]]:
    """Test conversations that cover everything that some template moves or drops as a chat grows."""
    user, call, result, reply = tool_chat()
    system = {"role": "system", "content": "Rules"}
    thought = {"reasoning_content": "Hmm"}
    inline = reply | {"content": "<think>\nHmm\n</think>\n\nAnswer"}
    padded = reply | {"content": "\n Answer \n"}
    return [
        ([user, reply, user, padded, user, reply], []),
        ([system, user, reply, user, reply], []),
        ([user, reply, system, user, reply], []),
        ([user, reply, reply, user, reply], []),
        ([user, reply | thought, user, reply | thought], []),
        ([user, inline, user, inline], []),
        ([user, reply, user, reply], [PROBE_TOOL]),
        ([user, call, result, reply, user, call], [PROBE_TOOL]),
        ([user, call | {"content": "Wait"}, result, reply, user, reply], [PROBE_TOOL]),
        ([user, call | thought, result, reply | thought, user, reply], [PROBE_TOOL]),
    ]

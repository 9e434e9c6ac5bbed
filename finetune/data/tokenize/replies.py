"""Finds the replies in a template's text, by comparing its renders. No generation tags are needed."""

import re
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from finetune.data.tokenize.jinja import USE_CHATML, ChatTemplate, Tools, for_template
from finetune.data.tokenize.shared import check_split_size, is_trained
from finetune.data.tokenize.vocabulary import any_of
from finetune.data.types import Message, RowError

MARK = "QZ7MARK4XJ"


class Part(NamedTuple):
    """The text of one training sequence, and the `start:end` of each reply that it trains."""

    text: str
    replies: list[tuple[int, int]]


def text_after(template: ChatTemplate, role: str) -> str:
    """What the template writes after the last reply, or between a user's text and the reply."""
    user, marked = {"role": "user", "content": "Hi"}, {"role": role, "content": MARK}
    for opening in ([], [{"role": "system", "content": "Help."}]):
        messages = [*opening, marked] if role == "user" else [*opening, user, marked]
        try:
            return template.render(messages, [], prompt=role == "user").partition(MARK)[2]
        except RowError:
            continue
    return ""


def reply_separator(template: ChatTemplate) -> str | None:
    """What the template puts between two replies in a row, if it writes them as one."""
    reply = {"role": "assistant", "content": MARK}
    try:
        pieces = template.render([{"role": "user", "content": "Hi"}, reply, reply], []).split(MARK)
    except RowError:
        return None
    return pieces[1] if len(pieces) == 3 and not pieces[1].strip() else None


def opens_thought(header: str) -> bool:
    return header.rstrip().endswith("<think>")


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
        if (
            len(trained) > 1
            and self._only_appends
            and (part := self._in_one_render(messages, tools, trained))
        ):
            # The probes cannot foresee everything. The first reply is the cheapest one to confirm.
            prompt, reply = self._turn(messages[: trained[0] + 1], tools)
            if part.text.startswith(prompt + reply) and part.replies[0][0] == len(prompt):
                return [part]
        return self._turn_by_turn(messages, tools, trained)

    def _turn_by_turn(self, messages: list[Message], tools: Tools, trained: list[int]) -> list[Part]:
        """The definition: two renders for each reply, which joins a later part that begins with it."""
        parts: list[Part] = []
        for index in reversed(trained):
            check_split_size(len(trained), sum(len(part.text) for part in parts))
            prompt, reply = self._turn(messages[: index + 1], tools)
            text = prompt + reply
            home = next((part for part in parts if part.text.startswith(text)), None)
            if home is None:
                parts.append(home := Part(text, []))
            home.replies.insert(0, (len(prompt), len(text)))
        return parts[::-1]

    def _turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The serving prompt of the last message, and the text that the model should answer with."""
        if len(messages) == 1:
            raise RowError(
                "The first message is a trained reply, which has no prompt. Put a message before it."
            )
        prompt = self.template.render(messages[:-1], tools, prompt=True)
        whole = self.template.render(messages, tools)
        reply = whole[len(prompt) :] if whole.startswith(prompt) else self._realign(messages, tools)
        if stop := self.stop.search(reply):
            return prompt, reply[: stop.end()]
        return prompt, reply.removesuffix(self.footer) + self.end

    def _realign(self, messages: list[Message], tools: Tools) -> str:
        """For a reply that changes the text before it: compare only what follows the previous message."""
        *history, previous, reply = messages
        history.append(previous | {"content": previous["content"] + MARK})
        _, in_prompt, header = self.template.render(history, tools, prompt=True).rpartition(MARK)
        _, in_whole, rest = self.template.render([*history, reply], tools).rpartition(MARK)
        if not (in_prompt and in_whole):
            raise RowError(
                f"The chat template drops the message before a reply. To keep it, {USE_CHATML}.",
                f"a {previous['role']} message",
            )
        # Compare whole tags and words: `<think>` and `</think>` share nothing.
        words: list[Any] = [re.findall(r"<[^<>\s]+>|\w+|.", text, re.DOTALL) for text in (header, rest)]
        shared = len("".join(commonprefix(words)))
        extra, rest = header[shared:], rest[shared:]
        if opens_thought(header):
            closing = "\n</think>\n\n" if header.endswith("\n") else "</think>"
            return rest if "</think>" in rest else closing + rest
        if extra.strip() and (reply.get("reasoning_content") or "</think>" in reply["content"]):
            raise RowError(
                "The reply has reasoning, but the chat template's prompt rules it out. "
                f"Switch reasoning on in `chat_template_kwargs`, remove it from the row, or {USE_CHATML}.",
                f"the prompt ends with {header[-60:]!r}",
            )
        return rest

    def _in_one_render(self, messages: list[Message], tools: Tools, trained: list[int]) -> Part | None:
        """The shortcut for templates that only append: a reply runs from a header to a stop token."""
        text = self.template.render(messages, tools)
        indices = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        starts = [found.end() for found in re.finditer(re.escape(self.header), text)]
        if len(starts) != len(indices):
            return None
        bounds = dict(zip(indices, zip(starts, [*starts[1:], len(text)], strict=True), strict=True))
        replies = []
        for index in trained:
            if not (stop := self.stop.search(text, *bounds[index])):
                return None
            replies.append((bounds[index][0], stop.end()))
        return Part(text[: replies[-1][1]], replies)

    @cached_property
    def _only_appends(self) -> bool:
        """Whether no probe is split, and the shortcut agrees with the definition wherever it answers."""
        for messages, tools in probes():
            trained = [i for i, message in enumerate(messages) if is_trained(message)]
            try:
                part = self._in_one_render(messages, tools, trained)
            except RowError:
                continue  # the template refuses such a conversation by either route
            try:
                parts = self._turn_by_turn(messages, tools, trained)
            except RowError:
                parts = []
            if len(parts) > 1 or (part and [part] != parts):
                return False
        return bool(self.header)


def tool_probe(call_id: str) -> tuple[list[Message], Tools]:
    schema = {
        "type": "object",
        "properties": {"x": {"type": "string", "description": "X"}},
        "required": ["x"],
    }
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {"x": "1"}}}
    messages: list[Message] = [
        {"role": "user", "content": "Ask"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Result", "tool_call_id": call_id},
        {"role": "assistant", "content": "Answer"},
    ]
    return messages, [
        {"type": "function", "function": {"name": "f", "description": "F", "parameters": schema}}
    ]


def probes() -> list[tuple[list[Message], Tools]]:
    """Conversations with each thing that a template is known to move or drop as a chat goes on."""
    (user, call, result, reply), tools = tool_probe("call00001")
    system = {"role": "system", "content": "Rules"}
    thought = {"reasoning_content": "Hmm", "thinking": "Hmm"}
    inline = reply | {"content": "<think>\nHmm\n</think>\n\nAnswer"}
    padded = reply | {"content": "\n Answer \n"}
    return [
        ([user, reply, user, padded, user, reply], []),
        ([system, user, reply, user, reply], []),
        ([user, reply, system, user, reply], []),
        ([user, reply, reply, user, reply], []),
        ([user, reply | thought, user, reply | thought], []),
        ([user, inline, user, inline], []),
        ([user, reply, user, reply], tools),
        ([user, call, result, reply, user, call], tools),
        ([user, call | {"content": "Wait"}, result, reply, user, reply], tools),
        ([user, call | thought, result, reply | thought, user, reply], tools),
    ]

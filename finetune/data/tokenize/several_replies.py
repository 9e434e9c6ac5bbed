"""A conversation with several trained replies. They share a sequence wherever the template lets them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from finetune.data.tokenize.jinja import ChatTemplate
from finetune.data.tokenize.probe_chats import probes
from finetune.data.tokenize.samples import Part
from finetune.data.tokenize.splitting import check_split_size
from finetune.data.types import Message, RowError, Tools, is_trained


@dataclass
class SeveralReplies:
    template: ChatTemplate
    header: str  # stands before each reply
    stop: re.Pattern[str]  # ends each reply
    last_turn: Callable[[list[Message], Tools], tuple[str, str]]  # the last message's prompt, and its text

    def parts(self, messages: list[Message], tools: Tools, trained: list[int]) -> list[Part]:
        part = self._in_one_render(messages, tools, trained) if self._only_appends else None
        if part:
            # The probes cannot foresee everything. The first reply is the cheapest one to confirm.
            prompt, reply = self.last_turn(messages[: trained[0] + 1], tools)
            if part.text.startswith(prompt + reply) and part.replies[0][0] == len(prompt):
                return [part]
        return self._turn_by_turn(messages, tools, trained)

    def _turn_by_turn(self, messages: list[Message], tools: Tools, trained: list[int]) -> list[Part]:
        """The definition: two renders for each reply, which joins a later part that begins with it."""
        parts: list[Part] = []
        for index in reversed(trained):
            check_split_size(len(trained), sum(len(part.text) for part in parts))
            prompt, reply = self.last_turn(messages[: index + 1], tools)
            text = prompt + reply
            home = next((part for part in parts if part.text.startswith(text)), None)
            if home is None:
                home = Part(text, [], [])
                parts.append(home)
            home.replies.insert(0, (len(prompt), len(text)))
            home.indices.insert(0, index)
        return parts[::-1]

    def _in_one_render(self, messages: list[Message], tools: Tools, trained: list[int]) -> Part | None:
        """The shortcut for templates that only append: a reply runs from a header to a stop token."""
        text = self.template.render(messages, tools)
        indices = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        starts = [found.end() for found in re.finditer(re.escape(self.header), text)]
        if len(starts) != len(indices):
            return None
        limits = [*starts[1:], len(text)]
        bounds = dict(zip(indices, zip(starts, limits, strict=True), strict=True))
        replies = []
        for index in trained:
            start, limit = bounds[index]
            stop = self.stop.search(text, start, limit)
            if not stop:
                return None
            replies.append((start, stop.end()))
        return Part(text[: replies[-1][1]], replies, trained)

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

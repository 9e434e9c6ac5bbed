"""A chat template as plain text: what it writes between one kind of message and the next.

Ollama cannot run Jinja, but it can look such joints up. They are found by rendering marked chats.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from finetune.data.tokenize.jinja import MARK, PROBE_TOOL, ChatTemplate
from finetune.data.types import Message, RowError, Tools
from finetune.inference.tool_calls import call_marker

SYSTEM = f"{MARK}S"  # in a joint, these two stand for the system prompt and the listed tools
TOOLS = f"{MARK}T"
NAME = f"{MARK}N"
ARGUMENTS = {"x": MARK}
# A letter is a message: User, Assistant, System, Tool; one Call, two in Parallel, a Remark beside a call.
ROLES = {"U": "user", "S": "system", "T": "tool"}
PLAIN_CHATS = ["U", "UAUAU", "UA", "AU", "UASU", "UAUS", "USAU", "UASUAU"]
TOOL_CHATS = ["UCTCTA", "UCT", "UCTCTAU", "UCTUCTU", "UCUCU", "UPTT", "UPTTAU", "URTRT", "URTRTAU"]
SPELLINGS: list[Callable[[Any], str]] = [
    lambda tool: json.dumps(tool, ensure_ascii=False),
    lambda tool: json.dumps(tool, ensure_ascii=False, indent=4),
    str,
]


class Calls(NamedTuple):
    """How a template lists tools, and writes calls whose arguments are JSON."""

    spell: Callable[[Any], str]
    lists_functions: bool  # without their wrapper
    between_tools: str
    tag: str  # opens a call
    after_name: str
    between_calls: str
    after_remark: str | None  # None if text beside calls is dropped

    def listed(self, tools: Tools) -> str:
        items = [tool["function"] if self.lists_functions else tool for tool in tools]
        return self.between_tools.join(map(self.spell, items))


def chat_of(letters: str, text: str = MARK + "{}.", name: str = NAME, ids: str = "call0000") -> list[Message]:
    """Each message holds `text`, with its number filled in."""
    messages = []
    for number, letter in enumerate(letters):
        message: Message = {"role": ROLES.get(letter, "assistant"), "content": text.format(number)}
        if letter in "CPR":
            call = {"type": "function", "function": {"name": name, "arguments": ARGUMENTS}}
            message["tool_calls"] = [call | {"id": ids + end} for end in ("12" if letter == "P" else "1")]
        if letter in "CP":
            message["content"] = ""
        if letter == "T":
            message["tool_call_id"] = ids + ("2" if letters[number - 1] == "T" else "1")
        messages.append(message)
    return messages


class Joints:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.calls = self._find_calls()
        padded = chat_of("SUAUCT" if self.calls else "SUAU", "\n" + MARK + "{}.\n")
        text = self.render(padded, []) or self.render(padded[1:], [])
        self.trims = sorted({message["role"] for message in padded if message["content"] not in text})
        thinking = chat_of("UAU")
        thinking[1]["content"] = "<think>\nHmm\n</think>\n\nAnswer"
        self.drops_thoughts = "Hmm" not in self.render(thinking, [])

        # By step, such as "user>assistant", and by whether the chat has a system prompt and tools.
        self.texts: dict[tuple[str, bool, bool], str] = {}
        chats = PLAIN_CHATS + TOOL_CHATS if self.calls else PLAIN_CHATS
        choices_of_tools = [[], [PROBE_TOOL]] if self.calls else [[]]
        for letters, has_system, tools in product(chats, (False, True), choices_of_tools):
            self._learn(chat_of(letters), has_system, tools)

    def render(self, messages: list[Message], tools: Tools) -> str:
        """Empty if the template refuses. Ollama goes on with a last reply, so that gets no new header."""
        with suppress(RowError):
            return self.template.render(messages, tools, prompt=messages[-1]["role"] != "assistant")
        return ""

    def _find_calls(self) -> Calls | None:
        arguments = json.dumps(ARGUMENTS)
        remark = chat_of("UR")
        listing = self.render(remark[:1], [PROBE_TOOL, PROBE_TOOL])
        call = self.render(chat_of("UC"), [PROBE_TOOL]).partition(remark[0]["content"])[2]
        after_name = _between(NAME, arguments, call)
        between_calls = _between(arguments, NAME, self.render(chat_of("UP"), [PROBE_TOOL]))
        after_remark = _between(remark[1]["content"], NAME, self.render(remark, [PROBE_TOOL]))
        for lists_functions, spell in product((False, True), SPELLINGS):
            tool = spell(PROBE_TOOL["function"] if lists_functions else PROBE_TOOL)
            between_tools = _between(tool, tool, listing)
            if between_tools is not None and after_name is not None:
                written = (call_marker(call), after_name, between_calls or "\n", after_remark)
                return Calls(spell, lists_functions, between_tools, *written)
        return None

    def _parts(self, messages: list[Message]) -> list[tuple[str, str]]:
        """Each message's step and text, and the step to the end. ollama.jinja does the same in Ollama."""
        last_user = max(number for number, message in enumerate(messages) if message["role"] == "user")
        parts = []
        before = "start"
        for number, message in enumerate(messages):
            kind = message["role"]
            text = message["content"]
            if self.drops_thoughts and kind == "assistant" and number < last_user and "</think>" in text:
                text = text.rpartition("</think>")[2].lstrip("\n")
            if kind in self.trims:
                text = text.strip()
            if self.calls and "tool_calls" in message:
                kind, text = _with_calls(self.calls, text, message)
            parts.append((f"{before}>{kind}" + ("!" if number >= last_user else ""), text))
            before = "calls" if kind == "remark" else kind
        return parts if before in ("assistant", "calls") else [*parts, (f"{before}>end", "")]

    def _learn(self, messages: list[Message], has_system: bool, tools: Tools) -> None:
        opening = [{"role": "system", "content": SYSTEM}] if has_system else []
        rest = self.render(opening + messages, tools)
        if self.calls and tools:
            rest = rest.replace(self.calls.listed(tools), TOOLS)
        found = {}
        for step, text in self._parts(messages):
            if text not in rest:
                return
            joint, _, rest = rest.partition(text) if text else (rest, "", "")
            found[step, has_system, bool(tools)] = joint
        if not any(re.search(f"{MARK}[^ST]", joint) for joint in found.values()):  # or a text stands twice
            self.texts = found | self.texts

    def gives_the_same(self, messages: list[Message], tools: Tools) -> bool:
        """Whether the joints make this chat's prompt as the template does, if the template takes it."""
        wanted = self.render(messages, tools)
        has_system = messages[0]["role"] == "system"
        system = messages[0]["content"].strip() if "system" in self.trims else messages[0]["content"]
        listed = self.calls.listed(tools) if self.calls else ""
        made = ""
        for step, text in self._parts(messages[1:] if has_system else messages):
            joint = self.texts.get((step, has_system, bool(tools and self.calls)), MARK)
            made += joint.replace(SYSTEM, system).replace(TOOLS, listed) + text
        return not wanted or made == wanted


def _between(first: str, second: str, text: str) -> str | None:
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else None


def _with_calls(calls: Calls, text: str, message: Message) -> tuple[str, str]:
    functions = [call["function"] for call in message["tool_calls"]]
    written = calls.between_calls.join(
        function["name"] + calls.after_name + json.dumps(function["arguments"]) for function in functions
    )
    if text and calls.after_remark is not None:
        return "remark", text + calls.after_remark + written
    return "calls", written

"""Refuses a row of which the chat template would drop a field or some text.

Templates ignore fields that they do not know, so a copy of the row is rendered with a mark in every field.
Templates also cut some texts, as Qwen3's does at `</think>`, so each row is searched for its own texts.
"""

import html
import json
import re
from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from typing import Any

from finetune.data.tokenize.jinja import ChatTemplate, template_error
from finetune.data.tokenize.replies import ReplyFinder, reasoning_ruled_out
from finetune.data.tokenize.shared import strings_in
from finetune.data.tokenize.vocabulary import Part
from finetune.data.types import Message, Tools, is_trained
from finetune.vision.pictures import IMAGE_MARK

EARLIER_REASONING = "the reasoning of a reply that is not trained is left out, as the chat template does"
TOOL_DETAILS = "a tool's description, parameter or choice is left out, as the chat template does"
LATER_CALLS = "all but the first of a reply's `tool_calls`"
CONTENT_NAMES = {
    "system": "a `system` message",
    "user": "a `user` message",
    "assistant": "a reply's `content`",
    "tool": "a `tool` result",
}
MARKS = re.compile(r"QZ\d+XJ")
# Text that may go missing harmlessly: templates rewrite think tags, and SmolLM3's removes its `/` switches.
MARKUP = re.compile(f"</?think>|/think|/no_think|/system_override|{IMAGE_MARK}")
ESCAPES: list[Callable[[str], str]] = [  # the ways in which a template may write a text
    str,
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: repr(text)[1:-1],
    html.escape,
]

# --- Dropped fields


def shape_of(messages: list[Message], tools: Tools) -> Hashable:
    """A key for the row's structure. Rows with one key lose the same fields, so one check serves all."""
    return len(tools), *(
        (
            message["role"],
            is_trained(message),
            bool(message["content"]),
            "</think>" in message["content"],
            bool(message.get("reasoning_content")),
            bool(message.get("name")),
            bool(message.get("images")),
            len(message.get("tool_calls") or []),
        )
        for message in messages
    )


def check_no_field_dropped(finder: ReplyFinder, messages: list[Message], tools: Tools) -> None:
    row = MarkedRow(messages, tools)
    parts = finder.parts(row.messages, row.tools)
    anywhere = {mark for part in parts for mark in MARKS.findall(part.text)}
    in_replies = {mark for text in _trained_texts(parts).values() for mark in MARKS.findall(text)}
    for mark, (field, trained) in row.fields.items():
        if mark in (in_replies if trained else anywhere):
            continue
        if "reasoning" in field and finder.template.header.rstrip().endswith("</think>"):
            raise reasoning_ruled_out(finder.template, finder.template.header)
        fix = "Give each call a reply of its own" if field == LATER_CALLS else "Remove that from the row"
        raise template_error(f"drops {field}", fix)


def dropped_from_prompt(template: ChatTemplate, messages: list[Message], tools: Tools) -> list[str]:
    row = MarkedRow([message | {"weight": 0} for message in messages], tools)
    prompt = template.render(row.messages, row.tools, prompt=True)
    return [field for mark, (field, _) in row.fields.items() if mark not in prompt]


class MarkedRow:
    """A copy of a row, with a different mark added to each field."""

    def __init__(self, messages: list[Message], tools: Tools) -> None:
        self.fields: dict[str, tuple[str, bool]] = {}  # mark -> its field, and whether it must be trained
        self.tools = [
            tool | {"function": tool["function"] | {"name": tool["function"]["name"] + self._mark("`tools`")}}
            for tool in tools
        ]
        self.messages = [self._marked(dict(message)) for message in messages]

    def _mark(self, field: str, trained: bool = False) -> str:
        mark = f"QZ{len(self.fields)}XJ"
        self.fields[mark] = field, trained
        return mark

    def _marked(self, message: Message) -> Message:
        trained = is_trained(message)
        calls = list(message.get("tool_calls") or [])
        if message["content"]:
            field = "the text beside `tool_calls`" if calls else CONTENT_NAMES[message["role"]]
            message["content"] += self._mark(field, trained)
        # Templates leave reasoning out of the history on purpose, so only a trained reply needs it.
        if trained and "</think>" in message["content"]:
            ending = self._mark("the reasoning before `</think>`", trained) + "</think>"
            message["content"] = message["content"].replace("</think>", ending, 1)
        if trained and message.get("reasoning_content"):
            message["reasoning_content"] += self._mark("`reasoning_content`", trained)
        if message.get("name") and message["role"] != "tool":  # a tool result's name repeats its call's
            message["name"] += self._mark("a message's `name`")
        for index, call in enumerate(calls):
            name = call["function"]["name"] + self._mark(LATER_CALLS if index else "`tool_calls`", trained)
            mark = self._mark(LATER_CALLS if index else "a call's `arguments`", trained)
            arguments = call["function"]["arguments"] | {"mark": mark}
            calls[index] = call | {"function": {"name": name, "arguments": arguments}}
        return message | {"tool_calls": calls} if calls else message


# --- Lost text


def check_no_text_lost(parts: list[Part], messages: list[Message], tools: Tools, notes: set[str]) -> None:
    """Checks that each trained reply is whole in its trained span, and other messages are in some sample."""
    trained = _trained_texts(parts)
    everything = "\0".join([part.text for part in parts])
    for index, message in enumerate(messages):
        written = trained.get(index, everything)
        texts = [message["content"], message.get("reasoning_content", "")]
        if message["role"] == "assistant" and index not in trained:
            inline, answer = _split_history(message["content"])
            if _missing(texts[1], written) or _missing(inline, written):
                notes.add(EARLIER_REASONING)
            texts = [answer]
        for call in message.get("tool_calls", ()):
            texts += strings_in(call["function"]["arguments"])  # templates may respell non-string values
        for text in texts:
            if text not in written and (missing := _missing(text, written)):
                use_once = "Use `<think>` and `</think>` only once, around reasoning that opens the reply"
                fix = use_once if "think>" in text else "Change the text"
                detail = f"message {index + 1}: {missing.strip()[:60]!r}"
                raise template_error("drops a part of a message", fix, detail)
    if tools and any(_missing(text, everything) for text in _tool_details(tools)):
        notes.add(TOOL_DETAILS)


def _trained_texts(parts: list[Part]) -> dict[int, str]:
    """Each trained reply's rendered text, by the index of its message."""
    return {index: part.text[start:end] for part in parts for index, (start, end) in part.replies.items()}


def _split_history(content: str) -> tuple[str, str]:
    """The reasoning and the answer of an earlier reply, whose `<think>` may have been in its prompt."""
    thought, closed, answer = content.partition("</think>")
    if closed and "<think>" not in thought.lstrip().removeprefix("<think>"):
        return thought, answer
    return "", content


def _missing(text: str, written: str) -> str:
    """The first piece of `text` that `written` lacks, ignoring case, spacing and escapes, or else ""."""
    if text.strip() in written:
        return ""
    written = _normalised(written)
    position = 0
    for piece in MARKUP.split(text):
        spellings = (_normalised(escape(piece.strip())) for escape in ESCAPES)
        found = next((each for each in spellings if written.find(each, position) >= 0), None)
        if found is None:
            return piece
        position = written.find(found, position) + len(found)
    return ""


def _normalised(text: str) -> str:
    return "".join(html.unescape(text).replace("\\", "").casefold().split())


def _tool_details(schema: Any) -> Iterator[str]:
    """What the user wrote in the tools' definitions, without JSON Schema's keywords."""
    if isinstance(schema, dict):
        lists = [schema[key] for key in ("properties", "enum") if isinstance(schema.get(key), dict | list)]
        yield from (text for text in chain([schema.get("description")], *lists) if isinstance(text, str))
        schema = list(schema.values())
    for item in schema if isinstance(schema, list) else []:
        yield from _tool_details(item)

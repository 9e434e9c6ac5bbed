"""Refuses a row of which the chat template would drop a field or some text."""

import html
import json
import re
from collections.abc import Hashable, Iterator
from typing import Any

from finetune.data.tokenize.jinja import USE_CHATML, ChatTemplate, advice_on_reasoning, for_template
from finetune.data.tokenize.replies import ReplyFinder
from finetune.data.tokenize.shared import strings_in
from finetune.data.tokenize.vocabulary import Part
from finetune.data.types import Message, RowError, Tools, is_trained

# --- Templates ignore what they do not know. Mark every field of a row, render it, and look for the marks.

MARKS = re.compile(r"QZ\d+XJ")
CONTENT = {
    "system": "a `system` message",
    "user": "a `user` message",
    "assistant": "a reply's `content`",
    "tool": "a `tool` result",
}
LATER_CALLS = "all but the first of a reply's `tool_calls`"


def shape_of(messages: list[Message], tools: Tools) -> Hashable:
    """Rows of one shape lose the same fields, so one check serves them all."""
    return len(tools), *(
        (
            message["role"],
            is_trained(message),
            bool(message["content"]),
            "</think>" in message["content"],
            bool(message.get("reasoning_content")),
            bool(message.get("name")),
            len(message.get("tool_calls") or []),
        )
        for message in messages
    )


def check_nothing_dropped(finder: ReplyFinder, messages: list[Message], tools: Tools) -> None:
    marked, marked_tools, expected = _marked(messages, tools)
    anywhere: set[str] = set()
    in_replies: set[str] = set()
    for text, replies, _ in finder.parts(marked, marked_tools):
        anywhere.update(MARKS.findall(text))
        for start, end in replies:
            in_replies.update(MARKS.findall(text, start, end))
    for text, (field, trained) in expected.items():
        found = in_replies if trained else anywhere
        if text not in found:
            mend = "Remove that from the row"
            if field == LATER_CALLS:
                mend = "Give each call a reply of its own"
            elif "reasoning" in field and finder.header.rstrip().endswith("</think>"):
                mend = f"{advice_on_reasoning(finder.template)}, remove it from the row"
            raise RowError(f"The chat template drops {field}. {mend}, or {USE_CHATML}.")


def dropped_from_prompt(template: ChatTemplate, messages: list[Message], tools: Tools) -> list[str]:
    marked, marked_tools, expected = _marked([message | {"weight": 0} for message in messages], tools)
    prompt = template.render([for_template(message) for message in marked], marked_tools, prompt=True)
    return [field for text, (field, _) in expected.items() if text not in prompt]


def _marked(
    messages: list[Message], tools: Tools
) -> tuple[list[Message], Tools, dict[str, tuple[str, bool]]]:
    """Copies with a mark in every field, and what each mark stands for."""
    expected: dict[str, tuple[str, bool]] = {}  # mark -> its field, and whether it must be trained

    def mark(field: str, trained: bool = False) -> str:
        text = f"QZ{len(expected)}XJ"
        expected[text] = (field, trained)
        return text

    marked_tools = [
        tool | {"function": tool["function"] | {"name": tool["function"]["name"] + mark("`tools`")}}
        for tool in tools
    ]
    marked = []
    for message in messages:
        message = dict(message)
        trained = is_trained(message)
        calls = message.get("tool_calls") or []
        if message["content"]:
            field = "the text beside `tool_calls`" if calls else CONTENT[message["role"]]
            message["content"] += mark(field, trained)
        # Leaving reasoning out of the history is deliberate, so only a trained reply needs it.
        if trained and "</think>" in message["content"]:
            ending = mark("the reasoning before `</think>`", True) + "</think>"
            message["content"] = message["content"].replace("</think>", ending, 1)
        if trained and message.get("reasoning_content"):
            message["reasoning_content"] += mark("`reasoning_content`", True)
        if message.get("name") and message["role"] != "tool":  # a result's name only repeats its call's
            message["name"] += mark("a message's `name`")
        if calls:
            message["tool_calls"] = []
        for index, call in enumerate(calls):
            name = call["function"]["name"] + mark(LATER_CALLS if index else "`tool_calls`", trained)
            field = LATER_CALLS if index else "a call's `arguments`"
            arguments = call["function"]["arguments"] | {"mark": mark(field, trained)}
            message["tool_calls"].append(call | {"function": {"name": name, "arguments": arguments}})
        marked.append(message)
    return marked, marked_tools, expected


# --- A template may cut a text for its wording, as Qwen3's does at `</think>`. So look for every row's texts.

EARLIER_REASONING = "the reasoning of a reply that is not trained is left out, as the chat template does"
TOOL_DETAILS = "a tool's description, parameter or choice is left out, as the chat template does"
# A template may write its own tags in place of these, and SmolLM3's obeys and removes the switches.
MARKUP = re.compile("</?think>|/think|/no_think|/system_override")


def check_no_text_lost(parts: list[Part], messages: list[Message], tools: Tools, notes: set[str]) -> None:
    """A trained reply must be whole in its trained text, and every other message in some sample."""
    trained = {
        index: part.text[start:end]
        for part in parts
        for index, (start, end) in zip(part.indices, part.replies, strict=True)
    }
    everything = "\0".join([part.text for part in parts])
    for index, message in enumerate(messages):
        written = trained.get(index, everything)
        content = message["content"]
        thought = message.get("reasoning_content", "")
        if message["role"] == "assistant" and index not in trained:
            inline, content = _split_history(content)
            if _missing(thought, written) or _missing(inline, written):
                notes.add(EARLIER_REASONING)
            thought = ""
        texts = [content, thought]
        for call in message.get("tool_calls", ()):
            texts += strings_in(call["function"]["arguments"])  # templates spell other values in many ways
        for text in texts:
            if text not in written:
                _refuse_if_missing(text, written, index)
    if tools and any(_missing(text, everything) for text in _details_of(tools)):
        notes.add(TOOL_DETAILS)


def _split_history(content: str) -> tuple[str, str]:
    """The reasoning and the answer of an earlier reply, whose `<think>` may have stood in its prompt."""
    thought, closed, answer = content.partition("</think>")
    if closed and "<think>" not in thought.lstrip().removeprefix("<think>"):
        return thought, answer
    return "", content


def _refuse_if_missing(text: str, written: str, index: int) -> None:
    missing = _missing(text, written)
    if missing:
        mend = "Change the text"
        if "think>" in text:
            mend = "Use `<think>` and `</think>` only once, around reasoning that opens the reply"
        raise RowError(
            f"The chat template drops a part of a message. {mend}, or {USE_CHATML}.",
            f"message {index + 1}: {missing.strip()[:60]!r}",
        )


def _missing(text: str, written: str) -> str:
    """The first piece of `text` that is not there, however it is spaced or escaped. "" if all are."""
    if text.strip() in written:
        return ""
    written = _squeezed(written)
    position = 0
    for piece in MARKUP.split(text):
        for spelling in map(_squeezed, _spellings(piece)):
            start = written.find(spelling, position)
            if start >= 0:
                position = start + len(spelling)
                break
        else:
            return piece
    return ""


def _spellings(text: str) -> Iterator[str]:
    text = text.strip()
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]
    yield html.escape(text)


def _squeezed(text: str) -> str:
    return "".join(html.unescape(text).replace("\\", "").casefold().split())


def _details_of(schema: Any) -> Iterator[str]:
    """What the user wrote in tools' definitions, without JSON Schema's own words."""
    pending = [schema]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
            if isinstance(item.get("description"), str):
                yield item["description"]
            for key in ("properties", "enum"):
                if isinstance(item.get(key), dict | list):
                    yield from (name for name in item[key] if isinstance(name, str))

"""A template may cut a text for its wording, as Qwen3's does at `</think>`. So look for every row's texts."""

import html
import json
import re
from collections.abc import Iterator
from typing import Any

from finetune.data.tokenize.jinja import USE_CHATML
from finetune.data.tokenize.samples import Part
from finetune.data.tokenize.shared import strings_in
from finetune.data.types import Message, RowError, Tools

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

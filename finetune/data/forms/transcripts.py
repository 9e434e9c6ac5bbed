"""A conversation that is already one text: in a model's chat format, or as `Human:` and `Assistant:`."""

import re
from typing import Any

from finetune.data.forms.end_markers import END_MARKER
from finetune.data.types import RowError

_BEGIN = (
    r"\s*(?:(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<\|endoftext\|>|<｜begin▁of▁sentence｜>)\s*)*"
)
_HEADERS = (
    re.compile(r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>)"),
    re.compile(r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n"),
    re.compile(r"<start_of_turn>(\w+)\n"),
    re.compile(r"<\|(system|user|assistant)\|>\n?"),
)
_OPENERS = (
    r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|(?:system|user|assistant)\|>|<\|start\|>"
    r"|<\|turn>|<\|START_OF_TURN_TOKEN\|>|<｜(?:User|Assistant)｜>|\[/?INST\]|\[SYSTEM_PROMPT\]|\[gMASK\]"
)
_HUMAN_HEADER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
# What a template wrote itself, which ours would then write again or in another way.
_TEMPLATES_OWN = re.compile(rf"{_OPENERS}|<\|\w+\|>|^Cutting Knowledge Date:")
FORMATTED = (
    "The text is already in a model's chat format, and cannot be taken apart safely. "
    "Give the conversation as `messages`; the chat template is applied for you."
)


def is_formatted(text: str) -> bool:
    """Text that only mentions a marker stays text."""
    starts = re.match(rf"{_BEGIN}(?:{_OPENERS})", text) or re.match(r"<｜begin▁of▁sentence｜>", text)
    return bool(starts) and len(re.findall(_OPENERS, text)) > 1


def is_dialogue(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def split_transcript(text: str, notes: set[str]) -> list[dict[str, Any]]:
    if is_dialogue(text):
        notes.add("`Human:` and `Assistant:` text is read as a conversation")
        _, *pieces = _HUMAN_HEADER.split(text)
        return _messages(pieces)
    for header in _HEADERS:
        before, *pieces = header.split(text)
        if pieces and re.fullmatch(_BEGIN, before):
            break
    else:
        raise RowError(FORMATTED, repr(text[:60]))
    messages = _messages(pieces)
    for index, message in enumerate(messages):
        message["content"] = _before_end_markers(message["content"])
        starts_another = index > 0 and message["role"] == "system"
        if starts_another or _TEMPLATES_OWN.search(message["content"]):
            raise RowError(FORMATTED, repr(message["content"][:60]))
    notes.add("text that is already in a chat format is read as a conversation")
    return messages


def _messages(pieces: list[str]) -> list[dict[str, Any]]:
    return [{"role": role, "content": body} for role, body in zip(pieces[::2], pieces[1::2], strict=True)]


def _before_end_markers(body: str) -> str:
    content, *after = END_MARKER.split(body)
    if "".join(after).strip():
        raise RowError(FORMATTED, repr(body[:60]))
    return content

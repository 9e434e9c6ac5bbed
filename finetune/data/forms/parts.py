"""A message's content that is a list of typed parts, or an object."""

from typing import Any

from finetune.data.forms.values import NO_MEDIA, as_text
from finetune.data.types import RowError
from finetune.field_names import MEDIA


def join_parts(content: list[Any] | dict[str, Any], role: str, notes: set[str]) -> tuple[str, str]:
    """The text and the reasoning."""
    parts = content if isinstance(content, list) else [content]
    kinds = [_part_kind(part) for part in parts]
    media = MEDIA.intersection(kinds)
    if media:
        raise RowError(NO_MEDIA, f"a part of type `{min(media)}`")
    if (role == "tool" or isinstance(content, dict)) and set(kinds) != {"text"}:
        return as_text(content, "tool result" if role == "tool" else "content"), ""
    texts = []
    thoughts = []
    for kind, part in zip(kinds, parts, strict=True):
        if kind == "text":
            texts.append(as_text(part["text"], "content"))
        elif kind in ("thinking", "reasoning") and role == "assistant":
            thoughts.append(_thought(part.get(kind) or part.get("text"), notes))
        else:
            cause = 'A content part is not text. Write it as {"type": "text", "text": ...}.'
            raise RowError(cause, repr(part)[:60])
    if len(texts) > 1:
        notes.add("a message's text parts are joined by line breaks")
    return "\n".join(texts), "\n".join(thoughts)


def _thought(value: Any, notes: set[str]) -> str:
    if isinstance(value, list | dict):
        text, _ = join_parts(value, "user", notes)  # as a user's, since it can hold only text
        return text
    return "" if value is None else as_text(value, "content")


def _part_kind(part: Any) -> str:
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    if kind in ("text", "input_text", "output_text"):
        return "" if part.get("text") is None else "text"
    return kind

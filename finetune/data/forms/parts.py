"""A message's content that is a list of typed parts, or an object."""

from itertools import groupby
from typing import Any

from finetune.data.forms.masks import refuse_mask
from finetune.data.forms.shapes import filled, is_call
from finetune.data.forms.values import NO_MEDIA, as_text, is_blank
from finetune.data.types import RowError
from finetune.field_names import MEDIA, Columns

KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_text", "summary_text"), "thought"),
    **dict.fromkeys(("tool_call", "tool_calls", "function_call"), "call"),
}
HIDDEN_REASONING = "reasoning that the service has encrypted is left out"


def join_parts(content: Any, role: str, columns: Columns, notes: set[str]) -> tuple[str, str, list[Any]]:
    """The text, the reasoning, and the calls as they are written."""
    parts = content if isinstance(content, list) else [content]
    media = MEDIA.intersection(str(filled(part).get("type")) for part in parts)
    if media:
        raise RowError(NO_MEDIA, f"a part of type `{min(media)}`")
    opened = [_open(part) for part in parts]
    kinds = {kind for kind, _, _ in opened}
    if role == "tool" and kinds != {"text"}:
        return as_text(content, "tool result"), "", []
    if isinstance(content, dict) and kinds == {""}:
        return as_text(content, "content"), "", []
    found: dict[str, list[Any]] = {"text": [], "thought": [], "call": []}
    for part, (kind, value, rest) in zip(parts, opened, strict=True):
        if not kind:
            cause = "A content part is not text, reasoning or a call, so it cannot be trained. Remove it."
            raise RowError(cause, repr(part)[:60])
        if kind != "text" and role != "assistant":
            raise RowError("Reasoning or a call stands outside a reply. Move it into one.", repr(part)[:60])
        found[kind].append(value)
        for key, unused in rest.items():
            if role == "assistant":
                refuse_mask(key, unused, "A part of a reply", columns)
            if not is_blank(unused):
                notes.add(f"the part field `{key[:40]}` is not used")
    # Anthropic cuts a sentence into parts where a citation starts and ends.
    separator = "" if any(rest.get("citations") for _, _, rest in opened) else "\n"
    if len(found["text"]) > 1 and separator:
        notes.add("a message's text parts are joined by line breaks")
    text = separator.join(as_text(value, "content") for value in found["text"])
    thoughts = "\n".join(only_text(value, columns, notes) for value in found["thought"])
    return text, thoughts, found["call"]


def only_text(value: Any, columns: Columns, notes: set[str]) -> str:
    """For reasoning and system prompts. Bedrock and Gemini give their text parts no `type`."""
    if isinstance(filled(value).get("parts"), list | dict):
        value = filled(value)["parts"]
        value = value if isinstance(value, list) else [value]
    if isinstance(value, list):
        value = [part for part in value if filled(part).keys() != {"cache_point"}]
        value = [{"type": "text", **filled(part)} if "text" in filled(part) else part for part in value]
    if not isinstance(value, list | dict):
        return as_text(value, "content")
    text, _, _ = join_parts(value, "user", columns, notes)  # as a user's, since it can hold only text
    return text


def listed_reasoning(lists: list[Any], notes: set[str]) -> list[str]:
    """The text of each list of reasoning blocks that has any."""
    texts = []
    for blocks in lists:
        pieces = []
        for block in map(filled, blocks if isinstance(blocks, list) else [blocks]):
            piece = block.get("thinking") or block.get("text") or block.get("summary")
            if piece:
                pieces.append(as_text(piece, "reasoning"))
            elif "data" in block or "signature" in block:
                notes.add(HIDDEN_REASONING)
            else:
                raise RowError("A reply's reasoning is not text. Put its text in `reasoning_content`.")
        if pieces:
            texts.append("\n".join(pieces))
    return texts


def _open(part: Any) -> tuple[str, Any, dict[str, Any]]:
    """A part's kind ("" if it is unknown), what it holds, and its other fields."""
    rest = filled(part)
    written_kind = str(rest.pop("type", ""))
    kind = KINDS.get(written_kind, "")
    keys = [key for key in (written_kind, "text", "value", "content") if key in rest]
    if kind and keys:
        key = next((key for key in keys if not is_blank(rest[key])), keys[0])
        value = rest.pop(key)
        if filled(value).keys() == {"value", "annotations"}:  # OpenAI's Assistants
            rest["annotations"] = value.get("annotations")
            value = filled(value)["value"]
        return kind, value, rest
    if kind == "thought":
        return kind, "", rest
    if is_call(part):
        return "call", part, {}
    return "", None, {}


def split_off_results(message: dict[str, Any], parts: list[Any]) -> list[dict[str, Any]]:
    """The services put tool results among a message's parts. In `parts`, each is already a `tool` message."""
    messages: list[dict[str, Any]] = []
    for are_results, run in groupby(parts, lambda part: filled(part).get("role") == "tool"):
        if are_results:
            messages += run
        else:
            messages.append(message | {"content": list(run)})
    return messages or [message | {"content": ""}]

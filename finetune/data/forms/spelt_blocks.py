"""A message's list of typed blocks that a table or an export has turned into JSON text."""

from typing import Any

from finetune.data.forms.shapes import filled
from finetune.data.read.json_values import parse_json
from finetune.data.types import RowError

# Each block that only a service writes, with a key that it must have.
SERVICE_BLOCKS = {"tool_use": "name", "tool_result": "tool_use_id", "thinking": "thinking"}


def blocks_or_text(content: str, notes: set[str]) -> list[Any] | str:
    """Text blocks alone stay text, as a model may well be taught to write them."""
    try:
        blocks = parse_json(content)
    except RowError:
        return content
    known = SERVICE_BLOCKS | {"text": "text"}
    kinds = [str(filled(block).get("type")) for block in blocks]
    if not all(known.get(kind) in filled(block) for kind, block in zip(kinds, blocks, strict=True)):
        return content
    if SERVICE_BLOCKS.keys().isdisjoint(kinds):
        notes.add("a message spells a list of text parts, and is kept as that JSON text")
        return content
    notes.add("a message's JSON text is read as the blocks that it spells")
    return blocks

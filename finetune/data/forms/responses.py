"""OpenAI's Responses form, in which reasoning, each call and each result is an item with no role."""

from typing import Any

from finetune.data.forms.parts import HIDDEN_REASONING
from finetune.data.forms.shapes import filled
from finetune.data.types import RowError


def from_responses(written: dict[str, Any], notes: set[str]) -> list[dict[str, Any]]:
    """replies.py joins the items of one reply."""
    item = filled(written)
    kind = item.pop("type")
    item_id = item.pop("id", None)
    item.pop("status", None)
    if kind == "function_call":
        call = {key: item.pop(key, None) for key in ("name", "arguments")}
        call["id"] = item.pop("call_id", item_id)
        return [item | {"role": "function_call", "content": call}]
    if kind == "function_call_output":
        said = {"tool_call_id": item.pop("call_id", None), "content": item.pop("output", "")}
        return [item | said | {"role": "tool"}]
    if kind == "reasoning":
        thoughts = item.pop("content", None) or item.pop("summary", None)
        if not thoughts:
            notes.add(HIDDEN_REASONING)
            return []
        parts = thoughts if isinstance(thoughts, list) else [{"type": "reasoning", "text": thoughts}]
        return [item | {"role": "assistant", "content": parts}]
    raise RowError(
        "An item belongs to a tool that is not a function, so it cannot be trained. Remove it.", kind
    )

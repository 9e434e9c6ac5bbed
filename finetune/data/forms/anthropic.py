"""Anthropic's Messages form, whose calls and results are blocks of a message's content."""

from typing import Any

from finetune.data.forms.parts import HIDDEN_REASONING, split_off_results
from finetune.data.forms.shapes import filled


def from_anthropic(message: dict[str, Any], notes: set[str]) -> list[dict[str, Any]]:
    parts = []
    for written in message["content"]:
        block = filled(written)
        kind = block.pop("type", None)
        if kind == "tool_use":
            call = {key: block.pop(key, None) for key in ("id", "name", "input")}
            parts.append(block | {"type": "tool_call", "value": call})
        elif kind == "tool_result":
            call_id = block.pop("tool_use_id", None)
            parts.append({"content": ""} | block | {"role": "tool", "tool_call_id": call_id})
        elif kind == "redacted_thinking":
            notes.add(HIDDEN_REASONING)
        else:
            parts.append(written)
    return split_off_results(message, parts)

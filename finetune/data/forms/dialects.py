"""Tells which form an item of a conversation is in, and hands it to that form's file."""

from typing import Any

from finetune.data.forms.shapes import filled
from finetune.field_names import ROLES, Columns, fold, mapping_note

ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")


def as_messages(item: dict[str, Any], columns: Columns, notes: set[str]) -> list[Any]:
    """In OpenAI's chat form, or in a spelling of it."""
    fields = filled(item)
    role = fields.get(fold(columns.get("role", "role")), fields.get("role", fields.get("from")))
    content = fields.get("content")
    if "parts" in fields and not content:
        from finetune.data.forms.gemini import from_gemini

        if fold(columns.get("content", "")) == "parts":
            notes.add(mapping_note("content", columns["content"]))
        return from_gemini(item)
    if role is None:
        kind = str(fields.get("type"))
        if kind == "reasoning" or kind.endswith(("_call", "_call_output")):
            from finetune.data.forms.responses import from_responses

            return from_responses(item, notes)
        from finetune.data.forms.turns import from_turn

        return from_turn(item, columns, notes) or [item]
    # A result or a call may be any JSON, which only looks like blocks.
    if not isinstance(content, list) or ROLES.get(fold(str(role))) in ("tool", "call"):
        return [item]
    kinds = [filled(part).get("type") for part in content]
    if any(kind in ANTHROPIC_BLOCKS for kind in kinds):
        from finetune.data.forms.anthropic import from_anthropic

        return from_anthropic(fields, notes)
    if None in kinds:
        from finetune.data.forms.bedrock import from_bedrock

        return from_bedrock(fields, notes)
    return [item]

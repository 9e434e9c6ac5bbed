"""Whether a structure is a message, a call or a table. None of those is ever trained as its JSON text."""

from typing import Any

from finetune.data.types import RowError
from finetune.field_names import ROLES, fold

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {"name", "id", "call_id", "type", "index", *ARGUMENT_KEYS}
_CALL_HOLDERS = {"tool_calls", "function_call", "tool_use", "tool_result", "function_response"}
_SAYING = {"content", "value", "text", "parts", "message", "refusal", "tool_calls", "function_call"}


def filled(item: Any) -> dict[str, Any]:
    """An object by its folded keys, without the nulls that a table gives it. Anything else is empty."""
    if not isinstance(item, dict):
        return {}
    return {fold(str(key)): value for key, value in item.items() if value is not None}


def is_message(item: Any) -> bool:
    fields = filled(item)
    role = fields.get("role", fields.get("from"))
    if isinstance(role, list) and role:  # a list for each key
        role = role[0]
    return isinstance(role, str) and fold(role) in ROLES and not _SAYING.isdisjoint(fields)


def is_call(item: Any) -> bool:
    fields = filled(item)
    if isinstance(fields.get("function"), dict):
        return fields.get("type") == "function" or is_call(fields["function"])
    if not isinstance(fields.get("name"), str) or not fields.keys() <= _CALL_KEYS:
        return False
    return "arguments" in fields or any(isinstance(fields.get(key), dict) for key in ARGUMENT_KEYS)


def refuse_structure(value: dict[str, Any], what: str) -> None:
    kind = "a table" if _is_table(value, what) else _kind_within(value)
    if kind == "a table":
        mend = 'Write a row for each example (in pandas, with `orient="records"`).'
    else:
        mend = "Put messages in the row's `messages`, and calls in a reply's `tool_calls`."
    if kind:
        raise RowError(f"The {what} holds {kind}, which is never trained as JSON. {mend}", repr(value)[:60])


def _is_table(value: dict[str, Any], what: str) -> bool:
    if isinstance(value.get("data"), list) and ("columns" in value or "schema" in value):
        return True
    # One of pandas' columns, by row number. An answer may well be a numbered object.
    return what in ("prompt", "text") and bool(value) and all(str(key).isdecimal() for key in value)


def _kind_within(value: Any) -> str:
    if isinstance(value, list):
        return next(filter(None, map(_kind_within, value)), "")
    fields = filled(value)
    if not fields:
        return ""
    parts = fields.get("parts")
    has_text_parts = isinstance(parts, list) and any(filled(part).keys() == {"text"} for part in parts)
    if is_message(value) or has_text_parts or fields.keys() == {"content_type", "parts"}:
        return "a message"
    if is_call(value) or any(isinstance(fields.get(key), dict | list) for key in _CALL_HOLDERS):
        return "a call"
    return _kind_within(list(fields.values()))

"""Tool lists, calls and results, in their current, legacy and stringified spellings."""

from typing import Any

from finetune.data.forms.glaive import unquote_glaive_call
from finetune.data.read.json_values import parse_json, parse_values
from finetune.data.types import Message, RowError, Tools


def normalise_tools(value: Any) -> Tools:
    tools = []
    for item in _as_list(value, "The tools are not valid JSON. Mend them."):
        function = _function(item, "A tool has no name. Write it as {type: function, function: {name, ...}}.")
        if isinstance(function.get("parameters"), str):
            cause = "A tool's parameters are not valid JSON. Mend them."
            function = {**function, "parameters": parse_json(function["parameters"] or "{}", cause)}
        function = {key: value for key, value in function.items() if key != "type"}
        tools.append({"type": "function", "function": _without_nulls(function)})
    return tools


def normalise_calls(value: Any, notes: set[str]) -> list[dict[str, Any]]:
    calls = []
    if isinstance(value, str):
        value = unquote_glaive_call(value)
    for item in _as_list(value, "A tool call is not valid JSON. Mend it."):
        function = _function(item, "A tool call has no name. Write it as {function: {name, arguments}}.")
        keys = [key for key in ("arguments", "parameters", "args", "input") if function.get(key) is not None]
        if not keys and function.keys() - {"name", "id", "type", "index", "arguments"}:
            raise RowError("A tool call has no `arguments`. Put them under that key.", repr(function)[:60])
        arguments = _arguments(function[keys[0]], notes) if keys else {}
        call_id = "" if item.get("id") in (None, "null") else str(item["id"])
        function = {"name": function["name"], "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
    return calls


def link_results(messages: list[Message]) -> None:
    """Gives each call an id of its own, and each result the id of its call: by id, by name or in order."""
    waiting: list[tuple[str, dict[str, Any]]] = []  # the id as it was written, and the call
    count = 0
    reply = ""
    for number, message in enumerate(messages, 1):
        if message["role"] == "assistant":
            reply = message["content"]
            if number == 1 or messages[number - 2]["role"] == "user":
                waiting = []
        for call in message.get("tool_calls", ()):
            count += 1
            written = call["id"]
            if not written or any(written == other["id"] for _, other in waiting):
                call["id"] = f"call{count:05d}"
            waiting.append((written, call))
        if message["role"] != "tool":
            continue
        wanted = message.get("tool_call_id")
        name = message.pop("name", None)
        by_id = [(written, call) for written, call in waiting if not wanted or written in (wanted, "")]
        by_name = [(written, call) for written, call in by_id if call["function"]["name"] == name]
        if by_id:
            written, call = by_name[0] if by_name else by_id[0]
            waiting.remove((written, call))
            message["tool_call_id"] = call["id"]
        elif not wanted and "<tool_call>" in reply:  # Hermes' data has its calls in the reply's text
            message["tool_call_id"] = f"text{number:05d}"
        else:
            cause = "A tool result answers no call. Give it the `tool_call_id` of a call just before it."
            raise RowError(cause, f"message {number}")


def _as_list(value: Any, cause: str) -> list[Any]:
    """One item or several, as JSON text or not."""
    values = parse_values(value, cause) if isinstance(value, str) else [value]
    items = []
    for found in values:
        items += found if isinstance(found, list) else [found]
    return [parse_json(item, cause) if isinstance(item, str) else item for item in items if item]


def _function(item: Any, cause: str) -> dict[str, Any]:
    function = item
    if isinstance(item, dict) and item.get("function"):
        function = item["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RowError(cause, repr(item)[:60])
    return function


def _arguments(value: Any, notes: set[str]) -> dict[str, Any]:
    cause = "A call's arguments are not a JSON object. Mend them."
    if isinstance(value, str):
        value = parse_json(value.strip() or "{}", cause)
    if isinstance(value, str):
        value = parse_json(value, cause)
        notes.add("a call's arguments were encoded twice, and are decoded")
    if not isinstance(value, dict):
        raise RowError(cause, repr(value)[:60])
    return value


def _without_nulls(schema: Any) -> Any:
    """A schema that went through a table has the keys of all the other schemas, as nulls."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("default", "const", "enum", "examples") else _without_nulls(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }

"""Normalises tool lists, calls and results from their current, legacy and JSON-string forms."""

import re
from itertools import groupby
from typing import Any

from finetune.data.forms.values import ARGUMENT_KEYS, as_list, filled, refuse_mask
from finetune.data.read.json_rows import parse_json, parse_values
from finetune.data.types import Message, RowError, Tools
from finetune.field_names import Columns, fold

SCHEMA_KEYS = ("input_schema", "parameters_json_schema", "args_schema", "schema")
# Glaive puts a call's arguments between single quotes, which is not JSON.
QUOTED_CALL = re.compile(r"""(\s*\{\s*"name":\s*"[^"]*",\s*"arguments":\s*)'(.*)'\s*\}\s*""", re.DOTALL)


def normalise_tools(value: Any) -> Tools:
    declared = []
    for item in _items(value, "The tools are not valid JSON. Fix them."):
        wrapper = filled(item)
        if "function_declarations" in wrapper:  # Gemini; other keys are built-in tools, refused below
            declared += _with_lower_case_types(as_list(wrapper.pop("function_declarations")))
            declared += [wrapper] if wrapper else []
        elif wrapper.keys() != {"cache_point"}:
            declared.append(wrapper.get("tool_spec", item))  # Bedrock wraps each tool in `toolSpec`
    return [{"type": "function", "function": _declaration(item)} for item in declared]


def _declaration(item: Any) -> dict[str, Any]:
    written = _function(item, "A tool has no name. Write it as {type: function, function: {name, ...}}.")
    schemas = [key for key, value in written.items() if fold(key) in SCHEMA_KEYS and value is not None]
    function = {}
    for key, value in written.items():
        if [key] == schemas[:1] and written.get("parameters") is None:  # templates read only `parameters`
            function["parameters"] = value.get("json", value) if filled(value).keys() == {"json"} else value
        elif key not in ("type", "cache_control") and (key != "parameters" or value is not None):
            function[key] = value
    if isinstance(function.get("parameters"), str):
        cause = "A tool's parameters are not valid JSON. Fix them."
        function["parameters"] = parse_json(function["parameters"] or "{}", cause)
    return _without_nulls(function)


def _with_lower_case_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_lower_case_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {
        key: value if key in ("default", "example") else _with_lower_case_types(value)
        for key, value in schema.items()
    }
    return result | {"type": result["type"].lower()} if isinstance(result.get("type"), str) else result


def _without_nulls(schema: Any) -> Any:
    """Drops the nulls that a table adds to a schema, one for each key that only other schemas have."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("default", "const", "enum", "examples") else _without_nulls(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }


def lists_tools(system: str, tools: Tools) -> bool:
    """Whether the system prompt names every tool between <tools> tags, as in Hermes' data."""
    listed = system.partition("<tools>")[2].rpartition("</tools>")[0]
    return all(re.search(f"[\"']{re.escape(tool['function']['name'])}[\"']", listed) for tool in tools)


def split_call_text(text: str) -> tuple[str, str, str]:
    """The words, the reasoning and the calls in the text of ShareGPT's `function_call` message."""
    thoughts = ""
    if text.lstrip().startswith("<think>") and "</think>" in text:
        thoughts, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
    start = re.search(r"<tool_call>|^[ \t]*[\[{]", text, re.MULTILINE)
    position = start.start() if start else 0
    words, calls = text[:position], text[position:].strip()
    if calls.startswith("<tool_call>"):
        calls = calls.removeprefix("<tool_call>").removesuffix("</tool_call>")
        calls = re.sub(r"</tool_call>\s*<tool_call>", "\n", calls)
    return words.strip(), thoughts.strip(), calls


def normalise_calls(value: Any, notes: set[str], columns: Columns | None = None) -> list[dict[str, Any]]:
    if isinstance(value, str) and (quoted := QUOTED_CALL.fullmatch(value)):
        value = quoted[1] + quoted[2].replace("\\'", "'") + "}"
    calls = []
    for item in _items(value, "A tool call is not valid JSON. Fix it."):
        function = _function(item, "A tool call has no name. Write it as {function: {name, arguments}}.")
        keys = [key for key in ARGUMENT_KEYS if function.get(key) is not None]
        if not keys and function.keys() - {"name", "id", "type", "index", "arguments"}:
            raise RowError("A tool call has no `arguments`. Put them under that key.", repr(function)[:60])
        for key, member in (item | function).items():
            refuse_mask(key, member, "A call", columns or {})
        arguments = _arguments(function[keys[0]], notes) if keys else {}
        written_id = item.get("id") if item.get("call_id") is None else item["call_id"]
        call_id = "" if written_id in (None, "null") else str(written_id)
        function = {"name": function["name"], "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
    return calls


def _items(value: Any, cause: str) -> list[Any]:
    """A flat list from one item or a list of items, any of which may be JSON text."""
    values = parse_values(value, cause) if isinstance(value, str) else [value]
    items = [item for found in values for item in as_list(found) if item]
    return [parse_json(item, cause) if isinstance(item, str) else item for item in items]


def _function(item: Any, cause: str) -> dict[str, Any]:
    function = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RowError(cause, repr(item)[:60])
    return function


def _arguments(value: Any, notes: set[str]) -> dict[str, Any]:
    cause = "A call's arguments are not a JSON object. Fix them."
    if isinstance(value, str):
        value = parse_json(value.strip() or "{}", cause)
    if isinstance(value, str):
        value = parse_json(value, cause)
        notes.add("a call's arguments were encoded twice, and are decoded")
    if not isinstance(value, dict):
        raise RowError(cause, repr(value)[:60])
    return value


def link_results(messages: list[Message]) -> None:
    """Gives each tool call a distinct id, and matches each result to its call by id, name or order."""
    waiting: list[tuple[str, dict[str, Any]]] = []  # unanswered calls, as (id in the data, call)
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
            written, call = (by_name or by_id)[0]
            waiting.remove((written, call))
            message["tool_call_id"] = call["id"]
        elif not wanted and "<tool_call>" in reply:  # Hermes' data has its calls in the reply's text
            message["tool_call_id"] = f"text{number:05d}"
        else:
            cause = "A tool result answers no call. Give it the `tool_call_id` of a call just before it."
            raise RowError(cause, f"message {number}")


def with_results_in_order(messages: list[Message], notes: set[str]) -> list[Message]:
    """Sorts tool results into their calls' order: most templates write no ids, so only order links them."""
    ordered: list[Message] = []
    places: dict[str, int] = {}  # for each call's id, how many calls came before it
    count = 0
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results:
            run.sort(key=lambda result: places.get(result["tool_call_id"], count))
        for call in (call for message in run for call in message.get("tool_calls", ())):
            places[call["id"]] = count
            count += 1
        ordered += run
    if ordered != messages:
        notes.add("tool results are put in the order of their calls")
    return ordered

"""Tool lists, calls and results."""

import re
from typing import Any

from finetune.data.forms.providers import declared_functions
from finetune.data.forms.values import ARGUMENT_KEYS, filled, refuse_mask
from finetune.data.read.json_rows import parse_json, parse_values
from finetune.data.types import Message, RowError, Tools
from finetune.field_names import fold

# --- Glaive's function-calling data, which holds a whole conversation, and its tools, as marked-up text.

ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_SPEAKER = re.compile(r"(?:^|(?<=\n)|(?<=<\|endoftext\|>) *)(USER|ASSISTANT|FUNCTION RESPONSE):")
_QUOTED_CALL = re.compile(r"""(\s*\{\s*"name":\s*"[^"]*",\s*"arguments":\s*)'(.*)'\s*\}\s*""", re.DOTALL)


def is_glaive_chat(text: str) -> bool:
    return bool(_SPEAKER.match(text.lstrip()))


def split_glaive_chat(text: str) -> list[dict[str, Any]]:
    pieces = _SPEAKER.split(text.lstrip())
    messages = []
    for speaker, body in zip(pieces[1::2], pieces[2::2], strict=True):
        body = body.strip().removesuffix("<|endoftext|>").strip()
        message = {"role": ROLES[speaker], "content": body}
        if speaker == "ASSISTANT" and "<functioncall>" in body:
            before, _, message["tool_calls"] = body.partition("<functioncall>")
            message["content"] = before.strip()
        messages.append(message)
    return messages


def split_glaive_system(text: str) -> tuple[str, str]:
    """The system prompt, and the tools that Glaive's lists. The chat template will list them its own way."""
    if not text.startswith("SYSTEM: "):
        return text, ""
    prompt, _, tools = text.removeprefix("SYSTEM: ").partition("Use them if required -")
    if not tools.strip():
        return prompt.strip(), ""
    return prompt + "Use them if required.", tools


def unquote_glaive_call(text: str) -> str:
    """Glaive puts a call's arguments between single quotes, which is not JSON."""
    call = _QUOTED_CALL.fullmatch(text)
    if not call:
        return text
    opening, arguments = call.groups()
    return opening + arguments.replace("\\'", "'") + "}"


# --- Hermes' function-calling data, whose messages hold the tags that a chat template would write.


def lists_tools(system: str, tools: Tools) -> bool:
    listed = system.partition("<tools>")[2].rpartition("</tools>")[0]
    return all(re.search(f"[\"']{re.escape(tool['function']['name'])}[\"']", listed) for tool in tools)


def without_result_tags(message: Message, notes: set[str]) -> Message:
    """For a template that writes them itself. The tags between several results stay, as it has them too."""
    text = message["content"].strip()
    if message["role"] != "tool" or not re.fullmatch(r"(?s)<tool_response>.*</tool_response>", text):
        return message
    notes.add("a tool result's own <tool_response> tags are left to the chat template")
    return message | {
        "content": text.removeprefix("<tool_response>").removesuffix("</tool_response>").strip("\n")
    }


# --- Tool lists, calls and results, in their current, legacy and stringified spellings.

SCHEMA_KEYS = ("input_schema", "parameters_json_schema", "args_schema", "schema")


def normalise_tools(value: Any) -> Tools:
    tools = []
    for item in _declared(_as_list(value, "The tools are not valid JSON. Mend them.")):
        function = _function(item, "A tool has no name. Write it as {type: function, function: {name, ...}}.")
        if function.get("parameters") is None:
            function = _with_parameters(function)
        if isinstance(function.get("parameters"), str):
            cause = "A tool's parameters are not valid JSON. Mend them."
            function = {**function, "parameters": parse_json(function["parameters"] or "{}", cause)}
        function = {key: value for key, value in function.items() if key not in ("type", "cache_control")}
        tools.append({"type": "function", "function": _without_nulls(function)})
    return tools


def _declared(items: list[Any]) -> list[Any]:
    """Without the wrappers of Gemini and Bedrock."""
    functions = []
    for item in items:
        wrapper = filled(item)
        if "function_declarations" in wrapper:
            functions += declared_functions(wrapper.pop("function_declarations"))
            functions += [wrapper] if wrapper else []
        elif wrapper.keys() != {"cache_point"}:
            functions.append(wrapper.get("tool_spec", item))
    return functions


def _with_parameters(function: dict[str, Any]) -> dict[str, Any]:
    """Templates look for the schema under `parameters` alone."""
    renamed = {}
    for key, value in function.items():
        if fold(key) in SCHEMA_KEYS and value is not None and "parameters" not in renamed:
            renamed["parameters"] = (
                value["json"] if filled(value).keys() == {"json"} and "json" in value else value
            )
        elif key != "parameters":
            renamed[key] = value
    return renamed


def split_call_text(text: str) -> tuple[str, str, str]:
    """The reasoning, the words and the calls in the text of a `function_call` message."""
    thoughts = ""
    if text.lstrip().startswith("<think>") and "</think>" in text:
        thoughts, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
    start = re.search(r"<tool_call>|^[ \t]*[\[{]", text, re.MULTILINE)
    position = start.start() if start else 0
    words, calls = text[:position], text[position:].strip()
    if calls.startswith("<tool_call>"):
        calls = calls.removeprefix("<tool_call>").removesuffix("</tool_call>")
        calls = re.sub(r"</tool_call>\s*<tool_call>", "\n", calls)
    return thoughts.strip(), words.strip(), calls


def normalise_calls(
    value: Any, notes: set[str], columns: dict[str, str] | None = None
) -> list[dict[str, Any]]:
    calls = []
    if isinstance(value, str):
        value = unquote_glaive_call(value)
    for item in _as_list(value, "A tool call is not valid JSON. Mend it."):
        function = _function(item, "A tool call has no name. Write it as {function: {name, arguments}}.")
        keys = [key for key in ARGUMENT_KEYS if function.get(key) is not None]
        if not keys and function.keys() - {"name", "id", "type", "index", "arguments"}:
            raise RowError("A tool call has no `arguments`. Put them under that key.", repr(function)[:60])
        for key, mark in (item | function).items():
            if key not in ("id", "type", "function", "name", "arguments"):
                refuse_mask(key, mark, "A call", columns or {})
        arguments = _arguments(function[keys[0]], notes) if keys else {}
        written_id = item.get("id") if item.get("call_id") is None else item["call_id"]
        call_id = "" if written_id in (None, "null") else str(written_id)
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


def order_results(messages: list[Message], notes: set[str]) -> None:
    """Most templates write no ids, so only its place says which call a result answers."""
    places: dict[str, int] = {}  # a call's id: how many calls came before it
    count = 0
    start = 0  # of the results that stand together
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            continue
        results = messages[start:index]
        ordered = sorted(results, key=lambda result: places.get(result["tool_call_id"], count))
        if ordered != results:
            notes.add("tool results are put in the order of their calls")
            messages[start:index] = ordered
        start = index + 1
        for call in message.get("tool_calls", ()):
            places[call["id"]] = count
            count += 1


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

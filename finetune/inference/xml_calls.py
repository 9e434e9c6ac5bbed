"""Qwen3.5's calls: `<function=NAME>` around `<parameter=KEY>` blocks, in which strings have no quotes."""

import json
import re
from contextlib import suppress
from typing import Any

from finetune.data.forms.tools import normalise_tools
from finetune.data.read.json_values import check_depth, object_from_pairs
from finetune.data.types import RowError

XML = "<function="
FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
LISTED_TOOL = re.compile(r'^\{"type": "function".*$', re.MULTILINE)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them


def read_xml_call(block: str, prompt: str) -> dict[str, Any]:
    function = FUNCTION.fullmatch(block.strip())
    if not function or PARAMETER.sub("", function[2]).strip():
        raise RowError("A call is malformed.")
    name, body = function.groups()
    schemas = _schemas_of_parameters(name, prompt)
    pairs = [(key, _value(text, _types_of(schemas.get(key)))) for key, text in PARAMETER.findall(body)]
    return {"name": name, "arguments": object_from_pairs(pairs)}


def _schemas_of_parameters(name: str, prompt: str) -> dict[str, Any]:
    for line in LISTED_TOOL.findall(prompt):
        with suppress(RowError, KeyError, TypeError, ValueError):  # a schema is whatever its author wrote
            function = normalise_tools(line)[0]["function"]
            if function["name"] == name:
                return dict(function["parameters"]["properties"])
    return {}


def _types_of(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    choices = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(choices, list):
        return [kind for choice in choices for kind in _types_of(choice)]
    types = schema.get("type") or []
    return types if isinstance(types, list) else [types]


def _value(text: str, types: list[Any]) -> Any:
    as_json = PYTHON_WORDS.get(text, text)
    if "string" in types or "str" in types:
        return None if as_json == "null" and "null" in types else text
    try:
        value = json.loads(as_json)
    except (ValueError, RecursionError):
        return text
    check_depth([value])
    if not types and isinstance(value, float) and repr(value) != text:
        return text  # a template would not write a number so: 1.10 may be a version
    return value

"""Gemini's and Vertex AI's form: `contents`, each with `parts`. Keys may be in camel or snake case."""

from typing import Any

from finetune.data.forms.parts import split_off_results
from finetune.data.forms.shapes import filled
from finetune.data.forms.values import NO_MEDIA
from finetune.data.types import RowError


def from_gemini(content: dict[str, Any]) -> list[dict[str, Any]]:
    message = {"role": "user"} | filled(content)  # the role may be left out
    written = message.pop("parts")
    parts = written if isinstance(written, list) else [written]
    return split_off_results(message, [_part(part) for part in parts])


def _part(written: Any) -> Any:
    part = {"text": written} if isinstance(written, str) else filled(written)
    if "inline_data" in part or "file_data" in part:
        raise RowError(NO_MEDIA, "a part with `inlineData` or `fileData`")
    if "function_call" in part:
        return part | {"type": "function_call"}
    if "function_response" in part:
        result = filled(part["function_response"])
        said = {"tool_call_id": result.pop("id", None), "content": result.pop("response", "")}
        return result | said | {"role": "tool"}
    if "text" in part:
        kind = "reasoning" if part.pop("thought", False) else "text"
        return {"type": kind} | part
    return written


def declared_functions(declarations: Any) -> list[Any]:
    functions = declarations if isinstance(declarations, list) else [declarations]
    return [_with_json_types(function) for function in functions]


def _with_json_types(schema: Any) -> Any:
    """Gemini writes a schema's types in capitals."""
    if isinstance(schema, list):
        return [_with_json_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            result[key] = value.lower()
        else:
            result[key] = value if key in ("default", "example") else _with_json_types(value)
    return result

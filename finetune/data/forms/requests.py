"""A row that is laid out as a request to a service: its fields get our names."""

from typing import Any

from finetune.data.forms.shapes import filled
from finetune.data.forms.values import is_blank
from finetune.data.types import RowError
from finetune.field_names import Columns, fold, mapping_note, meaning_of


def with_our_fields(row: dict[str, Any], columns: Columns, notes: set[str]) -> dict[str, Any]:
    mapped = {fold(theirs) for theirs in columns.values()}
    result: dict[str, Any] = {}
    for name, value in row.items():
        meaning = meaning_of(name, columns)
        inner = filled(value)
        found = {name: value}
        if meaning in ("input", "prompt") and isinstance(inner.get("messages"), list):
            # OpenAI's preference form: `input` has the messages and the tools.
            found = {"prompt": inner.pop("messages")} | inner
            if fold(name) in mapped:
                notes.add(mapping_note(meaning, columns[meaning]))
        elif fold(name) == "tool_config" and "tools" in inner:  # Bedrock
            found = inner
        elif fold(name) == "contents" and "contents" not in mapped and _has_parts(value):  # Gemini
            found = {"messages": value}
        for key, item in found.items():
            if is_blank(result.get(key)):
                result[key] = item
            elif not is_blank(item) and item != result[key]:
                raise RowError(f"The row gives its `{key[:40]}` in two places, which differ. Remove one.")
    return result


def _has_parts(contents: Any) -> bool:
    if isinstance(contents, str):  # a table's cell
        return contents.startswith("[") and '"parts"' in contents
    return isinstance(contents, list) and any("parts" in filled(item) for item in contents)

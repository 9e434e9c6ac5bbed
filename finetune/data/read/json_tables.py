"""A whole table in one JSON object, as pandas' `to_json` and other exports write it."""

from collections.abc import Iterator
from typing import Any

from finetune.data.read.json_rows import AS_RECORDS, is_message
from finetune.data.read.json_values import parse_json
from finetune.data.read.records import FileError, Note, Record
from finetune.data.types import RowError
from finetune.field_names import meaning_of

Rows = list[dict[str, Any]]


def unfold_tables(records: Iterator[Record], columns: dict[str, str], is_alone: bool) -> Iterator[Record]:
    """`is_alone`: the file holds one value. Layouts that a row could have too count only then."""
    for record in records:
        yield from _unfold(record, columns, is_alone) or [record]


def _unfold(record: Record, columns: dict[str, str], is_alone: bool) -> list[Record] | None:
    """Its rows, or None for an ordinary row."""
    try:
        table = parse_json(record.value) if isinstance(record.value, str) else None
        if not table or not isinstance(table, dict):
            return None
        rows = _pandas_rows(table, columns, is_alone)
        if rows is None and is_alone:
            rows = _column_lists(table, columns) or _wrapped_rows(table, columns)
    except FileError as error:
        return [Record(record.line, error)]
    except RowError:
        return None  # the row's own reading reports it
    if rows is None:
        return None
    note = Note("starts a table in one JSON object, in which a line is a row's number")
    size = record.size // max(1, len(rows))
    return [Record(record.line, note), *(Record(number, row, size) for number, row in enumerate(rows, 1))]


def _pandas_rows(table: dict[str, Any], columns: dict[str, str], is_alone: bool) -> Rows | None:
    if {"columns", "data"} <= table.keys() <= {"columns", "index", "data"}:  # orient="split"
        try:
            return [dict(zip(map(str, table["columns"]), row, strict=True)) for row in table["data"]]
        except (TypeError, ValueError):
            return None
    numbered = [name for name, value in table.items() if _is_numbered(value)]
    others = {name: value for name, value in table.items() if name not in numbered}
    if numbered and (not others or (is_alone and not _has_known_name(others, columns))):
        labels = dict.fromkeys(label for name in numbered for label in table[name])  # orient="columns"
        return [others | {name: table[name].get(label) for name in numbered} for label in labels]
    parts = list(table.values())
    if not all(part and isinstance(part, dict) for part in parts):
        return None
    may_have_named_rows = is_alone and len(parts) > 1
    are_rows = not _has_known_name(table, columns) and all(_has_known_name(part, columns) for part in parts)
    if _is_numbered(table) or (may_have_named_rows and are_rows):
        return parts  # orient="index"
    is_regular = all(part.keys() == parts[0].keys() for part in parts)
    if may_have_named_rows and is_regular and not is_message(parts[0], columns):
        raise FileError(f"The file looks like a pandas table with named rows. {AS_RECORDS}")
    return None


def _column_lists(table: dict[str, Any], columns: dict[str, str]) -> Rows | None:
    """`{"prompt": [...], "completion": [...]}`, as `to_dict` gives it."""
    if not all(isinstance(column, list) for column in table.values()):
        return None
    asked = [table[name] for name in table if meaning_of(name, columns) in ("prompt", "input", "text")]
    if not any(column and all(isinstance(cell, str) for cell in column) for column in asked):
        return None
    if len({len(column) for column in table.values()}) > 1:
        return None
    return [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]


def _wrapped_rows(table: dict[str, Any], columns: dict[str, str]) -> Rows | None:
    """`{"data": [ROW, ...]}`, beside a schema or a version."""
    lists = [value for value in table.values() if isinstance(value, list)]
    if len(lists) != 1 or not isinstance(table.get("data"), list) or _has_known_name(table, columns):
        return None
    rows = table["data"]
    are_rows = all(isinstance(row, dict) and not is_message(row, columns) for row in rows)
    return rows if rows and are_rows else None


def _has_known_name(row: dict[str, Any], columns: dict[str, str]) -> bool:
    return any(meaning_of(name, columns) for name in row)


def _is_numbered(value: Any) -> bool:
    """Most keys are enough: a row may have been added by name."""
    if not isinstance(value, dict):
        return False
    return sum(key.removeprefix("-").isdigit() for key in value) > len(value) / 2

"""JSON and JSONL files."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from finetune.data.read.records import (
    BLOCK,
    MAX_DEPTH,
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    FileError,
    Note,
    Record,
)
from finetune.data.types import RowError
from finetune.field_names import Columns, fold, meaning_of

INVALID = "The row is not valid JSON. Fix or remove it."
# Joining files leaves byte-order marks in the middle, and Windows' `copy` ends with Ctrl-Z.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
AS_RECORDS = 'Save it with `to_json(path, orient="records", lines=True)`.'
PANDAS_START = re.compile(r'\{\s*("[^"]*"\s*:\s*\{\s*"\d+"\s*:|"\d+"\s*:\s*\{|"columns"\s*:\s*\[)')
_SPEAKERS = {"system", "developer", "user", "human", "prompter", "assistant", "gpt", "model", "bot"}
_PLAIN = json.JSONDecoder()

Rows = list[dict[str, Any]]

# --- Parsing JSON. Unlike `json.loads`, this checks depth and repeated keys, and keeps floats as written.


class Number(float):
    """A float that remembers its source text, so that the answer 1.50 is not trained as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def object_from_pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise RowError("An object has the same key twice. Remove one.", f"`{key}`")
    return result


# pandas writes NaN for a missing value.
_CAREFUL = json.JSONDecoder(
    parse_float=Number,
    parse_constant=lambda c: None if c == "NaN" else float(c),
    object_pairs_hook=object_from_pairs,
)


def _gap_end(text: str, position: int) -> int:
    """The position after any white space, commas and stray marks, where the next value can start."""
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def parse_values(text: str, cause: str) -> list[Any]:
    """The JSON values that stand one after another in `text`."""
    values = []
    position = _gap_end(text, 0)
    try:
        while position < len(text):
            value, end = _CAREFUL.raw_decode(text, position)
            values.append(value)
            position = _gap_end(text, end)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        raise RowError(cause, f"{error}: {text[:60]!r}") from None
    if text.count("{") + text.count("[") > MAX_DEPTH:
        check_depth(values)
    return values


def parse_json(text: str, cause: str = INVALID) -> Any:
    values = parse_values(text, cause)
    if len(values) != 1:
        raise RowError(cause, repr(text[:60]))
    return values[0]


def parse_row(value: Any) -> Any:
    """Turns a Record's value into a row: parses JSON text, checks the depth, or raises a stored error."""
    if isinstance(value, RowError):
        raise value
    if isinstance(value, str):
        return parse_json(value)
    check_depth([value])
    return value


def check_depth(level: list[Any]) -> None:
    for _ in range(MAX_DEPTH + 1):
        nested = [value for value in level if isinstance(value, dict | list)]
        if not nested:
            return
        level = []
        for value in nested:
            level += value.values() if isinstance(value, dict) else value
    raise RowError(TOO_DEEP)


# --- JSON rows, however they are laid out: one on a line, indented one after another, or in an array.


def read_json(stream: TextIO, columns: Columns) -> Iterator[Record]:
    records = _read_values(stream, columns)
    first = list(islice(records, 2))
    is_alone = len(first) == 1  # an object that may be a table or a row is a table only if alone in the file
    may_hold_tables = is_alone or (first and PANDAS_START.match(str(first[0].value)))
    for record in chain(first, records):
        yield from _table_records(record, columns, is_alone) if may_hold_tables else [record]


def _read_values(stream: TextIO, columns: Columns) -> Iterator[Record]:
    cursor = _Cursor(stream)
    in_array = False
    last_was_bad = False
    while first := cursor.skip_gap():
        if first == "[" and not in_array and _opens_array(cursor, columns):
            in_array = True
            cursor.advance(1)
        elif first == "]" and in_array:
            in_array = False
            cursor.advance(1)
        else:
            line = cursor.line
            try:
                _, size = cursor.peek_value()
            except RowError as error:
                if error.cause == TOO_LARGE and PANDAS_START.match(cursor.peek(200)):
                    yield Record(line, FileError(f"The table is too large for one JSON object. {AS_RECORDS}"))
                    return
                if not cursor.at_line_start and (in_array or first == "{"):
                    cause = "The rows after a bad one on the same line cannot be found. Fix that row."
                    yield Record(line, FileError(cause, f"{error.cause} {error.detail}"))
                    return
                yield Record(line, error)
                cursor.skip_row()
                last_was_bad = True
            else:
                yield Record(line, cursor.peek(size), size)
                cursor.advance(size)
                last_was_bad = False
    if in_array and not last_was_bad:
        yield Record(cursor.line, RowError("The file ends before its closing `]`. Check that it is whole."))


def _opens_array(cursor: "_Cursor", columns: Columns) -> bool:
    """Whether the `[` ahead opens an array of rows. A list of messages is one row; `[1, 2]` a bad row."""
    text = cursor.peek(200)
    if re.match(r"\[\s*\{", text):
        try:
            first, _ = cursor.peek_value(text.index("{"))
        except RowError:  # the object is broken, so judge by its first key and value
            first = dict(re.findall(r'^\[\s*\{\s*"(\w+)"\s*:\s*"(\w*)', text))
        return not _looks_like_a_message(first, columns)
    if re.match(r"\[ *(\n|\[|$)", text):
        return True
    if cursor.line > 1 or not re.match(r'\[\s*["\]]', text):
        return False
    return not re.match(r'\[.*"\s*\]\s*\n\[', cursor.peek(BLOCK))  # a list on each line: each is a row


def _looks_like_a_message(item: dict[str, Any], columns: Columns) -> bool:
    """Tells a chat message from a row, which may also have a `role` or a `from` (such as its source)."""
    role_keys = ("role", "from", fold(columns.get("role") or "role"))
    keys = [key for key in item if fold(key) in role_keys]
    own_fields = [key for key in item if fold(key) != fold(columns.get("content", ""))]
    if not keys or any(
        meaning_of(key, columns) in ("messages", "prompt", "completion", "chosen") for key in own_fields
    ):
        return False
    speakers = _SPEAKERS | {fold(columns[ours]) for ours in ("user", "assistant") if ours in columns}
    is_speaker = fold(str(item[keys[0]])) in speakers
    return is_speaker or keys[0] == next(iter(item)) or (fold(keys[0]) != "from" and "content" in item)


class _Cursor:
    """A position in a text stream, with look-ahead. Only a few blocks are held in memory."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.buffer = ""
        self.position = 0
        self.line = 1
        self.indent = 0
        self.at_line_start = True

    def peek(self, size: int) -> str:
        if self.position + size > len(self.buffer):
            more = self.stream.read(max(size, BLOCK))
            if more:
                self.buffer = self.buffer[self.position :] + more
                self.position = 0
        return self.buffer[self.position : self.position + size]

    def advance(self, size: int) -> None:
        self.line += self.buffer.count("\n", self.position, self.position + size)
        self.position += size
        self.at_line_start = False

    def skip_gap(self) -> str:
        """Skips white space and commas, and returns the next character, or "" at the end."""
        while True:
            text = self.peek(256)
            size = _gap_end(text, 0)
            if not size:
                return text[:1]
            _, newline, tail = text[:size].rpartition("\n")
            at_line_start = self.at_line_start or bool(newline)
            if newline:
                self.indent = len(tail)
            elif at_line_start:
                self.indent += len(tail)
            self.advance(size)
            self.at_line_start = at_line_start

    def peek_value(self, start: int = 0) -> tuple[Any, int]:
        """The next JSON value and its end. Reads only as needed, so bad rows cost no more than good ones."""
        size = 8192
        while True:
            text = self.peek(size)
            if text[start] not in '{["':
                raise RowError(INVALID, f"it starts with {text[:40].splitlines()[0]!r}")
            try:
                return _PLAIN.raw_decode(text, start)
            except RecursionError:
                raise RowError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                ran_out = error.pos > size - 16 or error.msg.startswith("Unterminated")
                if len(text) < size or not ran_out:
                    seen = text[max(0, error.pos - 30) : error.pos]
                    raise RowError(INVALID, f"{error.msg.removesuffix(' at')} after {seen!r}") from None
            except ValueError:
                raise RowError(INVALID, "a number has thousands of digits") from None
            if size == MAX_ROW_CHARS:
                raise RowError(TOO_LARGE)
            size = min(4 * size, MAX_ROW_CHARS)

    def skip_row(self) -> None:
        """Skips a bad row: moves to the next line indented no deeper than it, other than a `}` or `]`."""
        next_row = re.compile(rf"\n[ \t]{{0,{self.indent}}}[^\s}}\]]")
        overlap = self.indent + 2
        size = self.indent + 1024
        while True:
            text = self.peek(size)
            found = next_row.search(text)
            if found or len(text) < size:
                break
            self.advance(size - overlap)
            size = max(size, min(4 * size, BLOCK))
        self.advance(found.start() if found else len(text))


# --- A whole table in one JSON object, as pandas' `to_json` and other exports write it.


def _table_records(record: Record, columns: Columns, is_alone: bool) -> list[Record]:
    """A record for each row of the table in `record`, or just `record` if it is an ordinary row."""
    try:
        table = parse_row(record.value)
    except RowError:
        return [record]  # its fault is reported when it is read as a row
    if not table or not isinstance(table, dict):
        return [record]
    rows = _pandas_rows(table, columns, is_alone)
    if rows is None and is_alone:
        rows = _column_lists(table, columns) or _wrapped_rows(table, columns)
    if rows is None:
        return [record]
    note = Note("starts a table in one JSON object, in which a line is a row's number")
    size = record.size // max(1, len(rows))
    return [Record(record.line, note), *(Record(number, row, size) for number, row in enumerate(rows, 1))]


def _pandas_rows(table: dict[str, Any], columns: Columns, is_alone: bool) -> Rows | None:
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
    if may_have_named_rows and is_regular and not _looks_like_a_message(parts[0], columns):
        raise FileError(f"The file looks like a pandas table with named rows. {AS_RECORDS}")
    return None


def _column_lists(table: dict[str, Any], columns: Columns) -> Rows | None:
    """The rows of a table stored as `{"prompt": [...], "completion": [...]}`, as `to_dict` gives it."""
    asked = [table[name] for name in table if meaning_of(name, columns) in ("prompt", "input", "text")]
    rows = rows_of_columns(table)
    return rows if rows and any(all(isinstance(cell, str) for cell in column) for column in asked) else None


def rows_of_columns(table: dict[str, Any]) -> Rows | None:
    """Turns a dict of columns into a list of rows. None unless all values are lists of one length."""
    lists = table.values()
    if not all(isinstance(column, list) for column in lists) or len(set(map(len, lists))) != 1:
        return None
    return [dict(zip(table, cells, strict=True)) for cells in zip(*lists, strict=True)]


def _wrapped_rows(table: dict[str, Any], columns: Columns) -> Rows | None:
    """The rows of `{"data": [ROW, ...]}`, which may also hold a schema or a version."""
    lists = [value for value in table.values() if isinstance(value, list)]
    if len(lists) != 1 or not isinstance(table.get("data"), list) or _has_known_name(table, columns):
        return None
    rows = table["data"]
    are_rows = all(isinstance(row, dict) and not _looks_like_a_message(row, columns) for row in rows)
    return rows if rows and are_rows else None


def _has_known_name(row: dict[str, Any], columns: Columns) -> bool:
    return any(meaning_of(name, columns) for name in row)


def _is_numbered(value: Any) -> bool:
    """Whether `value` is a dict keyed mostly by row numbers. A few rows may have been added by name."""
    return isinstance(value, dict) and sum(key.removeprefix("-").isdigit() for key in value) > len(value) / 2

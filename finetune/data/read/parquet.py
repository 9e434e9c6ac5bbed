"""Parquet and Arrow files."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

from finetune.data.read.encoding import first_bytes
from finetune.data.read.json_values import parse_json
from finetune.data.read.records import MAX_ROW_CHARS, TOO_LARGE, FileError, Record
from finetune.data.types import RowError
from finetune.errors import import_extra

BATCH_ROWS = 64


def read_parquet(file: IO[bytes]) -> Iterator[Record]:
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from _records(table.iter_batches(batch_size=BATCH_ROWS, use_threads=False))
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise FileError("The Parquet file is damaged. Copy or write it again.", str(error)) from error


def read_arrow(file: IO[bytes]) -> Iterator[Record]:
    """`save_to_disk` writes Arrow's stream format, and `to_feather` its file format."""
    arrow = import_extra("pyarrow", "parquet", "Reading Arrow")
    try:
        if first_bytes(file).startswith(b"ARROW1"):
            reader = arrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(file)
        yield from _records(_checked_slices(batches))
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise FileError("The Arrow file is damaged. Copy or write it again.", str(error)) from error


def _checked_slices(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones
        for start in range(0, len(batch), BATCH_ROWS):
            yield batch.slice(start, BATCH_ROWS)


def _records(batches: Iterable[Any]) -> Iterator[Record]:
    number = 0
    for batch in batches:
        json_types = {field.name: field.type for field in batch.schema if "arrow.json" in str(field.type)}
        for row in batch.to_pylist():
            number += 1
            size = len(str(row))
            try:
                if size > MAX_ROW_CHARS:
                    raise RowError(TOO_LARGE)
                row = without_padding(row)
                for name in json_types.keys() & row.keys():
                    row[name] = _with_json_parsed(row[name], json_types[name])
            except RowError as error:
                row = error
            yield Record(number, row, size)


def without_padding(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls, and a map as a list of pairs."""
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return {str(key): without_padding(item) for key, item in value}
    return [without_padding(item) for item in value] if isinstance(value, list) else value


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """`datasets` stores objects whose keys vary, such as messages, as text of the type `arrow.json`."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return parse_json(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    if isinstance(value, dict) and str(kind).startswith("struct"):
        return {key: _with_json_parsed(item, kind[key].type) for key, item in value.items()}
    return value

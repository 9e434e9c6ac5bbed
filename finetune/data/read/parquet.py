"""Parquet files."""

from collections.abc import Iterator
from typing import IO, Any

from finetune.data.read.records import MAX_ROW_CHARS, TOO_LARGE, FileError, Record
from finetune.data.types import RowError
from finetune.errors import import_extra


def read_parquet(file: IO[bytes]) -> Iterator[Record]:
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    number = 0
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for batch in table.iter_batches(batch_size=64, use_threads=False):
            for row in batch.to_pylist():
                number += 1
                size = len(str(row))
                value = RowError(TOO_LARGE) if size > MAX_ROW_CHARS else _without_padding(row)
                yield Record(number, value, size)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise FileError("The Parquet file is damaged. Copy or write it again.", str(error)) from error


def _without_padding(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls, and a map as a list of pairs."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return {str(key): _without_padding(item) for key, item in value}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value

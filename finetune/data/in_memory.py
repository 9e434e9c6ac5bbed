"""Writes in-memory rows (lists, DataFrames, Datasets) as JSONL, without importing a dataframe library."""

import hashlib
import json
import logging
import re
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from finetune.data.forms.values import is_blank
from finetune.data.image_files import InlineImage
from finetune.data.read.records import TOO_DEEP
from finetune.data.read.tables import without_padding
from finetune.data.tokenize.shared import strings_in
from finetune.errors import UserError
from finetune.field_names import FIELDS
from finetune.files import write_atomically
from finetune.vision.pictures import as_bytes

logger = logging.getLogger(__name__)

SPELT_BY_STR = (date, time, timedelta, Decimal, uuid.UUID, Path)


class Rows:
    """In-memory rows, called `name` in errors. Of a DatasetDict, training takes `train`, eval the other."""

    def __init__(self, table: Any, name: str, is_for_training: bool = False) -> None:
        self.name = name
        if isinstance(table, Mapping) and table and all(map(_is_dataset, table.values())):
            table = _one_split(table, name, is_for_training)
        self.index = list(table.index) if hasattr(table, "iloc") else None
        self.values: list[Any] = []
        for row in _rows_of(table, name):
            try:
                self.values.append(plain(row))
            except (UserError, RecursionError) as error:
                problem = error if isinstance(error, UserError) else TOO_DEEP
                raise UserError(f"{self.place(len(self.values) + 1)}: {problem}") from None

    def label(self, line: int) -> Any:
        """The user's index for the row on this line of the file: a DataFrame's label, or a position."""
        return line - 1 if self.index is None else self.index[line - 1]

    def place(self, line: int) -> str:
        how = "" if self.index is None else ".loc"
        return f"{self.name}{how}[{self.label(line)!r}]"

    @contextmanager
    def in_file(self, folder: Path) -> Iterator[Path]:
        """Writes the rows to a file named by their hash. Errors in the block are reworded to name the row."""
        if not self.values:
            raise UserError(f"`{self.name}` has no rows")
        text = "".join(self._line(number, row) for number, row in enumerate(self.values, 1))
        content = text.encode(errors="backslashreplace")  # the reader later refuses a lone surrogate
        path = folder / f"{self.name}-{hashlib.sha256(content).hexdigest()[:12]}.jsonl"
        if not (path.is_file() and path.read_bytes() == content):
            write_atomically(path, content, is_shared=True)
        for image in strings_in(self.values):
            if isinstance(image, InlineImage) and not (folder / image).is_file():
                (folder / image).parent.mkdir(exist_ok=True)
                write_atomically(folder / image, image.content, is_shared=True)
        try:
            yield path
        except UserError as error:
            file = rf"(?:{re.escape(str(folder))}/|\S*){re.escape(path.name)}"
            message = re.sub(rf"{file}, line (\d+)", lambda found: self.place(int(found[1])), str(error))
            raise UserError(re.sub(file, f"`{self.name}`", message)) from None

    def _line(self, number: int, row: Any) -> str:
        if isinstance(row, str):
            raise UserError(
                f'{self.place(number)} is a string. Write plain text as {{"text": ...}}, '
                "and several files as one string, with commas between them"
            )
        if isinstance(row, dict) and all(map(is_blank, row.values())):
            return "\n"  # the reader skips a blank line, and later rows keep their line numbers
        return json.dumps(row, ensure_ascii=False) + "\n"


def _is_dataset(table: Any) -> bool:
    return hasattr(type(table), "features")  # ask the class, as a DataFrame may have a `features` column


def _one_split(splits: Mapping[str, Any], name: str, is_for_training: bool) -> Any:
    fitting = [split for split in splits if (split == "train") == is_for_training or len(splits) == 1]
    if len(fitting) != 1:
        raise UserError(f"`{name}` has the splits {', '.join(splits)}. Give one of them")
    logger.info(f"`{name}` is the split `{fitting[0]}`")
    return splits[fitting[0]]


def _rows_of(table: Any, name: str) -> Iterable[Any]:
    if hasattr(table, "iloc") and table.ndim == 2:  # pandas: read by column, as rows would mix up dtypes
        columns = [_without_point_zero(table.iloc[:, place].array) for place in range(table.shape[1])]
        return _zipped(list(table.columns), columns, name)
    if _is_dataset(table):
        for column, feature in dict(table.features or {}).items():
            if type(feature).__name__ == "Image":  # a file's own bytes are far fewer than its pixels as a PNG
                table = table.cast_column(column, type(feature)(decode=False))
        return (_dataset_row(row, table.features or {}) for row in table)
    if hasattr(table, "to_dicts"):  # Polars
        return table.to_dicts()
    if hasattr(table, "to_pylist"):  # Arrow
        return table.to_pylist()
    if isinstance(table, Mapping) and all(map(is_listing, table.values())):
        return _zipped(list(table), [list(column) for column in table.values()], name)
    if not is_listing(table):
        kind = type(table).__name__
        raise UserError(f"`{name}` must be a path, a list of rows, a DataFrame or a Dataset, not this {kind}")
    return table


def _without_point_zero(column: Iterable[Any]) -> list[Any]:
    """Makes whole floats ints: one missing cell turns a pandas column to floats, and the label 3 to 3.0."""
    is_whole = (isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 for cell in column)
    return [int(cell) if whole else cell for cell, whole in zip(column, is_whole, strict=True)]


def is_listing(value: Any) -> bool:
    """Whether `value` is list-like. A set is not, as its order changes from one process to the next."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | set | frozenset)


def _zipped(names: list[Any], columns: list[Any], name: str) -> Iterator[dict[Any, Any]]:
    for column, count in Counter(map(str, names)).items():
        if count > 1:
            raise UserError(f"Two columns of `{name}` are called `{column}`. Rename or drop one")
    if len({len(column) for column in columns}) > 1:
        raise UserError(f"The columns of `{name}` differ in length")
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _dataset_row(row: dict[str, Any], features: Mapping[str, Any]) -> dict[str, Any]:
    return {column: _with_label_names(cell, features.get(column)) for column, cell in row.items()}


def _with_label_names(cell: Any, feature: Any) -> Any:
    """Turns ClassLabel numbers into names (-1 into None), and drops the nulls that Arrow adds to objects."""
    if cell is None:
        return None
    if hasattr(feature, "int2str") and not isinstance(cell, str):
        return feature.int2str(int(cell)) if cell >= 0 else None
    if hasattr(feature, "feature") and is_listing(cell):
        return [_with_label_names(item, feature.feature) for item in cell]
    if isinstance(feature, dict) and isinstance(cell, dict):
        return {key: item for key, item in _dataset_row(cell, feature).items() if item is not None}
    return cell


def _inline(content: bytes) -> InlineImage:
    image = InlineImage(f"images/{hashlib.sha256(content).hexdigest()[:32]}.png")
    image.content = content
    return image


def plain(value: Any, key: str = "") -> Any:
    """The value in JSON's own types. `key` names it in an error."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Enum):
        return plain(value.value, key)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return plain(value.astype(f"{value.dtype.kind}8[us]").item(), key)
    if isinstance(value, float | np.floating):
        return None if np.isnan(value) else float(str(value))  # via str, or float32's 0.1 is 0.10000000149
    if isinstance(value, str):
        return value if isinstance(value, InlineImage) else str(value)
    if hasattr(type(value), "getexif") or (isinstance(value, bytes) and key in ("bytes", *FIELDS["images"])):
        return _inline(value if isinstance(value, bytes) else as_bytes(value))
    if isinstance(value, int):
        return value
    if isinstance(value, Mapping):
        return {str(name): plain(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, key) for item in value]
    if isinstance(value, np.ndarray) and value.ndim:  # pandas turns Arrow's list cells into arrays
        return without_padding([plain(item, key) for item in value])
    if hasattr(value, "iloc") and value.ndim == 1:  # a pandas Series: one row of a DataFrame
        return plain(value.to_dict(), key)
    if hasattr(value, "tolist"):  # NumPy's scalars, and tensors
        return plain(value.tolist(), key)
    if isinstance(value, datetime) and value.time() == time() and not value.tzinfo:
        return str(value.date())  # pandas stores dates as midnight timestamps
    if isinstance(value, SPELT_BY_STR) or type(value).__name__ in ("Period", "Interval"):
        return str(value)
    what = f"`{key}`" if key else "It"
    raise UserError(f"{what} holds a value of the type {type(value).__name__}. Make it a string, or drop it")

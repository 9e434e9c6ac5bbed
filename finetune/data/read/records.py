"""What the readers share: their limits, the records that they hand on, and a file's suffix and text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

from finetune.data.types import RowError

BLOCK = 1 << 20  # how much of a file is read at a time
MAX_ROW_CHARS = 8_000_000
MAX_DEPTH = 64
MAX_MESSAGES = 2_000

TOO_LARGE = f"The row has more than {MAX_ROW_CHARS:,} characters. Split it."
TOO_DEEP = f"The row is nested more than {MAX_DEPTH} levels deep. Flatten it."


class FileError(RowError):
    """A fault after which rows cannot be told apart, so `on_error: skip` does not pass over it."""


class NoHeader(FileError):
    """A table with no known column name. `first_name` is the first cell of the row that may be its header."""

    first_name = ""


class AmbiguousRow(RowError):
    """A row whose fields do not say what to train, until `data.columns` names them."""


class Rejected(RowError):
    """A row that its author marked as a bad answer. Leaving it out is no error."""


class Note(NamedTuple):
    """Something about the file that the user should know."""

    text: str
    detail: str = ""  # shown with the first such note

    def at(self, path: Path, line: int) -> str:
        quote = f' "{self.detail}"' if self.detail else ""
        return f"{path}, line {line} {self.text}{quote}"


class Record(NamedTuple):
    line: int  # from 1; in Parquet, the row's number
    value: str | dict[str, Any] | RowError | Note  # a str is JSON, which is left for a worker to parse
    size: int = 0  # roughly, in characters


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def as_text_stream(file: IO[bytes], encoding: str) -> Iterator[TextIO]:
    file.seek(0)
    # A byte that cannot be decoded becomes a lone surrogate, for which only its own row is refused.
    stream = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    try:
        yield stream
    finally:
        if not file.closed:
            stream.detach()  # the caller closes the file

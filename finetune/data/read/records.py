"""What the readers hand on, and their limits."""

from typing import Any, NamedTuple

from finetune.data.types import RowError

MAX_ROW_CHARS = 8_000_000
MAX_DEPTH = 64
MAX_MESSAGES = 2_000

TOO_LARGE = f"The row has more than {MAX_ROW_CHARS:,} characters. Split it."
TOO_DEEP = f"The row is nested more than {MAX_DEPTH} levels deep. Flatten it."


class FileError(RowError):
    """A fault after which rows cannot be told apart, so `on_error: skip` does not pass over it."""


class Rejected(RowError):
    """A row that its author marked as a bad answer. Leaving it out is no error."""


class Note(NamedTuple):
    """Something about the file that the user should know."""

    text: str


class Record(NamedTuple):
    line: int  # from 1; in Parquet, the row's number
    value: str | dict[str, Any] | RowError | Note  # a str is JSON, which is left for a worker to parse
    size: int = 0  # roughly, in characters

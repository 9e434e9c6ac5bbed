"""A small workbook can unpack to a huge one. These limits are checked before the memory is spent."""

import io
import re
from typing import IO, Any
from zipfile import ZipFile

from finetune.data.read.records import BLOCK, MAX_ROW_CHARS, FileError

MAX_ROWS = 1 << 20  # a spreadsheet's own limit
MAX_ROW_SIZE = 2 * MAX_ROW_CHARS  # a row between the two is read, and can be skipped as a bad row
_ROW_START = re.compile(rb"<(?:\w+:)?(?:row|table-row|si)\b")  # `si` is one of Excel's shared strings


def require_row_number(number: int) -> None:
    if number > MAX_ROWS:
        raise FileError(f"The sheet has more than {MAX_ROWS:,} rows. Save it as CSV.")


def require_row_size(size: int) -> None:
    if size > MAX_ROW_SIZE:
        raise FileError(
            f"A row or another part of the workbook is too large: over {MAX_ROW_SIZE:,} characters."
        )


class BoundedArchive(ZipFile):
    """An XML parser holds a whole row before it hands any of it on, so the size is checked as it reads."""

    def open(self, *args: Any, **kwargs: Any) -> IO[bytes]:
        return io.BufferedReader(_BoundedPart(super().open(*args, **kwargs)))


class _BoundedPart(io.RawIOBase):
    def __init__(self, part: IO[bytes]) -> None:
        self.part = part
        self.row_size = 0  # to within a block

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self.part.read(min(len(buffer), BLOCK))
        self.row_size = 0 if _ROW_START.search(block) else self.row_size + len(block)
        require_row_size(self.row_size)
        buffer[: len(block)] = block
        return len(block)

"""From a file to its rows. The usual file, of UTF-8 with an object on each line, is read here."""

import codecs
import json
from collections.abc import Iterator
from typing import IO, TextIO

from finetune.data.read.records import BLOCK, MAX_ROW_CHARS, Record, as_text_stream

_DECODER = json.JSONDecoder()


def read_records(file: IO[bytes], suffix: str, columns: dict[str, str], setting: str) -> Iterator[Record]:
    """Faults are yielded, not raised, so that one run reports them all."""
    if file.read(2) == b'{"' and _rest_is_utf8(file):
        with as_text_stream(file, "utf-8") as stream:
            yield from _read_lines(stream)
    else:
        from finetune.data.read.any_file import read_any_file

        yield from read_any_file(file, suffix, columns, setting)


def _rest_is_utf8(file: IO[bytes]) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while block := file.read(BLOCK):
            decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def _read_lines(stream: TextIO) -> Iterator[Record]:
    """At the first line that is not just one object, the reader of any layout takes over."""
    number = 1
    while line := stream.readline(MAX_ROW_CHARS):
        row = line.removesuffix("\n")
        if len(line) == MAX_ROW_CHARS or not _is_one_object(row):
            from finetune.data.read.json_rows import read_json

            yield from read_json(stream, line, number)
            return
        yield Record(number, row, len(row))
        number += 1


def _is_one_object(text: str) -> bool:
    try:
        value, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and end == len(text)

"""Finds out what a file is, and hands it to its reader. The content decides; the name only breaks ties."""

import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, TextIO, cast

from finetune.data.read.encoding import ADVICE, encoding_note, find_encoding, first_bytes
from finetune.data.read.json_rows import PANDAS_START, read_json
from finetune.data.read.records import FileError, Note, Record, as_text_stream

HEAD_CHARS = 65_536
UNREADABLE = {
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
}
NOT_DATA = "The file is not JSON, CSV, TSV, text, Parquet, Arrow or a workbook. Save it as one of those."
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ARROW_STARTS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")
_JSON_START = re.compile(r"""\s*(\[\s*)*(\{\s*["'}]|\[\s*\]\s*$|\[\s*"[^\n]*"\s*[,\]])""")


def read_records(
    file: IO[bytes], suffix: str, columns: dict[str, str], setting: str, encoding: str = "", sheet: str = ""
) -> Iterator[Record]:
    """Faults are yielded, so that one run reports them all. One that ends the reading comes last."""
    line = 1
    try:
        for record in _read(file, suffix, columns, setting, encoding, sheet):
            line = record.line
            yield record
    except FileError as error:
        yield Record(line, error)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        yield Record(line, FileError("The gzip file is damaged or cut short. Copy it again.", str(error)))
    except UnicodeError as error:
        yield Record(line, FileError(f"The file cannot be decoded. {ADVICE}", str(error)))


def _read(
    file: IO[bytes], suffix: str, columns: dict[str, str], setting: str, given_encoding: str, sheet: str
) -> Iterator[Record]:
    if first_bytes(file).startswith(b"\x1f\x8b"):
        file = cast(IO[bytes], gzip.GzipFile(fileobj=file))
    start = first_bytes(file)
    if start.startswith(_WORKBOOK_STARTS):
        from finetune.data.read.sheets.workbook import read_workbook

        yield from read_workbook(file, columns, sheet)
        return
    if sheet:
        yield Record(1, Note("starts a file that is no workbook, so `data.sheet` has no effect on it"))
    if start.startswith(b"PAR1\x15"):
        from finetune.data.read.parquet import read_parquet

        yield from read_parquet(file)
        return
    if start.startswith(_ARROW_STARTS):
        from finetune.data.read.parquet import read_arrow

        yield from read_arrow(file)
        return
    for magic, what in UNREADABLE.items():
        if start.startswith(magic):
            raise FileError(NOT_DATA, f"it is {what}")
    encoding = find_encoding(file, given_encoding)
    note = encoding_note(file, encoding, given_encoding)
    if note:
        yield note
    with as_text_stream(file, encoding) as stream:
        head = stream.read(HEAD_CHARS)
        stream.seek(0)
        yield from _read_text(stream, head, suffix, columns, setting)


def _read_text(
    stream: TextIO, head: str, suffix: str, columns: dict[str, str], setting: str
) -> Iterator[Record]:
    lines = [line for line in head.split("\n") if line.strip()][:20]
    json_lines = sum(line.lstrip().startswith('{"') for line in lines)
    if not lines and len(head) < HEAD_CHARS:
        return iter([Record(1, Note("starts an empty file"))])
    if _JSON_START.match(head) or json_lines > len(lines) / 2:
        return _read_json(stream, columns)
    if len(re.findall(r"[\x00-\x08]", head)) > 2 + len(head) / 100:
        raise FileError(NOT_DATA, "it is binary")
    from finetune.data.read.documents import read_documents
    from finetune.data.read.table_rows import find_header, is_surely_a_table, no_header, read_delimited

    header = find_header(head, columns)
    if header and (suffix in (".csv", ".tsv") or is_surely_a_table(header, columns, setting)):
        return read_delimited(stream, header)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _read_json(stream, columns)
    if suffix in (".csv", ".tsv") or setting == "instruct_data":
        raise no_header(head)
    return read_documents(stream)


def _read_json(stream: TextIO, columns: dict[str, str]) -> Iterator[Record]:
    records = read_json(stream, columns)
    first = list(islice(records, 2))
    is_alone = len(first) == 1
    if is_alone or (first and PANDAS_START.match(str(first[0].value))):
        from finetune.data.read.json_tables import unfold_tables

        return unfold_tables(chain(first, records), columns, is_alone)
    return chain(first, records)

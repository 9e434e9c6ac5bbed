"""Finds out what a file is, and hands it to its reader. The content decides; the name only breaks ties."""

import gzip
import re
import zlib
from collections.abc import Iterator
from typing import IO, TextIO, cast

from finetune.data.read.encoding import find_encoding, first_bytes
from finetune.data.read.json_rows import read_json
from finetune.data.read.records import FileError, Note, Record, as_text_stream

HEAD_CHARS = 65_536
UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
}
NOT_DATA = "The file is not JSON, CSV, TSV, text or Parquet, plain or gzipped. Save it as one of those."
_JSON_START = re.compile(r"""\s*(\[\s*)*(\{\s*["'}]|\[\s*\]\s*$|\[\s*"[^\n]*"\s*[,\]])""")


def read_records(file: IO[bytes], suffix: str, columns: dict[str, str], setting: str) -> Iterator[Record]:
    """Faults are yielded, so that one run reports them all. One that ends the reading comes last."""
    line = 1
    try:
        for record in _read(file, suffix, columns, setting):
            line = record.line
            yield record
    except FileError as error:
        yield Record(line, error)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        yield Record(line, FileError("The gzip file is damaged or cut short. Copy it again.", str(error)))
    except UnicodeError as error:
        yield Record(line, FileError("The file's encoding is damaged. Save it as UTF-8.", str(error)))


def _read(file: IO[bytes], suffix: str, columns: dict[str, str], setting: str) -> Iterator[Record]:
    if first_bytes(file).startswith(b"\x1f\x8b"):
        file = cast(IO[bytes], gzip.GzipFile(fileobj=file))
    start = first_bytes(file)
    if start.startswith(b"PAR1\x15"):
        from finetune.data.read.parquet import read_parquet

        yield from read_parquet(file)
        return
    for magic, what in UNREADABLE.items():
        if start.startswith(magic):
            raise FileError(NOT_DATA, f"it is {what}")
    encoding = find_encoding(file)
    if encoding == "cp1252":
        yield Record(1, Note("starts a file that is not UTF-8, and is read as Windows-1252 (Western)"))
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
        return read_json(stream)
    if len(re.findall(r"[\x00-\x08]", head)) > 2 + len(head) / 100:
        raise FileError(NOT_DATA, "it is binary")
    from finetune.data.read.documents import read_documents
    from finetune.data.read.table_rows import find_header, is_surely_a_table, read_delimited

    header = find_header(head, columns)
    if header and (suffix in (".csv", ".tsv") or is_surely_a_table(header, columns, setting)):
        return read_delimited(stream, header)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(stream)
    if suffix in (".csv", ".tsv") or setting == "instruct_data":
        raise FileError(
            "The file has no header with known column names. Add one, such as `prompt,completion`, or name "
            "yours in `data.columns`, as in `{prompt: NAME, completion: NAME}`. "
            "Plain text goes in a .txt file under `data.data`.",
            f"it starts with {head.strip()[:80]!r}",
        )
    return read_documents(stream)

"""Finds out how a file's text is encoded."""

import codecs
import re
from typing import IO

from finetune.data.read.records import BLOCK, Note, Record, as_text_stream

UTF8 = "utf-8-sig"  # with or without a byte-order mark
WESTERN = "cp1252"
SAMPLE_BYTES = 4096
MAX_MESS = 2.0  # charset-normalizer's default of 0.2 turns ordinary Finnish and Portuguese away
ADVICE = (
    "Save the file as UTF-8, or set `data.encoding`, as in cp1250 (Central European), cp1251 (Cyrillic), "
    "cp1254 (Turkish), cp932 (Japanese) or gbk (Chinese)."
)
_MARKS = {
    codecs.BOM_UTF8: UTF8,
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def first_bytes(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(32)
    file.seek(0)
    return start


def find_encoding(file: IO[bytes], given: str = "") -> str:
    """`given` is `data.encoding`. It holds for all of a run's files, so those in Unicode keep their own."""
    start = first_bytes(file)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if given:
        return UTF8 if _is_accented_utf8(file) else given
    if b"\0" in start[:2]:
        return _guess(file.read(SAMPLE_BYTES), ["utf_16_le", "utf_16_be"])
    sample = _sample_of_code_page(file)
    return _guess(sample, [WESTERN]) if sample else UTF8


def _guess(sample: bytes, candidates: list[str]) -> str:
    """Left free, or shown valid UTF-8, the library garbles short files: it takes "Café" for UTF-16."""
    from charset_normalizer import from_bytes

    match = from_bytes(sample, cp_isolation=candidates, threshold=MAX_MESS).best()
    return match.encoding if match else UTF8  # in which the rows that cannot be decoded are refused


def _sample_of_code_page(file: IO[bytes]) -> bytes:
    """Nothing if any of the file is UTF-8, or has whole words beyond ASCII, as no Western text has."""
    sample = b""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    while block := file.read(BLOCK):
        if block.isascii():
            continue
        if not decoder.decode(block).isascii() or re.search(rb"[\x80-\xff]{4}", block):
            return b""
        sample = sample or block
    return sample


def _is_accented_utf8(file: IO[bytes]) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    is_ascii = True
    try:
        while block := file.read(BLOCK):
            is_ascii &= decoder.decode(block).isascii()
    except UnicodeDecodeError:
        return False
    return not is_ascii


def encoding_note(file: IO[bytes], encoding: str, given: str) -> Record | None:
    """Shows a line of a file in a code page, since only a reader can tell whether the page is right."""
    if encoding == given:
        text = f"is in a file that is read as {given}:"
    elif encoding == WESTERN:
        text = (
            "is not UTF-8, so its file is read as Windows-1252 (Western). Warning: if the line is garbled "
            "here, set `data.encoding`, as in cp1250 (Central European) or cp1254 (Turkish):"
        )
    elif given:
        return Record(1, Note("starts a file in Unicode, which needs no `data.encoding`"))
    else:
        return None
    with as_text_stream(file, encoding) as stream:
        number = 1
        while line := stream.readline(BLOCK):
            accent = re.search(r"[^\x00-\x7f]", line)
            if accent:
                shown = line[max(0, accent.start() - 40) : accent.end() + 60]
                return Record(number, Note(text, shown.strip()))
            number += line.endswith("\n")
    return None

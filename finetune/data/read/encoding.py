"""Finds out how a file's text is encoded."""

import codecs
import re
from typing import IO

from finetune.data.read.records import BLOCK

UTF8 = "utf-8-sig"  # with or without a byte-order mark
# Other code pages, read as Windows-1252, give runs of accents, or capitals and signs inside words.
_NOT_WESTERN = re.compile(r"[^\x00-\x7f]{4}|[a-z][À-ÖØ-ÞŠŒŽŸ]|[A-Za-z][‚ƒˆ‰˜¡-¬¯-³¶¸-¿][a-z]|\ufffd")


def first_bytes(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(32)
    file.seek(0)
    return start


def find_encoding(file: IO[bytes]) -> str:
    start = first_bytes(file)
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, pattern in (("utf-16-le", rb"([^\0]\0){4}"), ("utf-16-be", rb"(\0[^\0]){4}")):
        if re.match(pattern, start):
            return encoding
    # Windows-1252 is assumed only if nothing in the file is UTF-8 and all of it reads as Western text.
    encoding = UTF8
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    while block := file.read(BLOCK):
        if not block.isascii():
            if not decoder.decode(block).isascii() or _NOT_WESTERN.search(block.decode("cp1252", "replace")):
                return UTF8
            encoding = "cp1252"
    return encoding

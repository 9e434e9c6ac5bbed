"""Plain text files."""

from collections.abc import Iterator
from typing import TextIO

from finetune.data.read.records import Note, Record

DOCUMENT_CHARS = 1_000_000


def read_documents(stream: TextIO) -> Iterator[Record]:
    """A file is one document. A very long one is cut, at a paragraph if possible, to bound memory."""
    line = 1
    text = stream.read(DOCUMENT_CHARS + 1)
    while text:
        end = len(text)
        if end > DOCUMENT_CHARS:
            end = _last_break(text)
            note = Note(f"starts a part of a text that is cut every {DOCUMENT_CHARS:,} characters")
            yield Record(line, note)
        if text[:end].strip():
            yield Record(line, {"text": text[:end]}, end)
        line += text.count("\n", 0, end)
        rest = text[end:]
        text = rest + stream.read(DOCUMENT_CHARS + 1 - len(rest))


def _last_break(text: str) -> int:
    """The end of the last paragraph, line or word in the second half of the text."""
    middle = len(text) // 2
    for gap in ("\n\n", "\n", " "):
        end = text.rfind(gap, middle) + len(gap)
        if end > middle:
            return end
    return len(text)

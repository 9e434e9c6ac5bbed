"""A worker's job: from a chunk of records to flat arrays of tokens."""

import hashlib
import json
import re
import unicodedata
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from finetune.data.findings import Kind
from finetune.data.forms.rows import normalise
from finetune.data.read.json_rows import check_depth, parse_json
from finetune.data.read.records import FileError, Note, Record, Rejected
from finetune.data.types import Conversation, RowError, Sample

if TYPE_CHECKING:
    from finetune.data.tokenize.tokenizer import Tokenizer

# `content` hashes what a row says, whatever the tokenizer; `digest` hashes its tokens and masks.
ROW = np.dtype(
    [
        ("file", "<u4"),
        ("line", "<u8"),
        ("samples", "<u4"),
        ("is_text", "?"),
        ("content", "<u8"),
        ("digest", "<u8"),
    ]
)
SAMPLE = np.dtype([("length", "<u4"), ("targets", "<u4")])
ARRAYS = {"rows": ROW, "samples": SAMPLE, "tokens": np.dtype("<i4"), "trained": np.dtype("?")}


class Encoded(NamedTuple):
    arrays: dict[str, bytes]  # by the names in ARRAYS
    events: list[tuple[Kind, str, int, int, str]]  # kind, cause, file, line, detail


@dataclass
class Encoder:
    tokenizer: "Tokenizer"
    columns: dict[str, str]
    setting: str

    def __call__(self, chunk: list[tuple[int, Record]]) -> Encoded:
        rows = []
        samples: list[Sample] = []
        events: list[tuple[Kind, str, int, int, str]] = []
        for file, (line, value, _) in chunk:
            if isinstance(value, Note):
                events.append(("note", value.text, file, line, ""))
                continue
            notes: set[str] = set()
            try:
                row = self._normalise(value, notes)
                said = _content_of(row)
                encoded = self._tokenise(row, notes)
            except RowError as error:
                kind: Kind = "fatal" if isinstance(error, FileError) else "bad"
                kind = "rejected" if isinstance(error, Rejected) else kind
                events.append((kind, error.cause, file, line, error.detail))
                continue
            digest = _hash(b"".join(array.tobytes() for sample in encoded for array in sample))
            rows.append((file, line, len(encoded), isinstance(row, str), _hash(said.encode()), digest))
            _note_invisible(said, notes)
            samples += encoded
            events += [("note", note, file, line, "") for note in sorted(notes)]
        arrays = {
            "rows": np.array(rows, ROW).tobytes(),
            "samples": np.array(
                [(len(s.tokens), np.count_nonzero(s.trained)) for s in samples], SAMPLE
            ).tobytes(),
            "tokens": b"".join(sample.tokens.tobytes() for sample in samples),
            "trained": b"".join(sample.trained.tobytes() for sample in samples),
        }
        return Encoded(arrays, events)

    def _normalise(self, value: str | dict | RowError, notes: set[str]) -> Conversation | str:
        if isinstance(value, RowError):
            raise value
        if isinstance(value, dict):
            check_depth([value])
        return normalise(
            parse_json(value) if isinstance(value, str) else value, self.columns, self.setting, notes
        )

    def _tokenise(self, row: Conversation | str, notes: set[str]) -> list[Sample]:
        if isinstance(row, str):
            samples = [self.tokenizer.encode_text(row, notes)]
        else:
            samples = self.tokenizer.encode_conversation(row, notes)
        if not samples or not all(sample.trained[1:].any() for sample in samples):
            raise RowError("The row gives no token to train on. Fill or remove it.")
        return [
            Sample(np.asarray(tokens, ARRAYS["tokens"]), np.asarray(mask, bool)) for tokens, mask in samples
        ]


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _note_invisible(said: str, notes: set[str]) -> None:
    """Such text looks ordinary, but has other tokens than what a user would type."""
    if re.search(r"\\u00[01]", said) or "\xa0" in said or "\u200b" in said or "\ufffd" in said:
        notes.add("has no-break spaces, or control or replacement characters, which are trained as they are")
    if not unicodedata.is_normalized("NFC", said):
        notes.add("has decomposed accents (not Unicode NFC), which are trained as they are")


def _content_of(row: Conversation | str) -> str:
    """Call ids and weights are left out: rows that differ only in those are duplicates."""
    said: object = row
    if isinstance(row, Conversation):
        keys = ("role", "name", "content", "reasoning_content")
        calls = [call["function"] for message in row.messages for call in message.get("tool_calls", ())]
        said = [[[message.get(key) for key in keys] for message in row.messages], calls, row.tools]
    try:
        return json.dumps(said, ensure_ascii=False, sort_keys=True).encode().decode()
    except TypeError as error:
        raise RowError(
            "A tool or a call holds a value that is not JSON. Make it a string.", str(error)
        ) from None
    except UnicodeEncodeError as error:
        raise RowError(
            "The row has bytes that are not UTF-8, or half of an escaped character. Save the file as UTF-8.",
            f"near {error.object[max(0, error.start - 20) : error.start + 10]!r}",
        ) from None

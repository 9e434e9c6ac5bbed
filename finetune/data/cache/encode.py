"""A worker's job: from a chunk of records to flat arrays of tokens."""

import hashlib
import json
import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from finetune.data.cache.entry import ARRAYS, ROW, SAMPLE
from finetune.data.findings import Kind
from finetune.data.forms.rows import normalise, with_header_advice
from finetune.data.read.encoding import ADVICE
from finetune.data.read.json_values import check_depth, parse_json
from finetune.data.read.records import FileError, NoHeader, Note, Record, Rejected
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, Preference, RowError, Sample
from finetune.field_names import Wording

Chunk = list[tuple[int, Record]]  # each record with the index of its file
Read = Conversation | Preference | str
Event = tuple[Kind, str, int, int, str]  # kind, cause, file, line, detail


class Encoded(NamedTuple):
    arrays: dict[str, bytes]  # by the names in ARRAYS
    events: list[Event]


@dataclass
class Encoder:
    tokenizer: Tokenizer
    columns: dict[str, str]
    setting: str
    wording: Wording = Wording()
    has_pairs: bool = False

    def __call__(self, chunk: Chunk) -> Encoded:
        rows = []
        samples: list[Sample] = []
        events: list[Event] = []
        for file, (line, value, _) in chunk:
            if isinstance(value, Note):
                events.append(("note", value.text, file, line, value.detail))
                continue
            notes: set[str] = set()
            try:
                row, unworded = self._normalise(value, notes)
                said = _content_of(unworded)
                if isinstance(row, Preference):
                    encoded, pair_fields = self._tokenise_pair(row, notes)
                else:
                    encoded, pair_fields = self._tokenise(row, notes), (0, 0)
            except RowError as error:
                events.append((_kind_of(error), error.cause, file, line, error.detail))
                continue
            content = _hash(said.encode())
            digest = _hash(b"".join(tokens.tobytes() + trained.tobytes() for tokens, trained in encoded))
            rows.append((file, line, len(encoded), isinstance(row, str), content, digest, *pair_fields))
            samples += encoded
            _note_invisible(said, notes)
            events += [("note", note, file, line, "") for note in sorted(notes)]
        counts = [(len(sample.tokens), np.count_nonzero(sample.trained)) for sample in samples]
        arrays = {
            "rows": np.array(rows, ROW).tobytes(),
            "samples": np.array(counts, SAMPLE).tobytes(),
            "tokens": b"".join(sample.tokens.tobytes() for sample in samples),
            "trained": b"".join(sample.trained.tobytes() for sample in samples),
        }
        return Encoded(arrays, events)

    def _normalise(self, value: str | dict | RowError, notes: set[str]) -> tuple[Read, Read]:
        """The row as it is trained, and as it is hashed."""
        if isinstance(value, NoHeader) and (self.wording.template or self.wording.answers):
            name = [*self.wording.cells, *self.wording.answers][0]
            raise FileError(f"The file has no column `{name}`. Mend the name, or add a header.", value.detail)
        if isinstance(value, NoHeader) and self.has_pairs:
            from finetune.data.forms.preferences import NO_HEADER

            raise FileError(NO_HEADER, value.detail)
        if isinstance(value, NoHeader) and value.row:
            raise with_header_advice(value, self.columns, self.setting)
        if isinstance(value, RowError):
            raise value
        if isinstance(value, str):
            row = parse_json(value)
        else:
            row = value
            check_depth([row])
        if self.has_pairs:
            from finetune.data.forms.preferences import read_pair

            return read_pair(row, self.columns, notes, self.wording)
        if any(self.wording):
            from finetune.data.forms.wording import read_worded

            return read_worded(row, self.columns, self.setting, notes, self.wording)
        read = normalise(row, self.columns, self.setting, notes)
        return read, read

    def _tokenise_pair(self, row: Preference, notes: set[str]) -> tuple[list[Sample], tuple[int, int]]:
        """The samples of both sides, and the last two fields of ROW."""
        from finetune.data.forms.preferences import IDENTICAL
        from finetune.data.pair import Pair

        pair = Pair(self._tokenise(row.chosen, notes), self._tokenise(row.rejected, notes))
        if pair.is_tied:  # they differ only in what the chat format leaves out
            raise Rejected(IDENTICAL)
        return pair.samples, (len(pair.chosen), pair.size)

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


def _kind_of(error: RowError) -> Kind:
    if isinstance(error, Rejected):
        return "rejected"
    return "fatal" if isinstance(error, FileError) else "bad"


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _note_invisible(said: str, notes: set[str]) -> None:
    """Such text looks ordinary, but has other tokens than what a user would type."""
    if re.search(r"\\u00[01]", said) or "\xa0" in said or "\u200b" in said or "\ufffd" in said:
        notes.add("has no-break spaces, or control or replacement characters, which are trained as they are")
    if not unicodedata.is_normalized("NFC", said):
        notes.add("has decomposed accents (not Unicode NFC), which are trained as they are")


def _content_of(row: Read) -> str:
    """Call ids and weights are left out: rows that differ only in those are duplicates."""
    if isinstance(row, Preference):
        return _content_of(row.chosen) + _content_of(row.rejected)
    said: object = row
    if isinstance(row, Conversation):
        keys = ("role", "name", "content", "reasoning_content")
        calls = [call["function"] for message in row.messages for call in message.get("tool_calls", ())]
        messages = [[message.get(key) for key in keys] for message in row.messages]
        said = [messages, calls, row.tools]
    try:
        return json.dumps(said, ensure_ascii=False, sort_keys=True).encode().decode()  # finds lone surrogates
    except TypeError as error:
        raise RowError(
            "A tool or a call holds a value that is not JSON. Make it a string.", str(error)
        ) from None
    except UnicodeEncodeError as error:
        before = error.object[: error.start].rpartition('"')[2][-30:]  # within the same text
        raise RowError(
            f"The row has bytes that cannot be decoded, or half of an escaped character. {ADVICE}",
            f"after {before!r}" if before else "at the start of a text",
        ) from None

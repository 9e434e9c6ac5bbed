"""A worker's job: from a chunk of records to flat arrays of tokens."""

import hashlib
import json
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from finetune.data.cache.entry import ARRAYS, ROW, SAMPLE
from finetune.data.findings import Kind
from finetune.data.forms.rows import normalise
from finetune.data.forms.text import TEXT_OR_ANSWER
from finetune.data.forms.values import is_blank
from finetune.data.labels import Speller
from finetune.data.read.encoding import ADVICE
from finetune.data.read.json_values import check_depth, parse_json
from finetune.data.read.records import AmbiguousRow, FileError, Note, Record, Rejected
from finetune.data.survey import Survey, count_value
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, Preference, RowError, Sample, is_trained
from finetune.data_args import DATA_VERSION
from finetune.field_names import Wording, fold, is_bookkeeping, unused_note, with_dotted_names

Chunk = list[tuple[int, Record]]  # each record with the index of its file
Read = Conversation | Preference | str
Event = tuple[Kind, str, int, int, str]  # kind, cause, file, line, detail
NAMES_OF_VERSION_2 = {"chosen_messages", "rejected_messages"}  # to `data.version: 1`, they are extra fields


class Encoded(NamedTuple):
    arrays: dict[str, bytes]  # by the names in ARRAYS
    events: list[Event]
    survey: Survey


@dataclass
class Encoder:
    tokenizer: Tokenizer
    columns: dict[str, str]
    setting: str
    wording: Wording = Wording()
    has_pairs: bool = False
    spellings: tuple[str, ...] = ()
    version: int = DATA_VERSION

    @cached_property
    def known_columns(self) -> dict[str, str]:
        return self.wording.known_columns(self.columns)

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.spellings, is_json=bool(self.wording.answers))

    def __call__(self, chunk: Chunk) -> Encoded:
        rows = []
        samples: list[Sample] = []
        events: list[Event] = []
        survey = Survey()
        for file, (line, value, _) in chunk:
            if isinstance(value, Note):
                events.append(("note", value.text, file, line, value.detail))
                continue
            notes: set[str] = set()
            try:
                row, unworded = self._read(self._parse(value), notes, survey)
                said = _content_of(unworded)
                hashes = (_hash(said.encode()), *_openings_of(unworded))
                if isinstance(row, Conversation):
                    self._respell(row, notes, survey)
                if isinstance(row, Preference):
                    encoded, pair_fields = self._tokenise_pair(row, notes)
                else:
                    encoded, pair_fields = self._tokenise(row, notes), (0, 0)
            except RowError as error:
                events.append((_kind_of(error), error.cause, file, line, error.detail))
                continue
            digest = _hash(b"".join(tokens.tobytes() + trained.tobytes() for tokens, trained in encoded))
            rows.append((file, line, len(encoded), isinstance(row, str), *hashes, digest, *pair_fields))
            samples += encoded
            if not isinstance(row, str):
                first = (row.chosen if isinstance(row, Preference) else row).messages[0]
                survey.note_system(first["content"] if first["role"] == "system" else "")
            _note_invisible(said, notes)
            events += [("note", note, file, line, "") for note in sorted(notes)]
        counts = [(len(sample.tokens), np.count_nonzero(sample.trained)) for sample in samples]
        arrays = {
            "rows": np.array(rows, ROW).tobytes(),
            "samples": np.array(counts, SAMPLE).tobytes(),
            "tokens": b"".join(sample.tokens.tobytes() for sample in samples),
            "trained": b"".join(sample.trained.tobytes() for sample in samples),
        }
        return Encoded(arrays, events, survey)

    def _parse(self, value: str | dict | RowError) -> Any:
        if isinstance(value, RowError):
            raise value
        if isinstance(value, str):
            row = parse_json(value)
        else:
            row = value
            check_depth([row])
        if self.version == 1 and isinstance(row, dict):
            unknown = NAMES_OF_VERSION_2 - set(map(fold, self.columns.values()))
            row = {name: cell for name, cell in row.items() if fold(name) not in unknown}
        return with_dotted_names(row, self.known_columns)

    def _read(self, row: Any, notes: set[str], survey: Survey) -> tuple[Read, Read]:
        """As `_normalise`, with the row counted in the survey."""
        fields = row if isinstance(row, dict) else {}
        cells = {name: cell for name, cell in fields.items() if not is_blank(cell)}
        try:
            read, hashed = self._normalise(row, notes)
        except RowError as error:
            is_ambiguous = isinstance(error, AmbiguousRow)
            survey.count_cells(cells, opens_objects=is_ambiguous)
            survey.doubts[error.cause] += is_ambiguous
            raise
        is_ambiguous = isinstance(read, str) and self._may_hold_an_answer(cells, notes)
        survey.doubts[TEXT_OR_ANSWER if is_ambiguous else ""] += 1
        if is_ambiguous or not isinstance(read, str):
            survey.count_cells(cells)
            survey.count_uses(cells, self.known_columns, notes)
        if self.version > 1:
            _refuse_cut_off(cells, notes)
        return read, hashed

    def _may_hold_an_answer(self, fields: dict[str, Any], notes: set[str]) -> bool:
        """For a text among eval data, which may be of either kind."""
        has_more = any(unused_note(name) in notes and not is_bookkeeping(name) for name in fields)
        return has_more and self.setting == "eval_instruct_data" and "text" not in self.columns

    def _respell(self, conversation: Conversation, notes: set[str], survey: Survey) -> None:
        for reply in filter(is_trained, conversation.messages):
            for found in self.speller.places.finditer(reply["content"]):
                count_value(survey.answers, found["key"], found["label"])
            reply["content"] = self.speller.respell(reply["content"], notes)

    def _normalise(self, row: Any, notes: set[str]) -> tuple[Read, Read]:
        """The row as it is trained, and as it is hashed."""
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


def _refuse_cut_off(fields: dict[str, Any], notes: set[str]) -> None:
    """`generate --out` writes `finish` beside each `answer`."""
    for name in fields:
        finish = name.removesuffix("answer") + "finish"
        if name.endswith("answer") and fields.get(finish) == "length" and unused_note(name) not in notes:
            raise RowError(
                f"The answer was cut off (`{finish}` is `length`), and would teach the model to stop there. "
                "Generate it again with a higher --max_tokens."
            )


def _kind_of(error: RowError) -> Kind:
    if isinstance(error, Rejected):
        return "rejected"
    return "fatal" if isinstance(error, FileError) else "bad"


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _openings_of(row: Read) -> tuple[int, list[int]]:
    """ROW's `system` and `openings`, which checkpoints store. A pair counts as its chosen side."""
    if isinstance(row, str):
        return 0, [_hash(row.encode())] * 4
    system = turns = 0
    prompts = []
    for message in (row.chosen if isinstance(row, Preference) else row).messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said = json.dumps([message["role"], message["content"].strip(), calls], sort_keys=True).encode()
        if message["role"] == "assistant":
            prompts.append(turns)
        if message["role"] == "system":
            system = _hash(system.to_bytes(8) + said)
        else:
            turns = _hash(turns.to_bytes(8) + said)
    second = prompts[1] if len(prompts) > 1 else prompts[0]
    return system, [prompts[0], second, prompts[-1], turns]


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

"""The token cache: each source is tokenised once, into flat arrays on disk."""

import hashlib
import json
import logging
import os
import re
import shutil
import unicodedata
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from finetune.args import DATA_VERSION
from finetune.data.findings import Finding, Kind
from finetune.data.forms.preferences import IDENTICAL, read_pair
from finetune.data.forms.prompt_template import read_worded
from finetune.data.forms.rows import TEXT_OR_ANSWER, normalise
from finetune.data.forms.values import is_blank
from finetune.data.read.folders import TEXT_SUFFIXES
from finetune.data.read.json_rows import check_depth, parse_json
from finetune.data.read.records import (
    ADVICE,
    AmbiguousRow,
    FileError,
    NoHeader,
    Note,
    Record,
    Rejected,
    suffix_of,
)
from finetune.data.read.sources import SourceSpec, Stamps, open_input, read_records, stamps_of
from finetune.data.survey import Speller, Survey, count_value
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, Pair, Preference, RowError, Sample, is_trained
from finetune.data.workers import parallel_map
from finetune.errors import UserError
from finetune.field_names import Wording, fold, is_bookkeeping, unused_note, with_dotted_names

logger = logging.getLogger(__name__)

# --- An entry of the token cache: a folder of flat arrays that is memory-mapped, and their index.

FORMAT_VERSION = 4
ROW = np.dtype(
    [
        ("file", "<u4"),
        ("line", "<u8"),
        ("samples", "<u4"),
        ("is_text", "?"),
        ("content", "<u8"),  # a hash of what the row says, whatever the tokenizer
        ("system", "<u8"),  # a hash of its system prompt, or 0
        (
            "openings",
            "<u8",
            4,
        ),  # hashes of its other turns up to the first, second and last reply, and of all
        ("digest", "<u8"),  # a hash of its tokens and masks
        ("chosen_samples", "<u4"),  # of a pair: how many of its samples, which come first, are chosen
        ("pair_size", "<u4"),  # of a pair: its samples' tokens as one tree
    ]
)
SAMPLE = np.dtype([("length", "<u4"), ("targets", "<u4")])
ARRAYS = {"rows": ROW, "samples": SAMPLE, "tokens": np.dtype("<i4"), "trained": np.dtype("?")}


@dataclass
class Tokenised:
    """Every good row of a source at full length: `seq_len` and the eval split are applied on top."""

    rows: np.ndarray
    samples: np.ndarray
    tokens: np.ndarray
    trained: np.ndarray
    findings: list[Finding]
    survey: Survey


def open_entry(entry: Path) -> Tokenised | None:
    """None if the entry is missing or damaged."""
    try:
        index = json.loads((entry / "index.json").read_bytes())
        arrays = {}
        for name, dtype in ARRAYS.items():
            size = (entry / name).stat().st_size
            if size != index["bytes"][name]:
                return None
            arrays[name] = np.asarray(np.memmap(entry / name, dtype, "r")) if size else np.empty(0, dtype)
        findings = [Finding(**finding) for finding in index["findings"]]
        survey = Survey()
        survey.add(index["survey"])
        return Tokenised(**arrays, findings=findings, survey=survey)
    except (FileNotFoundError, ValueError, KeyError):
        return None


# --- An entry's name: a hash of all that decides its content.

_DATA = Path(__file__).parent
_OUTSIDE_DATA = (
    "args.py",
    "field_names.py",
    "files.py",
    "errors.py",
)  # `did_you_mean` words a part of the stored findings


def code_files() -> list[Path]:
    """Their text is part of the key, so a change to how rows become tokens cannot leave stale ones behind."""
    return sorted(_DATA.rglob("*.py")) + [_DATA.parent / name for name in _OUTSIDE_DATA]


def entry_key(spec: SourceSpec, tokenizer_fingerprint: str, columns: dict[str, str]) -> str:
    """Files count by their bytes, since a size and a time can stay the same through an edit."""
    code = b"".join(path.read_bytes() for path in code_files())
    parts = [FORMAT_VERSION, tokenizer_fingerprint, sorted(columns.items()), spec.setting]
    parts += [spec.encoding, spec.sheet, spec.wording, spec.has_pairs, spec.spellings, spec.version]
    for path in spec.files:
        with open_input(path) as file:
            parts += [suffix_of(path), hashlib.file_digest(file, "sha256").hexdigest()]
    return hashlib.sha256(code + json.dumps(parts).encode()).hexdigest()[:32]


# --- A worker's job: from a chunk of records to flat arrays of tokens.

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
            return read_pair(row, self.columns, notes, self.wording)
        if any(self.wording):
            return read_worded(row, self.columns, self.setting, notes, self.wording)
        read = normalise(row, self.columns, self.setting, notes)
        return read, read

    def _tokenise_pair(self, row: Preference, notes: set[str]) -> tuple[list[Sample], tuple[int, int]]:
        """The samples of both sides, and the last two fields of ROW."""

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


# --- Writes an entry of the token cache. It appears whole or not at all.

CHUNK_CHARS = 250_000
INLINE_TASKS = 8  # so few chunks are done before workers could start


def build_once(
    entry: Path, spec: SourceSpec, tokenizer: Tokenizer, columns: dict[str, str], stamps: Stamps
) -> None:
    """Of the ranks and runs that ask together, one builds the entry and the others wait."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry.with_suffix(".lock"))  # the system releases it when its holder dies
    try:
        lock.acquire(timeout=5)
    except Timeout:
        logger.info("Waiting for another process that is tokenising %s", spec.name)
        lock.acquire()
    try:
        if open_entry(entry) is None:
            options = (spec.setting, spec.wording, spec.has_pairs, spec.spellings, spec.version)
            _build(spec, Encoder(tokenizer, columns, *options), entry, stamps)
    finally:
        lock.release()


def _build(spec: SourceSpec, encoder: Encoder, entry: Path, stamps: Stamps) -> None:
    partial = entry.with_suffix(".partial")
    for stale in (entry, partial):  # damaged, or left by a process that was killed
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        _write(spec, encoder, partial, sum(size for size, _ in stamps))
        if stamps_of(spec.files) != stamps:
            raise UserError(f"{spec.name} changed while it was being read. Start again once it is complete.")
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(spec: SourceSpec, encoder: Encoder, folder: Path, total_bytes: int) -> None:
    findings: dict[tuple[str, str], Finding] = {}
    survey = Survey()
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in [*ARRAYS, "index.json"]}
        label = f"Tokenising {Path(spec.name).name}"
        bar = stack.enter_context(tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True, delay=1))
        if not bar.fp.isatty():
            bar.mininterval = 10
        chunks = stack.enter_context(closing(_chunks(spec, spec.wording.known_columns(encoder.columns), bar)))
        encoded = stack.enter_context(closing(_encode_all(encoder, chunks)))
        for arrays, events, of_chunk in encoded:
            survey.add(vars(of_chunk))
            for name, data in arrays.items():
                files[name].write(data)
            for kind, cause, file, line, detail in events:
                findings.setdefault((kind, cause), Finding(kind, cause)).add(file, line, detail)
        index = {
            "version": FORMAT_VERSION,
            "bytes": {name: files[name].tell() for name in ARRAYS},
            "findings": list(findings.values()),
            "survey": survey,
        }
        files["index.json"].write(json.dumps(index, default=vars).encode())
        for output in files.values():
            output.flush()
            os.fsync(output.fileno())


def _encode_all(encoder: Encoder, chunks: Iterator[Chunk]) -> Generator[Encoded]:
    first = list(islice(chunks, INLINE_TASKS + 1))
    if len(first) <= INLINE_TASKS:
        yield from map(encoder, first)
    else:
        yield from parallel_map(encoder, chain(first, chunks))


def _chunks(spec: SourceSpec, columns: dict[str, str], bar: tqdm) -> Generator[Chunk]:
    chunk: Chunk = []
    chunk_chars = 0
    bytes_before = 0
    for index, path in enumerate(spec.files):
        with open_input(path) as file:
            for record in _records(file, suffix_of(path), columns, spec):
                chunk.append((index, record))
                chunk_chars += record.size + 100  # so that tiny and bad rows fill a chunk too
                if chunk_chars >= CHUNK_CHARS:
                    yield chunk
                    chunk = []
                    chunk_chars = 0
                    bar.update(max(0, bytes_before + file.tell() - bar.n))
        bytes_before += path.stat().st_size
    yield chunk
    bar.update(bytes_before - bar.n)


def _records(file: IO[bytes], suffix: str, columns: dict[str, str], spec: SourceSpec) -> Iterator[Record]:
    """The readers find a header by its known names. A table that has none is read under its first row."""
    options = (spec.setting, spec.encoding, spec.sheet)
    for record in read_records(file, suffix, columns, *options):
        if isinstance(record.value, NoHeader) and record.value.first_name and suffix not in TEXT_SUFFIXES:
            file.seek(0)
            yield from read_records(file, suffix, {"completion": record.value.first_name}, *options)
        else:
            yield record


# --- Each source is tokenised once. A run that finds its entry loads none of the code that reads rows.


def load_tokens(
    spec: SourceSpec, tokenizer: Tokenizer, columns: dict[str, str], cache_folder: Path
) -> Tokenised:
    stamps = stamps_of(spec.files)  # taken first, so that an edit while the key is hashed shows too
    entry = cache_folder / "tokens" / entry_key(spec, tokenizer.fingerprint, columns)
    try:
        tokenised = open_entry(entry)
        if tokenised is None:
            build_once(entry, spec, tokenizer, columns, stamps)
            tokenised = open_entry(entry)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {entry.parent}: {error.strerror or error}. "
            "Set `cache_dir` to a writable folder with about twice the data's size free."
        ) from error
    assert tokenised
    return tokenised

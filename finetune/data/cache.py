"""The token cache. Each source is tokenised once, into a folder of flat arrays that are memory-mapped."""

import hashlib
import json
import logging
import re
import shutil
import unicodedata
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from finetune.data.findings import Finding, Kind
from finetune.data.forms.examples import Example
from finetune.data.forms.preferences import IDENTICAL
from finetune.data.read.records import ADVICE, FileError, Note, ReadOptions, Record, Rejected, suffix_of
from finetune.data.read.sources import SourceSpec, Stamps, open_input, read_rows, stamps_of
from finetune.data.survey import Survey
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, Group, RowError, Sample, hash_samples, tree_size
from finetune.data.workers import parallel_map
from finetune.errors import UserError
from finetune.files import sync

logger = logging.getLogger(__name__)

CHUNK_CHARS = 250_000
INLINE_TASKS = 8  # up to this many chunks are tokenised in this process, faster than workers could start
ERROR_KINDS: dict[type, Kind] = {Rejected: "rejected", FileError: "fatal", RowError: "bad"}

ROW = np.dtype(
    [
        ("number", "<u8"),  # the row's index in the cache; 0 on disk, and set by `whole_source`
        ("file", "<u4"),
        ("line", "<u8"),
        ("is_text", "?"),
        ("samples", "<u4"),
        ("longest", "<u4"),  # input tokens in the row's longest sample
        ("group_size", "<u4"),  # input tokens of a preference pair, with shared prefixes counted once; else 0
        # Hashes of the row. Checkpoints store them.
        ("digest", "<u8"),  # of its tokens and masks
        ("content", "<u8"),  # of its text, so independent of the tokenizer
        ("system", "<u8"),  # of its system prompt, or 0
        # Four hashes of the non-system turns: those before the first, second and last reply, and all.
        ("openings", "<u8", 4),
    ]
)
SAMPLE = np.dtype([("length", "<u4"), ("targets", "<u4"), ("answer", "<u4")])
ARRAYS = {"rows": ROW, "samples": SAMPLE, "tokens": np.dtype("<i4"), "trained": np.dtype("?")}

Chunk = list[tuple[int, Record]]  # each record with the index of its file
Event = tuple[Kind, str, int, int, str]  # kind, cause, file, line, detail


def starts_of(counts: np.ndarray) -> np.ndarray:
    """The start offsets of consecutive runs of these lengths, followed by the end of the last."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


@dataclass
class Tokenised:
    """Every good row of a source at full length: `seq_len` and the eval split are applied on top."""

    rows: np.ndarray
    samples: np.ndarray
    tokens: np.ndarray
    trained: np.ndarray
    findings: list[Finding]
    survey: Survey

    @cached_property
    def sample_starts(self) -> np.ndarray:
        return starts_of(self.samples["length"])

    def window(self, start: int, end: int) -> Sample:
        trained = self.trained[start:end].copy()
        trained[0] = False  # nothing predicts a first token; in a split text, the window before trains it
        return Sample(self.tokens[start:end], trained)


def load_tokens(spec: SourceSpec, tokenizer: Tokenizer, options: ReadOptions, cache: Path) -> Tokenised:
    stamps = stamps_of(spec.files)  # taken before hashing, to catch an edit during the hashing too
    entry = cache / "tokens" / _entry_key(spec, tokenizer, options)
    try:
        return _open(entry) or _build_once(entry, spec, Encoder(tokenizer, options), stamps)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {entry.parent}: {error.strerror or error}. "
            "Set `cache_dir` to a writable folder with about twice the data's size free."
        ) from error


def code_files() -> list[Path]:
    """The source files hashed into the cache key, so a change of code or format leaves no stale tokens."""
    data = Path(__file__).parent
    return sorted([*data.rglob("*.py"), *data.parent.glob("*.py")])


def _entry_key(spec: SourceSpec, tokenizer: Tokenizer, options: ReadOptions) -> str:
    """The cache key. It hashes the files' contents, since an edit may leave size and mtime unchanged."""
    code = b"".join(path.read_bytes() for path in code_files())
    parts = [tokenizer.fingerprint, repr(options)]
    for path in spec.files:
        with open_input(path) as file:
            parts += [suffix_of(path), hashlib.file_digest(file, "sha256").hexdigest()]
    return hashlib.sha256(code + json.dumps(parts).encode()).hexdigest()[:32]


def _open(entry: Path) -> Tokenised | None:
    """None if the entry is missing or damaged."""
    try:
        index = json.loads((entry / "index.json").read_bytes())
        arrays = {}
        for name, dtype in ARRAYS.items():
            size = (entry / name).stat().st_size
            if size != index["bytes"][name]:
                return None
            arrays[name] = np.asarray(np.memmap(entry / name, dtype, "r")) if size else np.empty(0, dtype)
        survey = Survey()
        survey.add(index["survey"])
        return Tokenised(**arrays, findings=[Finding(**each) for each in index["findings"]], survey=survey)
    except (FileNotFoundError, ValueError, KeyError):
        return None


# --- Writing an entry


def _build_once(entry: Path, spec: SourceSpec, encoder: "Encoder", stamps: Stamps) -> Tokenised:
    """Builds the cache entry atomically. If several processes ask at once, one builds and the rest wait."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    partial = entry.with_suffix(".partial")
    lock = FileLock(entry.with_suffix(".lock"))  # the OS releases the lock if its holder dies
    try:
        lock.acquire(timeout=5)
    except Timeout:
        logger.info("Waiting for another process that is tokenising %s", spec.name)
        lock.acquire()
    try:
        if not _open(entry):
            for stale in (entry, partial):  # damaged, or left by a process that was killed
                shutil.rmtree(stale, ignore_errors=True)
            partial.mkdir()
            _write(spec, encoder, partial)
            if stamps_of(spec.files) != stamps:
                raise UserError(
                    f"{spec.name} changed while it was being read. Start again once it is complete."
                )
            partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()
    tokenised = _open(entry)
    assert tokenised
    return tokenised


def _write(spec: SourceSpec, encoder: "Encoder", folder: Path) -> None:
    findings: dict[tuple[str, str], Finding] = {}
    survey = Survey()
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in ARRAYS}
        chunks = stack.enter_context(closing(_chunks(spec, encoder.options)))
        first = list(islice(chunks, INLINE_TASKS + 1))
        encoded = (encoder(chunk) for chunk in first)
        if len(first) > INLINE_TASKS:
            encoded = stack.enter_context(closing(parallel_map(encoder, chain(first, chunks))))
        for arrays, events, chunk_survey in encoded:
            survey.add(vars(chunk_survey))
            for name, data in arrays.items():
                files[name].write(data)
            for kind, cause, file, line, detail in events:
                new = Finding(kind, cause, getattr(cause, "code", ""))
                findings.setdefault((kind, cause), new).add(file, line, detail)
        sizes = {name: files[name].tell() for name in ARRAYS}
    index = {"bytes": sizes, "findings": list(findings.values()), "survey": survey}
    (folder / "index.json").write_text(json.dumps(index, default=vars))
    for path in folder.iterdir():
        sync(path)


def _chunks(spec: SourceSpec, options: ReadOptions) -> Generator[Chunk]:
    chunk: Chunk = []
    chars = 0
    starts = starts_of(np.array([path.stat().st_size for path in spec.files])).tolist()
    with tqdm(
        desc=f"Tokenising {Path(spec.name).name}", total=starts[-1], unit="B", unit_scale=True, delay=1
    ) as bar:
        if not bar.fp.isatty():
            bar.mininterval = 10
        for index, path in enumerate(spec.files):
            with open_input(path) as file:
                for record in read_rows(file, suffix_of(path), options):
                    chunk.append((index, record))
                    chars += record.size + 100  # so that tiny and bad rows fill a chunk too
                    if chars >= CHUNK_CHARS:
                        yield chunk
                        chunk, chars = [], 0
                        bar.update(max(0, starts[index] + file.tell() - bar.n))
        yield chunk
        bar.update(starts[-1] - bar.n)


# --- A worker's job: from a chunk of records to flat arrays


@dataclass
class Encoder:
    tokenizer: Tokenizer
    options: ReadOptions

    def __call__(self, chunk: Chunk) -> tuple[dict[str, bytes], list[Event], Survey]:
        """The bytes to append to each of ARRAYS, what happened to the rows, and what their columns hold."""
        rows = []
        samples: list[tuple[int, Sample]] = []  # (index of the answer in its row, sample)
        events: list[Event] = []
        survey = Survey()
        for file, (line, value, _) in chunk:
            if isinstance(value, Note):
                events.append(("note", value.text, file, line, value.detail))
                continue
            notes: set[str] = set()
            try:
                example = survey.read(value, self.options, notes)
                content = "".join(map(_content_of, example.unworded)) or _content_of(example.text)
                hashes = (_hash(content.encode()), *_openings_of(example))
                group = self._tokenise(example, notes)
            except RowError as error:
                kind = next(kind for cls, kind in ERROR_KINDS.items() if isinstance(error, cls))
                events.append((kind, error.cause, file, line, error.detail))
                continue
            own = group.samples
            longest = max(len(sample.tokens) - 1 for sample in own)
            group_size = tree_size(own) if len(group.answers) > 1 else 0
            digest = int.from_bytes(hash_samples(own)[:8])
            rows.append((0, file, line, not example.answers, len(own), longest, group_size, digest, *hashes))
            samples += [(index, sample) for index, answer in enumerate(group.answers) for sample in answer]
            if example.answers:
                survey.note_system(example.system)
            _note_invisible(content, notes)
            events += [("note", note, file, line, "") for note in sorted(notes)]
        counts = [(len(tokens), np.count_nonzero(trained), answer) for answer, (tokens, trained) in samples]
        arrays = {
            "rows": np.array(rows, ROW).tobytes(),
            "samples": np.array(counts, SAMPLE).tobytes(),
            "tokens": b"".join(sample.tokens.tobytes() for _, sample in samples),
            "trained": b"".join(sample.trained.tobytes() for _, sample in samples),
        }
        return arrays, events, survey

    def _tokenise(self, example: Example, notes: set[str]) -> Group:
        answers = [self.tokenizer.encode_conversation(answer, notes) for answer in example.answers]
        group = Group([])
        for samples in answers or [[self.tokenizer.encode_text(example.text, notes)]]:
            if not samples or not all(sample.trained[1:].any() for sample in samples):
                raise RowError("The row gives no token to train on. Fill or remove it.")
            group.answers.append([Sample(np.asarray(tokens, "<i4"), mask) for tokens, mask in samples])
        if group.has_identical_answers:  # the two answers differed only in text that the template drops
            raise Rejected(IDENTICAL)
        return group


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _content_of(row: Conversation | str) -> str:
    """A row as JSON, for hashing. Rows that differ only in tool call ids or weights count as duplicates."""
    content: object = row
    if isinstance(row, Conversation):
        keys = ("role", "name", "content", "reasoning_content")
        calls = [call["function"] for message in row.messages for call in message.get("tool_calls", ())]
        content = [[[message.get(key) for key in keys] for message in row.messages], calls, row.tools]
    try:
        return json.dumps(content, ensure_ascii=False, sort_keys=True).encode().decode()
    except TypeError as error:
        cause = "A tool or a call holds a value that is not JSON. Make it a string."
        raise RowError(cause, str(error)) from None
    except UnicodeEncodeError as error:  # a lone surrogate
        cause = f"The row has bytes that cannot be decoded, or half of an escaped character. {ADVICE}"
        before = error.object[: error.start].rpartition('"')[2][-30:]  # quote only the faulty JSON string
        raise RowError(cause, f"after {before!r}" if before else "at the start of a text") from None


def _openings_of(example: Example) -> tuple[int, list[int]]:
    """The hashes for ROW's `system` and `openings`. A preference pair uses its chosen answer."""
    if not example.answers:
        return 0, [_hash(example.text.encode())] * 4
    system = turns = 0
    prompts = []
    for message in example.unworded[0].messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        turn = json.dumps([message["role"], message["content"].strip(), calls], sort_keys=True).encode()
        if message["role"] == "assistant":
            prompts.append(turns)
        if message["role"] == "system":
            system = _hash(system.to_bytes(8) + turn)
        else:
            turns = _hash(turns.to_bytes(8) + turn)
    second = prompts[1] if len(prompts) > 1 else prompts[0]
    return system, [prompts[0], second, prompts[-1], turns]


def _note_invisible(content: str, notes: set[str]) -> None:
    """Notes characters that look ordinary, but tokenise differently from what a user would type."""
    if re.search(r"\\u00[01]", content) or any(char in content for char in "\xa0\u200b\ufffd"):
        notes.add("has no-break spaces, or control or replacement characters, which are trained as they are")
    if not unicodedata.is_normalized("NFC", content):
        notes.add("has decomposed accents (not Unicode NFC), which are trained as they are")

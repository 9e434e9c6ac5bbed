"""The token cache. Each source is tokenised once, into a folder of flat arrays that are memory-mapped."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, filterfalse, islice
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from finetune.data.encoder import ARRAYS, Chunk, Encoder, hash_of
from finetune.data.findings import Finding
from finetune.data.image_files import state_of
from finetune.data.read.folders import is_image
from finetune.data.read.records import IMAGE_CHARS, ReadOptions, suffix_of, text_of
from finetune.data.read.sources import SourceSpec, Stamps, open_input, read_opened, stamps_of
from finetune.data.survey import Survey
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Sample
from finetune.data.workers import parallel_map
from finetune.errors import UserError
from finetune.files import sync
from finetune.vision.pictures import IMAGE_SUFFIXES, Picture

logger = logging.getLogger(__name__)

CHUNK_CHARS = 250_000
INLINE_TASKS = 8  # up to this many chunks are tokenised in this process, faster than workers could start
NAMES_AN_IMAGE = re.compile("|".join(map(re.escape, IMAGE_SUFFIXES)), re.IGNORECASE)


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
    details: np.ndarray  # bytes: each row's JSON, for a row that has more to keep than its tokens
    images: np.ndarray  # the hashes of each row's images
    findings: list[Finding]
    survey: Survey
    pictures: dict[int, Picture]  # by hash

    @cached_property
    def sample_starts(self) -> np.ndarray:
        return starts_of(self.samples["length"])

    @cached_property
    def detail_starts(self) -> np.ndarray:
        return starts_of(self.rows["details"])

    def details_of(self, row: int) -> bytes:
        return self.details[self.detail_starts[row] : self.detail_starts[row + 1]].tobytes()

    def window(self, start: int, end: int) -> Sample:
        trained = self.trained[start:end].copy()
        trained[0] = False  # nothing predicts a first token; in a split text, the window before trains it
        return Sample(self.tokens[start:end], trained)


def load_tokens(spec: SourceSpec, tokenizer: Tokenizer, options: ReadOptions, cache: Path) -> Tokenised:
    stamps = stamps_of(spec.files)  # taken before hashing, to catch an edit during the hashing too
    entry = cache / "tokens" / _entry_key(spec, tokenizer, options)
    # An entry that names image files holds only for data in this place, since their paths start from it.
    places = [*map(Path.absolute, spec.files), options.image_folder and Path(options.image_folder).absolute()]
    local = entry.with_name(f"{entry.name}-{hashlib.sha256(repr(places).encode()).hexdigest()[:16]}")
    encoder = Encoder(tokenizer, options, spec.files, cache / "embedded_images")
    try:
        return _open(entry) or _open(local) or _build_once(entry, local, spec, encoder, stamps)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {entry.parent}: {error.strerror or error}. "
            "Set `cache_dir` to a writable folder with about twice the data's size free."
        ) from error


def code_files() -> list[Path]:
    """The source files hashed into the cache key, so a change of code or format leaves no stale tokens."""
    data = Path(__file__).parent
    return sorted([*data.rglob("*.py"), *data.parent.glob("*.py"), *data.parent.glob("vision/*.py")])


def _entry_key(spec: SourceSpec, tokenizer: Tokenizer, options: ReadOptions) -> str:
    """The cache key. It hashes the files' contents, since an edit may leave size and mtime unchanged."""
    code = b"".join(path.read_bytes() for path in code_files())
    parts = [tokenizer.fingerprint, repr(options)]
    parts += [str(path.absolute()) for path in spec.files if is_image(path)]  # `_open` checks their bytes
    for path in filterfalse(is_image, spec.files):
        with open_input(path) as file:
            parts += [suffix_of(path), hashlib.file_digest(file, "sha256").hexdigest()]
    return hashlib.sha256(code + json.dumps(parts).encode()).hexdigest()[:32]


def _open(entry: Path) -> Tokenised | None:
    """None if the entry is missing or damaged, or if an image that it names has changed."""
    try:
        index = json.loads((entry / "index.json").read_bytes())
        if any(state_of(path) != state for path, state in index["paths"].items()):
            return None
        arrays = {}
        for name, dtype in (ARRAYS | {"tokens": np.dtype(index["token_type"])}).items():
            size = (entry / name).stat().st_size
            if size != index["bytes"][name]:
                return None
            arrays[name] = np.asarray(np.memmap(entry / name, dtype, "r")) if size else np.empty(0, dtype)
        survey = Survey()
        survey.add(index["survey"])
        findings = [Finding(**each) for each in index["findings"]]
        pictures = [Picture(**each) for each in index["pictures"]]
        by_hash = {hash_of(picture): picture for picture in pictures}
        return Tokenised(**arrays, findings=findings, survey=survey, pictures=by_hash)
    except (FileNotFoundError, ValueError, KeyError):
        return None


# --- Writing an entry


def _build_once(entry: Path, local: Path, spec: SourceSpec, encoder: Encoder, stamps: Stamps) -> Tokenised:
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
        if not (_open(entry) or _open(local)):
            for stale in (entry, local, partial):  # damaged, out of date, or left by a killed process
                shutil.rmtree(stale, ignore_errors=True)
            partial.mkdir()
            names_files = _write(spec, encoder, partial)
            if stamps_of(spec.files) != stamps or not _open(partial):
                raise UserError(
                    f"{spec.name} changed while it was being read. Start again once it is complete."
                )
            partial.rename(local if names_files else entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()
    tokenised = _open(entry) or _open(local)
    assert tokenised
    return tokenised


def _write(spec: SourceSpec, encoder: Encoder, folder: Path) -> bool:
    """Writes an entry, and returns whether it names image files."""
    pictures: dict[Picture, None] = {}
    paths: dict[str, str] = {}
    findings: dict[tuple[str, str], Finding] = {}
    survey = Survey()
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in ARRAYS}
        chunks = stack.enter_context(closing(_chunks(spec, encoder)))
        first = list(islice(chunks, INLINE_TASKS + 1))
        encoded = (encoder(chunk) for chunk in first)
        if len(first) > INLINE_TASKS:
            encoded = stack.enter_context(closing(parallel_map(encoder, chain(first, chunks))))
        for arrays, events, chunk_survey, chunk_pictures, chunk_paths in encoded:
            pictures |= dict.fromkeys(chunk_pictures)
            paths |= chunk_paths
            survey.add(vars(chunk_survey))
            for name, data in arrays.items():
                files[name].write(data)
            for kind, cause, file, line, detail in events:
                new = Finding(kind, cause, getattr(cause, "code", ""))
                findings.setdefault((kind, cause), new).add(file, line, detail)
        sizes = {name: files[name].tell() for name in ARRAYS}
    index = {"bytes": sizes, "findings": list(findings.values()), "survey": survey}
    index |= {"token_type": encoder.token_type, "pictures": list(pictures), "paths": paths}
    (folder / "index.json").write_text(json.dumps(index, default=vars))
    for path in folder.iterdir():
        sync(path)
    return bool(paths)


def _chunks(spec: SourceSpec, encoder: Encoder) -> Generator[Chunk]:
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
                for record in read_opened(file, path, encoder.options):
                    chunk.append((index, record))
                    chars += record.size + 100  # so that tiny and bad rows fill a chunk too
                    if encoder.tokenizer.vision.can_see and NAMES_AN_IMAGE.search(text_of(record.value)):
                        chars += IMAGE_CHARS
                    if chars >= CHUNK_CHARS:
                        yield chunk
                        chunk, chars = [], 0
                        bar.update(max(0, starts[index] + file.tell() - bar.n))
        yield chunk
        bar.update(starts[-1] - bar.n)

"""Each source is tokenised once, into a folder of flat arrays that is memory-mapped."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from finetune.data.encode import ARRAYS, Encoder
from finetune.data.findings import Finding
from finetune.data.read.files import read_records
from finetune.data.read.paths import SourceSpec, suffix_of
from finetune.data.read.records import Record
from finetune.data.workers import parallel_map
from finetune.errors import UserError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
CHUNK_CHARS = 250_000
# Their text is part of the key, so a change to how rows become tokens cannot leave stale ones behind.
STAGES = ("read/*.py", "forms/*.py", "tokenize/*.py", "encode.py", "findings.py", "../field_names.py")


@dataclass
class Tokenised:
    """Every good row of a source at full length: `seq_len` and the eval split are applied on top."""

    rows: np.ndarray
    samples: np.ndarray
    tokens: np.ndarray
    trained: np.ndarray
    findings: list[Finding]


def load_tokens(spec: SourceSpec, encoder: Encoder, cache_folder: Path) -> Tokenised:
    stamps = _stamps(spec.files)
    entry = cache_folder / "tokens" / _key(spec, encoder)
    try:
        if tokenised := _open(entry):
            return tokenised
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(entry.with_suffix(".lock"))  # the system releases it when its holder dies
        try:
            lock.acquire(timeout=5)
        except Timeout:
            logger.info("Waiting for another process that is tokenising %s", spec.name)
            lock.acquire()
        try:
            if not _open(entry):
                _build(spec, encoder, entry, stamps)
        finally:
            lock.release()
        tokenised = _open(entry)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {entry.parent}: {error.strerror or error}. "
            "Set `cache_dir` to a writable folder with about twice the data's size free."
        ) from error
    assert tokenised
    return tokenised


def _key(spec: SourceSpec, encoder: Encoder) -> str:
    """Files count by their bytes, since a size and a time can stay the same through an edit."""
    code = b"".join(
        path.read_bytes() for stage in STAGES for path in sorted(Path(__file__).parent.glob(stage))
    )
    parts = [FORMAT_VERSION, encoder.tokenizer.fingerprint, sorted(encoder.columns.items()), encoder.setting]
    for path in spec.files:
        with _open_input(path) as file:
            parts += [suffix_of(path), hashlib.file_digest(file, "sha256").hexdigest()]
    return hashlib.sha256(code + json.dumps(parts).encode()).hexdigest()[:32]


def _open_input(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _stamps(files: list[Path]) -> list[tuple[int, int]]:
    if missing := [path for path in files if not os.path.isfile(path)]:
        raise UserError(f"Cannot read {missing[0]}: it is a broken link, or not a plain file.")
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


def _open(entry: Path) -> Tokenised | None:
    """None if the entry is missing or damaged."""
    try:
        index = json.loads((entry / "index.json").read_bytes())
        arrays = {}
        for name, dtype in ARRAYS.items():
            if (size := (entry / name).stat().st_size) != index["bytes"][name]:
                return None
            arrays[name] = np.asarray(np.memmap(entry / name, dtype, "r")) if size else np.empty(0, dtype)
        return Tokenised(**arrays, findings=[Finding(**finding) for finding in index["findings"]])
    except (FileNotFoundError, ValueError, KeyError):
        return None


def _build(spec: SourceSpec, encoder: Encoder, entry: Path, stamps: list[tuple[int, int]]) -> None:
    partial = entry.with_suffix(".partial")
    for stale in (entry, partial):  # damaged, or left by a process that was killed
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        _write(spec, encoder, partial, sum(size for size, _ in stamps))
        if _stamps(spec.files) != stamps:
            raise UserError(f"{spec.name} changed while it was being read. Start again once it is complete.")
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(spec: SourceSpec, encoder: Encoder, folder: Path, total_bytes: int) -> None:
    findings: dict[tuple[str, str], Finding] = {}
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in [*ARRAYS, "index.json"]}
        label = f"Tokenising {Path(spec.name).name}"
        bar = stack.enter_context(tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True, delay=1))
        if not bar.fp.isatty():
            bar.mininterval = 10
        chunks = stack.enter_context(closing(_chunks(spec, encoder.columns, bar)))
        for arrays, events in stack.enter_context(closing(parallel_map(encoder, chunks))):
            for name, data in arrays.items():
                files[name].write(data)
            for kind, cause, file, line, detail in events:
                findings.setdefault((kind, cause), Finding(kind, cause)).add(file, line, detail)
        index = {
            "version": FORMAT_VERSION,
            "bytes": {name: files[name].tell() for name in ARRAYS},
            "findings": [vars(finding) for finding in findings.values()],
        }
        files["index.json"].write(json.dumps(index).encode())
        for output in files.values():
            output.flush()
            os.fsync(output.fileno())


def _chunks(spec: SourceSpec, columns: dict[str, str], bar: tqdm) -> Generator[list[tuple[int, Record]]]:
    chunk, size, bytes_before = [], 0, 0
    for index, path in enumerate(spec.files):
        with _open_input(path) as file:
            for record in read_records(file, suffix_of(path), columns, spec.setting):
                chunk.append((index, record))
                size += record.size + 100  # so that tiny and bad rows fill a chunk too
                if size >= CHUNK_CHARS:
                    yield chunk
                    chunk, size = [], 0
                    bar.update(max(0, bytes_before + file.tell() - bar.n))
        bytes_before += path.stat().st_size
    yield chunk
    bar.update(bytes_before - bar.n)

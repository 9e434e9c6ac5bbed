"""Writes an entry of the token cache. It appears whole or not at all."""

import json
import logging
import os
import shutil
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout
from tqdm import tqdm

from finetune.data.cache.encode import Chunk, Encoded, Encoder
from finetune.data.cache.entry import ARRAYS, FORMAT_VERSION, open_entry
from finetune.data.findings import Finding
from finetune.data.read.files import read_records
from finetune.data.read.folders import TEXT_SUFFIXES
from finetune.data.read.paths import SourceSpec, Stamps, open_input, stamps_of
from finetune.data.read.records import NoHeader, Record, suffix_of
from finetune.data.survey import Survey
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import UserError

logger = logging.getLogger(__name__)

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
        from finetune.data.cache.workers import parallel_map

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

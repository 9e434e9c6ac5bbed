"""Finds the newest whole checkpoint, on disk or in a store. Rank 0 does this for all."""

import hashlib
import logging
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from finetune.errors import SettingError
from finetune.run.manifest import (
    MANIFEST,
    MAX_JSON_BYTES,
    Damaged,
    Manifest,
    checkpoint_name,
    steps_on_disk,
    verify,
)
from finetune.run.record import Record
from finetune.run.store import Store

logger = logging.getLogger(__name__)

RECORD = "state/run.json"


@dataclass
class Found:
    folder: Path
    record: Record


def read_record(path: Path) -> Record:
    with path.open("rb") as file:
        return Record.decode(file.read(MAX_JSON_BYTES), path)


def newest_whole(
    checkpoints: Path,
    store: Store | None,
    vet: Callable[[Record], None],
    setting: str,
    only: int | None = None,
) -> Found | None:
    """One that is only in the store is fetched into `checkpoints`, unless `vet` raises for its record."""
    on_disk, in_store = steps_on_disk(checkpoints), store.steps() if store else []
    if store and on_disk and in_store:
        with suppress(Damaged):
            if Manifest.read(checkpoints / checkpoint_name(on_disk[-1])).run_id != (
                store.manifest(in_store[-1]).run_id
            ):
                raise SettingError("ckpt_store", "and `run_dir` hold two different runs. Change one of them")
    steps = sorted({*on_disk, *in_store} if only is None else {only} & {*in_store}, reverse=True)
    for step in steps:
        folder = checkpoints / checkpoint_name(step)
        if step in on_disk:
            try:
                return _whole(folder, vet)
            except Damaged as error:
                logger.warning(f"{error}. {'Fetching it again' if step in in_store else 'Skipping it'}")
        if store and step in in_store:
            try:
                content = store.read(step, RECORD)
                if hashlib.sha256(content).hexdigest() != store.manifest(step).files.get(RECORD):
                    raise Damaged(f"{store.place(step)} is damaged: {RECORD} does not match its checksum")
                vet(record := Record.decode(content, store.place(step)))
                store.download(step, folder)
                return Found(folder, record)
            except Damaged as error:
                logger.warning(f"{error}. Skipping it")
    if steps:
        raise SettingError(
            setting if on_disk or not store else store.setting,
            f"has {len(steps)} checkpoint(s), and each is damaged or holds no state. Restore one from a "
            "copy, or choose another place",
        )
    return None


def _whole(folder: Path, vet: Callable[[Record], None]) -> Found:
    if RECORD not in verify(folder).files:
        raise Damaged(f"{folder} is damaged: it has no {RECORD}")
    vet(record := read_record(folder / RECORD))
    return Found(folder, record)


def split_url(url: str) -> tuple[Store, int | None]:
    """A run's URL, or that of one of its checkpoints."""
    match = re.fullmatch(r"(.+?)(?:/checkpoints(?:/checkpoint_(\d+))?)?/*", url)
    assert match
    return Store(match[1], "resume.path"), int(match[2]) if match[2] else None


def find_other(path: str, scratch: Path, vet: Callable[[Record], None]) -> Found | None:
    """The checkpoint that `resume.path` names. Nothing, if it is a folder or file of another kind."""
    if "://" in path:
        shutil.rmtree(scratch, ignore_errors=True)  # a refused start may have left another URL's there
        store, step = split_url(path)
        if found := newest_whole(scratch, store, vet, "resume.path", step):
            return found
        raise SettingError("resume.path", f"is {path}, which holds no whole checkpoint")
    folder = Path(path).expanduser()
    if not folder.exists():
        raise SettingError("resume.path", f"is {folder}, which does not exist")
    if (folder / MANIFEST).exists():
        return _whole(folder, vet)
    checkpoints = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    return newest_whole(checkpoints, None, vet, "resume.path")

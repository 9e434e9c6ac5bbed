"""Finds the newest whole checkpoint, on disk or in a store. Rank 0 does this for all."""

import hashlib
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.args import ResumeArgs
from finetune.errors import SettingError
from finetune.run.record import (
    MANIFEST,
    MARKER,
    RECORD,
    Damaged,
    Record,
    checkpoint_name,
    chosen_checkpoint,
    chosen_step,
    decode_record,
    read_manifest,
    read_record,
    steps_on_disk,
    verify,
)
from finetune.run_dir import read_metrics

if TYPE_CHECKING:
    from finetune.run.store import Store

logger = logging.getLogger(__name__)


@dataclass
class Found:
    folder: Path
    record: Record
    is_on_disk: bool = True


def newest_whole(
    checkpoints: Path,
    store: "Store | None",
    vet: Callable[[Record], None],
    setting: str,
    only: int | None = None,
    is_dry: bool = False,
) -> Found | None:
    """One that is only in the store is fetched into `checkpoints`, unless `is_dry` or `vet` raises."""
    on_disk = steps_on_disk(checkpoints)
    in_store = store.steps() if store else []
    if store and on_disk and in_store:
        with suppress(Damaged):
            newest_on_disk = read_manifest(checkpoints / checkpoint_name(on_disk[-1]))
            if newest_on_disk.run_id != store.manifest(in_store[-1]).run_id:
                raise SettingError("ckpt_store", "and `run_dir` hold two different runs. Change one of them")
    steps = {*on_disk, *in_store} if only is None else {only} & {*in_store}
    for step in sorted(steps, reverse=True):
        folder = checkpoints / checkpoint_name(step)
        if step in on_disk:
            try:
                return _whole(folder, vet)
            except Damaged as error:
                logger.warning(f"{error}. {'Fetching it again' if step in in_store else 'Skipping it'}")
        if store and step in in_store:
            try:
                return _fetched(store, step, folder, vet, is_dry)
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
    record = read_record(folder / RECORD)
    vet(record)
    return Found(folder, record)


def _fetched(store: "Store", step: int, folder: Path, vet: Callable[[Record], None], is_dry: bool) -> Found:
    content = store.read(step, RECORD)
    if hashlib.sha256(content).hexdigest() != store.manifest(step).files.get(RECORD):
        raise Damaged(f"{store.place(step)} is damaged: {RECORD} does not match its checksum")
    record = decode_record(content, store.place(step))
    vet(record)
    if not is_dry:
        store.download(step, folder)
    return Found(folder, record, is_on_disk=not is_dry)


def find_other(
    resume: ResumeArgs, scratch: Path, vet: Callable[[Record], None], is_dry: bool
) -> Found | None:
    """The checkpoint that `resume.path` names. Nothing, if it is a folder or file of another kind.

    Of a run, that is the best if only its weights are taken, and else the newest.
    """
    path, wants_best = resume.path, resume.load == "weights"
    if "://" in path:
        from finetune.run.store import split_url

        if not is_dry:
            shutil.rmtree(scratch, ignore_errors=True)  # a refused start may have left another URL's there
        store, step = split_url(path)
        if wants_best and step is None:
            newest = newest_whole(scratch, store, lambda _: None, "resume.path", is_dry=True)
            step = chosen_step(newest.record) if newest else None
        found = newest_whole(scratch, store, vet, "resume.path", step, is_dry)
        if found:
            return found
        raise SettingError("resume.path", f"is {path}, which holds no whole checkpoint")
    folder = Path(path).expanduser()
    if not folder.exists():
        raise SettingError("resume.path", f"is {folder}, which does not exist")
    if (folder / MANIFEST).exists():
        return _whole(folder, vet)
    checkpoints = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    if wants_best and (checkpoints / MARKER).is_file():
        return _whole(chosen_checkpoint(checkpoints), vet)
    return newest_whole(checkpoints, None, vet, "resume.path")


def find_unsaved(run_dir: Path) -> Record | None:
    """The record of an earlier start, with the last step that it logged. Nothing, if it logged none."""
    rows = read_metrics(run_dir, "train")
    if not rows or not (run_dir / "run.json").exists():
        return None
    record = read_record(run_dir / "run.json")
    record.step = rows[-1]["step"]
    return record

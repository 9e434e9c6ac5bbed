"""Checkpoints: when one is saved, how it is written in the background, and finding the newest whole one.

A checkpoint appears whole or not at all. It is written under a hidden name, synced, given a manifest of
checksums, and renamed. Only then is it uploaded, and only then are older ones pruned.
Its JSON files are in record.py, its tensors in state.py, and object storage in store.py.
"""

import logging
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from finetune.args import TrainArgs
from finetune.errors import SettingError, SharedError
from finetune.files import sync, unfinished
from finetune.optimizer import Optimizer, shipped_weight
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank, in_background
from finetune.ranks.memory import free_host_memory
from finetune.ranks.mesh import local_part
from finetune.records import Step, TrainedWeights
from finetune.run.folder import METRICS_FILES, RunDir
from finetune.run.record import (
    RECORD,
    Checkpoint,
    Damaged,
    Manifest,
    Record,
    best_step,
    checkpoint_name,
    checksum,
    mark_best,
    publish,
    read_manifest,
    read_record,
    steps_on_disk,
    verify,
)
from finetune.run.state import SavedState, own_share
from finetune.run.store import Store
from finetune.task import Task

logger = logging.getLogger(__name__)


class SaveStatus(NamedTuple):
    """One rank's view of saving: `ckpt_minutes` have passed, a save is under way, or it failed."""

    is_late: bool
    is_writing: bool
    has_failed: bool


class Checkpointer:
    def __init__(
        self, args: TrainArgs, run_dir: RunDir, record: Record, task: Task, optimizer: Optimizer
    ) -> None:
        self.args, self.run_dir = args, run_dir
        self.record, self.task, self.optimizer = record, task, optimizer
        self.shapes = {name: param.shape for name, param in optimizer.trained.items()}
        self.saving: Future[None] | None = None
        self.saved_at = time.monotonic()
        self.unsaved: tuple[int, Step] | None = None  # the latest update, if no checkpoint holds it
        self.epoch = int(record.epochs_done)
        if not args.no_ckpt:
            # 12 bytes for each trained element: its fp32 master and two optimizer moments.
            state_bytes = 12 * sum(local_part(p).numel() for p in own_share(optimizer.trained).values())
            self._require_disk(state_bytes + (task.weights_bytes() if get_rank() == 0 else 0))
            self.copies_state = _fits_twice_on_every_host(state_bytes)
            if not self.copies_state:
                logger.warning("A copy of the state would not fit in memory, so training waits for each save")

    def _require_disk(self, own_bytes: int) -> None:
        """Checks that a checkpoint fits. The lowest rank on each disk sums what that disk's ranks write."""
        sizes = zip(from_all_ranks(own_bytes), self.run_dir.keepers, strict=True)
        size = sum(size for size, keeper in sizes if keeper == get_rank())
        keep = self.args.num_ckpt_keep
        with fail_on_all_ranks():
            free = shutil.disk_usage(self.run_dir.path).free
            room = f"has {free / 1e9:,.3f} GB free, and a checkpoint takes {size / 1e9:,.3f} GB"
            if size > free:
                raise SettingError("run_dir", f"{room}. Free some space, or choose another disk")
            if keep and size * (keep + 1 - len(steps_on_disk(self.run_dir.checkpoints))) > free:
                logger.warning(f"`run_dir` {room}. It needs room for {keep + 1} of them, and for the best")

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """A save under way is finished even if training failed: it holds an earlier, sound step."""
        if kind is None:
            self.wait()
        elif self.saving and self.saving.exception():  # `exception()` waits for the save to end
            logger.error(self.saving.exception())

    def status(self) -> SaveStatus:
        is_late = 0 < 60 * self.args.ckpt_minutes <= time.monotonic() - self.saved_at
        is_writing = bool(self.saving and not self.saving.done())
        has_failed = bool(self.saving and not is_writing and self.saving.exception())
        return SaveStatus(is_late, is_writing, has_failed)

    def is_due(self, number: int, step: Step, statuses: Sequence[SaveStatus]) -> bool:
        """Whether to save after step `number`, given every rank's status. Raises if a save has failed."""
        is_late, is_writing, has_failed = map(any, zip(*statuses, strict=True))
        if has_failed:
            self.wait()
        if self.args.ckpt_freq == "epoch":
            is_periodic = int(step.epochs_done) > self.epoch
            self.epoch = int(step.epochs_done)
        else:
            is_periodic = self.task.parallel.is_due(number, self.args.ckpt_freq)
        return is_periodic or (is_late and not is_writing)

    def mark_best(self) -> None:
        """For a score that came after its step was saved. A save marks the best by itself."""
        with fail_on_all_ranks():
            if self.run_dir.is_keeper:
                mark_best(self.run_dir.checkpoints, self.record)

    def wait(self) -> None:
        """Waits for the background save, if there is one. Raises if it failed."""
        if saving := self.saving:
            wait([saving])
            self.saving = None
            saving.result()

    def save(self, number: int, step: Step) -> None:
        """Saves in the background from a host copy of the state. If no copy fits, waits for the save."""
        self.wait()  # one save at a time, so the host never holds two copies of the state
        self.unsaved = None
        if not self.args.no_ckpt:
            record = replace(deepcopy(self.record), step=number, optimizer=self.optimizer.values())
            record.epochs_done, record.position = step.epochs_done, asdict(step.position)
            with fail_on_all_ranks():
                tensors = own_share(self.optimizer.tensors())
                if self.copies_state:
                    tensors = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
                paths = [self.run_dir.path / name for name in METRICS_FILES if get_rank() == 0]
                metrics = {path.name: path.read_bytes() for path in paths if path.exists()}
            self.saving = in_background(lambda: self._write(record, tensors, metrics))
            if not self.copies_state:
                self.wait()
        self.saved_at = time.monotonic()

    def _write(self, record: Record, tensors: dict[str, Tensor], metrics: dict[str, bytes]) -> None:
        run_dir, keep = self.run_dir, self.args.num_ckpt_keep
        final = run_dir.checkpoints / checkpoint_name(record.step)
        try:
            own_files = self._write_files(unfinished(final), record, tensors, metrics)
            files = {name: digest for part in from_all_ranks(own_files) for name, digest in part.items()}
            manifest = Manifest(record.run_id, files)
            with fail_on_all_ranks():
                if run_dir.is_keeper:
                    publish(final, manifest)
                    mark_best(run_dir.checkpoints, record)
        except SharedError as error:
            advice = "Earlier checkpoints are unharmed. Fix that, and run the same command"
            raise SharedError(f"Could not save {final}: {error}. {advice}") from error
        finally:
            tensors.clear()
            if run_dir.is_keeper:
                shutil.rmtree(unfinished(final), ignore_errors=True)
        logger.info(f"Saved {final}")
        if run_dir.store:
            run_dir.store.add(final, record, list(own_files), manifest, keep)
        with fail_on_all_ranks():
            if run_dir.is_keeper and keep:
                prune(run_dir.checkpoints, keep, best_step(record))

    def _write_files(
        self, folder: Path, record: Record, tensors: dict[str, Tensor], metrics: dict[str, bytes]
    ) -> dict[str, str]:
        """Returns the checksums of the files that this rank wrote."""

        def write_the_rest(read: Callable[[str], Tensor | None]) -> None:
            read_weight = partial(shipped_weight, read=read, betas=self.optimizer.betas)
            self.task.write_weights(folder, TrainedWeights(self.shapes, read_weight))
            (folder / RECORD).write_bytes(record.encode())
            for name, content in metrics.items():
                (folder / "state" / name).write_bytes(content)

        state = SavedState(folder / "state", tensors, on_host=self.copies_state)
        state.use_on_rank_0(write_the_rest)
        with fail_on_all_ranks():
            paths = state.own_files
            if get_rank() == 0:
                paths |= {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".distcp"}
            for path in paths:
                sync(path)
            return {path.relative_to(folder).as_posix(): checksum(path) for path in sorted(paths)}


def _fits_twice_on_every_host(own_bytes: int) -> bool:
    host = socket.gethostname()
    needed = sum(size for other, size in from_all_ranks((host, own_bytes)) if other == host)
    return all(from_all_ranks(2 * needed <= free_host_memory()))


def prune(checkpoints: Path, keep: int, best: int | None) -> None:
    for step in set(steps_on_disk(checkpoints)[:-keep]) - {best}:
        old = checkpoints / checkpoint_name(step)
        shutil.rmtree(old.rename(unfinished(old)), ignore_errors=True)


# --- Finding a checkpoint. Rank 0 does this for all ranks.


def open_checkpoint(folder: Path, vet: Callable[[Record], None]) -> Checkpoint:
    """Raises `Damaged` unless every file matches its checksum."""
    if RECORD not in verify(folder).files:
        raise Damaged(f"{folder} is damaged: it has no {RECORD}")
    record = read_record(folder / RECORD)
    vet(record)
    return Checkpoint(folder, record)


def newest_whole(
    checkpoints: Path,
    store: Store | None,
    setting: str,
    vet: Callable[[Record], None],
    is_dry: bool,
    only: int | None = None,
) -> Checkpoint | None:
    """The newest undamaged checkpoint, on disk or in the store. `vet` may refuse its record by raising.

    A checkpoint in the store is then downloaded, unless `is_dry`. `only` limits the search to that step.
    """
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
                return open_checkpoint(folder, vet)
            except Damaged as error:
                logger.warning(f"{error}. {'Fetching it again' if step in in_store else 'Skipping it'}")
        if store and step in in_store:
            try:
                record = store.record(step)
                vet(record)
                if not is_dry:
                    store.download(step, folder)
                return Checkpoint(folder, record, is_on_disk=not is_dry)
            except Damaged as error:
                logger.warning(f"{error}. Skipping it")
    if steps:
        raise SettingError(
            setting if on_disk or not store else store.setting,
            f"has {len(steps)} checkpoint(s), and each is damaged or holds no state. Restore one from a "
            "copy, or choose another place",
        )
    return None

"""Decides when to save, and writes checkpoints in the background."""

import logging
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from torch import Tensor

from finetune.errors import SettingError, SharedError
from finetune.optim.optimizer import Optimizer
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_device, get_rank, in_background
from finetune.ranks.memory import available_memory
from finetune.records import Step, TrainedWeights
from finetune.run.folder import METRICS_FILES, RunDir
from finetune.run.record import (
    RECORD,
    Manifest,
    Record,
    best_step,
    checkpoint_name,
    checksum,
    mark_best,
    publish,
    steps_on_disk,
    sync,
    unfinished,
)
from finetune.run.state import SavedState, own_share
from finetune.run.store import Mirror
from finetune.shards import local_part
from finetune.task import Task

logger = logging.getLogger(__name__)

# --- Whether a checkpoint fits on the disk, and a copy of the state in the host's memory.


def require_disk(run_dir: RunDir, own_bytes: int, keep: int | None) -> None:
    sizes = zip(from_all_ranks(own_bytes), run_dir.keepers, strict=True)
    size = sum(size for size, keeper in sizes if keeper == get_rank())
    with fail_on_all_ranks():
        free = shutil.disk_usage(run_dir.path).free
        said = f"has {free / 1e9:,.3f} GB free, and a checkpoint takes {size / 1e9:,.3f} GB"
        if size > free:
            raise SettingError("run_dir", f"{said}. Free some space, or choose another disk")
        # An old checkpoint goes only once the new one is whole.
        if keep and size * (keep + 1 - len(steps_on_disk(run_dir.checkpoints))) > free:
            logger.warning(f"`run_dir` {said}. It needs room for {keep + 1} of them, and for the best")


def can_stage(own_bytes: int) -> bool:
    """On every host, with as much again left for training."""
    host = socket.gethostname()
    needed = sum(size for other, size in from_all_ranks((host, own_bytes)) if other == host)
    return all(from_all_ranks(2 * needed <= available_memory()))


# --- Decides when to save, and writes in the background. A checkpoint appears whole or not at all.


class SaveRules(NamedTuple):
    freq: int | Literal["epoch"]
    minutes: float
    keep: int | None
    is_off: bool


class SaveStatus(NamedTuple):
    """As one rank sees it. Clocks and failures differ between ranks."""

    is_late: bool
    is_writing: bool
    has_failed: bool


class Checkpointer:
    def __init__(
        self,
        rules: SaveRules,
        run_dir: RunDir,
        mirror: "Mirror | None",
        record: Record,
        task: Task,
        optimizer: Optimizer,
    ) -> None:
        self.rules, self.run_dir, self.mirror = rules, run_dir, mirror
        self.record, self.task, self.optimizer = record, task, optimizer
        self.shapes = {name: param.shape for name, param in optimizer.trained.items()}
        self.saving: Future[None] | None = None
        self.saved_at = time.monotonic()
        self.epoch = int(record.epochs_done)
        if not rules.is_off:
            # An fp32 master and two moments for each trained number.
            state_bytes = 12 * sum(local_part(p).numel() for p in own_share(optimizer.trained).values())
            weights_bytes = task.weights_bytes() if get_rank() == 0 else 0
            require_disk(run_dir, state_bytes + weights_bytes, rules.keep)
            self.stages = can_stage(state_bytes)
            if not self.stages:
                logger.warning("A copy of the state would not fit in memory, so training waits for each save")

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """A save under way is finished even if training failed: it holds an earlier, sound step."""
        if kind is None:
            self.wait()
        elif self.saving and self.saving.exception():  # which waits for it
            logger.error(self.saving.exception())

    def status(self) -> SaveStatus:
        is_late = 0 < 60 * self.rules.minutes <= time.monotonic() - self.saved_at
        is_writing = bool(self.saving and not self.saving.done())
        has_failed = bool(self.saving and not is_writing and self.saving.exception())
        return SaveStatus(is_late, is_writing, has_failed)

    def is_due(self, number: int, step: Step, statuses: Sequence[SaveStatus]) -> bool:
        """Asked after every step, with the status of every rank. Raises if a save has failed."""
        if any(status.has_failed for status in statuses):
            self.wait()
        if self.rules.freq == "epoch":
            is_periodic = int(step.epochs_done) > self.epoch
            self.epoch = int(step.epochs_done)
        else:
            is_periodic = self.task.parallel.is_due(number, self.rules.freq)
        is_late = any(status.is_late for status in statuses)
        is_writing = any(status.is_writing for status in statuses)
        return number == self.record.total_steps or is_periodic or (is_late and not is_writing)

    def save(self, number: int, step: Step) -> None:
        """Returns once the state is copied."""
        if not self.rules.is_off:
            self._start(number, step)
        self.saved_at = time.monotonic()

    def wait(self) -> None:
        """Raises if the save failed."""
        saving = self.saving
        if saving:
            wait([saving])
            self.saving = None
            saving.result()

    def _start(self, number: int, step: Step) -> None:
        self.wait()  # one at a time, so there is never more than one copy
        record = replace(
            deepcopy(self.record),
            step=number,
            epochs_done=step.epochs_done,
            position=asdict(step.position),
            optimizer=self.optimizer.values(),
        )
        with fail_on_all_ranks():
            tensors = own_share(self.optimizer.tensors())
            if self.stages:
                tensors = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
            paths = [self.run_dir.path / name for name in METRICS_FILES if get_rank() == 0]
            metrics = {path.name: path.read_bytes() for path in paths if path.exists()}
        self.saving = in_background(lambda: self._write(record, tensors, metrics), get_device())
        if not self.stages:
            self.wait()

    def _write(self, record: Record, tensors: dict[str, Tensor], metrics: dict[str, bytes]) -> None:
        final = self.run_dir.checkpoints / checkpoint_name(record.step)
        try:
            own_files = self._write_files(unfinished(final), record, tensors, metrics)
            files = {name: digest for part in from_all_ranks(own_files) for name, digest in part.items()}
            manifest = Manifest(record.run_id, files)
            with fail_on_all_ranks():
                if self.run_dir.is_keeper:
                    publish(final, manifest)
                    mark_best(final.parent, record)
        except SharedError as error:
            raise SharedError(
                f"Could not save {final}: {error}. Earlier checkpoints are unharmed. "
                "Fix that, and run the same command"
            ) from error
        finally:
            tensors.clear()
            if self.run_dir.is_keeper:
                shutil.rmtree(unfinished(final), ignore_errors=True)
        logger.info(f"Saved {final}")
        if self.mirror:
            self.mirror.upload(final, record, list(own_files), manifest)
        with fail_on_all_ranks():
            if self.run_dir.is_keeper and self.rules.keep:
                self.run_dir.prune(self.rules.keep, best_step(record))

    def _write_files(
        self, folder: Path, record: Record, tensors: dict[str, Tensor], metrics: dict[str, bytes]
    ) -> dict[str, str]:
        """Returns the checksums of the files that this rank wrote."""

        def write_the_rest(read: Callable[[str], Tensor | None]) -> None:
            weights = TrainedWeights(self.shapes, partial(self.optimizer.shipped_weight, read=read))
            self.task.write_weights(folder, weights)
            (folder / RECORD).write_bytes(record.encode())
            for name, content in metrics.items():
                (folder / "state" / name).write_bytes(content)

        state = SavedState(folder / "state", tensors, on_host=self.stages)
        state.use_on_rank_0(write_the_rest)
        with fail_on_all_ranks():
            paths = state.own_files
            if get_rank() == 0:
                paths |= {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".distcp"}
            for path in paths:
                sync(path)
            return {path.relative_to(folder).as_posix(): checksum(path) for path in sorted(paths)}

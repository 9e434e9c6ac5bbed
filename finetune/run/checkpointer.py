"""Decides when to save, and writes in the background. A checkpoint appears whole or not at all."""

import logging
import shutil
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path

from torch import Tensor

from finetune.errors import SharedError
from finetune.optim.optimizer import Optimizer
from finetune.optim.schedule_free import average
from finetune.ranks.distributed import from_all_ranks, get_rank, in_background, together
from finetune.records import Step, TrainedWeights
from finetune.run.early_stopping import MARKER, best_step, mark_best, marker_of
from finetune.run.find import RECORD
from finetune.run.folder import METRICS_FILES
from finetune.run.manifest import (
    Manifest,
    checkpoint_name,
    checksum,
    publish,
    steps_on_disk,
    sync,
    unfinished,
)
from finetune.run.record import Record
from finetune.run.resume import Run
from finetune.run.room import can_stage, require_disk
from finetune.run.signals import Stopped, StopRequests
from finetune.run.state import SavedState, own_share
from finetune.shards import local_part
from finetune.task import Task

logger = logging.getLogger(__name__)


class Checkpointer:
    def __init__(self, run: Run, task: Task, optimizer: Optimizer) -> None:
        self.run, self.args, self.task, self.optimizer = run, run.args, task, optimizer
        self.shapes = {name: param.shape for name, param in optimizer.trained.items()}
        self.saving: Future[None] | None = None
        self.saved_at, self.epoch = time.monotonic(), int(run.record.epochs_done)
        self.stop_signal = 0
        if not self.args.no_ckpt:
            # An fp32 master and two moments for each trained number.
            state_bytes = 12 * sum(local_part(p).numel() for p in own_share(optimizer.trained).values())
            weights_bytes = task.weights_bytes() if get_rank() == 0 else 0
            require_disk(run.dir, state_bytes + weights_bytes, self.args.num_ckpt_keep)
            self.stages = can_stage(state_bytes)
            if not self.stages:
                logger.warning("A copy of the state would not fit in memory, so training waits for each save")

    def __enter__(self) -> "Checkpointer":
        self.requests = StopRequests()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """A save under way is finished even if training failed: it holds an earlier, sound step."""
        try:
            if kind is None:
                self.wait()
            elif self.saving and (failure := wait([self.saving]).done.pop().exception()):
                logger.error(failure)
        finally:
            self.requests.close()

    def is_due(self, number: int, step: Step) -> bool:
        """Clocks, signals and failures differ between ranks, so every rank asks after every step."""
        args = self.args
        is_late = 0 < 60 * args.ckpt_minutes <= time.monotonic() - self.saved_at
        is_writing = bool(self.saving and not self.saving.done())
        has_failed = bool(self.saving and not is_writing and self.saving.exception())
        answers = from_all_ranks((self.requests.received, is_late, is_writing, has_failed))
        self.stop_signal, is_late, is_writing, has_failed = map(max, zip(*answers, strict=True))
        if has_failed:
            self.wait()
        if args.ckpt_freq == "epoch":
            is_periodic, self.epoch = int(step.epochs_done) > self.epoch, int(step.epochs_done)
        else:
            is_periodic = self.task.parallel.is_due(number, args.ckpt_freq)
        is_last = number == self.run.record.total_steps
        return bool(self.stop_signal) or is_last or is_periodic or (is_late and not is_writing)

    def save(self, number: int, step: Step) -> None:
        """Returns once the state is copied. After a signal, waits for the save and raises Stopped."""
        if not self.args.no_ckpt:
            self._start(number, step)
        self.saved_at = time.monotonic()
        if self.stop_signal and number < self.run.record.total_steps:
            self.wait()
            then = (
                "`no_ckpt` is set, so nothing is saved" if self.args.no_ckpt else "The same command resumes"
            )
            logger.info(f"Stopped by {signal.Signals(self.stop_signal).name} after step {number}. {then}")
            from_all_ranks(None)  # a launcher ends all ranks when the first exits
            raise Stopped(self.stop_signal)

    def wait(self) -> None:
        """Raises if the save failed."""
        if saving := self.saving:
            wait([saving])
            self.saving = None
            saving.result()

    def _start(self, number: int, step: Step) -> None:
        self.wait()  # one at a time, so there is never more than one copy
        record = replace(
            deepcopy(self.run.record),
            step=number,
            epochs_done=step.epochs_done,
            position=asdict(step.position),
            optimizer=self.optimizer.values(),
        )
        with together():
            tensors = own_share(self.optimizer.tensors())
            if self.stages:
                tensors = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
            paths = [self.run.dir.path / name for name in METRICS_FILES if get_rank() == 0]
            metrics = {path.name: path.read_bytes() for path in paths if path.exists()}
        self.saving = in_background(lambda: self._write(record, tensors, metrics))
        if not self.stages:
            self.wait()

    def _write(self, record: Record, tensors: dict[str, Tensor], metrics: dict[str, bytes]) -> None:
        final = self.run.dir.checkpoints / checkpoint_name(record.step)
        try:
            own_files = self._write_files(unfinished(final), record, tensors, metrics)
            files = {name: digest for part in from_all_ranks(own_files) for name, digest in part.items()}
            manifest = Manifest(record.run_id, files)
            with together():
                if self.run.dir.is_keeper:
                    publish(final, manifest)
                    mark_best(final.parent, record)
        except SharedError as error:
            raise SharedError(
                f"Could not save {final}: {error}. Earlier checkpoints are unharmed. "
                "Mend that, and run the same command"
            ) from error
        finally:
            tensors.clear()
            if self.run.dir.is_keeper:
                shutil.rmtree(unfinished(final), ignore_errors=True)
        logger.info(f"Saved {final}")
        self._upload(record, final, list(own_files), manifest)
        with together():
            if self.run.dir.is_keeper and (keep := self.args.num_ckpt_keep):
                for step in set(steps_on_disk(final.parent)[:-keep]) - {best_step(record)}:
                    old = final.with_name(checkpoint_name(step))
                    shutil.rmtree(old.rename(unfinished(old)), ignore_errors=True)

    def _write_files(
        self, folder: Path, record: Record, tensors: dict[str, Tensor], metrics: dict[str, bytes]
    ) -> dict[str, str]:
        """Returns the checksums of the files that this rank wrote."""

        def write_the_rest(read: Callable[[str], Tensor]) -> None:
            def weight(name: str) -> Tensor:
                master, z = read(f"model.{name}"), f"optimizer.{name}.z"  # only schedule-free has a z
                return average(master, read(z), self.args.optim.betas[0]) if z in tensors else master

            self.task.write_weights(folder, TrainedWeights(self.shapes, weight))
            (folder / RECORD).write_bytes(record.encode())
            for name, content in metrics.items():
                (folder / "state" / name).write_bytes(content)

        state = SavedState(folder / "state", tensors, on_host=self.stages)
        state.use_on_rank_0(write_the_rest)
        with together():
            paths = state.own_files
            if get_rank() == 0:
                paths |= {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".distcp"}
            for path in paths:
                sync(path)
            return {path.relative_to(folder).as_posix(): checksum(path) for path in sorted(paths)}

    def _upload(self, record: Record, folder: Path, own_files: list[str], manifest: Manifest) -> None:
        step, store = record.step, self.run.store
        if not store:
            return
        try:
            with together():
                if get_rank() == 0:
                    store.require_claim()
            with together():
                store.upload(step, folder, own_files)
            with together():
                if get_rank() == 0:
                    store.require_claim()
                    store.commit(step, manifest)
                    store.mark(MARKER, marker_of(record))
                    store.prune(self.args.num_ckpt_keep, step, best_step(record))
        except SharedError as error:
            raise SharedError(f"Saved {folder}, but the upload failed. {error}") from error
        logger.info(f"Uploaded {store.place(step)}")

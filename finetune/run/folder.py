"""A run's folder: which ranks share it, its lock, and the files beside the checkpoints."""

import fcntl
import json
import logging
import os
import shutil
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from finetune.args import TrainArgs
from finetune.errors import SettingError
from finetune.ranks.distributed import from_all_ranks, get_rank, get_world_size, together
from finetune.run.manifest import MANIFEST, checkpoint_name, steps_on_disk, unfinished, write_atomically
from finetune.run.record import Record

logger = logging.getLogger(__name__)

METRICS_FILES = ("metrics.train.jsonl", "metrics.eval.jsonl")
SUMMARY_FILE = "summary.txt"


class RunDir:
    """Machines may each have a disk of their own. On each disk, the lowest rank is the folder's keeper."""

    def __init__(
        self, run_dir: str, exit_stack: ExitStack, must_be_shared: bool, is_dry: bool = False
    ) -> None:
        """With `is_dry` it refuses the same folders, and writes nothing."""
        self.is_dry = is_dry
        with together():
            self.path = require_our_folder(run_dir)
            if not is_dry:
                self.path.mkdir(parents=True, exist_ok=True)
        self.checkpoints = self.path / "checkpoints"
        self.scratch = self.checkpoints / ".scratch.partial"
        self.keepers = from_all_ranks(self._lowest_rank_on_this_disk())  # for each rank
        self.is_keeper = self.keepers[get_rank()] == get_rank()
        with together():
            if must_be_shared and any(self.keepers):
                raise SettingError("run_dir", "is not shared by all machines. Share it, or set `ckpt_store`")
            if self.is_keeper:
                self._lock(exit_stack)

    def _lowest_rank_on_this_disk(self) -> int:
        if get_world_size() == 1 or self.is_dry:
            return 0
        marks = [self.path / name for name in from_all_ranks(f".rank-{uuid.uuid4().hex}")]
        try:
            with together():
                marks[get_rank()].touch()
            with together():
                return next(rank for rank, mark in enumerate(marks) if mark.exists())
        finally:
            marks[get_rank()].unlink(missing_ok=True)

    def _lock(self, exit_stack: ExitStack) -> None:
        """The system drops the lock when its process ends, however it ends."""
        lock = self.path / ".lock"
        if self.is_dry and not lock.exists():
            return
        file = exit_stack.enter_context(lock.open("r+" if self.is_dry else "a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingError(
                "run_dir", f"is {self.path}, which a live run is using. Stop it, or choose another folder"
            ) from None
        except OSError as error:
            logger.warning(f"{self.path} cannot be locked ({error}). Make sure that no other run uses it")

    def has_history(self) -> bool:
        """Whether an earlier start logged or saved a step. Every rank asks, and gets rank 0's answer."""
        with together():
            is_used = bool(steps_on_disk(self.checkpoints)) or (self.path / "metrics.train.jsonl").exists()
        return from_all_ranks(is_used)[0]

    def write_record(self, args: TrainArgs, record: Record) -> None:
        write_atomically(self.path / "run.json", record.encode())
        settings = yaml.safe_dump(asdict(args), sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "args.yaml", settings.encode())

    def write_summary(self, text: str) -> None:
        with together():
            if get_rank() == 0:
                write_atomically(self.path / SUMMARY_FILE, text.encode(errors="backslashreplace"))

    def restore_metrics(self, checkpoint: Path | None) -> None:
        """Steps after the checkpoint will be logged again, so the files go back to its copies."""
        for name in METRICS_FILES:
            if checkpoint and (checkpoint / "state" / name).is_file():
                write_atomically(self.path / name, (checkpoint / "state" / name).read_bytes())
            else:
                (self.path / name).unlink(missing_ok=True)

    def prune(self, keep: int, best: int | None) -> None:
        for step in set(steps_on_disk(self.checkpoints)[:-keep]) - {best}:
            old = self.checkpoints / checkpoint_name(step)
            shutil.rmtree(old.rename(unfinished(old)), ignore_errors=True)

    def clear_unfinished_saves(self) -> None:
        for partial in self.checkpoints.glob(".checkpoint_*.partial"):
            shutil.rmtree(partial, ignore_errors=True)

    def tidy(self, step: int) -> None:
        """Clears the scratch folder away. A checkpoint later than `step` is damaged, and is set aside."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        for later in steps_on_disk(self.checkpoints):
            if later > step:
                aside = self.checkpoints / f"damaged_{later:06d}"
                shutil.rmtree(aside, ignore_errors=True)
                (self.checkpoints / checkpoint_name(later)).rename(aside)


def require_our_folder(run_dir: str) -> Path:
    folder = Path(run_dir).expanduser()
    if not run_dir:
        raise SettingError("run_dir", "is missing. Name a folder for the run's checkpoints and metrics")
    if os.path.exists(folder) and not folder.is_dir():
        raise SettingError("run_dir", f"is {folder}, which is a file. Name a folder")
    obstacle = _why_unwritable(folder)
    if obstacle:
        raise SettingError("run_dir", f"is {folder}, which cannot be written ({obstacle}). Choose another")
    if not (folder / "run.json").exists() and not any(folder.glob(f"checkpoints/*/{MANIFEST}")):
        for name in ("args.yaml", *METRICS_FILES):
            if (folder / name).exists():
                raise SettingError("run_dir", f"holds another run's {name}. Choose another folder")
    return folder


def _why_unwritable(folder: Path) -> str:
    """It leaves nothing behind, and writes nothing in a folder that exists."""
    try:
        if folder.exists():
            return "" if os.access(folder, os.W_OK | os.X_OK) else "no permission, or a read-only disk"
        nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return str(error.strerror)
    return ""


def read_metrics(run_dir: str | Path, kind: str) -> list[dict[str, Any]]:
    """Without a last line that a kill cut short."""
    path = Path(run_dir, f"metrics.{kind}.jsonl")
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        try:
            rows.append(json.loads(line))
        except ValueError:
            break
    return rows

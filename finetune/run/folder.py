"""A run's folder: where it is, its lock, and the files in it."""

import fcntl
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from finetune.args import TrainArgs, require
from finetune.data.read.sources import source_names
from finetune.errors import URL_LOGIN, SettingError, UserError, hide_secrets
from finetune.files import whole_text_file
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank, get_world_size
from finetune.run.record import (
    MALFORMED,
    MANIFEST,
    MAX_JSON_BYTES,
    Damaged,
    Record,
    checkpoint_name,
    checksum,
    dotted_settings,
    read_manifest,
    steps_on_disk,
    unfinished,
    write_atomically,
)

logger = logging.getLogger(__name__)

# --- The folders and URLs that the settings name.

KEEP_SECRET = "is written to the run's files, so put credentials in the environment"


def is_same_place(first: str, second: str) -> bool:
    return _place(first) == _place(second)


def _place(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if "://" in path else os.path.realpath(os.path.expanduser(path))


def check_places(run_dir: str, ckpt_store: str, resume_path: str) -> None:
    for key, url in (("ckpt_store", ckpt_store), ("resume.path", resume_path)):
        require(not URL_LOGIN.search(url) and "?" not in url.partition("://")[2], key, KEEP_SECRET)
    if ckpt_store and is_same_place(ckpt_store, run_dir):
        raise SettingError("ckpt_store", "is `run_dir` itself. Name another place, or leave it empty")


def require_sound_places(args: TrainArgs) -> None:
    """It touches none of them."""
    require(
        not _is_url(args.run_dir),
        "run_dir",
        "is a URL. Name a local folder, and give the URL as `ckpt_store`",
    )
    require(not _is_url(args.cache_dir), "cache_dir", "is a URL. Name a local folder")
    for key, value in dotted_settings(args).items():
        is_users_text = key.startswith("chat_template_kwargs.")
        require(is_users_text or hide_secrets(str(value)) == str(value), key, KEEP_SECRET)
    check_places(args.run_dir, args.ckpt_store, args.resume.path)

    data = args.data
    sources = source_names(data.data) + source_names(data.instruct_data)
    if not args.no_eval:
        sources += source_names(data.eval_instruct_data)
    for key in ("run_dir", "ckpt_store", "cache_dir"):
        written = getattr(args, key)
        for source in sources:
            if written and _is_read_with(written, source):
                raise SettingError(
                    key, f"is inside {source}, so its files would be read as data. Choose a folder outside it"
                )


def _is_url(path: str) -> bool:
    return bool(re.match(r"[\w+:.-]{2,}:/", path))  # one slash is enough: `Path` drops the second


def _is_read_with(written: str, source: str) -> bool:
    """A data folder is read with all that lies in it, apart from what is hidden."""
    folder = Path(_place(source))
    inner = Path(_place(written))
    if not (os.path.isdir(folder) and inner.is_relative_to(folder)):
        return False
    return not any(part.startswith(".") for part in inner.relative_to(folder).parts)


# --- A run's folder: which ranks share it, its lock, and the files beside the checkpoints.

METRICS_FILES = ("metrics.train.jsonl", "metrics.eval.jsonl")
SUMMARY_FILE = "summary.txt"


class RunDir:
    """Machines may each have a disk of their own. On each disk, the lowest rank is the folder's keeper."""

    def __init__(
        self, run_dir: str, exit_stack: ExitStack, must_be_shared: bool, is_dry: bool = False
    ) -> None:
        """With `is_dry` it refuses the same folders, and writes nothing."""
        self.is_dry = is_dry
        with fail_on_all_ranks():
            self.path = require_our_folder(run_dir)
            if not is_dry:
                self.path.mkdir(parents=True, exist_ok=True)
        self.checkpoints = self.path / "checkpoints"
        self.scratch = self.checkpoints / ".scratch.partial"
        self.keepers = from_all_ranks(self._lowest_rank_on_this_disk())  # for each rank
        self.is_keeper = self.keepers[get_rank()] == get_rank()
        with fail_on_all_ranks():
            if must_be_shared and any(self.keepers):
                raise SettingError("run_dir", "is not shared by all machines. Share it, or set `ckpt_store`")
            if self.is_keeper:
                self._lock(exit_stack)

    def _lowest_rank_on_this_disk(self) -> int:
        if get_world_size() == 1 or self.is_dry:
            return 0
        marks = [self.path / name for name in from_all_ranks(f".rank-{uuid.uuid4().hex}")]
        try:
            with fail_on_all_ranks():
                marks[get_rank()].touch()
            with fail_on_all_ranks():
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
        with fail_on_all_ranks():
            is_used = bool(steps_on_disk(self.checkpoints)) or (self.path / "metrics.train.jsonl").exists()
        return from_all_ranks(is_used)[0]

    def write_record(self, args: TrainArgs, record: Record) -> None:
        write_atomically(self.path / "run.json", record.encode())
        settings = yaml.safe_dump(asdict(args), sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "args.yaml", settings.encode())

    def write_summary(self, text: str) -> None:
        with fail_on_all_ranks():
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


# --- The latest result of `finetune eval` on a run, kept in its folder for the report and the model card.

SCORES_FILE = "latest_scores.json"
SCORES_VERSION = 1
MAX_MISTAKES = 200
MAX_TEXT_CHARS = 2_000


class StaleScores(UserError):
    """There are scores, but they must not be shown. The message says why."""


def score_provenance(checkpoint: Path, run_id: str | None, files: list[Path]) -> dict[str, Any] | None:
    """What the scores hold for. The manifest stands for the weights, since it has their checksums.

    None if the checkpoint was pruned, or replaced by another run's, since the model was loaded.
    """
    try:
        if read_manifest(checkpoint).run_id != run_id:
            return None
        return {
            "checkpoint": checkpoint.name,
            "manifest": checksum(checkpoint / MANIFEST),
            "files": {str(file): checksum(file) for file in files},
        }
    except (OSError, Damaged):
        return None


def write_scores(run_dir: Path, result: dict[str, Any], ties: dict[str, Any]) -> None:
    """In place of `replies`, it holds the tuned model's first `mistakes`."""
    mistakes: list[dict[str, str]] = []
    for row in result["replies"]:
        if row["tuned"]["mistake"] and len(mistakes) < MAX_MISTAKES:
            texts = row | row["tuned"]
            keys = ("source", "line", "prompt", "expected", "answer", "mistake")
            mistakes.append({key: _shortened(str(texts[key])) for key in keys})
    stored = {key: value for key, value in result.items() if key != "replies"}
    stored |= {"version": SCORES_VERSION, "ties": ties, "mistakes": mistakes}
    stored["wrong"] = sum(bool(row["tuned"]["mistake"]) for row in result["replies"])
    try:
        with whole_text_file(run_dir / SCORES_FILE, may_replace=True) as file:
            json.dump(stored, file, indent=1)
    except OSError as error:
        logger.info(f"The report will lack these scores: {run_dir} cannot be written ({error.strerror})")


def _shortened(text: str) -> str:
    return f"{text[:MAX_TEXT_CHARS]} ..." if len(text) > MAX_TEXT_CHARS else text


def read_scores(run_dir: Path, checkpoint: Path) -> dict[str, Any] | None:
    """None if the run was never scored. Raises StaleScores unless they hold for `checkpoint` today."""
    path = run_dir / SCORES_FILE
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(MAX_JSON_BYTES))
        problem = _why_stale(stored, checkpoint)
    except (OSError, *MALFORMED):
        problem = "cannot be read"
    if problem:
        raise StaleScores(f"The stored scores {problem}")
    return stored


def _why_stale(stored: dict[str, Any], checkpoint: Path) -> str:
    if stored["version"] != SCORES_VERSION:
        return "are from a newer release"
    ties = stored["ties"]
    if ties["checkpoint"] != checkpoint.name:
        return f"are of {ties['checkpoint']}, not of {checkpoint.name}"
    if ties["manifest"] != checksum(checkpoint / MANIFEST):
        return f"are of an earlier {checkpoint.name}"
    for name, digest in ties["files"].items():
        if Path(name).is_file() and checksum(Path(name)) != digest:  # a file that has gone changes no score
            return f"are of {Path(name).name} before it was changed"
    return ""

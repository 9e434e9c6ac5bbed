"""A run's folder: where it may be, its lock, and the files beside its checkpoints."""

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

from finetune.args import TrainArgs
from finetune.data.read.sources import source_names
from finetune.errors import URL_LOGIN, SettingError, UserError, hide_secrets, require
from finetune.files import read_json, whole_text_file, write_atomically
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank, get_world_size
from finetune.run.record import (
    MALFORMED,
    MANIFEST,
    Damaged,
    Record,
    checkpoint_name,
    checksum,
    dotted_settings,
    read_manifest,
    steps_on_disk,
)
from finetune.run.store import Store

logger = logging.getLogger(__name__)

METRICS_FILES = ("metrics.train.jsonl", "metrics.eval.jsonl", "metrics.answers.jsonl")
SUMMARY_FILE = "summary.txt"
SCORES_FILE = "latest_scores.json"
SCORES_VERSION = 1
MAX_MISTAKES = 200  # the most wrong answers that SCORES_FILE lists
MAX_TEXT_CHARS = 2_000
URL = re.compile(r"[\w+:.-]{2,}:/")  # matches a single slash, as `Path` collapses `://` to `:/`


class RunDir:
    """A run's folder. Machines may have separate disks: each disk's lowest rank ("keeper") manages it."""

    def __init__(
        self,
        run_dir: str,
        exit_stack: ExitStack,
        must_be_shared: bool,
        store: Store | None = None,
        is_dry: bool = False,
    ) -> None:
        """Locks the folder until `exit_stack` ends. `is_dry` makes the same checks, but writes nothing."""
        self.store, self.is_dry = store, is_dry
        with fail_on_all_ranks():
            self.path = require_our_folder(run_dir)
            if not is_dry:
                self.path.mkdir(parents=True, exist_ok=True)
        self.checkpoints = self.path / "checkpoints"
        self.scratch = self.checkpoints / ".scratch.partial"  # holds downloads from a `resume.path` URL
        # keepers[r] is the lowest rank that shares rank r's disk. It locks, publishes and prunes there.
        self.keepers = from_all_ranks(self._lowest_rank_on_this_disk())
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
        """Keeps other runs out. The system drops the lock when this process ends, however it ends."""
        lock = self.path / ".lock"
        if self.is_dry and not lock.exists():
            return
        file = exit_stack.enter_context(lock.open("r+" if self.is_dry else "a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            problem = f"is {self.path}, which a live run is using. Stop it, or choose another folder"
            raise SettingError("run_dir", problem) from None
        except OSError as error:
            logger.warning(f"{self.path} cannot be locked ({error}). Make sure that no other run uses it")

    def write_record(self, args: TrainArgs, record: Record) -> None:
        write_atomically(self.path / "run.json", record.encode())
        settings = yaml.safe_dump(asdict(args), sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "args.yaml", settings.encode())

    def write_summary(self, text: str) -> None:
        with fail_on_all_ranks():
            if get_rank() == 0:
                write_atomically(self.path / SUMMARY_FILE, text.encode(errors="backslashreplace"))

    def restore_metrics(self, checkpoint: Path | None) -> None:
        """Resets the metrics files to the checkpoint's copies, as later steps will be logged again."""
        for name in METRICS_FILES:
            if checkpoint and (checkpoint / "state" / name).is_file():
                write_atomically(self.path / name, (checkpoint / "state" / name).read_bytes())
            else:
                (self.path / name).unlink(missing_ok=True)

    def clear_unfinished_saves(self) -> None:
        for partial in self.checkpoints.glob(".checkpoint_*.partial"):
            shutil.rmtree(partial, ignore_errors=True)

    def tidy(self, step: int) -> None:
        """Removes the scratch folder. A checkpoint later than `step` is damaged, and is set aside."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        for later in steps_on_disk(self.checkpoints):
            if later > step:
                aside = self.checkpoints / f"damaged_{later:06d}"
                shutil.rmtree(aside, ignore_errors=True)
                (self.checkpoints / checkpoint_name(later)).rename(aside)


def open_run_dir(args: TrainArgs, exit_stack: ExitStack, is_dry: bool = False) -> RunDir:
    store = None
    with fail_on_all_ranks():
        require_sound_places(args)
        if args.ckpt_store:
            store = Store(args.ckpt_store)
            store.check_access()
    must_be_shared = not (store or args.no_ckpt)
    return RunDir(args.run_dir, exit_stack, must_be_shared, store, is_dry)


def require_our_folder(run_dir: str) -> Path:
    """Refuses a folder that cannot be written, or that holds another program's run. It changes nothing."""
    require(bool(run_dir), "run_dir", "is missing. Name a folder for the run's checkpoints and metrics")
    folder = Path(run_dir).expanduser()
    require(not os.path.isfile(folder), "run_dir", f"is {folder}, which is a file. Name a folder")
    try:
        if not folder.is_dir():
            nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
            tempfile.TemporaryFile(dir=nearest).close()
        elif not os.access(folder, os.W_OK | os.X_OK):
            raise OSError(0, "no permission, or a read-only disk")
    except OSError as error:
        problem = f"is {folder}, which cannot be written ({error.strerror}). Choose another"
        raise SettingError("run_dir", problem) from None
    if not (folder / "run.json").exists() and not any(folder.glob(f"checkpoints/*/{MANIFEST}")):
        for name in ("args.yaml", *METRICS_FILES):
            if (folder / name).exists():
                raise SettingError("run_dir", f"holds another run's {name}. Choose another folder")
    return folder


def require_sound_places(args: TrainArgs) -> None:
    """Checks the folders and URLs that the settings name, without touching them."""
    if URL.match(args.run_dir):
        raise SettingError("run_dir", "is a URL. Name a local folder, and give the URL as `ckpt_store`")
    require(not URL.match(args.cache_dir), "cache_dir", "is a URL. Name a local folder")
    for key, value in dotted_settings(args).items():
        text = str(value)
        has_secret = hide_secrets(text) != text and not key.startswith("chat_template_kwargs.")
        if key in ("ckpt_store", "resume.path"):
            has_secret = has_secret or bool(URL_LOGIN.search(text)) or "?" in text.partition("://")[2]
        require(not has_secret, key, "is written to the run's files, so put credentials in the environment")
    if args.ckpt_store and real_place(args.ckpt_store) == real_place(args.run_dir):
        raise SettingError("ckpt_store", "is `run_dir` itself. Name another place, or leave it empty")

    sources = source_names(args.data.data) + source_names(args.data.instruct_data)
    if not args.no_eval:
        sources += source_names(args.data.eval_instruct_data)
    for key in ("run_dir", "ckpt_store", "cache_dir"):
        for source in sources:
            if getattr(args, key) and _is_read_with(getattr(args, key), source):
                problem = f"is inside {source}, so its files would be read as data"
                raise SettingError(key, f"{problem}. Choose a folder outside it")


def real_place(path: str) -> str:
    """A folder or URL in canonical form, so that two spellings of one place compare equal."""
    path = path.removeprefix("file://")
    return path.rstrip("/") if "://" in path else os.path.realpath(os.path.expanduser(path))


def _is_read_with(written: str, source: str) -> bool:
    """Whether `written` lies in the data folder `source` and is not hidden, so would be read as data."""
    folder, inner = Path(real_place(source)), Path(real_place(written))
    if not (os.path.isdir(folder) and inner.is_relative_to(folder)):
        return False
    return not any(part.startswith(".") for part in inner.relative_to(folder).parts)


# --- The latest result of `finetune eval` on a run, kept in its folder for the report and the model card.


class StaleScores(UserError):
    """There are scores, but they must not be shown. The message says why."""


def score_provenance(checkpoint: Path, run_id: str | None, files: list[Path]) -> dict[str, Any] | None:
    """What was scored, and on which files. The manifest stands for the weights, since it has their checksums.

    None if the checkpoint was pruned, or replaced by another run's, since the model was loaded.
    """
    try:
        if read_manifest(checkpoint).run_id != run_id:
            return None
        checksums = {str(file): checksum(file) for file in files}
        return {
            "checkpoint": checkpoint.name,
            "manifest": checksum(checkpoint / MANIFEST),
            "files": checksums,
        }
    except (OSError, Damaged):
        return None


def write_scores(run_dir: Path, result: dict[str, Any], provenance: dict[str, Any]) -> None:
    """Stores an eval result. Of its `replies`, only the tuned model's first mistakes are kept."""
    wrong = [row | row["tuned"] for row in result["replies"] if row["tuned"]["mistake"]]
    keys = ("source", "line", "prompt", "expected", "answer", "mistake")
    mistakes = [{key: _shortened(str(row[key])) for key in keys} for row in wrong[:MAX_MISTAKES]]
    stored = {key: value for key, value in result.items() if key != "replies"}
    stored |= {"version": SCORES_VERSION, "ties": provenance, "mistakes": mistakes, "wrong": len(wrong)}
    try:
        with whole_text_file(run_dir / SCORES_FILE, may_replace=True) as file:
            json.dump(stored, file, indent=1)
    except OSError as error:
        logger.info(f"The report will lack these scores: {run_dir} cannot be written ({error.strerror})")


def _shortened(text: str) -> str:
    return f"{text[:MAX_TEXT_CHARS]} ..." if len(text) > MAX_TEXT_CHARS else text


def read_scores(run_dir: Path, checkpoint: Path) -> dict[str, Any] | None:
    """The stored scores, or None. Raises StaleScores if `checkpoint` or the scored files differ."""
    if not (run_dir / SCORES_FILE).is_file():
        return None
    try:
        stored = read_json(run_dir / SCORES_FILE)
        problem = _why_stale(stored, checkpoint)
    except (OSError, *MALFORMED):
        problem = "cannot be read"
    if problem:
        raise StaleScores(f"The stored scores {problem}")
    return stored


def _why_stale(stored: dict[str, Any], checkpoint: Path) -> str:
    if stored["version"] != SCORES_VERSION:
        return "are from a newer release"
    scored = stored["ties"]  # the checkpoint and files that were scored, from `score_provenance`
    if scored["checkpoint"] != checkpoint.name:
        return f"are of {scored['checkpoint']}, not of {checkpoint.name}"
    if scored["manifest"] != checksum(checkpoint / MANIFEST):
        return f"are of an earlier {checkpoint.name}"
    for name, digest in scored["files"].items():
        if Path(name).is_file() and checksum(Path(name)) != digest:  # deleted files are ignored
            return f"are of {Path(name).name} before it was changed"
    return ""

"""The JSON files that describe a run and its checkpoints: the record, the manifest and `best.json`.

Any of them may be damaged, or come from a newer release. checkpoint.py says when they are written.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs
from finetune.errors import UserError
from finetune.files import (
    MAX_JSON_BYTES,
    json_bytes,
    newer_release,
    read_json,
    sync,
    unfinished,
    write_atomically,
)

RUN_VERSION = 1
STATE_VERSION = 1
RECORD = "state/run.json"  # this path and the next are relative to a checkpoint's folder
MANIFEST = "state/manifest.json"
MARKER = "best.json"  # written in the `checkpoints` folder, to name the best checkpoint's step
# The exceptions that come from using JSON that is invalid or has an unexpected structure.
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)

# Keys of a record's `fingerprints`, for what judges the answers that a model samples.
REWARD_CODE, TEACHER = JUDGES = ("code of the rewards", "teacher")

# Keys of a record's `extra`.
STARTED_IN = "started_in"  # the folder that the settings' relative paths start from
# Set if the base model is our own export, saved in a more precise dtype as rounding would undo its tuning.
NEEDED_DTYPE = "needed_dtype"
DATA_SIZE = "data_size"  # the dataset's size, which an export's model card reports
REPLIES = "replies"  # what the training replies are like, such as their labels
IS_UNSCORED = "is_unscored"  # the run halted in this step's evaluation, so resuming starts with that
EVAL_HISTORY_KEY = "eval_data"  # the eval data's fingerprint, and the first step scored on that data
BEST_KEY = "early_stopping"  # the best checkpoint's step and eval loss, and the evals since without a gain
# A flag inside BEST_KEY: training continued with no comparable eval, so the stored best is no longer used.
IS_OUTDATED = "is_outdated"


@dataclass
class Record:
    """What a run was given, and how far it has come: its `run.json`, and each checkpoint's copy."""

    run_id: str
    settings: dict[str, Any]  # by dotted key, with `auto` resolved where it affects the result
    date: str
    hub_commit: str | None
    fingerprints: dict[str, str]
    total_steps: int
    step: int = 0
    epochs_done: float = 0.0
    position: dict[str, Any] | None = None  # where to resume in the data, in the task's own format
    optimizer: dict[str, Any] = field(default_factory=dict)  # the optimizer's non-tensor state
    extra: dict[str, Any] = field(default_factory=dict)

    def encode(self) -> bytes:
        return json_bytes({"version": RUN_VERSION, **vars(self)})


def decode_record(content: bytes, place: object) -> Record:
    try:
        fields = json.loads(content)
        version = fields.pop("version")
        if version <= RUN_VERSION:
            record = Record(**fields)
            kinds = (record.settings, dict), (record.fingerprints, dict), (record.step, int)
            if all(isinstance(value, kind) for value, kind in kinds):
                return record
            raise TypeError
    except MALFORMED as error:
        raise UserError(f"{place} is not the record of a run. Choose another `run_dir`") from error
    raise newer_release(version, place)


def read_record(path: Path) -> Record:
    with path.open("rb") as file:
        return decode_record(file.read(MAX_JSON_BYTES), path)


def dotted_settings(args: TrainArgs) -> dict[str, Any]:
    """The settings as a record stores them: JSON values under flat keys such as `optim.lr`."""

    def flat(tree: dict[str, Any], prefix: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in tree.items():
            found |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        return found

    return json.loads(json.dumps(flat(asdict(args), "")))


def first_comparable_step(extra: dict[str, Any]) -> int:
    """The first step scored on the current eval data. 0 for earlier releases, which did not note it."""
    return extra.get(EVAL_HISTORY_KEY, {}).get("from_step", 0)


# --- The manifest: the checksum of each of a checkpoint's files.


class Damaged(UserError):
    """A checkpoint is not as it was written, so an earlier one may be tried."""


@dataclass
class Manifest:
    run_id: str
    files: dict[str, str]  # maps each file's path within the checkpoint to its SHA-256

    def encode(self) -> bytes:
        return json.dumps({"version": STATE_VERSION, **asdict(self)}, indent=2, sort_keys=True).encode()

    def holds(self, folder: Path, name: str) -> bool:
        return (folder / name).is_file() and checksum(folder / name) == self.files[name]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def decode_manifest(content: bytes, place: object) -> Manifest:
    try:
        fields = json.loads(content)
        if fields["version"] <= STATE_VERSION:
            files = dict(fields["files"])
            # These names are joined to a folder and downloaded to, so none may lead out of it.
            if any({"", ".."} & set(name.split("/")) or "\0" in name for name in files):
                raise ValueError
            return Manifest(fields["run_id"], files)
    except MALFORMED as error:
        raise Damaged(f"{place} is damaged: {MANIFEST} is not valid") from error
    raise newer_release(fields["version"], place)


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise Damaged(f"{folder} is damaged: it has no {MANIFEST}")
    with (folder / MANIFEST).open("rb") as file:
        return decode_manifest(file.read(MAX_JSON_BYTES), folder)


def verify(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    for name in manifest.files:
        if not manifest.holds(folder, name):
            raise Damaged(f"{folder} is damaged: {name} is missing or does not match its checksum")
    return manifest


def publish(final: Path, manifest: Manifest) -> None:
    """Adds the manifest to `final`'s hidden folder, whose files are synced, and renames it to `final`."""
    partial = unfinished(final)
    write_atomically(partial / MANIFEST, manifest.encode())
    for folder, _, _ in os.walk(partial):
        sync(Path(folder))
    partial.rename(final)
    sync(final.parent)


# --- A run's checkpoints, and which is the best. That one is never pruned.


@dataclass
class Checkpoint:
    folder: Path
    record: Record
    is_on_disk: bool = True  # False after a dry run, which downloads nothing from a store


def checkpoint_name(step: int) -> str:
    return f"checkpoint_{step:06d}"


def steps_in(names: Iterable[str]) -> list[int]:
    """The steps in checkpoint folders' names, sorted. A renamed folder is never resumed or pruned."""
    matches = (re.fullmatch(r"checkpoint_(\d{6}|[1-9]\d{6,})", name, re.ASCII) for name in names)
    return sorted(int(match[1]) for match in matches if match)


def steps_on_disk(checkpoints: Path) -> list[int]:
    return steps_in(path.name for path in checkpoints.glob("checkpoint_*"))


def best_step(record: Record) -> int | None:
    return record.extra.get(BEST_KEY, {}).get("step")


def chosen_step(record: Record) -> int | None:
    """The step whose checkpoint is the run's result: the best, unless outdated. None means the newest."""
    return None if record.extra.get(BEST_KEY, {}).get(IS_OUTDATED) else best_step(record)


def marker_of(record: Record) -> bytes | None:
    step = chosen_step(record)
    return json.dumps({"version": 1, "step": step}).encode() if step else None


def mark_best(checkpoints: Path, record: Record) -> None:
    if marker := marker_of(record):
        write_atomically(checkpoints / MARKER, marker)
    else:
        (checkpoints / MARKER).unlink(missing_ok=True)


def chosen_checkpoint(checkpoints: Path) -> Path:
    """The folder of the best checkpoint if `best.json` names one, or else of the newest."""
    steps = steps_on_disk(checkpoints)
    if not steps:
        raise UserError(f"There is no checkpoint in {checkpoints}. Wait for one, or train without `no_ckpt`")
    best = read_json(checkpoints / MARKER, version=1) or {"step": steps[-1]}
    if best.get("step") not in steps:
        raise UserError(f"{checkpoints / MARKER} names a missing checkpoint. Name a checkpoint's folder")
    return checkpoints / checkpoint_name(int(best["step"]))

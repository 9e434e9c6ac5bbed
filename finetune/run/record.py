"""A run's record and its checkpoints' manifests: writing them, and reading them back."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs
from finetune.errors import UserError
from finetune.files import read_json, sync, unfinished, write_atomically

logger = logging.getLogger(__name__)

# --- What a run was given, and how far it has come.

RUN_VERSION = 1
RECORD = "state/run.json"  # in a checkpoint
STARTED_IN = "started_in"  # in `extra`: the folder that the settings' relative paths start from
NEEDED_DTYPE = "needed_dtype"  # in `extra`: that of a base model which was widened to keep its training
DATA_SIZE = "data_size"  # in `extra`: as `RunPlan` has it


@dataclass
class Record:
    """A run's `run.json`, and each checkpoint's `state/run.json`."""

    run_id: str
    settings: dict[str, Any]  # by dotted key, with `auto` resolved where it affects the result
    date: str
    hub_commit: str | None
    fingerprints: dict[str, str]
    total_steps: int
    step: int = 0
    epochs_done: float = 0.0
    position: dict[str, Any] | None = None  # in the data, as the task describes it
    optimizer: dict[str, Any] = field(default_factory=dict)  # its state, apart from tensors
    extra: dict[str, Any] = field(default_factory=dict)  # whatever a feature keeps, under its own name

    def encode(self) -> bytes:
        return json.dumps({"version": RUN_VERSION, **vars(self)}, indent=2).encode() + b"\n"


def dotted_settings(args: TrainArgs) -> dict[str, Any]:
    def flat(tree: dict[str, Any], prefix: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in tree.items():
            if isinstance(value, dict):
                found |= flat(value, f"{prefix}{key}.")
            else:
                found[prefix + key] = value
        return found

    return json.loads(json.dumps(flat(asdict(args), "")))


# --- A checkpoint's folder on disk: its name, its checksums, and how it is made to appear whole.

STATE_VERSION = 1
MANIFEST = "state/manifest.json"


@dataclass
class Manifest:
    run_id: str
    files: dict[str, str]  # path in the folder: SHA-256

    def encode(self) -> bytes:
        return json.dumps({"version": STATE_VERSION, **asdict(self)}, indent=2, sort_keys=True).encode()

    def holds(self, folder: Path, name: str) -> bool:
        return (folder / name).is_file() and checksum(folder / name) == self.files[name]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checkpoint_name(step: int) -> str:
    return f"checkpoint_{step:06d}"


def steps_in(names: Iterable[str]) -> list[int]:
    """Oldest first. A folder that the user has renamed is not ours to resume from or to prune."""
    matches = (re.fullmatch(r"checkpoint_(\d{6}|[1-9]\d{6,})", name, re.ASCII) for name in names)
    return sorted(int(match[1]) for match in matches if match)


def steps_on_disk(checkpoints: Path) -> list[int]:
    return steps_in(path.name for path in checkpoints.glob("checkpoint_*"))


def publish(final: Path, manifest: Manifest) -> None:
    """Gives an unfinished folder, whose files are synced, its name."""
    partial = unfinished(final)
    write_atomically(partial / MANIFEST, manifest.encode())
    for folder, _, _ in os.walk(partial):
        sync(Path(folder))
    partial.rename(final)
    sync(final.parent)


# --- Reads manifests and records back. Any of them may be damaged, or come from a newer release.

MAX_JSON_BYTES = 64 * 2**20
# What JSON of another shape raises.
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class Damaged(UserError):
    """A checkpoint is not as it was written, so an earlier one may be tried."""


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
    raise UserError(
        f"{place} has state version {fields['version']}, and this release reads up to "
        f"{STATE_VERSION}. Upgrade lean-finetune"
    )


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


def chosen_checkpoint(checkpoints: Path) -> Path:
    steps = steps_on_disk(checkpoints)
    if not steps:
        raise UserError(f"There is no checkpoint in {checkpoints}. Wait for one, or train without `no_ckpt`")
    marker = checkpoints / "best.json"
    best = read_json(marker) if marker.is_file() else {"version": 1, "step": steps[-1]}
    if best.get("version") != 1 or best.get("step") not in steps:
        raise UserError(f"{marker} names no checkpoint that is there. Name a checkpoint's folder")
    return checkpoints / checkpoint_name(int(best["step"]))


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
    raise UserError(f"{place} has version {version}, from a newer release. Upgrade lean-finetune")


def read_record(path: Path) -> Record:
    with path.open("rb") as file:
        return decode_record(file.read(MAX_JSON_BYTES), path)


# --- Which checkpoint is the best. It is never pruned, and is what the run's folder means.
#
# The search lives in the run's record, so each checkpoint carries it. `best.json` is only a copy.

BEST_KEY = "early_stopping"  # in the record's `extra`
MARKER = "best.json"
IS_OUTDATED = "is_outdated"  # in the search: the run trained on, with no score to compare with the best


def best_step(record: Record) -> int | None:
    return record.extra.get(BEST_KEY, {}).get("step")


def chosen_step(record: Record) -> int | None:
    """The one that the run's folder means. None for the newest."""
    return None if record.extra.get(BEST_KEY, {}).get(IS_OUTDATED) else best_step(record)


def marker_of(record: Record) -> bytes | None:
    step = chosen_step(record)
    return json.dumps({"version": 1, "step": step}).encode() if step else None


def mark_best(checkpoints: Path, record: Record) -> None:
    marker = marker_of(record)
    if marker:
        write_atomically(checkpoints / MARKER, marker)
    else:
        (checkpoints / MARKER).unlink(missing_ok=True)


# --- Which of a run's eval losses can be compared. Its eval data may change between two starts.

EVAL_HISTORY_KEY = "eval_data"  # in the record's `extra`


def note_eval_data(record: Record, fingerprint: str, continued: Record | None) -> None:
    """`fingerprint` is empty without eval data. The run keeps the metrics of `continued`."""
    noted = continued.extra.get(EVAL_HISTORY_KEY) if continued else None
    if fingerprint and not noted:
        noted = {"fingerprint": fingerprint, "from_step": 0}
    elif fingerprint and noted and fingerprint != noted["fingerprint"]:
        logger.warning(f"The eval data changed, so losses up to step {record.step} are no longer compared")
        noted = {"fingerprint": fingerprint, "from_step": record.step + 1}
    if noted:
        record.extra[EVAL_HISTORY_KEY] = noted


def first_comparable_step(extra: dict[str, Any]) -> int:
    """`extra` is a record's. Earlier releases noted nothing in it."""
    return extra.get(EVAL_HISTORY_KEY, {}).get("from_step", 0)

"""Reads manifests and records back. Any of them may be damaged, or come from a newer release."""

import json
from pathlib import Path

from finetune.errors import UserError
from finetune.json_file import read_json
from finetune.run.manifest import MANIFEST, STATE_VERSION, Manifest, checkpoint_name, steps_on_disk
from finetune.run.record import RUN_VERSION, Record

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

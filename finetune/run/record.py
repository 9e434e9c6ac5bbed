"""What a run was given, and how far it has come."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs
from finetune.errors import UserError
from finetune.run.manifest import MAX_JSON_BYTES

RUN_VERSION = 1
RECORD = "state/run.json"  # in a checkpoint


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

    @staticmethod
    def decode(content: bytes, place: object) -> "Record":
        try:
            fields = json.loads(content)
            version = fields.pop("version")
            if version <= RUN_VERSION:
                record = Record(**fields)
                kinds = (record.settings, dict), (record.fingerprints, dict), (record.step, int)
                if all(isinstance(value, kind) for value, kind in kinds):
                    return record
                raise TypeError
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"{place} is not the record of a run. Choose another `run_dir`") from error
        raise UserError(f"{place} has version {version}, from a newer release. Upgrade lean-finetune")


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


def read_record(path: Path) -> Record:
    with path.open("rb") as file:
        return Record.decode(file.read(MAX_JSON_BYTES), path)

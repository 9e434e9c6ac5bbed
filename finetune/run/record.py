"""What a run was given, and how far it has come."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from finetune.args import TrainArgs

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

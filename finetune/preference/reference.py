"""The reference is the model that a run starts from. This is what the run and its checkpoints keep of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors
import safetensors.numpy

from finetune.errors import UserError

FOLDER = "reference"  # in a checkpoint. If the run started from an adapter, that lies here too
LOG_PROBS = f"{FOLDER}/log_probs.safetensors"
REFERENCE_VERSION = 1

# What the run started from. Only the last is too large to keep, and so cannot be had again.
Origin = Literal["base", "adapter", "full weights"]


@dataclass
class Reference:
    origin: Origin
    base: str = ""  # tells the base weights and their quantisation. Empty until the run has begun
    ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # of the pairs, ascending
    log_probs: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))  # of their two answers

    def add(self, ids: Sequence[np.ndarray], log_probs: Sequence[np.ndarray]) -> None:
        self.ids, firsts = np.unique(np.concatenate([self.ids, *ids]), return_index=True)
        self.log_probs = np.concatenate([self.log_probs, *log_probs])[firsts]

    def of(self, ids: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.ids, ids)
        assert np.array_equal(self.ids[places], ids), "a pair has no reference"
        return self.log_probs[places]

    def write(self, checkpoint: Path) -> None:
        arrays = {"ids": self.ids, "log_probs": self.log_probs}
        metadata = {"version": str(REFERENCE_VERSION), "origin": self.origin, "base": self.base}
        (checkpoint / FOLDER).mkdir()
        (checkpoint / LOG_PROBS).write_bytes(safetensors.numpy.save(arrays, metadata))


def read_reference(checkpoint: Path) -> Reference | None:
    """None if the run had no need of one."""
    path = checkpoint / LOG_PROBS
    if not path.is_file():
        return None
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
        if metadata["version"] != str(REFERENCE_VERSION):
            raise UserError(f"{path} was written by a newer release. Upgrade lean-finetune")
        ids, log_probs = file.get_tensor("ids"), file.get_tensor("log_probs")
    return Reference(metadata["origin"], metadata.get("base", ""), ids, log_probs)

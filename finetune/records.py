"""Plain records that pass between the data, the model and the loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Position:
    """Where a run is in its data. Groups of samples are named by their index in the epoch's order."""

    epoch: int = 0
    drawn: int = 0  # how many of the epoch's groups the packer has taken
    waiting: tuple[int, ...] = ()  # the groups that the packer has taken, but not yet put in a pack


@dataclass
class Batch:
    x: np.ndarray  # input tokens: the samples' prefix trees, flattened depth first
    y: np.ndarray  # the next token for each of `x`; where samples branch, the first sample's
    positions: np.ndarray
    # One entry for each distinct prediction to train:
    loss_positions: np.ndarray  # index in `x` of the predicting token; it repeats where samples branch
    targets: np.ndarray
    loss_weights: np.ndarray  # how many samples make that prediction

    @property
    def sizes(self) -> list[int]:
        """The length of each tree. With `y` and `y_mask`, this describes a batch that shares nothing."""
        return np.diff(np.flatnonzero(self.positions == 0), append=len(self.x)).tolist()

    @property
    def y_mask(self) -> np.ndarray:
        return np.isin(np.arange(len(self.x)), self.loss_positions[self.loss_weights > 0])

    def padded(self, length: int) -> "Batch":
        """Pads with tokens that have no loss. A single document stays one, to keep its faster kernel."""
        padding = np.arange(length - len(self.x))
        start = len(self.x) if self.positions[-1] == len(self.x) - 1 else 0
        x, y = (np.pad(tokens, (0, len(padding)), mode="wrap") for tokens in (self.x, self.y))
        return replace(self, x=x, y=y, positions=np.concatenate([self.positions, start + padding]))


@dataclass
class Step:
    batches: list[Any]  # this rank's micro-batches; it may have none
    count: int  # what the summed loss is divided by: the trained tokens, or the pairs, of all ranks
    tokens: int  # the total over all ranks, without padding, before shared prefixes are merged
    epochs_done: float
    position: Position  # where the next step starts
    computed_tokens: int = 0  # the same total, with each shared prefix counted once
    flops: float = 0  # this rank's only, not counting activation recomputation
    count_name: str = "trained_tokens"  # what `count` counts, as the metrics name it
    measured: dict[str, float] = field(default_factory=dict)  # metrics that are known before any pass
    answers: list[dict[str, Any]] = field(default_factory=list)  # a few that the model gave, for the report
    is_last: bool = False  # whether the task ends the run with this step, ahead of its plan


@dataclass
class RunPlan:
    packs_per_step: int
    total_steps: int
    data_size: dict[str, int] = field(default_factory=dict)  # counts such as `eval_rows`
    eval_fingerprint: str = ""  # a hash of the eval data; empty if there is none
    replies: dict[str, Any] = field(default_factory=dict)  # the fields of a `TrainedReplies`


@dataclass
class TrainedWeights:
    """Reads the fp32 master weights, unsharded and one at a time, by the model's own parameter names."""

    shapes: Mapping[str, torch.Size]
    read: Callable[[str], Tensor]

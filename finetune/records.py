"""Plain records that pass between the data, the model and the loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.model.attention import Layout
from finetune.model.table import Table

# --- Plain records that cross between folders. They know nothing of where they come from or go.


@dataclass(frozen=True)
class Position:
    """All that is needed to carry on. Samples are counted by their place in the epoch's order."""

    epoch: int = 0
    drawn: int = 0
    waiting: tuple[int, ...] = ()  # drawn, but not packed yet


@dataclass
class Pairs:
    """Which of a batch's predictions make up each answer. One in the answers' common start is in both."""

    ids: np.ndarray  # [pairs]: a hash of the pair's tokens, the same wherever it is met
    entries: np.ndarray  # [answer tokens]: indices into the batch's `rows` and `targets`
    sides: np.ndarray  # [answer tokens], ascending: 2 * pair if it is the chosen answer's, else one more

    @property
    def lengths(self) -> np.ndarray:
        """[pairs, 2]: the tokens of the chosen and of the rejected answer."""
        return np.bincount(self.sides).reshape(-1, 2)


@dataclass
class Batch:
    x: np.ndarray  # tokens, depth first
    y: np.ndarray  # the token after each, in the first sample that runs through it
    positions: np.ndarray
    # One entry for each distinct prediction to train. A row recurs where samples part.
    rows: np.ndarray
    targets: np.ndarray
    counts: np.ndarray  # how many samples make that prediction; of pairs, only the chosen sides count
    pairs: Pairs | None = None

    @property
    def sizes(self) -> list[int]:
        """The length of each tree. With `y` and `y_mask`, this describes a batch that shares nothing."""
        return np.diff(np.flatnonzero(self.positions == 0), append=len(self.x)).tolist()

    @property
    def y_mask(self) -> np.ndarray:
        return np.isin(np.arange(len(self.x)), self.rows[self.counts > 0])

    def padded(self, length: int) -> "Batch":
        """Padding trains nothing. It continues a lone document, which so keeps its faster kernel."""
        padding = np.arange(length - len(self.x))
        start = len(self.x) if self.positions[-1] == len(self.x) - 1 else 0
        x, y = (np.pad(tokens, (0, len(padding)), mode="wrap") for tokens in (self.x, self.y))
        return replace(self, x=x, y=y, positions=np.concatenate([self.positions, start + padding]))


@dataclass
class Step:
    batches: list[Any]  # this rank's micro-batches; it may have none
    count: int  # what the summed loss is divided by: the trained tokens, or the pairs, of all ranks
    tokens: int  # of all ranks, without padding and before any sharing
    epochs_done: float
    position: Position  # where the next step starts
    computed_tokens: int = 0  # of all ranks, after sharing
    flops: float = 0  # of this rank, without recomputing
    chosen_tokens: int = 0  # of pairs: the sum of the batches' `counts` over all ranks


@dataclass
class RunPlan:
    packs_per_step: int
    total_steps: int
    data_size: dict[str, int] = field(default_factory=dict)  # for a model card
    eval_fingerprint: str = ""  # of what the run is scored on. Empty if there is nothing


@dataclass
class TrainedWeights:
    """The fp32 masters, whole and one at a time, under the model's own parameter names."""

    shapes: Mapping[str, torch.Size]
    read: Callable[[str], Tensor]


# --- One forward pass that a runner is asked for.


class Job(NamedTuple):
    """The arguments of `Transformer.forward`. What `head` gives is sent to every stage, so is small."""

    tokens: Tensor
    layout: Layout
    rows: Tensor
    head: Callable[[Tensor, Table], Tensor]

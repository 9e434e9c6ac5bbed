"""All that the loop and its checkpoints know of what is being trained."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from finetune.ranks.mesh import Parallel
from finetune.records import RunPlan, Step, TrainedWeights


class Task(Protocol):
    parallel: Parallel
    device: torch.device
    dtype: torch.dtype
    plan: RunPlan
    has_eval: bool
    has_perplexity: bool  # whether the loss is a cross-entropy
    metrics: tuple[str, ...]  # "loss", and the names of any other sums that `loss` gives
    hub_commit: str | None
    backend: str  # what `backend: auto` came to

    @property
    def recordings(self) -> int:
        """How many CUDA graphs it has made so far. A step that makes one says nothing of the speed."""

    @property
    def model(self) -> nn.Module: ...

    def warm_up(self) -> None:
        """Gets ready for the first step, and says what any wait is for. Called on every rank."""

    def train_steps(self, start: Any, /) -> Iterator[Step]:
        """From a position that `seek` gave. Every rank gets the same number of micro-batches.

        Each step is asked for after the update before it, so a task may make it with the current weights.
        """

    def eval_steps(self) -> Iterator[Step]: ...

    def loss(self, batch: Any, /) -> Tensor:
        """This rank's part of the sum for each of `metrics`, which the loop divides by the step's count."""

    def backward(self, batch: Any, factor: Tensor, /) -> Tensor:
        """Returns `loss`, and adds the loss's gradient times `factor` to the parameters'."""

    def write_weights(self, folder: Path, trained: TrainedWeights, /) -> None:
        """What other tools load. Called on rank 0, on a background thread."""

    def weights_bytes(self) -> int:
        """About what `write_weights` writes."""

    def fingerprints(self) -> dict[str, str]:
        """Of the inputs' content, under the names that an error shows. Called on every rank."""

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool, /) -> Any:
        """The position to go on from. With `epochs`, it also counts the steps that are left into `plan`."""

    def read_adapter(self, path: Path, /) -> dict[str, Tensor]:
        """Another tool's adapter, under the model's parameter names."""

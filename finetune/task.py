"""The interface through which the loop and its checkpoints use whatever is being trained."""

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
    metrics: tuple[str, ...]  # names the values that `loss()` returns; "loss" is one, or in `Step.measured`
    hub_commit: str | None
    backend: str  # the backend in use, with `auto` resolved

    @property
    def recordings(self) -> int:
        """How many CUDA graphs have been captured. A step that captures one is left out of the speed."""

    @property
    def model(self) -> nn.Module: ...

    def warm_up(self) -> None:
        """Does slow preparation, such as compiling, and logs what the wait is for. Called on every rank."""

    def train_steps(self, start: Any, /) -> Iterator[Step]:
        """The steps from `start`, a position from `seek`. Every rank gets equally many micro-batches.

        A step is requested only after the previous update, so a task may build it with the current weights.
        A step without micro-batches changes no weight. The task may raise `Halted`, here and in `eval_steps`.
        """

    def eval_steps(self) -> Iterator[Step]: ...

    def loss(self, batch: Any, /) -> Tensor:
        """This rank's part of the sum for each of `metrics`, which the loop divides by the step's count."""

    def backward(self, batch: Any, factor: Tensor, /) -> Tensor:
        """Returns the same sums as `loss`, and accumulates the loss's gradient, scaled by `factor`."""

    def write_weights(self, folder: Path, trained: TrainedWeights, /) -> None:
        """Writes the weights in formats that other tools load. Called on rank 0, on a background thread."""

    def weights_bytes(self) -> int:
        """Roughly how many bytes `write_weights` writes."""

    def fingerprints(self) -> dict[str, str]:
        """Hashes of the inputs, to detect changes on resuming. Errors show the keys. Called on every rank."""

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool, /) -> Any:
        """The position in the data to resume from. With `epochs`, it also updates `plan.total_steps`."""

    def read_adapter(self, path: Path, /) -> dict[str, Tensor]:
        """Reads a saved adapter, which may be another tool's, keyed by this model's parameter names."""

"""All that the loop and its checkpoints know of what is being trained."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from finetune.args import TrainArgs
from finetune.checkpointing.weights import TrainedWeights
from finetune.data.loader import RunPlan, Step
from finetune.distributed import together
from finetune.language import LanguageTask
from finetune.parallel import Parallel
from finetune.setup import open_inputs


class Task(Protocol):
    args: TrainArgs
    parallel: Parallel
    device: torch.device
    dtype: torch.dtype
    plan: RunPlan
    has_eval: bool
    hub_commit: str | None

    @property
    def model(self) -> nn.Module: ...

    def train_steps(self, start: Any, /) -> Iterator[Step]:
        """From a position that `seek` gave. Every rank gets the same number of micro-batches."""

    def eval_steps(self) -> Iterator[Step]: ...

    def loss(self, batch: Any, /) -> Tensor:
        """This rank's part of a sum, which the loop divides by the step's count."""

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


def open_task(args: TrainArgs, hub_commit: str | None, date: str) -> Task:
    """Whatever can be refused is refused before any weights are fetched."""
    parallel = Parallel(args.parallel)
    with together():
        inputs = open_inputs(args, hub_commit, date)
    return LanguageTask(args, inputs, parallel)

"""`Engine`: a language model on its device, as the tasks and the evaluation see it, whichever backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from finetune.model.args import ModelArgs
from finetune.ranks.group import from_all_ranks, get_rank, get_world_size
from finetune.ranks.mesh import gathered
from finetune.records import Batch
from finetune.vision.tower import ImageRows

Item = TypeVar("Item")


class Engine(ABC):
    shares_prefixes = True  # whether a batch may hold prefix trees
    recordings = 0  # how many CUDA graphs have been captured so far
    stages = 1  # pipeline stages in inference: this many neighbouring ranks hold one model between them
    images: ImageRows | None = None  # what image tokens stand for. Set it before the first pass

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.model = model
        self.args: ModelArgs = model.args
        self.device = device
        self.dtype = dtype

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """This rank's part of the batch's summed cross-entropy."""

    @abstractmethod
    def log_probs(self, batch: Batch) -> Tensor:
        """The log-probability of each of the batch's targets, in fp32."""

    def backward(self, batch: Batch, factor: Tensor) -> Tensor:
        """Returns `loss`, and adds its gradient times `factor` to the parameters' gradients."""
        loss = self.loss(batch)
        (loss * factor).backward()
        return loss.detach()

    def cut(self, batches: list[Batch]) -> list[Batch]:
        """The same samples, in micro-batches that this backend can run."""
        return batches

    def warm_up(  # noqa: B027
        self, batches: Iterator[Batch], longest_sample: int, has_eval: bool, by_log_probs: bool = False
    ) -> None:
        """Compiles and checks any fast path. Set `by_log_probs` if the run trains through `log_probs`."""

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Readies a model in training for the sampler, and then puts it back. Enter it on every rank.

        Dropout is off. Sharded weights are gathered once, so that ranks need not make equally many passes.
        """
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.callback(self.model.train, self.model.training)
            self.model.eval()
            for module in self.model.modules():
                if isinstance(module, FSDPModule):
                    stack.enter_context(gathered(module))
            yield

    # Inference on several ranks: each copy of the model takes a share of the inputs, at its own pace.

    @property
    def ranks_per_model(self) -> int:
        """How many neighbouring ranks run one copy of the model between them."""
        return self.stages

    def score(self, batches: Iterable[Batch]) -> list[float]:
        """Each batch's summed loss. Every rank gives all the batches, and gets all the results."""
        return self._score_on_all_ranks(batches, per_token=False)

    def score_tokens(self, batches: Iterable[Batch]) -> list[list[float]]:
        """As `score`, but each batch's `log_probs`."""
        return self._score_on_all_ranks(batches, per_token=True)

    @torch.no_grad()
    def _score_on_all_ranks(self, batches: Iterable[Batch], per_token: bool) -> list[Any]:
        groups = in_groups(self.own_share(batches), self.stages)
        return self.gather([result for group in groups for result in self._score(group, per_token)])

    def _score(self, batches: list[Batch], per_token: bool) -> list[Any]:
        """Scores a group of batches, which holds at most one for each pipeline stage."""
        function = self.log_probs if per_token else self.loss
        return [function(batch).tolist() for batch in batches]

    def own_share(self, items: Iterable[Item]) -> Iterator[Item]:
        ranks = self.ranks_per_model
        return islice(items, get_rank() // ranks, None, get_world_size() // ranks)

    def gather(self, results: list[Item]) -> list[Item]:
        """Takes a result for each item of `own_share`. Gives those of all ranks, in the items' order."""
        shares = from_all_ranks(results)[:: self.ranks_per_model]
        total = sum(map(len, shares))
        return [shares[index % len(shares)][index // len(shares)] for index in range(total)]


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while group := list(islice(rest, size)):
        yield group

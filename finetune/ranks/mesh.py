"""The device mesh, and all that the loop asks of it. In a lone process it has no axes, and does nothing.

One rule covers every layout: each rank computes a part of the step's loss, so a parameter's
gradient is the sum over the ranks that hold a copy of it. FSDP takes that sum for what it shards,
at every micro-batch. The rest is summed once a step.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from finetune.args import ParallelArgs
from finetune.ranks.degrees import Degrees
from finetune.ranks.distributed import get_rank, get_world_size, together


class Parallel:
    def __init__(self, args: ParallelArgs | None = None) -> None:
        args = args or ParallelArgs()
        self.degrees = Degrees()
        self.axes: dict[str, DeviceMesh] = {}  # only those that have more than one rank
        self.context: DeviceMesh | None = None
        if get_world_size() > 1 or args != ParallelArgs():
            from finetune.ranks.layouts import context_axis, fit_degrees, weight_axes

            with together():
                self.degrees = fit_degrees(args, get_world_size())
            self.axes = weight_axes(self.degrees)
            self.context = context_axis(self.degrees)
        self.data_rank = get_rank() // (self.degrees.cp * self.degrees.tp)
        self.data_ranks = self.degrees.data_ranks
        self.reduce_dtype: torch.dtype = getattr(torch, args.reduce_dtype)
        self.is_local_sgd = bool(args.local_sgd_steps)
        self.period = args.local_sgd_steps or 1  # the replicas are alike after every so many steps

    @property
    def splits_a_pass(self) -> bool:
        """Whether ranks wait for each other in the middle of a forward or backward pass."""
        return self.degrees.weight_shards * self.degrees.tp > 1

    def shard(self, model: nn.Module, blocks: Iterable[nn.Module], kept_whole: set[nn.Parameter]) -> None:
        if "fsdp" in self.axes:
            from finetune.ranks.fsdp import shard_weights

            shard_weights(model, blocks, kept_whole, self.axes["fsdp"], self.reduce_dtype)

    def seed_dropout(self, seed: int, step: int) -> None:
        """Masks depend on nothing that came before, so there is no random state to save."""
        own_tokens = get_rank() // self.degrees.tp  # ranks that hold the same tokens draw the same masks
        torch.manual_seed(np.random.SeedSequence([seed, step, own_tokens]).generate_state(1)[0])

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.axes:
            dist.all_reduce(tensor)
        return tensor

    def reduce_gradients(self, params: Sequence[nn.Parameter]) -> None:
        grads = [param.grad for param in params if param.grad is not None]
        if self.is_local_sgd:
            from finetune.ranks.local_sgd import sum_within_replica

            sum_within_replica(grads, self.axes, self.reduce_dtype)
        elif self.axes:
            from finetune.ranks.sums import sum_copies

            sum_copies(grads, self.axes, self.reduce_dtype)

    def align_replicas(self, state: Callable[[], Mapping[str, Tensor]], step: int, total_steps: int) -> bool:
        """Whether there is now one model to score or save. Local SGD makes one every so many steps."""
        is_aligned = step % self.period == 0 or step == total_steps
        if is_aligned and self.is_local_sgd:
            from finetune.ranks.local_sgd import average_replicas

            average_replicas(state, self.axes["replica"])
        return is_aligned

    def is_due(self, step: int, every: int) -> bool:
        """Whether a multiple of `every` has come since the replicas were last aligned."""
        return every > 0 and step % every < self.period

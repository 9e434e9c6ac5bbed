"""The device mesh, the sharding of weights, and the sums that end a step.

One rule covers every layout: each rank computes a part of the step's loss, so a parameter's
gradient is the sum over the ranks that hold a copy of it. FSDP takes that sum for what it shards,
at every micro-batch. The rest is summed here, once a step.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from finetune.args import ParallelArgs
from finetune.ranks.degrees import fit_degrees
from finetune.ranks.distributed import get_device, get_rank, get_world_size, together
from finetune.shards import in_groups, local_part


class Parallel:
    """Neighbouring ranks, which share a machine, get the axes with the most traffic."""

    def __init__(self, args: ParallelArgs | None = None) -> None:
        args = args or ParallelArgs()
        with together():
            self.degrees = degrees = fit_degrees(args, get_world_size())
        self.data_rank, self.data_ranks = get_rank() // (degrees.cp * degrees.tp), degrees.data_ranks
        self.reduce_dtype: torch.dtype = getattr(torch, args.reduce_dtype)
        self.is_local_sgd = bool(args.local_sgd_steps)
        self.period = args.local_sgd_steps or 1  # the replicas are alike after every so many steps

        # Only the axes that have more than one rank.
        self.axes: dict[str, DeviceMesh] = _axes(
            replica=degrees.replicas, fsdp=degrees.weight_shards, tp=degrees.tp
        )
        self.context = (
            _axes(data=self.data_ranks, cp=degrees.cp, tp=degrees.tp)["cp"] if degrees.cp > 1 else None
        )

    def shard(self, model: nn.Module, blocks: Iterable[nn.Module], adapters: set[nn.Parameter]) -> None:
        """Adapters are small, so every rank keeps them whole."""
        if "fsdp" not in self.axes:
            return
        # On two axes, every rank would warn that the gradient's norm, one number, takes two messages.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
        policy = MixedPrecisionPolicy(reduce_dtype=self.reduce_dtype, cast_forward_inputs=False)
        for module in (*blocks, model):
            fully_shard(module, mesh=self.axes["fsdp"], mp_policy=policy, ignored_params=adapters)
            assert isinstance(module, FSDPModule)
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)

    def seed_dropout(self, seed: int, step: int) -> None:
        """Masks depend on nothing that came before, so there is no random state to save."""
        own_tokens = get_rank() // self.degrees.tp  # ranks that hold the same tokens draw the same masks
        torch.manual_seed(np.random.SeedSequence([seed, step, own_tokens]).generate_state(1)[0])

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.axes:
            dist.all_reduce(tensor)
        return tensor

    @torch.no_grad()
    def reduce_gradients(self, params: Sequence[nn.Parameter]) -> None:
        grads = [param.grad for param in params if param.grad is not None]
        for name, axis in self.axes.items():
            if name != "replica" or not self.is_local_sgd:
                copies = [local_part(grad) for grad in grads if name not in _sharded_over(grad)]
                _sum_in_place(copies, axis, self.reduce_dtype)
        if self.is_local_sgd:
            # A replica saw only its share of the tokens. And if any gradient is not finite, all become
            # so, because every rank must skip the same steps.
            parts = [local_part(grad) for grad in grads]
            zero_or_nan = 0 * self.sum_over_ranks(nn.utils.get_total_norm(parts))
            torch._foreach_mul_(parts, self.degrees.replicas + zero_or_nan)

    @torch.no_grad()
    def align_replicas(self, state: Callable[[], Mapping[str, Tensor]], step: int, total_steps: int) -> bool:
        """Whether there is now one model to score or save. Local SGD makes one every so many steps.

        It averages the optimizer's moments with the weights, so that one state describes the run.
        """
        is_aligned = step % self.period == 0 or step == total_steps
        if is_aligned and self.is_local_sgd:
            parts = [local_part(tensor) for tensor in state().values() if tensor.dim()]
            _sum_in_place(parts, self.axes["replica"], torch.float32)
            torch._foreach_div_(parts, self.degrees.replicas)
        return is_aligned

    def is_due(self, step: int, every: int) -> bool:
        """Whether a multiple of `every` has come since the replicas were last aligned."""
        return every > 0 and step % every < self.period


def _axes(**sizes: int) -> dict[str, DeviceMesh]:
    sizes = {name: size for name, size in sizes.items() if size > 1}
    if not sizes:
        return {}
    mesh = init_device_mesh(get_device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return {name: mesh[name] for name in sizes}


def _sharded_over(tensor: Tensor) -> Sequence[str]:
    return tensor.device_mesh.mesh_dim_names or () if isinstance(tensor, DTensor) else ()


def _sum_in_place(tensors: Sequence[Tensor], axis: DeviceMesh, dtype: torch.dtype) -> None:
    for message in in_groups(tensors):
        joined = torch.cat([tensor.flatten() for tensor in message]).to(dtype)
        dist.all_reduce(joined, group=axis.get_group())
        for tensor, part in zip(message, joined.split([tensor.numel() for tensor in message]), strict=True):
            tensor.copy_(part.view_as(tensor))

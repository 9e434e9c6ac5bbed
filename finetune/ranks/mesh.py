"""The `parallel` settings as a mesh of ranks, sharded tensors, and the sums over ranks that end a step.

One rule covers every layout: each rank computes a part of the step's loss, so a parameter's
gradient is the sum over the ranks that hold a copy of it. FSDP takes that sum for what it shards,
at every micro-batch. The rest is summed once a step.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from finetune.args import ParallelArgs
from finetune.errors import SettingError, require
from finetune.model.args import ModelArgs
from finetune.model.families.known import FAMILIES
from finetune.model.quantised import NF4_BLOCK
from finetune.ranks.group import fail_on_all_ranks, get_device, get_rank, get_world_size

AnyTensor = TypeVar("AnyTensor", bound=Tensor)
GROUP_ELEMENTS = 2**25


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard. A plain tensor is whole on every rank."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gather(tensor: Tensor) -> Tensor:
    """The whole of a tensor. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def fill(param: Tensor, whole: Tensor) -> None:
    """Copies this rank's part of a whole tensor into a parameter, without talking to other ranks."""
    if isinstance(param, DTensor):
        whole = distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)
    local_part(param).copy_(local_part(whole))


def drop_gathered_weights(model: nn.Module) -> None:
    """Reshards: after a forward pass with no backward, FSDP would keep using stale gathered weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def in_groups(tensors: Iterable[AnyTensor]) -> Iterator[list[AnyTensor]]:
    """Groups of about GROUP_ELEMENTS elements: enough to share a message or kernel, yet cheap to copy."""
    group, size = [], 0
    for tensor in tensors:
        group.append(tensor)
        size += tensor.numel()
        if size >= GROUP_ELEMENTS:
            yield group
            group, size = [], 0
    if group:
        yield group


# --- The layout: how many ranks lie along each axis. An impossible one is refused, with alternatives.


@dataclass(frozen=True)
class Degrees:
    replicas: int = 1
    shards: int = 1
    cp: int = 1
    tp: int = 1

    @property
    def data_ranks(self) -> int:
        """How many different micro-batches run at once."""
        return self.replicas * self.shards

    @property
    def weight_shards(self) -> int:
        """How many ranks FSDP shards the weights over. Context-parallel ranks count too."""
        return self.shards * self.cp


def fit_degrees(args: ParallelArgs, ranks: int) -> Degrees:
    data_ranks, left_over = divmod(ranks, args.tp_degree * args.cp_degree)
    if left_over:
        raise SettingError(
            "parallel.tp_degree",
            f"x `parallel.cp_degree` is {args.tp_degree * args.cp_degree}, which does not divide the {ranks} "
            f"rank(s). Their product can be {_divisors(ranks)}; or launch more ranks with torchrun",
        )
    replicas = args.dp_degree or max(data_ranks // (args.dp_shards or data_ranks), 1)
    shards = args.dp_shards or max(data_ranks // replicas, 1)
    if replicas * shards != data_ranks:
        choices = ", ".join(f"{count} x {data_ranks // count}" for count in _divisors(data_ranks))
        raise SettingError(
            "parallel.dp_degree",
            f"x `parallel.dp_shards` is {replicas} x {shards}, but {data_ranks} of the {ranks} rank(s) take "
            f"different data. These would work: {choices}; or launch other ranks with torchrun",
        )
    if args.local_sgd_steps:
        problem = "needs replicas. Set `parallel.dp_degree` to 2 or more"
        require(replicas > 1, "parallel.local_sgd_steps", problem)
    return Degrees(replicas, shards, args.cp_degree, args.tp_degree)


def require_model_splits(args: ParallelArgs, model: ModelArgs, base_dtype: str) -> None:
    for key in ("tp_degree", "cp_degree"):
        if getattr(args, key) > 1 and key not in FAMILIES[model.family].splits:
            problem = f"cannot split a {model.family} model. Use `parallel.dp_shards`"
            raise SettingError(f"parallel.{key}", problem)
    widths = {}
    if not all(map(model.has_experts, range(model.n_layers))):
        widths["feed-forward columns"] = model.hidden_dim
    if model.moe:
        widths["columns of an expert"] = model.moe.hidden_dim
    sizes = {"key heads": model.n_kv_heads} | widths
    if base_dtype == "nf4":
        widths["attention columns"] = model.n_heads * model.head_dim
        sizes |= {f"nf4 blocks of the {what}": width // NF4_BLOCK for what, width in widths.items()}
    require_divides("tp_degree", args.tp_degree, sizes)
    require_divides("cp_degree", args.cp_degree, {"query heads on a rank": model.n_heads // args.tp_degree})


def require_divides(key: str, degree: int, sizes: Mapping[str, int]) -> None:
    if any(size % degree for size in sizes.values()):
        listed = ", ".join(f"{size} {what}" for what, size in sizes.items())
        problem = f"is {degree}, but must divide the {listed}. It can be {_divisors(*sizes.values())}"
        raise SettingError(f"parallel.{key}", problem)


def _divisors(*numbers: int) -> list[int]:
    return [d for d in range(1, min(numbers) + 1) if all(number % d == 0 for number in numbers)]


def split_shape(model: ModelArgs, tp: int) -> ModelArgs:
    """The model's shape as each of `tp` tensor-parallel ranks sees it: fewer heads and hidden columns."""
    return replace(
        model,
        n_heads=model.n_heads // tp,
        n_kv_heads=model.n_kv_heads // tp,
        hidden_dim=math.ceil(model.hidden_dim / tp),
        moe=replace(model.moe, hidden_dim=model.moe.hidden_dim // tp) if model.moe else None,
    )


# --- The device mesh, and all that the loop asks of it. In a lone process it has no axes, and does nothing.


class Parallel:
    def __init__(self, args: ParallelArgs | None = None) -> None:
        args = args or ParallelArgs()
        with fail_on_all_ranks():
            self.degrees = degrees = fit_degrees(args, get_world_size())
        self.axes = _axes(replica=degrees.replicas, fsdp=degrees.weight_shards, tp=degrees.tp)
        self.context: DeviceMesh | None = None  # the context-parallel ranks, which split a pack's tokens
        if degrees.cp > 1:
            self.context = _axes(data=degrees.data_ranks, cp=degrees.cp, tp=degrees.tp)["cp"]
        self.data_rank = get_rank() // (degrees.cp * degrees.tp)
        self.data_ranks = degrees.data_ranks
        # Whether ranks wait for each other in the middle of a forward or backward pass.
        self.splits_a_pass = degrees.weight_shards * degrees.tp > 1
        self.reduce_dtype: torch.dtype = getattr(torch, args.reduce_dtype)
        self.is_local_sgd = bool(args.local_sgd_steps)
        self.period = args.local_sgd_steps or 1  # the number of steps between replica synchronisations

    def shard(self, model: nn.Module, blocks: Iterable[nn.Module], kept_whole: set[nn.Parameter]) -> None:
        """FSDP: a rank stores a part of each weight, but all of `kept_whole`, such as the small adapters."""
        if "fsdp" not in self.axes:
            return
        # On two axes, every rank would warn that the gradient's norm, one number, takes two messages.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
        policy = MixedPrecisionPolicy(reduce_dtype=self.reduce_dtype, cast_forward_inputs=False)
        for module in (*blocks, model):
            fully_shard(module, mesh=self.axes["fsdp"], mp_policy=policy, ignored_params=kept_whole)
            assert isinstance(module, FSDPModule)
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)

    def seed_dropout(self, seed: int, step: int) -> None:
        """Seeds from the step and the rank alone, so a checkpoint needs no random state."""
        own_tokens = get_rank() // self.degrees.tp  # tensor-parallel ranks must draw the same dropout masks
        torch.manual_seed(np.random.SeedSequence([seed, step, own_tokens]).generate_state(1)[0])

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.axes:
            dist.all_reduce(tensor)
        return tensor

    @torch.no_grad()
    def reduce_gradients(self, params: Sequence[nn.Parameter]) -> None:
        """Sums gradients along each mesh axis that does not shard them. Local SGD skips the replica axis."""
        grads = [param.grad for param in params if param.grad is not None]
        for name, axis in self.axes.items():
            if not (self.is_local_sgd and name == "replica"):
                copies = [local_part(grad) for grad in grads if not _is_sharded_over(grad, name)]
                _sum_in_place(copies, axis, self.reduce_dtype)
        if self.is_local_sgd:
            parts = [local_part(grad) for grad in grads]
            # If any gradient is not finite, all become so, because every rank must skip the same steps.
            zero_or_nan = 0 * self.sum_over_ranks(nn.utils.get_total_norm(parts))
            # Each of N replicas saw 1/N of the tokens that the loss was divided by, so scale up by N.
            torch._foreach_mul_(parts, self.degrees.replicas + zero_or_nan)

    @torch.no_grad()
    def align_replicas(self, state: Callable[[], Mapping[str, Tensor]], step: int, total_steps: int) -> bool:
        """Whether the replicas now agree, so can be scored or saved. Local SGD averages their state here."""
        is_aligned = step % self.period == 0 or step == total_steps
        if is_aligned and self.is_local_sgd:
            parts = [local_part(tensor) for tensor in state().values() if tensor.dim()]
            _sum_in_place(parts, self.axes["replica"], torch.float32)
            torch._foreach_div_(parts, self.degrees.replicas)
        return is_aligned

    def is_due(self, step: int, every: int) -> bool:
        """Whether `step` is a multiple of `every`, or under local SGD the first synchronisation after one."""
        return every > 0 and step % every < self.period


@contextmanager
def gathered(module: Any) -> Iterator[None]:
    """Gathers an FSDP module's weights, and sets its hooks aside, so that its passes send nothing.

    The hooks also note each pass, and ranks that made different passes would later prefetch differently.
    """
    hooks = module._forward_pre_hooks, module._forward_hooks
    module.reshard()  # a pass with no backward pass may have left an older copy gathered
    module.unshard()
    module._forward_pre_hooks, module._forward_hooks = {}, {}
    try:
        yield
    finally:
        module._forward_pre_hooks, module._forward_hooks = hooks
        module.reshard()


def _axes(**sizes: int) -> dict[str, DeviceMesh]:
    """A mesh for each axis of several ranks. Neighbours share a machine, so the busiest axes come last."""
    sizes = {name: size for name, size in sizes.items() if size > 1}
    if not sizes:
        return {}
    mesh = init_device_mesh(get_device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return {name: mesh[name] for name in sizes}


def _is_sharded_over(tensor: Tensor, axis_name: str) -> bool:
    return isinstance(tensor, DTensor) and axis_name in (tensor.device_mesh.mesh_dim_names or ())


def _sum_in_place(tensors: Sequence[Tensor], axis: DeviceMesh, dtype: torch.dtype) -> None:
    for message in in_groups(tensors):
        joined = torch.cat([tensor.flatten() for tensor in message]).to(dtype)
        dist.all_reduce(joined, group=axis.get_group())
        parts = joined.split([tensor.numel() for tensor in message])
        for tensor, part in zip(message, parts, strict=True):
            tensor.copy_(part.view_as(tensor))

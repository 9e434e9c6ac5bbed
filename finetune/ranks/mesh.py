"""The `parallel` settings as a mesh of ranks, and all that the loop asks of it."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from finetune.args import ParallelArgs, require
from finetune.errors import SettingError
from finetune.model.args import ModelArgs
from finetune.model.families.known import FAMILIES
from finetune.model.quantised import NF4_BLOCK
from finetune.ranks.group import fail_on_all_ranks, get_device, get_rank, get_world_size
from finetune.shards import in_groups, local_part

# --- How many ranks lie along each axis of a layout.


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
        """Ranks that share a long pack also share the weights."""
        return self.shards * self.cp


def split_shape(model: ModelArgs, tp: int) -> ModelArgs:
    """The blocks as one of `tp` ranks computes them."""
    moe = replace(model.moe, hidden_dim=model.moe.hidden_dim // tp) if model.moe else None
    return replace(
        model,
        n_heads=model.n_heads // tp,
        n_kv_heads=model.n_kv_heads // tp,
        hidden_dim=math.ceil(model.hidden_dim / tp),
        moe=moe,
    )


# --- The `parallel` settings, fitted to the ranks at hand or refused with the choices that would work.


def _divisors(*numbers: int) -> list[int]:
    return [d for d in range(1, min(numbers) + 1) if all(number % d == 0 for number in numbers)]


def fit_degrees(args: ParallelArgs, ranks: int) -> Degrees:
    data_ranks, misfit = divmod(ranks, args.tp_degree * args.cp_degree)
    if misfit:
        raise SettingError(
            "parallel.tp_degree",
            f"x `parallel.cp_degree` is {args.tp_degree * args.cp_degree}, which does not divide the {ranks} "
            f"rank(s). Their product can be {_divisors(ranks)}; or launch more ranks with torchrun",
        )
    if args.dp_degree:
        replicas = args.dp_degree
    elif args.dp_shards:
        replicas = max(data_ranks // args.dp_shards, 1)
    else:
        replicas = 1
    shards = args.dp_shards or max(data_ranks // replicas, 1)
    if replicas * shards != data_ranks:
        choices = ", ".join(f"{count} x {data_ranks // count}" for count in _divisors(data_ranks))
        raise SettingError(
            "parallel.dp_degree",
            f"x `parallel.dp_shards` is {replicas} x {shards}, but {data_ranks} of the {ranks} rank(s) take "
            f"different data. These would work: {choices}; or launch other ranks with torchrun",
        )
    if args.local_sgd_steps and replicas == 1:
        raise SettingError(
            "parallel.local_sgd_steps", "needs replicas. Set `parallel.dp_degree` to 2 or more"
        )
    return Degrees(replicas, shards, args.cp_degree, args.tp_degree)


def weight_axes(degrees: Degrees) -> dict[str, DeviceMesh]:
    return _axes(replica=degrees.replicas, fsdp=degrees.weight_shards, tp=degrees.tp)


def context_axis(degrees: Degrees) -> DeviceMesh | None:
    if degrees.cp == 1:
        return None
    return _axes(data=degrees.data_ranks, cp=degrees.cp, tp=degrees.tp)["cp"]


def _axes(**sizes: int) -> dict[str, DeviceMesh]:
    """Neighbouring ranks, which share a machine, get the last axes. Those have the most traffic."""
    sizes = {name: size for name, size in sizes.items() if size > 1}
    if not sizes:
        return {}
    mesh = init_device_mesh(get_device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return {name: mesh[name] for name in sizes}


def require_divides(key: str, degree: int, sizes: Mapping[str, int]) -> None:
    if any(size % degree for size in sizes.values()):
        listed = ", ".join(f"{size} {what}" for what, size in sizes.items())
        raise SettingError(
            f"parallel.{key}",
            f"is {degree}, but must divide the {listed}. It can be {_divisors(*sizes.values())}",
        )


def require_model_splits(args: ParallelArgs, model: ModelArgs, base_dtype: str) -> None:
    for key in ("tp_degree", "cp_degree"):
        is_possible = getattr(args, key) == 1 or key in FAMILIES[model.family].splits
        require(
            is_possible, f"parallel.{key}", f"cannot split a {model.family} model. Use `parallel.dp_shards`"
        )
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


# --- FSDP: a rank stores a part of each weight, and gathers a block's weights when it runs.


def shard_weights(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    kept_whole: set[nn.Parameter],
    axis: DeviceMesh,
    reduce_dtype: torch.dtype,
) -> None:
    """Every rank has all of `kept_whole`, such as adapters, which are small."""
    # On two axes, every rank would warn that the gradient's norm, one number, takes two messages.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    policy = MixedPrecisionPolicy(reduce_dtype=reduce_dtype, cast_forward_inputs=False)
    for module in (*blocks, model):
        fully_shard(module, mesh=axis, mp_policy=policy, ignored_params=kept_whole)
        assert isinstance(module, FSDPModule)
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


# --- The sums over ranks that end a step.


@torch.no_grad()
def sum_copies(grads: Sequence[Tensor], axes: Mapping[str, DeviceMesh], dtype: torch.dtype) -> None:
    """Along each axis, sums the gradients that are not sharded over it."""
    for name, axis in axes.items():
        copies = [local_part(grad) for grad in grads if not _is_sharded_over(grad, name)]
        sum_in_place(copies, axis, dtype)


def _is_sharded_over(tensor: Tensor, axis_name: str) -> bool:
    return isinstance(tensor, DTensor) and axis_name in (tensor.device_mesh.mesh_dim_names or ())


def sum_in_place(tensors: Sequence[Tensor], axis: DeviceMesh, dtype: torch.dtype) -> None:
    for message in in_groups(tensors):
        joined = torch.cat([tensor.flatten() for tensor in message]).to(dtype)
        dist.all_reduce(joined, group=axis.get_group())
        parts = joined.split([tensor.numel() for tensor in message])
        for tensor, part in zip(message, parts, strict=True):
            tensor.copy_(part.view_as(tensor))


# --- Local SGD: each replica takes steps of its own, and every so often they are averaged.


@torch.no_grad()
def sum_within_replica(grads: Sequence[Tensor], axes: Mapping[str, DeviceMesh], dtype: torch.dtype) -> None:
    inner_axes = {name: axis for name, axis in axes.items() if name != "replica"}
    sum_copies(grads, inner_axes, dtype)
    parts = [local_part(grad) for grad in grads]
    # If any gradient is not finite, all become so, because every rank must skip the same steps.
    norms = nn.utils.get_total_norm(parts)
    dist.all_reduce(norms)
    zero_or_nan = 0 * norms
    replicas = axes["replica"].size()  # each saw only its share of the tokens
    torch._foreach_mul_(parts, replicas + zero_or_nan)


@torch.no_grad()
def average_replicas(state: Callable[[], Mapping[str, Tensor]], axis: DeviceMesh) -> None:
    """The optimizer's moments are averaged with the weights, so that one state describes the run."""
    parts = [local_part(tensor) for tensor in state().values() if tensor.dim()]
    sum_in_place(parts, axis, torch.float32)
    torch._foreach_div_(parts, axis.size())


# --- The device mesh, and all that the loop asks of it. In a lone process it has no axes, and does nothing.
#
# One rule covers every layout: each rank computes a part of the step's loss, so a parameter's
# gradient is the sum over the ranks that hold a copy of it. FSDP takes that sum for what it shards,
# at every micro-batch. The rest is summed once a step.


class Parallel:
    def __init__(self, args: ParallelArgs | None = None) -> None:
        args = args or ParallelArgs()
        self.degrees = Degrees()
        self.axes: dict[str, DeviceMesh] = {}  # only those that have more than one rank
        self.context: DeviceMesh | None = None
        if get_world_size() > 1 or args != ParallelArgs():
            with fail_on_all_ranks():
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
            sum_within_replica(grads, self.axes, self.reduce_dtype)
        elif self.axes:
            sum_copies(grads, self.axes, self.reduce_dtype)

    def align_replicas(self, state: Callable[[], Mapping[str, Tensor]], step: int, total_steps: int) -> bool:
        """Whether there is now one model to score or save. Local SGD makes one every so many steps."""
        is_aligned = step % self.period == 0 or step == total_steps
        if is_aligned and self.is_local_sgd:
            average_replicas(state, self.axes["replica"])
        return is_aligned

    def is_due(self, step: int, every: int) -> bool:
        """Whether a multiple of `every` has come since the replicas were last aligned."""
        return every > 0 and step % every < self.period

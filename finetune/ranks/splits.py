"""Splits one pass over several ranks: tensor parallelism, and context parallelism."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from finetune.model.attention import Attend, Layout, attend_with_sinks
from finetune.model.lora import LoRALinear
from finetune.model.moe import MoeLayer, grouped_product
from finetune.model.quantised import QuantisedLinear
from finetune.model.transformer import Transformer
from finetune.ranks.mesh import local_part
from finetune.records import Batch

# --- Tensor parallelism: each rank computes some of a module's heads or hidden columns.
#
# Only the large matrices are stored split. Adapters and biases stay whole, and a rank uses its slice.
# Every rank ends with the same loss, so the caller divides that by the number of ranks; from there
# back, each rank's gradient is a part of the true one, as finetune/ranks/mesh.py expects.

OUTPUTS, INPUTS = -2, -1  # a weight's axes of output features and of input features


class _Sum(torch.autograd.Function):
    """Adds up the ranks' parts: of the output going forward, and of its gradient going back."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        return collectives.wait_tensor(collectives.all_reduce(part, "sum", mesh))

    @staticmethod
    def backward(ctx: Any, part: Tensor) -> tuple[Tensor, None]:
        return collectives.wait_tensor(collectives.all_reduce(part, "sum", ctx.mesh)), None


def _own_product(linear: Any, axis: int, rank: int, ranks: int, x: Tensor, *group_ends: Tensor) -> Tensor:
    """A linear layer's `forward`, with this rank's slice of its weight."""
    if isinstance(linear.weight, DTensor):
        weight = linear.weight.to_local()
    else:
        weight = linear.weight.chunk(ranks, axis)[rank]

    if isinstance(linear, QuantisedLinear):
        output = linear.product(x, weight, local_part(linear.scales), *group_ends)
    elif group_ends:
        output = grouped_product(x, weight, *group_ends)
    else:
        output = F.linear(x, weight)

    bias = getattr(linear, "bias", None)
    if bias is None:
        return output
    if axis == OUTPUTS:
        return output + bias.chunk(ranks)[rank]
    return output + bias / ranks  # the ranks' outputs will be summed


def _store_split(linear: nn.Module, axis: int, mesh: DeviceMesh) -> None:
    for name, param in list(linear.named_parameters()):
        if param.dim() > 1 and param.size(axis) > 1:  # biases and per-row scales cannot be split here
            split = distribute_tensor(param.detach(), mesh, [Shard(param.dim() + axis)], src_data_rank=None)
            linear.register_parameter(name, nn.Parameter(split, param.requires_grad))


def _compute_own_slice(linear: nn.Module, axis: int, mesh: DeviceMesh) -> None:
    """Patches `forward` in place: a wrapper would rename the parameters, whose names are checkpoint keys."""
    linear.forward = partial(_own_product, linear, axis, mesh.get_local_rank(), mesh.size())


def _split_linear(linear: nn.Module, axis: int, mesh: DeviceMesh) -> None:
    if isinstance(linear, LoRALinear):
        matrix_with_axis = linear.lora_B if axis == OUTPUTS else linear.lora_A
        _compute_own_slice(matrix_with_axis, axis, mesh)
        linear = linear.base
    _store_split(linear, axis, mesh)
    _compute_own_slice(linear, axis, mesh)


def split_module(module: nn.Module, widening: Sequence[str], narrowing: str, mesh: DeviceMesh) -> None:
    """Splits `widening` layers by output and `narrowing` by input. Nothing between may mix the slices."""
    for name in widening:
        _split_linear(module.get_submodule(name), OUTPUTS, mesh)
    _split_linear(module.get_submodule(narrowing), INPUTS, mesh)
    module.register_forward_hook(lambda _, inputs, part: _Sum.apply(part, mesh))


def split_transformer(model: Transformer, mesh: DeviceMesh) -> None:
    for block in model.layers:
        split_module(block.get_submodule("attention"), ("wq", "wk", "wv"), "wo", mesh)
        feed_forward = block.get_submodule("feed_forward")
        within = "experts." if isinstance(feed_forward, MoeLayer) else ""
        split_module(feed_forward, (f"{within}w1", f"{within}w3"), f"{within}w2", mesh)


# --- Context parallelism: each rank holds a stretch of a batch's tokens.
#
# An all-to-all before attention gives each rank all the tokens for some heads; another undoes it. Attention
# itself is then unchanged, with whatever packing, window or prefix tree it had.


@dataclass
class _OverAllTokens:
    attend: Attend
    mesh: DeviceMesh

    def _all_to_all(self, x: Tensor) -> Tensor:
        """Sends x[i] to rank i, and returns what came from each."""
        return collectives.wait_tensor(
            collectives.all_to_all_single_autograd(x.contiguous(), None, None, self.mesh)
        )

    def _to_own_heads(self, x: Tensor) -> Tensor:
        """(1, heads, tokens / ranks, head_dim) -> (1, heads / ranks, tokens, head_dim)"""
        heads_by_rank = x[0].unflatten(0, (self.mesh.size(), -1))
        return self._all_to_all(heads_by_rank).transpose(0, 1).flatten(1, 2)[None]

    def _to_own_tokens(self, x: Tensor) -> Tensor:
        """The inverse of `_to_own_heads`."""
        tokens_by_rank = x[0].unflatten(1, (self.mesh.size(), -1)).transpose(0, 1)
        return self._all_to_all(tokens_by_rank).flatten(0, 1)[None]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        ranks = self.mesh.size()
        copies = ranks // math.gcd(ranks, k.size(1))
        if copies > 1:  # repeat the key and value heads until they divide evenly among the ranks
            k = k.repeat_interleave(copies, 1)
            v = v.repeat_interleave(copies, 1)
        q, k, v = self._to_own_heads(q), self._to_own_heads(k), self._to_own_heads(v)
        if sinks is None:
            return self._to_own_tokens(self.attend(q, k, v))
        own_sinks = sinks.chunk(ranks)[self.mesh.get_local_rank()]
        return self._to_own_tokens(attend_with_sinks(self.attend, q, k, v, own_sinks))


def own_stretch(batch: Batch, x: Tensor, layout: Layout, mesh: DeviceMesh) -> tuple[Batch, Tensor, Layout]:
    """This rank's slice of the tokens. The number of ranks must divide the batch's length."""
    length = len(batch.x) // mesh.size()
    start = mesh.get_local_rank() * length
    own = slice(start, start + length)
    is_own_row = (start <= batch.loss_positions) & (batch.loss_positions < start + length)

    def of_own_rows(values: np.ndarray) -> np.ndarray:
        # Adds two predictions of weight 0, so that a rank with no target still has a backward pass.
        return np.pad(values[is_own_row], (0, 2))

    own_batch = replace(
        batch,
        x=batch.x[own],
        loss_positions=of_own_rows(batch.loss_positions - start),
        targets=of_own_rows(batch.targets),
        loss_weights=of_own_rows(batch.loss_weights),
    )
    return own_batch, x[own], layout.for_tokens(own, [_OverAllTokens(each, mesh) for each in layout.attend])

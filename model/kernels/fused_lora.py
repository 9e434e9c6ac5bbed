"""The two halves of a dense block with LoRA on all seven projections, with backward passes written out.

They read each wide tensor as seldom as they can, and keep only the residual stream and the outputs of
the large products. Any number of tokens runs the same kernels.

`narrow` is always an input times an adapter's A: (tokens, rank). A function that passes its input on as
an output does so to be handed that output's gradient, which it adds to its own at no cost.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from model.attention import Attend
from model.kernels.frozen import frozen_input_grad, frozen_outputs
from model.kernels.gate import RANKS, gate_backward, gate_forward
from model.kernels.low_rank import add_low_rank
from model.kernels.norm import rms_norm, rms_norm_backward
from model.rope import Rotation


def mix(
    block: Any, mix_heads: Callable[..., Tensor], x: Tensor, rotation: Rotation | None, attend: Attend
) -> Tensor:
    """`Block.mix`. `mix_heads` is its attention's method of that name, compiled."""
    attention = block.attention
    layers = (attention.wq, attention.wk, attention.wv)
    all_a = torch.cat([_a(layer) for layer in layers])
    x, q, k, v = _Projections.apply(x.contiguous(), block.attention_norm, layers, all_a, *map(_b, layers))
    mixed, narrow = _Narrow.apply(mix_heads(q, k, v, rotation, attend).contiguous(), _a(attention.wo))
    return _Output.apply(x, mixed, narrow, attention.wo, _b(attention.wo))


def feed(block: Any, x: Tensor) -> Tensor:
    """`Block.feed`."""
    w1, w3, w2 = block.feed_forward.w1, block.feed_forward.w3, block.feed_forward.w2
    all_a = torch.cat([_a(w1), _a(w3)])
    x, hidden, narrow = _Gate.apply(x.contiguous(), block.ffn_norm, (w1, w3), all_a, _b(w1), _b(w3), _a(w2))
    return _Output.apply(x, hidden, narrow, w2, _b(w2))


def _missing_ranks(layer: Any) -> int:
    """Zeros fill an adapter up to a rank that the kernels take."""
    rank = len(layer.lora_A.weight)
    return next((size - rank for size in RANKS if size >= rank), 0)


def _a(layer: Any) -> Tensor:
    missing = _missing_ranks(layer)
    return F.pad(layer.lora_A.weight, (0, 0, 0, missing)) if missing else layer.lora_A.weight


def _b(layer: Any) -> Tensor:
    missing = _missing_ranks(layer)
    return F.pad(layer.lora_B.weight, (0, missing)) if missing else layer.lora_B.weight


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """In one kernel."""
    return left.new_empty(len(left), right.size(1)).addmm_(left, right, beta=0, alpha=scale)


def _enter(ctx: Any, x: Tensor, norm: Any, layers: Sequence[Any], all_a: Tensor) -> tuple[Tensor, ...]:
    """How both halves begin. Gives `narrow`, scaled, and each layer's frozen product of the normed input."""
    ctx.norm, ctx.layers = norm, layers
    normed = rms_norm(x, norm.weight, norm.eps)
    narrow = _scaled_product(normed, all_a.T, layers[0].scaling)
    return narrow, *frozen_outputs(normed, [layer.base for layer in layers])


def _enter_backward(
    ctx: Any, x: Tensor, all_a: Tensor, residual_grad: Tensor, narrow_grad: Tensor, grads: Sequence[Tensor]
) -> tuple[Tensor | None, Tensor]:
    """The gradients of `x` and `all_a`."""
    norm, scaling = ctx.norm, ctx.layers[0].scaling
    if ctx.needs_input_grad[0]:
        normed_grad = frozen_input_grad(grads, [layer.base for layer in ctx.layers])
        add_low_rank(normed_grad, narrow_grad, all_a, scaling)
        x_grad, normed = rms_norm_backward(x, norm.weight, norm.eps, normed_grad, residual_grad.contiguous())
    else:
        x_grad, normed = None, rms_norm(x, norm.weight, norm.eps)
    return x_grad, _scaled_product(narrow_grad.T, normed, scaling)


class _Projections(torch.autograd.Function):
    """The norm, then queries, keys and values."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, norm: Any, layers: Sequence[Any], all_a: Tensor, *each_b: Tensor
    ) -> tuple[Tensor, ...]:
        narrow, *outputs = _enter(ctx, x, norm, layers, all_a)
        for output, own_narrow, b in zip(outputs, narrow.chunk(len(layers), 1), each_b, strict=True):
            add_low_rank(output, own_narrow, b.T)
        ctx.save_for_backward(x, narrow, all_a, *each_b)
        return x, *outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, residual_grad: Tensor, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, all_a, *each_b = ctx.saved_tensors
        grads = [grad.contiguous() for grad in output_grads]
        b_grads = [grad.T @ own for grad, own in zip(grads, narrow.chunk(len(grads), 1), strict=True)]
        narrow_grad = torch.cat([grad @ b for grad, b in zip(grads, each_b, strict=True)], 1)
        x_grad, a_grad = _enter_backward(ctx, x, all_a, residual_grad, narrow_grad, grads)
        return x_grad, None, None, a_grad, *b_grads


class _Gate(torch.autograd.Function):
    """The norm, w1 and w3, the activation, and w2's `narrow`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, norm: Any, layers: Sequence[Any], all_a: Tensor, *b1_b3_a2: Tensor
    ) -> tuple[Tensor, ...]:
        narrow, gate, up = _enter(ctx, x, norm, layers, all_a)
        ctx.save_for_backward(x, all_a, gate, up, narrow, *b1_b3_a2)
        return x, *gate_forward(gate, up, narrow, *b1_b3_a2)

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, residual_grad: Tensor, hidden_grad: Tensor, narrow2_grad: Tensor
    ) -> tuple[Tensor | None, ...]:
        x, all_a, gate, up, narrow, b1, b3, a2 = ctx.saved_tensors
        grads = gate_backward(gate, up, narrow, b1, b3, a2, (hidden_grad, narrow2_grad))
        gate_grad, up_grad, narrow_grad, *others = grads
        x_grad, a_grad = _enter_backward(ctx, x, all_a, residual_grad, narrow_grad, (gate_grad, up_grad))
        return x_grad, None, None, a_grad, *others


class _Narrow(torch.autograd.Function):
    """wo's `narrow`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, a)
        return x, x @ a.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, x_grad: Tensor, narrow_grad: Tensor) -> tuple[Tensor, Tensor]:
        x, a = ctx.saved_tensors
        return add_low_rank(x_grad, narrow_grad, a), narrow_grad.T @ x  # `_Output` made `x_grad` for us alone


class _Output(torch.autograd.Function):
    """How both halves end: the residual, plus an adapted layer whose `narrow` is given, not yet scaled."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, narrow: Tensor, layer: Any, b: Tensor) -> Tensor:
        # Not `save_for_backward`. Recomputing stops at the last tensor saved that way, and so before w2.
        ctx.layer, ctx.narrow, ctx.b = layer, narrow, b
        (output,) = frozen_outputs(x, [layer.base])
        return add_low_rank(output, narrow, b.T, layer.scaling, residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, scaling = grad.contiguous(), ctx.layer.scaling
        narrow_grad = _scaled_product(grad, ctx.b, scaling)
        b_grad = _scaled_product(grad.T, ctx.narrow, scaling)
        return grad, frozen_input_grad([grad], [ctx.layer.base]), narrow_grad, None, b_grad

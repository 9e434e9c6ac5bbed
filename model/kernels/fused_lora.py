"""The two halves of a dense block with LoRA on all seven projections, with hand-written backward passes.

They read each wide tensor as seldom as they can, and save only the residual stream and the outputs of
the large products. Any number of tokens runs the same kernels.

`narrow` is always an input times an adapter's A: (tokens, rank).
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..attention import Attend
from ..quantised import QuantisedLinear, dequantise, has_float8_shape
from ..rope import Rotation
from .float8 import joined_and_transposed, joined_in_float8
from .gate import RANKS, gate_backward, gate_forward
from .low_rank import add_low_rank
from .norm import rms_norm, rms_norm_backward

# --- Products with frozen layers that share an input, however their weights are stored. Outside autograd.


def _in_float8(layers: Sequence[Any]) -> bool:
    return all(
        isinstance(layer, QuantisedLinear) and layer.multiplies_in_float8 and has_float8_shape(layer.weight)
        for layer in layers
    )


def frozen_outputs(x: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    if not _in_float8(layers):
        return [layer(x) for layer in layers]
    codes, scales = joined_in_float8([x])
    outputs = []
    for layer in layers:
        output = _product(codes, scales, layer.weight, layer.scales, x.dtype)
        outputs.append(output if layer.bias is None else output.add_(layer.bias))
    return outputs


def frozen_input_grad(grads: Sequence[Tensor], layers: Sequence[Any]) -> Tensor:
    """The gradient of the shared input, from those of the layers' outputs."""
    dtype = grads[0].dtype
    if _in_float8(layers):
        # The weights' scales now lie along the summed axis, so they move into the gradients.
        codes, scales = joined_in_float8(grads, [layer.scales for layer in layers])
        weight = joined_and_transposed([layer.weight for layer in layers])
        return _product(codes, scales, weight, scales.new_ones(len(weight), 1), dtype)
    total = grads[0] @ _widened(layers[0], dtype)
    for grad, layer in zip(grads[1:], layers[1:], strict=True):
        total.addmm_(grad, _widened(layer, dtype))
    return total


def _product(codes: Tensor, scales: Tensor, weight: Tensor, row_scales: Tensor, dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(
        codes, weight.T, scales, row_scales.view(1, -1), out_dtype=dtype, use_fast_accum=True
    )


def _widened(layer: Any, dtype: torch.dtype) -> Tensor:
    is_quantised = isinstance(layer, QuantisedLinear)
    return dequantise(layer.weight, layer.scales, dtype) if is_quantised else layer.weight


# --- The two halves.


def mix(
    block: Any, mix_heads: Callable[..., Tensor], x: Tensor, rotation: Rotation | None, attend: Attend
) -> Tensor:
    """Replaces `PlainBlock.mix`, the attention half. `mix_heads` is `block.attention.mix_heads`, compiled."""
    attention = block.attention
    layers = (attention.wq, attention.wk, attention.wv)
    all_a = torch.cat([_a(layer) for layer in layers])
    x, q, k, v = _Projections.apply(x.contiguous(), block.attention_norm, layers, all_a, *map(_b, layers))
    mixed, narrow = _Narrow.apply(mix_heads(q, k, v, rotation, attend).contiguous(), _a(attention.wo))
    return _Output.apply(x, mixed, narrow, attention.wo, _b(attention.wo))


def feed(block: Any, x: Tensor) -> Tensor:
    """Replaces `PlainBlock.feed`, the feed-forward half."""
    w1, w3, w2 = block.feed_forward.w1, block.feed_forward.w3, block.feed_forward.w2
    all_a = torch.cat([_a(w1), _a(w3)])
    x, hidden, narrow = _Gate.apply(x.contiguous(), block.ffn_norm, (w1, w3), all_a, _b(w1), _b(w3), _a(w2))
    return _Output.apply(x, hidden, narrow, w2, _b(w2))


def _missing_ranks(layer: Any) -> int:
    """How many ranks of zeros pad the layer's adapter to the next rank that the kernels support."""
    rank = len(layer.lora_A.weight)
    return next((size - rank for size in RANKS if size >= rank), 0)


def _a(layer: Any) -> Tensor:
    missing = _missing_ranks(layer)
    return F.pad(layer.lora_A.weight, (0, 0, 0, missing)) if missing else layer.lora_A.weight


def _b(layer: Any) -> Tensor:
    missing = _missing_ranks(layer)
    return F.pad(layer.lora_B.weight, (0, missing)) if missing else layer.lora_B.weight


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """`scale * left @ right`, in one kernel."""
    return left.new_empty(len(left), right.size(1)).addmm_(left, right, beta=0, alpha=scale)


def _enter(ctx: Any, x: Tensor, norm: Any, layers: Sequence[Any], all_a: Tensor) -> tuple[Tensor, ...]:
    """Norms `x`, then returns its scaled product with the adapters' A, and each frozen layer's output."""
    ctx.norm, ctx.layers = norm, layers
    normed = rms_norm(x, norm.weight, norm.eps)
    narrow = _scaled_product(normed, all_a.T, layers[0].scaling)
    return narrow, *frozen_outputs(normed, [layer.base for layer in layers])


def _enter_backward(
    ctx: Any, x: Tensor, all_a: Tensor, residual_grad: Tensor, narrow_grad: Tensor, grads: Sequence[Tensor]
) -> tuple[Tensor | None, Tensor]:
    """The backward pass of `_enter`: the gradients of `x`, including the residual's, and of `all_a`."""
    norm, scaling = ctx.norm, ctx.layers[0].scaling
    if ctx.needs_input_grad[0]:
        normed_grad = frozen_input_grad(grads, [layer.base for layer in ctx.layers])
        add_low_rank(normed_grad, narrow_grad, all_a, scaling)
        x_grad, normed = rms_norm_backward(x, norm.weight, norm.eps, normed_grad, residual_grad.contiguous())
    else:
        x_grad, normed = None, rms_norm(x, norm.weight, norm.eps)
    return x_grad, _scaled_product(narrow_grad.T, normed, scaling)


class _Projections(torch.autograd.Function):
    """The attention norm, then the adapted q, k and v projections. Returns (x, q, k, v).

    `x` is passed through as the residual, so that the norm's backward kernel can add the residual's gradient.
    """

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
    """The feed-forward norm, the adapted w1 and w3, and SwiGLU. Returns (x, hidden, hidden @ a2.T).

    `x` is passed through as the residual, so that the norm's backward kernel can add the residual's gradient.
    """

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
    """Returns (x, x @ A.T) for the adapter of wo, attention's output projection.

    The frozen wo reads the `x` returned, so its gradient arrives here, and one kernel adds the adapter's.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, a)
        return x, x @ a.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, x_grad: Tensor, narrow_grad: Tensor) -> tuple[Tensor, Tensor]:
        x, a = ctx.saved_tensors
        return add_low_rank(x_grad, narrow_grad, a), narrow_grad.T @ x  # in place: nothing else uses `x_grad`


class _Output(torch.autograd.Function):
    """`residual + layer(x)`, where `layer` is the adapted wo or w2. `narrow` is `x @ A.T`, unscaled."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, narrow: Tensor, layer: Any, b: Tensor) -> Tensor:
        # Not `save_for_backward`: checkpointing recomputes up to the last such call, and so would rerun w2.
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

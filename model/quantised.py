"""Frozen linear layers stored in fewer bits, as `codes` (the quantised values) and their `scales`."""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cards import nvidia_capability
from .moe import grouped_product

FLOAT8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FLOAT8).max
# A byte that holds two 4-bit values. It poses as a float, as FSDP in torch 2.11 refuses integer weights.
NF4_PAIRS = torch.float8_e5m2
NF4_BLOCK = 32  # how many weights share one bf16 scale
QUANTISED_BYTES = {"float8": 1, "nf4": 0.5 + 2 / NF4_BLOCK, "bfloat16": 2, "float16": 2, "float32": 4}


def stored_as(name: str, kind: str) -> str:
    """Layer `name`'s format. Under nf4, K and V get float8: they are small, but cause 1/4 of the error."""
    parts = set(name.split("."))
    # Linear attention's gates are tiny, and an error in its decay compounds from token to token.
    if kind in ("float8", "nf4") and parts & {"in_proj_a", "in_proj_b"}:
        return "bfloat16"
    is_key_or_value = bool(parts & {"wk", "wv", "k_proj", "v_proj"})
    return "float8" if kind == "nf4" and is_key_or_value else kind


# --- Products in FP8, in both passes. Every row has its own scale.


def has_float8_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """FP8 matmul needs Ada, Hopper or newer. With per-row scales, it outputs only bf16."""
    return dtype == torch.bfloat16 and nvidia_capability(device) >= (8, 9)


def has_float8_shape(weight: Tensor) -> bool:
    return weight.dim() == 2 and weight.size(0) % 16 == 0 and weight.size(1) % 16 == 0


def to_float8(rows: Tensor) -> tuple[Tensor, Tensor]:
    rows = rows.float()
    scales = rows.abs().amax(-1, keepdim=True).clamp(min=1e-30) / LARGEST
    return (rows / scales).clamp(-LARGEST, LARGEST).to(FLOAT8), scales


def _product(x: Tensor, columns: Tensor, column_scales: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
    codes, scales = to_float8(x.contiguous())
    return torch._scaled_mm(codes, columns, scales, column_scales, out_dtype=dtype, use_fast_accum=fast)


class Float8Product(torch.autograd.Function):
    """`x @ weight.T` in FP8. The weight is its FP8 values, `codes` (out, in), times `scales` (out, 1)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(codes, scales)
        return _product(x, codes.T, scales.reshape(1, -1), x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        codes, scales = ctx.saved_tensors
        # The weight's scales now lie along the summed axis, so they move into the gradient. The kernel
        # wants columns contiguous: transposing here takes a moment, where a stored copy would double memory.
        columns, ones = codes.T.contiguous().T, scales.new_ones(1, codes.size(1))
        return _product(grad * scales.T, columns, ones, grad.dtype, fast=False), None, None


# --- Weights in any stored format, which are dequantised for each product.


def _from_nf4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The caller must have imported bitsandbytes, which registers the operator used here."""
    shape = [scales.numel(), NF4_BLOCK]
    return torch.ops.bitsandbytes.dequantize_4bit(
        codes.view(torch.uint8).reshape(-1, 1), scales.flatten().float(), NF4_BLOCK, "nf4", shape, dtype
    )


def _to_nf4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Scaling a block by its largest weight is seldom best, so each block takes the best of four tries.

    The tries are negated or not (nf4's levels are asymmetric), and clipped or not. Least squares then
    gives the scale.
    """
    blocks = blocks.float()
    tries = []
    for sign, share in product((1, -1), (1, 0.85)):
        limit = share * blocks.abs().amax(1, keepdim=True)
        clipped = (sign * blocks).clamp(-limit, limit)
        codes, largest = torch.ops.bitsandbytes.quantize_4bit(clipped, NF4_BLOCK, "nf4", torch.uint8)
        levels = _from_nf4(codes, torch.ones_like(largest), torch.float32)
        scales = (levels * blocks).sum(1) / levels.square().sum(1).clamp(min=1e-12)
        errors = (levels * scales[:, None] - blocks).square().sum(1)
        tries.append((errors, codes.view(len(blocks), -1), scales))
    errors, codes, scales = map(torch.stack, zip(*tries, strict=True))
    best = errors.argmin(0), torch.arange(len(blocks), device=blocks.device)
    return codes[best], scales[best].bfloat16()


def quantise(weight: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Returns quantised values and scales. Both keep the weight's leading axes, so they shard as it does."""
    if weight.dim() == 3:  # an expert at a time, as the work is done on fp32 copies
        each = [quantise(matrix, kind) for matrix in weight]
        return torch.stack([codes for codes, _ in each]), torch.stack([scales for _, scales in each])
    leading = weight.shape[:-1]
    if kind == "float8":
        return to_float8(weight)
    if kind == "nf4":
        parts = weight.reshape(-1, NF4_BLOCK).split(2**17)  # in parts, as `_to_nf4` makes fp32 copies
        codes, scales = map(torch.cat, zip(*map(_to_nf4, parts), strict=True))
        return codes.view(NF4_PAIRS).view(*leading, -1), scales.view(*leading, -1)
    return weight.to(getattr(torch, kind)), weight.new_ones(*leading, 1, dtype=torch.float32)


def dequantise(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if codes.dtype == NF4_PAIRS:
        return _from_nf4(codes, scales, dtype).view(*codes.shape[:-1], -1)
    weight = codes.to(dtype)
    return weight.mul_(scales) if codes.dtype == FLOAT8 else weight


# A custom op, or the compiler would see both passes dequantise the same weight, do that only once,
# and keep every layer's 16-bit copy until the backward pass.
@torch.library.custom_op("lean_finetune::widened_product", mutates_args=())
def widened_product(
    x: Tensor, codes: Tensor, scales: Tensor, group_ends: Tensor | None, back: bool
) -> Tensor:
    weight = dequantise(codes, scales, x.dtype)
    weight = weight.mT if back else weight
    return F.linear(x, weight) if group_ends is None else grouped_product(x.contiguous(), weight, group_ends)


@widened_product.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, group_ends: Tensor | None, back: bool) -> Tensor:
    in_features = codes.size(-1) * (2 if codes.dtype == NF4_PAIRS else 1)
    return x.new_empty(*x.shape[:-1], in_features if back else codes.size(-2))


widened_product.register_autograd(
    lambda ctx, grad: (widened_product(grad, *ctx.saved_tensors, True), None, None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:4]),
)


class QuantisedLinear(nn.Module):
    """A frozen nn.Linear or GroupedLinear, quantised: `weight` holds FP8 or 4-bit values, and `scales` the
    factors that restore them. Other kinds are a plain cast. Both start empty, to be filled from `encode`.
    """

    def __init__(self, linear: nn.Module, kind: str, device: torch.device) -> None:
        super().__init__()
        weight = linear.get_parameter("weight")
        *leading, in_features = weight.shape
        if kind == "nf4":
            codes = weight.new_empty(*leading, in_features // 2, dtype=NF4_PAIRS)
            scales = weight.new_empty(*leading, in_features // NF4_BLOCK, dtype=torch.bfloat16)
        else:
            codes = torch.empty_like(weight, dtype=FLOAT8 if kind == "float8" else getattr(torch, kind))
            scales = weight.new_empty(*leading, 1, dtype=torch.float32)
        self.kind = kind
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)
        self.bias = getattr(linear, "bias", None)
        self.multiplies_in_float8 = kind == "float8" and has_float8_kernel(device, weight.dtype)

    def encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Quantises a whole, unsharded matrix into the values for `self.weight` and `self.scales`."""
        return quantise(weight.to(self.weight.device), self.kind)

    def product(self, x: Tensor, codes: Tensor, scales: Tensor, group_ends: Tensor | None = None) -> Tensor:
        if self.multiplies_in_float8 and has_float8_shape(codes):
            return Float8Product.apply(x.flatten(0, -2), codes, scales).unflatten(0, x.shape[:-1])
        return widened_product(x, codes, scales, group_ends, False)

    def forward(self, x: Tensor, group_ends: Tensor | None = None) -> Tensor:
        output = self.product(x, self.weight, self.scales, group_ends)
        return output if self.bias is None else output + self.bias

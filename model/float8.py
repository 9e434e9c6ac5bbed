"""Products with a frozen FP8 weight, in FP8 in both passes. Every row has its own scale."""

from typing import Any

import torch
from torch import Tensor

from model.cards import nvidia_capability

FLOAT8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FLOAT8).max


def has_float8_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Ada, Hopper and newer. With a scale for each row, the kernel gives only bf16."""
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
    """`x @ weight.T`, for codes (out, in) and scales (out, 1)."""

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

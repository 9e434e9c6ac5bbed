"""RMSNorm with a frozen weight. The backward pass needs only the input, and adds the residual's gradient."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .support import runs_kernels


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not runs_kernels(x):
        return plain_rms_norm(x, weight, eps)
    normed = torch.empty_like(x)
    _forward[(len(x),)](x, weight, normed, eps, **_row_tile(x))
    return normed


def rms_norm_backward(
    x: Tensor, weight: Tensor, eps: float, grad: Tensor, residual_grad: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns (x's gradient + `residual_grad`, the recomputed norm of x). `grad` may be overwritten."""
    if not runs_kernels(x):
        return plain_rms_norm_backward(x, weight, eps, grad, residual_grad)
    normed = torch.empty_like(x)
    _backward[(len(x),)](x, weight, grad, residual_grad, normed, eps, **_row_tile(x))
    return grad, normed


def plain_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def plain_rms_norm_backward(
    x: Tensor, weight: Tensor, eps: float, grad: Tensor, residual_grad: Tensor
) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        normed = plain_rms_norm(x, weight, eps)
    (x_grad,) = torch.autograd.grad(normed, x, grad)
    return x_grad + residual_grad, normed.detach()


def _row_tile(x: Tensor) -> dict[str, int]:
    tile = triton.next_power_of_2(x.size(1))
    return {"WIDTH": x.size(1), "TILE": tile, "num_warps": min(max(tile // 512, 1), 16)}


@triton.jit
def _forward(
    X: tl.tensor,
    WEIGHT: tl.tensor,
    NORMED: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    live = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(X + row, live, 0.0).to(tl.float32)
    weight = tl.load(WEIGHT + columns, live, 0.0).to(tl.float32)
    tl.store(NORMED + row, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight, live)


@triton.jit
def _backward(
    X: tl.tensor,
    WEIGHT: tl.tensor,
    GRAD: tl.tensor,
    RESIDUAL_GRAD: tl.tensor,
    NORMED: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    live = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(X + row, live, 0.0).to(tl.float32)
    weight = tl.load(WEIGHT + columns, live, 0.0).to(tl.float32)
    unit_grad = tl.load(GRAD + row, live, 0.0).to(tl.float32) * weight
    residual_grad = tl.load(RESIDUAL_GRAD + row, live, 0.0).to(tl.float32)

    inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    unit = x * inverse_rms
    x_grad = inverse_rms * (unit_grad - unit * (tl.sum(unit_grad * unit) / WIDTH))
    tl.store(GRAD + row, x_grad + residual_grad, live)
    tl.store(NORMED + row, unit * weight, live)

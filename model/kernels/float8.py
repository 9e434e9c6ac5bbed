"""Prepares operands for an FP8 matmul. Several layers' operands are joined, so one matmul serves all."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantised import FLOAT8, LARGEST, to_float8
from .support import runs_kernels

TRANSPOSE_TILE = 128


def joined_in_float8(parts: Sequence[Tensor], factors: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
    """Concatenates up to three (tokens, width) parts, scales columns by `factors`, and quantises each row."""
    if not runs_kernels(parts[0]):
        return plain_joined_in_float8(parts, factors)
    tokens, widths = len(parts[0]), [part.size(1) for part in parts]
    codes = parts[0].new_empty(tokens, sum(widths), dtype=FLOAT8)
    scales = parts[0].new_empty(tokens, 1, dtype=torch.float32)
    absent = [None] * 3
    tile = triton.next_power_of_2(max(widths))
    _quantise[(tokens,)](
        *[*parts, *absent][:3],
        *[*factors, *absent][:3],
        codes,
        scales,
        *[*widths, 0, 0][:3],
        LARGEST,
        num_warps=min(max(tile // 1024, 4), 16),
    )
    return codes, scales


def joined_and_transposed(weights: Sequence[Tensor]) -> Tensor:
    """Concatenates several layers' (out, in) FP8 weights, transposed to a contiguous (in, all outs)."""
    if not (weights[0].is_cuda or triton.knobs.runtime.interpret):
        return plain_joined_and_transposed(weights)
    joined = weights[0].new_empty(weights[0].size(1), sum(map(len, weights)))
    for weight, place in zip(weights, joined.split(list(map(len, weights)), 1), strict=True):
        grid = tuple(triton.cdiv(size, TRANSPOSE_TILE) for size in place.shape)
        source, target = weight.view(torch.uint8), place.view(torch.uint8)
        _transpose[grid](source, target, *weight.shape, joined.size(1), TRANSPOSE_TILE)
    return joined


def plain_joined_in_float8(parts: Sequence[Tensor], factors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    joined = torch.cat(list(parts), 1)
    return to_float8(joined * torch.cat(list(factors)).flatten() if factors else joined)


def plain_joined_and_transposed(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat([weight.view(torch.uint8) for weight in weights]).T.contiguous().view(FLOAT8)


@triton.jit
def _load_row(PART: tl.tensor, FACTORS: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    values = tl.load(PART + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH, 0.0)
    values = values.to(tl.float32)
    if FACTORS is not None:
        values *= tl.load(FACTORS + columns, columns < WIDTH, 0.0)
    return values


@triton.jit
def _store_codes(CODES: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, values.shape[0])
    tl.store(CODES + columns, values.to(CODES.dtype.element_ty), columns < WIDTH)


@triton.jit
def _quantise(
    FIRST: tl.tensor,
    SECOND: tl.tensor,
    THIRD: tl.tensor,
    FIRST_FACTORS: tl.tensor,
    SECOND_FACTORS: tl.tensor,
    THIRD_FACTORS: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    FIRST_WIDTH: tl.constexpr,
    SECOND_WIDTH: tl.constexpr,
    THIRD_WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """Each Triton program quantises one row, held in registers so that memory is read only once."""
    first = _load_row(FIRST, FIRST_FACTORS, FIRST_WIDTH)
    largest = tl.max(tl.abs(first))
    if SECOND is not None:
        second = _load_row(SECOND, SECOND_FACTORS, SECOND_WIDTH)
        largest = tl.maximum(largest, tl.max(tl.abs(second)))
    if THIRD is not None:
        third = _load_row(THIRD, THIRD_FACTORS, THIRD_WIDTH)
        largest = tl.maximum(largest, tl.max(tl.abs(third)))

    scale = tl.maximum(largest, 1e-30) / LARGEST
    tl.store(SCALES + tl.program_id(0), scale)
    row = CODES + tl.program_id(0).to(tl.int64) * (FIRST_WIDTH + SECOND_WIDTH + THIRD_WIDTH)
    _store_codes(row, first * (1 / scale), FIRST_WIDTH)
    if SECOND is not None:
        _store_codes(row + FIRST_WIDTH, second * (1 / scale), SECOND_WIDTH)
    if THIRD is not None:
        _store_codes(row + FIRST_WIDTH + SECOND_WIDTH, third * (1 / scale), THIRD_WIDTH)


@triton.jit
def _transpose(
    SOURCE: tl.tensor,
    TARGET: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
    live = (rows < HEIGHT) & (columns < WIDTH)
    tl.store(TARGET + columns * TARGET_STRIDE + rows, tl.load(SOURCE + rows * WIDTH + columns, live), live)

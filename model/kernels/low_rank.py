"""Adds an adapter's update, and a residual, to a frozen layer's output in one pass over it."""

import triton
import triton.language as tl
from torch import Tensor

from .support import RANK_TILE, runs_kernels

TUNING = {"ROWS": 64, "COLUMNS": 128, "num_warps": 4}


def add_low_rank(
    wide: Tensor, narrow: Tensor, widening: Tensor, scale: float = 1.0, residual: Tensor | None = None
) -> Tensor:
    """`wide += scale * narrow @ widening + residual`, for (tokens, rank) times (rank, width)."""
    if not runs_kernels(wide) or narrow.size(1) % RANK_TILE:
        return plain_add_low_rank(wide, narrow, widening, scale, residual)
    tokens, width = wide.shape
    tiles = triton.cdiv(width, TUNING["COLUMNS"]) * triton.cdiv(tokens, TUNING["ROWS"])
    sizes = (width, narrow.size(1), narrow.stride(0), *widening.stride())
    _add[(tiles,)](wide, narrow, widening, residual, scale, tokens, *sizes, RANK_TILE, **TUNING)
    return wide


def plain_add_low_rank(
    wide: Tensor, narrow: Tensor, widening: Tensor, scale: float, residual: Tensor | None
) -> Tensor:
    wide.addmm_(narrow, widening, alpha=scale)
    return wide if residual is None else wide.add_(residual)


@triton.jit(do_not_specialize=["tokens"])
def _add(
    WIDE: tl.tensor,
    NARROW: tl.tensor,
    WIDENING: tl.tensor,
    RESIDUAL: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    NARROW_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    RANK_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles_across = tl.cdiv(WIDTH, COLUMNS)
    rows = (tl.program_id(0) // tiles_across * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % tiles_across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    tile = rows * WIDTH + columns
    live = (rows < tokens) & (columns < WIDTH)

    total = tl.load(WIDE + tile, live, 0.0).to(tl.float32)
    if RESIDUAL is not None:
        total += tl.load(RESIDUAL + tile, live, 0.0)
    update = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.static_range(0, RANK, RANK_TILE):
        ranks = first + tl.arange(0, RANK_TILE)
        narrow = tl.load(NARROW + rows * NARROW_STRIDE + ranks[None, :], rows < tokens, 0.0)
        widening_tile = ranks[:, None] * RANK_STRIDE + columns * COLUMN_STRIDE
        update += tl.dot(narrow, tl.load(WIDENING + widening_tile, columns < WIDTH, 0.0))
    tl.store(WIDE + tile, total + scale * update, live)

"""SwiGLU between adapted layers. The adapters' small products are fused into the same pass.

    gate, up    (tokens, width)     the frozen products of w1 and w3
    narrow      (tokens, 2 x rank)  the input times the A of w1 and of w3, scaled
    b1, b3      (width, rank)       the B of w1 and of w3
    a2          (rank, width)       the A of w2

Sums that cross tiles are written as parts and added afterwards, so the result needs no atomics and
is the same at every run.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .support import runs_kernels

RANKS = (16, 32, 64)  # supported LoRA ranks. Larger ones overflow an Ada GPU's shared memory
FORWARD = {"ROWS": 64, "COLUMNS": 64, "num_warps": 4, "num_stages": 3}
BACKWARD = {"ROWS": 64, "COLUMNS": 64, "num_warps": 4, "num_stages": 3}
FORWARD_TILES = 8  # the most column tiles that one Triton program covers in the forward pass
BACKWARD_TOKENS = 1024  # the tokens that one Triton program covers in the backward pass


def _covers(gate: Tensor, b1: Tensor) -> bool:
    width, rank = b1.shape
    return runs_kernels(gate) and rank in RANKS and width % max(FORWARD["COLUMNS"], BACKWARD["COLUMNS"]) == 0


def gate_forward(
    gate: Tensor, up: Tensor, narrow: Tensor, b1: Tensor, b3: Tensor, a2: Tensor
) -> tuple[Tensor, Tensor]:
    """Adds LoRA's updates to `gate` and `up`; returns `hidden = silu(gate) * up` and `hidden @ a2.T`."""
    if not _covers(gate, b1):
        return plain_gate_forward(gate, up, narrow, b1, b3, a2)
    tokens, (width, rank) = len(gate), b1.shape
    tiles_across = width // FORWARD["COLUMNS"]
    tiles = math.gcd(tiles_across, FORWARD_TILES)
    grid = (tiles_across // tiles, triton.cdiv(tokens, FORWARD["ROWS"]))
    hidden, parts = torch.empty_like(gate), gate.new_empty(grid[0], tokens, rank)
    _forward[grid](gate, up, narrow, b1, b3, a2, hidden, parts, tokens, width, rank, tiles, **FORWARD)
    return hidden, parts.sum(0)


def gate_backward(
    gate: Tensor, up: Tensor, narrow: Tensor, b1: Tensor, b3: Tensor, a2: Tensor, grads: tuple[Tensor, Tensor]
) -> tuple[Tensor, ...]:
    """The backward pass of `gate_forward`. It may overwrite `gate` and `up` with their gradients."""
    if not _covers(gate, b1):
        return plain_gate_backward(gate, up, narrow, b1, b3, a2, grads)
    tokens, (width, rank) = len(gate), b1.shape
    grid = (width // BACKWARD["COLUMNS"], triton.cdiv(tokens, BACKWARD_TOKENS))
    narrow_parts = gate.new_empty(grid[0], tokens, 2 * rank)
    matrix_parts = gate.new_empty(grid[1], 3, width * rank, dtype=torch.float32)
    inputs, sizes = (gate, up, narrow, b1, b3, a2), (tokens, width, rank, BACKWARD_TOKENS)
    tuning = BACKWARD if rank == RANKS[0] else BACKWARD | {"num_stages": 2}  # to fit shared memory
    _backward[grid](*inputs, *grads, narrow_parts, matrix_parts, *sizes, **tuning)
    torch.autograd.graph.increment_version([gate, up])  # overwritten, so a second backward pass must raise
    b1_grad, b3_grad, a2_grad = matrix_parts.sum(0).to(gate.dtype)
    return gate, up, narrow_parts.sum(0), b1_grad.view_as(b1), b3_grad.view_as(b3), a2_grad.view_as(a2)


def plain_gate_forward(
    gate: Tensor, up: Tensor, narrow: Tensor, b1: Tensor, b3: Tensor, a2: Tensor
) -> tuple[Tensor, Tensor]:
    narrow1, narrow3 = narrow.chunk(2, 1)
    hidden = F.silu(gate.addmm(narrow1, b1.T)) * up.addmm(narrow3, b3.T)
    return hidden, hidden @ a2.T


def plain_gate_backward(
    gate: Tensor, up: Tensor, narrow: Tensor, b1: Tensor, b3: Tensor, a2: Tensor, grads: tuple[Tensor, Tensor]
) -> tuple[Tensor, ...]:
    inputs = [tensor.detach().requires_grad_() for tensor in (gate, up, narrow, b1, b3, a2)]
    with torch.enable_grad():
        outputs = plain_gate_forward(*inputs)
    return torch.autograd.grad(outputs, inputs, grads)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    GATE: tl.tensor,
    UP: tl.tensor,
    NARROW: tl.tensor,
    B1: tl.tensor,
    B3: tl.tensor,
    A2: tl.tensor,
    HIDDEN: tl.tensor,
    PARTS: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program takes a block of rows, and loops over columns."""
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    live = rows < tokens
    ranks = tl.arange(0, RANK)
    narrow1 = tl.load(NARROW + rows * 2 * RANK + ranks[None, :], live, 0.0)
    narrow3 = tl.load(NARROW + rows * 2 * RANK + RANK + ranks[None, :], live, 0.0)

    narrow2 = tl.zeros((ROWS, RANK), tl.float32)
    for index in range(TILES):
        columns = (tl.program_id(0) * TILES + index) * COLUMNS + tl.arange(0, COLUMNS)
        tile = rows * WIDTH + columns[None, :]
        b_tile = columns[None, :] * RANK + ranks[:, None]
        gate = tl.dot(narrow1, tl.load(B1 + b_tile)) + tl.load(GATE + tile, live, 0.0)
        up = tl.dot(narrow3, tl.load(B3 + b_tile)) + tl.load(UP + tile, live, 0.0)
        hidden = (gate * tl.sigmoid(gate) * up).to(narrow1.dtype)
        tl.store(HIDDEN + tile, hidden, live)
        narrow2 += tl.dot(hidden, tl.load(A2 + ranks[None, :] * WIDTH + columns[:, None]))
    tl.store(PARTS + (tl.program_id(0) * tokens + rows) * RANK + ranks[None, :], narrow2, live)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    GATE: tl.tensor,
    UP: tl.tensor,
    NARROW: tl.tensor,
    B1: tl.tensor,
    B3: tl.tensor,
    A2: tl.tensor,
    HIDDEN_GRAD: tl.tensor,
    NARROW2_GRAD: tl.tensor,
    NARROW_PARTS: tl.tensor,
    MATRIX_PARTS: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    OWN_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program takes a block of columns, and loops over rows. It recomputes the activation."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    ranks = tl.arange(0, RANK)
    b_tile = columns[:, None] * RANK + ranks[None, :]
    b1 = tl.load(B1 + b_tile)
    b3 = tl.load(B3 + b_tile)
    a2 = tl.load(A2 + ranks[:, None] * WIDTH + columns[None, :])

    b1_grad = tl.zeros((COLUMNS, RANK), tl.float32)
    b3_grad = tl.zeros((COLUMNS, RANK), tl.float32)
    a2_grad = tl.zeros((COLUMNS, RANK), tl.float32)  # transposed here, and turned back when stored
    first = tl.program_id(1) * OWN_TOKENS
    for start in range(first, tl.minimum(first + OWN_TOKENS, tokens), ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        live = rows < tokens
        tile = rows * WIDTH + columns[None, :]
        narrow1 = tl.load(NARROW + rows * 2 * RANK + ranks[None, :], live, 0.0)
        narrow3 = tl.load(NARROW + rows * 2 * RANK + RANK + ranks[None, :], live, 0.0)
        narrow2_grad = tl.load(NARROW2_GRAD + rows * RANK + ranks[None, :], live, 0.0)
        gate = tl.dot(narrow1, tl.trans(b1)) + tl.load(GATE + tile, live, 0.0)
        up = tl.dot(narrow3, tl.trans(b3)) + tl.load(UP + tile, live, 0.0)
        hidden_grad = tl.dot(narrow2_grad, a2) + tl.load(HIDDEN_GRAD + tile, live, 0.0)

        sigmoid = tl.sigmoid(gate)
        hidden = (gate * sigmoid * up).to(b1.dtype)
        up_grad = (hidden_grad * gate * sigmoid).to(b1.dtype)
        gate_grad = (hidden_grad * up * sigmoid * (1 + gate * (1 - sigmoid))).to(b1.dtype)
        tl.store(GATE + tile, gate_grad, live)
        tl.store(UP + tile, up_grad, live)

        b1_grad += tl.dot(tl.trans(gate_grad), narrow1)
        b3_grad += tl.dot(tl.trans(up_grad), narrow3)
        a2_grad += tl.dot(tl.trans(hidden), narrow2_grad)
        narrow_part = NARROW_PARTS + (tl.program_id(0) * tokens + rows) * 2 * RANK + ranks[None, :]
        tl.store(narrow_part, tl.dot(gate_grad, b1), live)
        tl.store(narrow_part + RANK, tl.dot(up_grad, b3), live)

    matrix_part = MATRIX_PARTS + tl.program_id(1).to(tl.int64) * 3 * WIDTH * RANK
    tl.store(matrix_part + b_tile, b1_grad)
    tl.store(matrix_part + WIDTH * RANK + b_tile, b3_grad)
    tl.store(matrix_part + 2 * WIDTH * RANK + ranks[None, :] * WIDTH + columns[:, None], a2_grad)

"""Who sees whom among flat tokens, and the kernels that compute it.

The tokens of a batch are a forest laid out depth first, and a token's position is its depth.
So the positions alone describe it: `0 1 2 0 1` is two packed samples, and in `0 1 2 1 2` two
samples share their first token. A token attends to itself and its ancestors.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

# Takes queries, keys and values as (1, heads, tokens, head_dim), and returns the queries' shape.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

FLEX_BLOCK = 128
FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@dataclass
class Layout:
    positions: Tensor
    attend: list[Attend]  # for each layer


def lay_out(
    positions: np.ndarray,
    windows: tuple[int | None, ...],
    device: torch.device,
    dtype: torch.dtype,
    flex: bool = False,
) -> Layout:
    """With `flex`, whose kernel needs compiling, the tokens must fill whole blocks of FLEX_BLOCK."""
    longest = int(positions.max()) + 1

    def kernel(window: int | None) -> Attend:
        reach = min(window or longest, longest)
        if reach == len(positions):
            return one_document
        return FlexKernel(positions, reach, device) if flex else PlainKernel(positions, reach, device, dtype)

    kernels = {window: kernel(window) for window in set(windows)}
    return Layout(to_device(positions, device), [kernels[window] for window in windows])


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory would make the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def branches(positions: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each run of rising positions: its length, and the indices from its root to its last token."""
    cuts = np.flatnonzero(np.diff(positions) != 1) + 1
    path = np.empty(0, np.int64)
    for start, stop in pairwise([0, *cuts.tolist(), len(positions)]):
        path = np.concatenate([path[: positions[start]], np.arange(start, stop)])
        yield stop - start, path


def _sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    if q.is_cuda and (bias is not None or q.dtype != torch.bfloat16):
        # The one GPU kernel that covers these cases without a square of scores lacks grouped queries.
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None, enable_gqa=True)


def one_document(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(FASTEST_FIRST, set_priority=True):
        return _sdpa(q, k, v)


class PlainKernel:
    """One ordinary attention call for each branch, over the keys on its path."""

    def __init__(self, positions: np.ndarray, reach: int, device: torch.device, dtype: torch.dtype) -> None:
        self.lengths, paths = zip(*branches(positions), strict=True)
        self.path_lengths = [len(path) for path in paths]
        self.paths = to_device(np.concatenate(paths), device)
        self.biases: list[Tensor | None] = []
        for length, total in zip(self.lengths, self.path_lengths, strict=True):
            bias = None
            # After a short prefix, idle queries cost less than a mask, which stops the kernel skipping.
            if total > min(reach, 2 * length):
                seen = torch.ones(length, total, dtype=torch.bool, device=device)
                seen = seen.tril(total - length).triu(total - length - reach + 1)
                bias = torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, -torch.inf)
            self.biases.append(bias)

    @torch.compiler.disable
    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        def by_branch(x: Tensor) -> tuple[Tensor, ...]:  # each (path length, heads, head_dim)
            return x[0].transpose(0, 1).index_select(0, self.paths).split(self.path_lengths)

        queries = q[0].transpose(0, 1).split(self.lengths)
        outputs = []
        for query, key, value, bias in zip(queries, by_branch(k), by_branch(v), self.biases, strict=True):
            idle = len(key) - len(query) if bias is None else 0
            if idle:
                query = F.pad(query, (0, 0, 0, 0, idle, 0))
            query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
            outputs.append(_sdpa(query, key, value, bias)[0].transpose(0, 1)[idle:])
        return torch.cat(outputs).transpose(0, 1)[None]


class FlexKernel:
    """One fused call. Token i sees token j when `starts[i] <= j <= i < ends[j]`.

    `ends[j]` is just past j's subtree and `starts[i]` is i's oldest ancestor within reach. Both are
    data, so neither another forest nor another window compiles anything again.
    """

    def __init__(self, positions: np.ndarray, reach: int, device: torch.device) -> None:
        starts, ends = np.empty((2, len(positions)), np.int32)
        for length, path in branches(positions):
            own = path[-length:]
            starts[own] = path[np.maximum(positions[own] - reach + 1, 0)]
            ends[path] = path[-1] + 1

        # Rows are blocks of queries and columns blocks of keys. Whole blocks skip the test above.
        first = np.arange(0, len(positions), FLEX_BLOCK)
        last = first + FLEX_BLOCK - 1
        block_starts, block_ends = starts.reshape(-1, FLEX_BLOCK), ends.reshape(-1, FLEX_BLOCK)
        touched = np.tril((block_starts.min(1)[:, None] <= last) & (first[:, None] < block_ends.max(1)))
        whole = np.tril((block_starts.max(1)[:, None] <= first) & (last[:, None] < block_ends.min(1)), -1)

        def listed(blocks: np.ndarray) -> tuple[Tensor, Tensor]:
            counts, columns = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
            return (
                to_device(counts.astype(np.int32)[None, None], device),
                to_device(columns.astype(np.int32)[None, None], device),
            )

        start_of, end_of = to_device(starts.copy(), device), to_device(ends.copy(), device)

        def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (start_of[i] <= j) & (j <= i) & (i < end_of[j])

        self.mask = BlockMask.from_kv_blocks(
            *listed(touched & ~whole), *listed(whole), BLOCK_SIZE=FLEX_BLOCK, mask_mod=sees
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output = flex_attention(q, k, v, block_mask=self.mask, enable_gqa=True)
        assert isinstance(output, Tensor)
        return output

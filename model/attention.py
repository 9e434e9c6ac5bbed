"""Which tokens attend to which, and plain PyTorch's kernels for it.

The tokens of a batch are a forest laid out depth first, and a token's position is its depth.
So the positions alone describe the forest: `0 1 2 0 1` is two packed samples, and in `0 1 2 1 2` two
samples share their first token. A token attends to itself and its ancestors.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cards import widest_float

# Takes queries, keys and values as (1, heads, tokens, head_dim), and returns the queries' shape.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

FLEX_BLOCK = 128  # FlexAttention's block size, in tokens
WIDEST_FLASH_HEAD = 256
ADDED_COLUMNS = 8  # an attention sink widens each head by 1, but GPU kernels want head_dim in multiples of 8
MASKED_QUERIES = 512  # queries per attention call, for branches that need a mask
# Every backend but cuDNN, whose gradient can be wrong: model/kernels/attention.py says when.
SAFE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Images(NamedTuple):
    """A batch's images. Each tensor has an entry for every token, so that no shape depends on the images."""

    is_image: Tensor  # (tokens, 1)
    rows: Tensor  # (tokens, dim): the vision tower's output, which replaces an image token's embedding
    cells: Tensor  # (tokens, 2): an image token's row and column in its image, for M-RoPE. Otherwise 0


class TwoWay(NamedTuple):
    """In `layers`, token i also sees the tokens after it, up to `lasts[i]`."""

    layers: tuple[int, ...]
    lasts: np.ndarray


@dataclass
class Layout:
    positions: Tensor  # for RoPE. Only under M-RoPE, and after an image, do they differ from the depths
    attend: list[Attend]  # each layer's attention function, with its mask built in
    forest: np.ndarray | None = None  # the depths, on the CPU. None if a KV cache holds earlier tokens
    images: Images | None = None

    def for_tokens(self, tokens: slice, attend: list[Attend]) -> "Layout":
        """The layout of a stretch of the tokens, whose `attend` must supply the others' keys and values."""
        images = self.images and Images(*(tensor[tokens] for tensor in self.images))
        return Layout(self.positions[tokens], attend, None, images)

    def with_images(self, embedded: Tensor) -> Tensor:
        return torch.where(self.images.is_image, self.images.rows, embedded) if self.images else embedded


def lay_out(
    positions: np.ndarray,
    windows: tuple[int | None, ...],
    device: torch.device,
    dtype: torch.dtype,
    two_way: TwoWay | None = None,
) -> Layout:
    def kernel(reach: int, lasts: np.ndarray | None) -> Attend:
        causal = one_document if reach == len(positions) else PlainKernel(positions, reach, device, dtype)
        return causal if lasts is None else TwoWayKernel(causal, positions, reach, lasts, device)

    return layout_of(positions, windows, device, kernel, two_way)


def layout_of(
    positions: np.ndarray,
    windows: tuple[int | None, ...],
    device: torch.device,
    kernel: Callable[[int, np.ndarray | None], Attend],
    two_way: TwoWay | None,
) -> Layout:
    """Layers with the same mask share one `kernel(reach, lasts)`. No token sees over `reach` back."""
    longest = int(positions.max()) + 1
    two_way_layers, lasts = two_way or ((), None)
    masks = [(window, layer in two_way_layers) for layer, window in enumerate(windows)]
    kernels = {
        (window, is_two_way): kernel(min(window or longest, longest), lasts if is_two_way else None)
        for window, is_two_way in set(masks)
    }
    return Layout(to_device(positions, device), [kernels[mask] for mask in masks], positions)


def attend_by_token(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Calls `attend` on tensors of (tokens, heads, head_dim), and returns that layout too."""
    return attend(_heads_first(q), _heads_first(k), _heads_first(v)).squeeze(0).transpose(0, 1)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":  # a copy from pageable memory would make the host wait for the GPU
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device, widest_float(device) if tensor.dtype == torch.float64 else tensor.dtype)


def branches(positions: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each branch (a run of consecutive positions): its length, and its path's token indices.

    The path runs from the root to the branch's last token, so it includes any shared prefix.
    """
    cuts = np.flatnonzero(np.diff(positions) != 1) + 1
    path = np.empty(0, np.int64)
    for start, stop in pairwise([0, *cuts.tolist(), len(positions)]):
        path = np.concatenate([path[: positions[start]], np.arange(start, stop)])
        yield stop - start, path


def for_every_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Repeats grouped keys and values, which a GPU's memory-efficient kernel cannot take."""
    copies = q.size(1) // k.size(1)
    if not q.is_cuda or copies == 1:
        return k, v
    return k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)


def one_document(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.dtype != torch.bfloat16 or q.size(-1) > WIDEST_FLASH_HEAD:
        k, v = for_every_head(q, k, v)
    with sdpa_kernel(SAFE_KERNELS):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class PlainKernel:
    """Runs PyTorch's attention on each branch separately, over the keys of the branch and its prefix."""

    def __init__(self, positions: np.ndarray, reach: int, device: torch.device, dtype: torch.dtype) -> None:
        self.lengths, paths = zip(*branches(positions), strict=True)
        self.path_lengths = [len(path) for path in paths]
        self.paths = to_device(np.concatenate(paths), device)
        self.reach = reach
        # A mask stops the kernel skipping blocks. For a short prefix, padding with dummy queries is cheaper.
        self.needs_mask = [
            len(path) > min(reach, 2 * length) for length, path in zip(self.lengths, paths, strict=True)
        ]
        if any(self.needs_mask):
            self.band = _band(min(max(self.lengths), MASKED_QUERIES), reach, device, dtype)

    @torch.compiler.disable
    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        def by_branch(x: Tensor) -> tuple[Tensor, ...]:  # each (path length, heads, head_dim)
            return x[0].transpose(0, 1).index_select(0, self.paths).split(self.path_lengths)

        queries = q[0].transpose(0, 1).split(self.lengths)
        outputs = []
        for *branch, needs_mask in zip(queries, by_branch(k), by_branch(v), self.needs_mask, strict=True):
            outputs.append(self._with_mask(*branch) if needs_mask else self._with_dummy_queries(*branch))
        return _heads_first(torch.cat(outputs))

    def _with_dummy_queries(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dummies = len(k) - len(q)
        if dummies:
            q = F.pad(q, (0, 0, 0, 0, dummies, 0))
        return one_document(*map(_heads_first, (q, k, v)))[0].transpose(0, 1)[dummies:]

    def _with_mask(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Reverses the tokens, so that every chunk of queries can use a corner of `band` as its mask."""
        q, k, v = (_heads_first(x.flip(0)) for x in (q, k, v))
        k, v = for_every_head(q, k, v)
        outputs, first = [], 0
        for queries in q.split(MASKED_QUERIES, 2):
            count = queries.size(2)
            in_reach = slice(first, first + count + self.reach - 1)
            keys, values = k[:, :, in_reach], v[:, :, in_reach]
            mask = self.band[:count, : keys.size(2)]
            with sdpa_kernel(SAFE_KERNELS):
                outputs.append(F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True))
            first += count
        return torch.cat(outputs, 2)[0].transpose(0, 1).flip(0)


class TwoWayKernel:
    """Runs the `causal` kernel, and then each image's queries again, with keys up to the image's end."""

    def __init__(
        self, causal: Attend, positions: np.ndarray, reach: int, lasts: np.ndarray, device: torch.device
    ) -> None:
        self.causal = causal
        self.images: list[list[Tensor]] = []  # for each image: its queries' indices, its keys', and the mask
        for length, path in branches(positions):
            own = path[-length:]
            for last in np.unique(lasts[own][lasts[own] > own]):
                queries = own[lasts[own] == last]
                keys = path[max(positions[queries[0]] - reach + 1, 0) : positions[last] + 1]
                seen = positions[keys] > positions[queries, None] - reach
                self.images.append([to_device(array, device) for array in (queries, keys, seen)])

    @torch.compiler.disable
    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output = self.causal(q, k, v)
        if not self.images:
            return output
        again = []
        for queries, keys, seen in self.images:
            own = for_every_head(q, k.index_select(2, keys), v.index_select(2, keys))
            with sdpa_kernel(SAFE_KERNELS):
                again.append(
                    F.scaled_dot_product_attention(q.index_select(2, queries), *own, seen, enable_gqa=True)
                )
        return output.index_copy(
            2, torch.cat([queries for queries, _, _ in self.images]), torch.cat(again, 2)
        )


def _heads_first(x: Tensor) -> Tensor:
    """(tokens, heads, head_dim) -> (1, heads, tokens, head_dim)"""
    return x.transpose(0, 1)[None]


def _band(queries: int, reach: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """An additive attention mask in which query i sees keys i to i + reach - 1."""
    keys = 16 * math.ceil((queries + reach) / 16)  # a GPU would copy a mask whose rows are not aligned
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device).triu().tril(reach - 1)
    return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, -torch.inf)


# --- Attention with sinks: for each head, a learned score that joins every softmax and carries no value.
#
# PyTorch's plain kernels know no sinks, so there a sink becomes one more key. Heads gain a column,
# which holds the sink's score in every query, 1 in the sink's key, and 0 in all other keys.


def attend_with_sinks(attend: Attend, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    """Runs `attend`, any entry of `Layout.attend`, with attention sinks. `sinks` is (heads,)."""
    if attend is one_document:
        return _causal(*_with_sink_column(q, k, v, sinks))
    if isinstance(attend, PlainKernel):
        return _by_branch(attend, q, k, v, sinks)
    return attend(q, k, v, sinks=sinks)  # type: ignore[call-arg]  # other kernels support sinks themselves


def _with_sink_column(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scores = sinks.float() * q.size(-1) ** 0.5  # cancels the kernel's 1 / sqrt(head_dim)
    scores = scores[:, None, None].expand(*q.shape[:-1], 1).to(q.dtype)  # cast last: gradients sum in fp32
    q = torch.cat([q, F.pad(scores, (0, ADDED_COLUMNS - 1))], -1)
    return q, F.pad(k, (0, ADDED_COLUMNS)), F.pad(v, (0, ADDED_COLUMNS))


def _after_a_sink(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Prepends the sink's key and its zero value along the token axis."""
    sink = k.new_zeros(*k.shape[:-2], 1, k.size(-1))
    sink[..., -ADDED_COLUMNS] = 1
    return torch.cat([sink, k], -2), F.pad(v, (0, 0, 1, 0))


def _kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Attention on heads with the sink's columns, which the output drops. Causal if `mask` is None."""
    head_dim = q.size(-1) - ADDED_COLUMNS
    with sdpa_kernel(SAFE_KERNELS):
        output = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=head_dim**-0.5, enable_gqa=True
        )
    return output[..., :head_dim]


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention where `q` holds only the last tokens. Dummy queries pad it to the keys' length."""
    k, v = for_every_head(q, *_after_a_sink(k, v))
    dummies = k.size(2) - q.size(2)
    return _kernel(F.pad(q, (0, 0, dummies, 0)), k, v, mask=None)[:, :, dummies:]


@torch.compiler.disable
def _by_branch(kernel: PlainKernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    q, k, v = _with_sink_column(q, k, v, sinks)
    queries = q.split(kernel.lengths, 2)
    keys, values = (x.index_select(2, kernel.paths).split(kernel.path_lengths, 2) for x in (k, v))
    outputs = []
    for *branch, needs_mask in zip(queries, keys, values, kernel.needs_mask, strict=True):
        outputs.append(_masked(kernel, *branch) if needs_mask else _causal(*branch))
    return torch.cat(outputs, 2)


def _masked(kernel: PlainKernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`PlainKernel._with_mask` with sinks: tokens are reversed, and all chunks of queries share one mask.

    A sink is inserted before each chunk of keys, so the keys that a chunk of queries sees are a view.
    Copies would take memory quadratic in the length of a long prefix.
    """
    run = MASKED_QUERIES
    q, k, v = (x.flip(2) for x in (q, k, v))
    runs = [_after_a_sink(*pair) for pair in zip(k.split(run, 2), v.split(run, 2), strict=True)]
    k, v = for_every_head(
        q, torch.cat([key for key, _ in runs], 2), torch.cat([value for _, value in runs], 2)
    )
    mask = _mask_for_sinks(kernel.band[: q.size(2), : k.size(2)], run)
    outputs = []
    for number, queries in enumerate(q.split(run, 2)):
        count = queries.size(2)
        in_reach = count + kernel.reach - 1
        first = number * (run + 1)
        seen = slice(first, first + in_reach + math.ceil(in_reach / run))
        keys, values = k[:, :, seen], v[:, :, seen]
        outputs.append(_kernel(queries, keys, values, mask[:count, : keys.size(2)]))
    return torch.cat(outputs, 2).flip(2)


def _mask_for_sinks(band: Tensor, run: int) -> Tensor:
    """Inserts a sink's column before every `run` keys of `band`. Only the first sink is left unmasked."""
    mask = torch.cat([F.pad(part, (1, 0), value=-torch.inf) for part in band.split(run, 1)], 1)
    mask[:, 0] = 0
    return F.pad(mask, (0, -mask.size(1) % 16))  # a GPU would copy a mask whose rows are not aligned

"""Attention with sinks: for each head, a learned score that joins every softmax and carries no value.

PyTorch's plain kernels know no sinks, so there a sink becomes one more key. Heads gain a column,
which holds the sink's score in every query, one in that key, and zero in all other keys.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from model import attention
from model.attention import SAFE_KERNELS, Attend, PlainKernel, for_every_head, one_document

ADDED_COLUMNS = 8  # one is used. A GPU's kernels take heads in multiples of 8


def attend_with_sinks(attend: Attend, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    """`attend` is any of a layout's, and `sinks` is (heads,)."""
    if attend is one_document:
        return _causal(*_widened(q, k, v, sinks))
    if isinstance(attend, PlainKernel):
        return _by_branch(attend, q, k, v, sinks)
    return attend(q, k, v, sinks=sinks)  # type: ignore[call-arg]  # the other kinds take them


def attend_to_cache(queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, sinks: Tensor) -> Tensor:
    """One new token has few scores. `queries` is (sequences, key heads, their queries, head_dim)."""
    scores = (queries * queries.size(-1) ** -0.5) @ keys.mT
    scores = scores.float().masked_fill(~seen, -torch.inf)
    log_sums = torch.logaddexp(scores.logsumexp(-1), sinks.float().view(queries.shape[1:3]))
    return (scores - log_sums[..., None]).exp().to(values.dtype) @ values


def _widened(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scores = sinks.float() * q.size(-1) ** 0.5  # the kernel scales them down again
    scores = scores[:, None, None].expand(*q.shape[:-1], 1).to(q.dtype)  # so the gradient adds up in fp32
    q = torch.cat([q, F.pad(scores, (0, ADDED_COLUMNS - 1))], -1)
    return q, F.pad(k, (0, ADDED_COLUMNS)), F.pad(v, (0, ADDED_COLUMNS))


def _after_a_sink(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Puts the sink's key and value in front, along the axis before the last."""
    sink = k.new_zeros(*k.shape[:-2], 1, k.size(-1))
    sink[..., -ADDED_COLUMNS] = 1
    return torch.cat([sink, k], -2), F.pad(v, (0, 0, 1, 0))


def _kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Causal, if there is no mask. The output is as narrow as the heads were."""
    head_dim = q.size(-1) - ADDED_COLUMNS
    with sdpa_kernel(SAFE_KERNELS):
        output = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=head_dim**-0.5, enable_gqa=True
        )
    return output[..., :head_dim]


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries belong to the last keys. Idle ones stand in for the sink and the rest."""
    k, v = for_every_head(q, *_after_a_sink(k, v))
    idle = k.size(2) - q.size(2)
    return _kernel(F.pad(q, (0, 0, idle, 0)), k, v, mask=None)[:, :, idle:]


@torch.compiler.disable
def _by_branch(kernel: PlainKernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    q, k, v = _widened(q, k, v, sinks)
    queries = q.split(kernel.lengths, 2)
    keys, values = (x.index_select(2, kernel.paths).split(kernel.path_lengths, 2) for x in (k, v))
    outputs = []
    for *branch, needs_mask in zip(queries, keys, values, kernel.needs_mask, strict=True):
        outputs.append(_masked(kernel, *branch) if needs_mask else _causal(*branch))
    return torch.cat(outputs, 2)


def _masked(kernel: PlainKernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As the plain kernel does it: newest token first, in runs of queries that all have the same mask.

    A sink goes in front of each run of keys. So a run's keys are a view, where copies would take
    memory by the square of a long prefix.
    """
    run = attention.MASKED_QUERIES
    q, k, v = (x.flip(2) for x in (q, k, v))
    runs = [_after_a_sink(*pair) for pair in zip(k.split(run, 2), v.split(run, 2), strict=True)]
    k, v = for_every_head(
        q, torch.cat([key for key, _ in runs], 2), torch.cat([value for _, value in runs], 2)
    )
    mask = _with_sink_columns(kernel.band[: q.size(2), : k.size(2)], run)
    outputs = []
    for number, queries in enumerate(q.split(run, 2)):
        count = queries.size(2)
        in_reach = count + kernel.reach - 1
        first = number * (run + 1)
        seen = slice(first, first + in_reach + math.ceil(in_reach / run))
        keys, values = k[:, :, seen], v[:, :, seen]
        outputs.append(_kernel(queries, keys, values, mask[:count, : keys.size(2)]))
    return torch.cat(outputs, 2).flip(2)


def _with_sink_columns(band: Tensor, run: int) -> Tensor:
    """Queries see the first sink, and none of those in front of later runs."""
    mask = torch.cat([F.pad(part, (1, 0), value=-torch.inf) for part in band.split(run, 1)], 1)
    mask[:, 0] = 0
    return F.pad(mask, (0, -mask.size(1) % 16))  # a GPU would copy a mask whose rows are not aligned

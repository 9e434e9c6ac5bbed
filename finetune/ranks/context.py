"""Context parallelism: each rank holds a stretch of a batch's tokens.

Around attention the ranks trade, so that each has all the tokens for some of the heads. Attention
itself is then unchanged, with whatever packing, window or prefix tree it had.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch.distributed._functional_collectives as collectives
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from finetune.records import Batch
from model.attention import Attend, Layout
from model.blocks.sinks import attend_with_sinks


@dataclass
class _OverAllTokens:
    attend: Attend
    mesh: DeviceMesh

    def _trade(self, x: Tensor) -> Tensor:
        """Sends x[i] to rank i, and returns what came from each."""
        return collectives.wait_tensor(
            collectives.all_to_all_single_autograd(x.contiguous(), None, None, self.mesh)
        )

    def _to_own_heads(self, x: Tensor) -> Tensor:
        """(1, heads, tokens / ranks, head_dim) -> (1, heads / ranks, tokens, head_dim)"""
        heads_by_rank = x[0].unflatten(0, (self.mesh.size(), -1))
        return self._trade(heads_by_rank).transpose(0, 1).flatten(1, 2)[None]

    def _to_own_tokens(self, x: Tensor) -> Tensor:
        """The way back."""
        tokens_by_rank = x[0].unflatten(1, (self.mesh.size(), -1)).transpose(0, 1)
        return self._trade(tokens_by_rank).flatten(0, 1)[None]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        ranks = self.mesh.size()
        copies = ranks // math.gcd(ranks, k.size(1))
        if copies > 1:  # too few key heads to go round
            k = k.repeat_interleave(copies, 1)
            v = v.repeat_interleave(copies, 1)
        q, k, v = self._to_own_heads(q), self._to_own_heads(k), self._to_own_heads(v)
        if sinks is None:
            return self._to_own_tokens(self.attend(q, k, v))
        own_sinks = sinks.chunk(ranks)[self.mesh.get_local_rank()]
        return self._to_own_tokens(attend_with_sinks(self.attend, q, k, v, own_sinks))


def own_stretch(batch: Batch, layout: Layout, mesh: DeviceMesh) -> tuple[Batch, Layout]:
    """The ranks must divide the batch's length."""
    length = len(batch.x) // mesh.size()
    start = mesh.get_local_rank() * length
    own = slice(start, start + length)
    is_own_row = (start <= batch.rows) & (batch.rows < start + length)

    def of_own_rows(values: np.ndarray) -> np.ndarray:
        # Two more rows that count for nothing, so that a stretch with no target still has a backward pass.
        return np.pad(values[is_own_row], (0, 2))

    own_batch = replace(
        batch,
        x=batch.x[own],
        rows=of_own_rows(batch.rows - start),
        targets=of_own_rows(batch.targets),
        counts=of_own_rows(batch.counts),
    )
    own_layout = Layout(layout.positions[own], [_OverAllTokens(attend, mesh) for attend in layout.attend])
    return own_batch, own_layout

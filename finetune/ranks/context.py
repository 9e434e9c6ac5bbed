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


@dataclass
class _OverAllTokens:
    attend: Attend
    mesh: DeviceMesh

    def _trade(self, x: Tensor) -> Tensor:
        """Sends x[i] to rank i, and returns what came from each."""
        return collectives.wait_tensor(
            collectives.all_to_all_single_autograd(x.contiguous(), None, None, self.mesh)
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ranks = self.mesh.size()
        if (copies := ranks // math.gcd(ranks, k.size(1))) > 1:  # too few key heads to go round
            k, v = (x.repeat_interleave(copies, 1) for x in (k, v))
        # (1, heads, tokens / ranks, head_dim) -> (1, heads / ranks, tokens, head_dim), and back
        q, k, v = (
            self._trade(x[0].unflatten(0, (ranks, -1))).transpose(0, 1).flatten(1, 2)[None] for x in (q, k, v)
        )
        output = self.attend(q, k, v)[0].unflatten(1, (ranks, -1)).transpose(0, 1)
        return self._trade(output).flatten(0, 1)[None]


def own_stretch(batch: Batch, layout: Layout, mesh: DeviceMesh) -> tuple[Batch, Layout]:
    """The ranks must divide the batch's length."""
    length = len(batch.x) // mesh.size()
    start = mesh.get_local_rank() * length
    own, is_own = slice(start, start + length), (start <= batch.rows) & (batch.rows < start + length)
    # Two more rows that count for nothing, so that a stretch with no target still has a backward pass.
    rows, targets, counts = (
        np.pad(x[is_own], (0, 2)) for x in (batch.rows - start, batch.targets, batch.counts)
    )
    return (
        replace(batch, x=batch.x[own], rows=rows, targets=targets, counts=counts),
        Layout(layout.positions[own], [_OverAllTokens(attend, mesh) for attend in layout.attend]),
    )

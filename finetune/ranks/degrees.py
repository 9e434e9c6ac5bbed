"""How many ranks lie along each axis of a layout."""

import math
from dataclasses import dataclass, replace

from model.args import ModelArgs


@dataclass(frozen=True)
class Degrees:
    replicas: int = 1
    shards: int = 1
    cp: int = 1
    tp: int = 1

    @property
    def data_ranks(self) -> int:
        """How many different micro-batches run at once."""
        return self.replicas * self.shards

    @property
    def weight_shards(self) -> int:
        """Ranks that share a long pack also share the weights."""
        return self.shards * self.cp


def split_shape(model: ModelArgs, tp: int) -> ModelArgs:
    """The blocks as one of `tp` ranks computes them."""
    moe = replace(model.moe, hidden_dim=model.moe.hidden_dim // tp) if model.moe else None
    return replace(
        model,
        n_heads=model.n_heads // tp,
        n_kv_heads=model.n_kv_heads // tp,
        hidden_dim=math.ceil(model.hidden_dim / tp),
        moe=moe,
    )

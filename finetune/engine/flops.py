"""Counts a batch's FLOPs, which the log shows as a share of the card's peak (MFU)."""

import math
from functools import cache

import numpy as np
import torch

from finetune.build.adapters import projections_of
from finetune.model.args import ModelArgs
from finetune.model.families.known import new_network
from finetune.records import Batch

FEED_FORWARDS = {"feed_forward", "mlp", "experts"}


@cache
def _weights_used(model: ModelArgs) -> tuple[float, float]:
    """Counts the blocks' weights that every token uses, and those that only trained tokens use.

    After the last layer that computes keys and values, tokens with no loss are dropped.
    """
    with torch.device("meta"):
        projections = projections_of(new_network(model))
    by_all = by_trained = 0.0
    last_with_keys = model.n_layers - model.n_kv_shared_layers - 1
    for name, module in projections.items():
        weight = module.get_parameter("weight")
        used = weight.size(-2) * weight.size(-1)
        if model.moe and weight.dim() == 3:
            used *= model.moe.num_experts_per_tok
        _, layer, part, *_ = name.split(".")
        if int(layer) > last_with_keys or (int(layer) == last_with_keys and part in FEED_FORWARDS):
            by_trained += used
        else:
            by_all += used
    return by_all, by_trained


def batch_flops(model: ModelArgs, batch: Batch, frozen: bool) -> float:
    """A weight costs 2 FLOPs forward, 2 for the input's gradient, and 2 for its own unless `frozen`."""
    if model.is_fallback:
        return math.nan  # FLOPs are not counted for the transformers backend
    per_weight = 4 if frozen else 6
    keys_seen = {
        window: int(np.minimum(batch.positions + 1, window or len(batch.x)).sum())
        for window in set(model.windows)
    }
    by_all, by_trained = _weights_used(model)
    by_trained += model.vocab_size * model.dim
    flops = per_weight * (by_all * len(batch.x) + by_trained * len(batch.loss_positions))
    for layer, window in enumerate(model.windows):
        shape = model.shape_of(layer)
        if shape.attends:
            flops += 12 * shape.n_heads * shape.head_dim * keys_seen[window]
    return flops

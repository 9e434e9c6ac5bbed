"""The work that a batch needs and the most that a card can do, whose ratio the log shows."""

import numpy as np

from finetune.records import Batch
from model.args import ModelArgs


def batch_flops(model: ModelArgs, batch: Batch, frozen: bool) -> float:
    """Two for each weight used, forward; the same for the input's gradient, and for the weight's own."""
    per_weight = 4 if frozen else 6
    keys_seen = {
        window: int(np.minimum(batch.positions + 1, window or len(batch.x)).sum())
        for window in set(model.windows)
    }
    flops = per_weight * model.vocab_size * model.dim * len(batch.rows)
    for layer, window in enumerate(model.windows):
        fed_tokens = len(batch.rows if layer == model.n_layers - 1 else batch.x)
        flops += per_weight * 3 * model.dim * model.active_hidden_dim(layer) * fed_tokens
        flops += (
            per_weight * 2 * model.dim * (model.n_heads + model.n_kv_heads) * model.head_dim * len(batch.x)
        )
        flops += 12 * model.n_heads * model.head_dim * keys_seen[window]
    return flops

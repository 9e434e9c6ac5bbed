"""Sources with weights. A source's weight is its share of the rows that are drawn."""

from collections.abc import Sequence

import numpy as np


def weighted_draws(
    weights: Sequence[float | None], epoch: int, epoch_rows: int
) -> tuple[np.ndarray, list[np.ndarray], int]:
    """Each source's share; its draws in and around the epoch; and how many of all those precede the epoch."""
    shares = np.array(weights, float)
    shares /= shares.sum()
    # A margin on both sides covers the rounding of where this epoch starts and ends.
    margin = len(weights) + 1
    firsts = np.maximum((shares * epoch * epoch_rows).astype(int) - margin, 0)
    lasts = (shares * (epoch + 1) * epoch_rows).astype(int) + margin
    draws = [np.arange(first, last) for first, last in zip(firsts, lasts, strict=True)]
    return shares, draws, epoch * epoch_rows - int(firsts.sum())

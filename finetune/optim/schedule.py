"""The learning rate, as a closed formula of the step."""

import math

from finetune.args import OptimArgs

FIRST_SHARE = 1 / 25  # where `one_cycle` starts and ends, as shares of the peak
LAST_SHARE = FIRST_SHARE / 1e4


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def learning_rate(optim: OptimArgs, step: int, total_steps: int) -> float:
    """The rate of the update that ends `step`, counting from 1."""
    peak = max(optim.pct_start * total_steps, 1)  # the step with the full rate
    if optim.schedule == "one_cycle":
        if step < peak:
            return optim.lr * _cosine(FIRST_SHARE, 1, (step - 1) / (peak - 1))
        falling_steps = total_steps - peak if total_steps != peak else 1
        return optim.lr * _cosine(1, LAST_SHARE, (step - peak) / falling_steps)
    if step < peak:
        return optim.lr * step / peak
    if optim.schedule == "linear":
        return optim.lr * (total_steps + 1 - step) / (total_steps + 1 - peak)
    return optim.lr

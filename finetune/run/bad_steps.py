"""Ends a run whose gradient is not finite. The optimizer has already left that step out."""

import logging
import math

from finetune.errors import SharedError

logger = logging.getLogger(__name__)


class Diverged(SharedError):
    """The settings are at fault, so a sweep can go on with others."""


def stop_if_bad(row: dict[str, float], scales_loss: bool) -> None:
    """Given a step's metrics, which every rank reads alike. With fp16, the loss scale falls first."""
    if math.isfinite(row["grad_norm"]):
        return
    if scales_loss and row["loss_scale"] >= 1:
        logger.info(f"step {row['step']}: fp16 overflowed; skipped, loss scale now {row['loss_scale']:g}")
        return
    mend = "Use `param_dtype: float32` or `bfloat16`" if scales_loss else "Try a lower `optim.lr`"
    raise Diverged(
        f"The gradient of step {row['step']} is not finite (loss {row['loss']:g}). It was not applied, "
        f"and saved checkpoints are unharmed. {mend}, and check that the base weights are sound"
    )

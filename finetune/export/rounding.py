"""The tuned weights in the dtype that was asked for, and how much of the training that keeps."""

import logging
import math
from collections import defaultdict

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.export.unrounded import base_on_disk, unrounded_reader
from finetune.inference.saved import SavedModel

logger = logging.getLogger(__name__)

ENOUGH = 0.9  # of the update
SAMPLE_SIZE = 2**16  # numbers of each tensor


class Survival:
    """The share of an update that survives rounding.

    Rounding drops the changes that do not reach the next number, and adds noise to the rest. The rounded
    update's product with the true one ignores the noise, and gives the square of the length that is left.
    That length follows the gain in held-out loss: see docs/export.md.
    """

    def __init__(self) -> None:
        self.whole = 0.0
        self.kept: dict[torch.dtype, float] = defaultdict(float)

    def add(self, base: Tensor, tuned: Tensor) -> None:
        stride = base.numel() // SAMPLE_SIZE | 1  # odd, so that it visits many columns
        base = base.flatten()[::stride].float()
        tuned = tuned.flatten()[::stride].float()
        update = tuned - base
        self.whole += stride * float(update @ update)
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            rounded_update = tuned.to(dtype).float() - base.to(dtype).float()
            self.kept[dtype] += stride * float(rounded_update @ update)

    def share(self, dtype: torch.dtype) -> float:
        """NaN if a weight overflows."""
        if not self.whole:
            return 1.0
        return math.sqrt(max(self.kept.get(dtype, self.whole) / self.whole, 0))


class RoundedWeights:
    """Call `warn_of_loss` once every tensor has been read."""

    def __init__(self, saved: SavedModel, dtype_name: str) -> None:
        weights = saved.tuned_weights()
        self.stored = weights.stored
        self.dtype = weights.stored.dtype if dtype_name == "auto" else getattr(torch, dtype_name)
        self._base = base_on_disk(saved, self.stored) if saved.whole else self.stored
        self._read = unrounded_reader(saved, self.stored, self._base) if saved.whole else weights.read
        self._survival = Survival()

    def read(self, name: str) -> Tensor:
        return self.read_unrounded(name).to(self.dtype)

    def read_unrounded(self, name: str) -> Tensor:
        tensor = self._read(name)
        if not tensor.is_floating_point() or not tensor.numel():
            return tensor
        if not torch.stack(tensor.aminmax()).to(self.dtype).isfinite().all():
            mend = "Try --dtype float32, or another checkpoint"
            raise UserError(f"{name} is not finite in {self.dtype}. {mend}")
        if self._base and self.dtype != torch.float32:
            self._survival.add(self._base.read(name), tensor)
        return tensor

    def warn_of_loss(self) -> None:
        share = self._survival.share
        if share(self.dtype) >= ENOUGH:
            return
        is_half_enough = self.stored.args.fits_float16 and share(torch.float16) >= ENOUGH
        mend = torch.float16 if is_half_enough else torch.float32
        logger.warning(
            f"Rounding to {_name(self.dtype)} keeps only about {share(self.dtype):.0%} of the training's "
            f"effect. Export again with --dtype {_name(mend)}, which keeps {share(mend):.0%}."
        )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

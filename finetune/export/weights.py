"""The tuned weights in the export's dtype, which by default is the narrowest that keeps the training."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.inference.saved import SavedModel
from finetune.model.formats.reader import WeightReader
from finetune.run.record import MANIFEST, read_manifest

logger = logging.getLogger(__name__)

ENOUGH = 0.95  # the share of the update that a dtype must keep
SAMPLE_SIZE = 2**16  # about how many elements of each tensor are sampled to measure that share
DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # from the least precise to the most


class RetainedUpdate:
    """The share of an update that survives rounding.

    Rounding drops the changes that do not reach the next representable number, and adds noise to the rest.
    The dot product of the rounded and the true update ignores that noise, and gives the squared norm of what
    is left. The gain in held-out loss follows that norm.
    """

    def __init__(self) -> None:
        self.total = 0.0  # the update's squared norm
        self.kept: dict[torch.dtype, float] = defaultdict(float)

    def add(self, base: Tensor, tuned: Tensor) -> None:
        for dtype in DTYPES:
            if not _fits(tuned, dtype):
                self.kept[dtype] = math.nan
        stride = base.numel() // SAMPLE_SIZE | 1  # odd, so that the sample covers many columns
        base = base.flatten()[::stride].float()
        tuned = tuned.flatten()[::stride].float()
        update = tuned - base
        self.total += stride * float(update @ update)
        for dtype in DTYPES:
            rounded_update = tuned.to(dtype).float() - base.to(dtype).float()
            self.kept[dtype] += stride * float(rounded_update @ update)

    def share(self, dtype: torch.dtype) -> float:
        """The fraction of the update's norm that survives in `dtype`. 0 if any weight overflows it."""
        if not math.isfinite(self.kept[dtype]):
            return 0.0
        if not self.total:
            return 1.0
        return math.sqrt(max(self.kept[dtype] / self.total, 0))


class RoundedWeights:
    """Reads the tuned weights in the export's dtype.

    `auto` picks the first dtype that keeps the update, of `narrowest`, float16 and float32.
    """

    def __init__(self, saved: SavedModel, requested: str, narrowest: torch.dtype | None = None) -> None:
        weights = saved.tuned_weights()
        self._saved = saved
        self._read = weights.read
        self.stored = weights.stored
        self.is_as_trained = saved.is_as_trained
        name = saved.needed_dtype if requested == "auto" else requested
        self.dtype: torch.dtype = getattr(torch, name) if name else narrowest or self.stored.dtype
        if name and self._is_widened() and (read_masters := masters_reader(saved, self.stored)):
            self._read = read_masters
            self.is_as_trained = False  # the run's scores were for the rounded weights, not the masters

        share = self._measure().share
        if share(self.dtype) >= ENOUGH:
            return
        lost = f"{dtype_name(self.dtype)} keeps only {share(self.dtype):.0%} of the training's update"
        if requested != "auto":
            self.is_as_trained = False
            logger.warning(f"{lost}. float32 keeps all of it")
        else:
            is_half_enough = self.stored.args.fits_float16 and share(torch.float16) >= ENOUGH
            self.dtype = torch.float16 if is_half_enough else torch.float32
            logger.info(f"Writing {dtype_name(self.dtype)}, since {lost}")

    def _is_widened(self) -> bool:
        return DTYPES.index(self.dtype) > DTYPES.index(self.stored.dtype)

    def _measure(self) -> RetainedUpdate:
        """Measures what rounding keeps, by reading every weight. Skipped with no rounding or no base."""
        retained = RetainedUpdate()
        saved = self._saved
        if self.dtype == torch.float32 or (saved.whole and self.dtype == self.stored.dtype):
            return retained
        base = saved.base_on_disk() if saved.whole else self.stored
        if base and base.shapes == self.stored.shapes:
            for name in base.shapes:
                retained.add(base.read(name), self._read(name))
        return retained

    def read(self, name: str) -> Tensor:
        return self.read_unrounded(name).to(self.dtype)

    def read_unrounded(self, name: str) -> Tensor:
        tensor = self._read(name)
        if not _fits(tensor, self.dtype):
            problem = f"{name} is not finite in {self.dtype}"
            raise UserError(f"{problem}. Try --dtype float32, or another checkpoint")
        return tensor

    def exported(self) -> SavedModel:
        """The saved model as exported, with `needed_dtype` set if a coarser dtype would lose the update."""
        saved = self._saved
        name = dtype_name(self.dtype)
        holds_update = name == saved.needed_dtype or (saved.base_name and self._is_widened())
        can_run = self.dtype == torch.float32 or self.stored.args.fits_float16
        needed_dtype = name if holds_update and can_run else ""
        return replace(saved, needed_dtype=needed_dtype, is_as_trained=self.is_as_trained)


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return bool(torch.stack(tensor.aminmax()).to(dtype).isfinite().all())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def masters_reader(saved: SavedModel, stored: WeightReader) -> Callable[[str], Tensor] | None:
    """A reader of a full fine-tune's fp32 master weights, in the checkpoint's state/. None if absent."""
    checkpoint = saved.origin.checkpoint
    if saved.adapter or not (checkpoint / MANIFEST).is_file():
        return None
    files = [checkpoint / name for name in read_manifest(checkpoint).files if name.startswith("state/")]
    if not all(map(Path.is_file, files)):
        return None
    from finetune.run.state import StateReader

    state = StateReader(checkpoint / "state")

    def read(name: str) -> Tensor:
        rounded = stored.read(name)
        if f"model.{name}" not in state.stored:
            return rounded
        exact = state.shipped_weight(name, saved.origin.settings["optim.betas"])
        # Use a master only if it rounds to the saved weight, so damage moves no weight beyond its rounding.
        return torch.where(exact.to(rounded.dtype) == rounded, exact, rounded)

    return read

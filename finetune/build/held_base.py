"""The base model as it was when the run started, for checkpoints that hold a whole model."""

import logging
import os
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from safetensors import SafetensorError
from torch import Tensor, nn

from finetune.build.fingerprint import sum_of, tensor_sums
from model.formats.merged import merged_reader
from model.formats.tensor_file import Tensors

logger = logging.getLogger(__name__)

Writer = Callable[[Callable[[str], Tensor]], None]  # is given a way to read each tensor


class Base(Tensors, Protocol):
    folder: Path

    def leave_folder(self, hold: Callable[[Path], Path], /) -> None:
        """From now on, reads each file of weights by the path that `hold` gives, and nothing else."""


class Overwritten(Exception):
    """A file of the base was written to in place, so what it held is gone."""


class HeldBase:
    """The tensors that the run does not train. The folder may be renamed, replaced or deleted meanwhile.

    Under LoRA they are the whole model, so they stay on disk and each is checked when it is read.
    A full fine-tune leaves only a few, which are copied.
    """

    def __init__(self, base: Base, model: nn.Module, is_lora: bool) -> None:
        self.base = base
        self.shapes = base.shapes
        self._held: dict[Path, Path] = {}
        base.leave_folder(self._hold if is_lora else Path)
        trained = {name for name, param in model.named_parameters() if param.requires_grad}
        frozen = [name for name in base.shapes if name not in trained]
        self._sums = tensor_sums(base, frozen) if is_lora else {}
        self._copies = {} if is_lora else {name: base.read(name).clone() for name in frozen}

    def _hold(self, path: Path) -> Path:
        """An open file outlives its name."""
        if path not in self._held:
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._held[path] = Path(f"/dev/fd/{descriptor}")
        return self._held[path]

    def read(self, name: str) -> Tensor:
        if name in self._copies:
            return self._copies[name]
        try:
            tensor = self.base.read(name).clone()  # or it would still follow the file
        except (OSError, SafetensorError, RuntimeError, ValueError) as error:
            raise Overwritten from error
        if tensor.shape != self.shapes[name] or sum_of(tensor) != self._sums[name]:
            raise Overwritten
        return tensor

    def write_whole(
        self, folder: Path, write: Writer, trained: Tensors, scaling: float, token_ids: list[int]
    ) -> bool:
        """Has `write` fill a new `folder` with the merged model. If the base is lost, leaves no folder."""
        folder.mkdir()
        try:
            write(merged_reader(trained, self, scaling, token_ids))
        except Overwritten:
            shutil.rmtree(folder)
            logger.warning(
                f"The base model in {self.base.folder} was overwritten during the run, so this checkpoint "
                "holds only the adapter. Restore the base before you use or resume it"
            )
            return False
        return True

"""What reading an adapter comes to in either format: matching a file's tensors with those expected."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from model.args import ModelArgs, ModelError
from model.formats.names import stored_names, stored_shape

# What a damaged file, or a field of the wrong kind, raises.
UNREADABLE = (OSError, SafetensorError, LookupError, TypeError, ValueError, ArithmeticError)


class Described(NamedTuple):
    scaling: float  # at which B, as it is stored, is meant to be used
    token_ids: list[int]
    rank: int = 0  # if the format states it


def stored_rank(stored: Mapping[str, Tensor]) -> int:
    """A is [rank, inputs]. 0 if the file has none."""
    return next((len(tensor) for key, tensor in stored.items() if ".lora_A." in key and tensor.ndim == 2), 0)


class Misfit(ModelError):
    """The message completes "The file ...". The mend is the caller's to give."""

    def __init__(self, message: str, key: str) -> None:
        super().__init__(message)
        self.key = key


class AdapterTensors:
    """A file's tensors under our names. It must hold exactly `shapes`, named as `rename` names them."""

    def __init__(
        self,
        stored: Mapping[str, Tensor],
        shapes: Mapping[str, torch.Size],
        model: ModelArgs,
        rename: Callable[[str], str] = str,
    ) -> None:
        self.shapes = shapes
        self._parts: dict[str, list[Tensor]] = {}  # a stack of experts has several
        unused = dict(stored)
        for name, shape in shapes.items():
            keys = [rename(key) for key in stored_names(name, model)]
            wanted = stored_shape(shape, model)
            for key in keys:
                if key not in stored:
                    raise Misfit(f"lacks {key}", key)
                if stored[key].shape != wanted:
                    raise Misfit(f"has {key} as {list(stored[key].shape)}, not {list(wanted)}", key)
            self._parts[name] = [unused.pop(key) for key in keys]
        if unused:
            raise Misfit(f"also holds {min(unused)}", min(unused))

    def read(self, name: str) -> Tensor:
        return torch.stack(self._parts[name]).reshape(self.shapes[name])

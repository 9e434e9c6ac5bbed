"""Writes a safetensors file one tensor at a time. The library's writer needs them all in memory."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from model.args import ModelArgs
from model.formats.names import stored_names, stored_shape
from model.formats.stored import STORED_DTYPES, Stored, item_bytes, load_as_declared

WEIGHTS_VERSION = 1


class Tensors(Protocol):
    """Tensors by name, read one at a time: a model's, an adapter's, or those that a run trained."""

    @property
    def shapes(self) -> Mapping[str, torch.Size]: ...

    def read(self, name: str, /) -> Tensor: ...


def write_tensors(
    path: Path,
    shapes: Mapping[str, Sequence[int]],
    dtype: torch.dtype,
    tensors: Iterable[tuple[str, Tensor]],
    metadata: Mapping[str, str],
    carried: Mapping[str, Stored] | None = None,
) -> None:
    """`tensors` must come in the order of `shapes`. Those that are `carried` keep their own dtypes."""
    carried = carried or {}
    code = next(code for code, stored in STORED_DTYPES.items() if stored == dtype)
    listed = {name: (code, list(shape)) for name, shape in shapes.items()}
    listed |= {name: (tensor.dtype, tensor.shape) for name, tensor in carried.items()}
    # With the widest numbers first, every tensor is aligned for readers that map the file.
    order = sorted(listed, key=lambda name: -item_bytes(listed[name][0]))

    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in order:
        own_code, shape = listed[name]
        start = end
        end += math.prod(shape) * item_bytes(own_code)
        header[name] = {"dtype": own_code, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)

    checked = _checked(shapes, tensors)
    with path.open("xb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in order:
            if name in carried:
                tensor = load_as_declared(carried[name])
            else:
                tensor = next(checked).detach().to("cpu", dtype)
            file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        next(checked, None)  # raises if more were given
        file.flush()
        os.fsync(file.fileno())


def _checked(shapes: Mapping[str, Sequence[int]], tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Tensor]:
    for (name, shape), (given_name, tensor) in zip(shapes.items(), tensors, strict=True):
        if (name, list(shape)) != (given_name, list(tensor.shape)):
            raise ValueError(f"Expected {name} {list(shape)}, got {given_name} {list(tensor.shape)}")
        yield tensor


def write_stored(
    path: Path,
    shapes: Mapping[str, torch.Size],
    read: Callable[[str], Tensor],
    model: ModelArgs,
    dtype: torch.dtype,
    rename: Callable[[str], str] = str,
    carried: Mapping[str, Stored] | None = None,
    **metadata: str,
) -> None:
    """Writes tensors as every format stores them, with each stack of experts taken apart."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, shape in shapes.items():
            parts = read(name).unbind() if stored_shape(shape, model) != shape else [read(name)]
            yield from zip(map(rename, stored_names(name, model)), parts, strict=True)

    stored = {
        rename(key): stored_shape(shape, model)
        for name, shape in shapes.items()
        for key in stored_names(name, model)
    }
    metadata = {"lean_finetune_version": str(WEIGHTS_VERSION), **metadata}
    write_tensors(path, stored, dtype, tensors(), metadata, carried)


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

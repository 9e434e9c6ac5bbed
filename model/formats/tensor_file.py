"""Writes a safetensors file one tensor at a time. The library's writer needs them all in memory."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model.formats.reader import STORED_DTYPES


def write_tensors(
    path: Path,
    shapes: Mapping[str, Sequence[int]],
    dtype: torch.dtype,
    tensors: Iterable[tuple[str, Tensor]],
    metadata: Mapping[str, str],
) -> None:
    """`tensors` must come in the order of `shapes`."""
    code = next(code for code, stored in STORED_DTYPES.items() if stored == dtype)
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": code, "shape": list(shape), "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # aligns the data, for readers that map the file

    with path.open("xb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for (name, shape), (given_name, tensor) in zip(shapes.items(), tensors, strict=True):
            if (name, list(shape)) != (given_name, list(tensor.shape)):
                raise ValueError(f"Expected {name} {list(shape)}, got {given_name} {list(tensor.shape)}")
            file.write(tensor.detach().to("cpu", dtype).contiguous().view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

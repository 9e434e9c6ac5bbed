"""The tensors in safetensors files: what the headers say of them, and reading a few at a time."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model.args import ModelError

STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def item_bytes(code: str) -> int:
    """safetensors' codes give their bits, as in BF16 or F8_E4M3. BOOL has none."""
    bits = re.search(r"\d+", code)
    return int(bits.group()) // 8 if bits else 1


class Stored(NamedTuple):
    path: Path
    key: str
    shape: list[int]
    dtype: str  # safetensors' code
    # A quantised tensor has the shape that it decodes to, and the dtype in which to write it out.
    scales: "Stored | None" = None
    decode: Callable[[Tensor, Tensor], Tensor] | None = None
    in_memory: Tensor | None = None  # a copy of what `load_as_declared` gives

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_bytes(self.dtype)


def read_header(path: Path) -> list[Stored]:
    if not path.is_file():
        raise ModelError(f"{path} is missing. Only safetensors weights are read, never .bin or .pth")
    try:
        with safe_open(path, "pt") as file:
            headers = {key: file.get_slice(key) for key in file.offset_keys()}
            return [Stored(path, key, each.get_shape(), each.get_dtype()) for key, each in headers.items()]
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged ({error}). Download it again") from error


def load(wanted: Sequence[Stored]) -> list[Tensor]:
    parts = [*wanted, *(each.scales for each in wanted if each.scales)]
    raw: dict[str, Tensor] = {}
    for path in {part.path for part in parts}:
        # Opened anew each time: an open file would keep every page that was read in this process's memory.
        with safe_open(path, "pt") as file:
            raw |= {part.key: file.get_tensor(part.key) for part in parts if part.path == path}
    return [
        each.decode(raw[each.key], raw[each.scales.key]) if each.decode and each.scales else raw[each.key]
        for each in wanted
    ]


def load_as_declared(stored: Stored) -> Tensor:
    """In `stored.dtype`, and so bit for bit unless it is quantised."""
    if stored.in_memory is not None:
        return stored.in_memory
    (tensor,) = load([stored])
    return tensor.to(STORED_DTYPES[stored.dtype]) if stored.decode else tensor

"""What the formats share: safetensors files, read and written one tensor at a time, and tensors' names."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..args import ModelArgs, ModelError
from ..families.known import FAMILIES, text_prefix

WEIGHTS_METADATA = {"lean_finetune_version": "1"}
STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
FUSED_STACKS = (".experts.gate_up_proj", ".experts.down_proj")  # the modules of `moe.FusedExperts`


class Stored(NamedTuple):
    """A tensor in a file, as its header describes it."""

    path: Path
    key: str
    shape: list[int]
    dtype: str  # as safetensors names it, such as "BF16"
    # A quantised tensor has the shape that it decodes to, and the dtype in which to write it out.
    scales: "Stored | None" = None
    decode: Callable[[Tensor, Tensor], Tensor] | None = None
    in_memory: Tensor | None = None  # if set, `load_as_declared` returns this without reading the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _item_bytes(self.dtype)


class Tensors(Protocol):
    """Tensors by name, read one at a time: a model's, an adapter's, or those that a run trained."""

    @property
    def shapes(self) -> Mapping[str, torch.Size]: ...

    def read(self, name: str, /) -> Tensor: ...


class BaseModel(Tensors, Protocol):
    """What a writer needs of `reader.WeightReader`."""

    args: ModelArgs
    carried: dict[str, Stored]

    def write_processor_files(self, folder: Path) -> None: ...


class Storage(NamedTuple):
    """How a format holds one of our tensors: under one key, or cut along its first axis among several."""

    keys: list[str]
    shape: Sequence[int]  # the shape of the tensor stored under each key
    decode: Callable[[Tensor], Tensor] = lambda tensor: tensor  # from the format's layout to ours
    encode: Callable[[Tensor], Tensor] = lambda tensor: tensor

    def join(self, parts: list[Tensor]) -> Tensor:
        return self.decode(torch.stack(parts) if len(parts) > 1 else parts[0])

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        encoded = self.encode(tensor)
        return encoded.unbind() if encoded.dim() > len(self.shape) else [encoded]


def usual_storage(
    name: str, shape: torch.Size, args: ModelArgs, rename: Callable[[str], str] = str
) -> Storage:
    keys = [rename(key) for key in stored_names(name, args)]
    return Storage(keys, stored_shape(shape, args), decode=lambda tensor: tensor.view(shape))


def stored_names(name: str, args: ModelArgs) -> list[str]:
    """The keys that hold tensor `name`: one per expert for a PlainBlock's stacked experts, or else one."""
    if args.own_blocks or args.moe is None or ".experts." not in name:
        return [name]
    return [name.replace(".experts.", f".experts.{expert}.") for expert in range(args.moe.num_experts)]


def stored_shape(shape: torch.Size, args: ModelArgs) -> torch.Size:
    """The shape under each key of `stored_names`: one expert's matrix, if the stack is stored apart."""
    return shape if args.own_blocks else shape[-2:]


def is_fused_stack(name: str) -> bool:
    return name.removesuffix(".weight").endswith(FUSED_STACKS)


def hf_name(name: str, args: ModelArgs) -> str:
    """What transformers calls a tensor. Our names are Mistral's, and our order of rows is transformers'."""
    if args.is_fallback:
        return name.removeprefix("model.")
    if is_fused_stack(name):  # in transformers a stack is a bare parameter, not a module
        name = name.removesuffix(".weight")
    parts = FAMILIES[args.family].name_parts
    renamed = ".".join(parts.get(part, part) for part in name.split("."))
    if renamed.startswith("lm_head"):
        return renamed
    return text_prefix(args) + renamed


def _item_bytes(code: str) -> int:
    """Bytes per element, from the bit count in a safetensors dtype such as BF16 or F8_E4M3. BOOL has none."""
    bits = re.search(r"\d+", code)
    return int(bits.group()) // 8 if bits else 1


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
    """Loads a tensor in `stored.dtype`: bit for bit as in the file, unless it has to be dequantised."""
    if stored.in_memory is not None:
        return stored.in_memory
    (tensor,) = load([stored])
    return tensor.to(STORED_DTYPES[stored.dtype]) if stored.decode else tensor


def write_tensors(
    path: Path,
    shapes: Mapping[str, Sequence[int]],
    dtype: torch.dtype,
    tensors: Iterable[tuple[str, Tensor]],
    metadata: Mapping[str, str],
    carried: Mapping[str, Stored] | None = None,
) -> None:
    """Writes a safetensors file one tensor at a time. The library's writer needs them all in memory.

    `tensors` must come in the order of `shapes`. Those that are `carried` keep their own dtypes.
    """
    carried = carried or {}
    code = next(code for code, stored in STORED_DTYPES.items() if stored == dtype)
    listed = {name: (code, list(shape)) for name, shape in shapes.items()}
    listed |= {name: (tensor.dtype, tensor.shape) for name, tensor in carried.items()}
    # With the widest dtypes first, every tensor is aligned for readers that map the file.
    order = sorted(listed, key=lambda name: -_item_bytes(listed[name][0]))

    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in order:
        own_code, shape = listed[name]
        start = end
        end += math.prod(shape) * _item_bytes(own_code)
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
        next(checked, None)  # raises if `tensors` has more entries than `shapes`
        file.flush()
        os.fsync(file.fileno())


def _checked(shapes: Mapping[str, Sequence[int]], tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Tensor]:
    for (name, shape), (given_name, tensor) in zip(shapes.items(), tensors, strict=True):
        if (name, list(shape)) != (given_name, list(tensor.shape)):
            raise ValueError(f"Expected {name} {list(shape)}, got {given_name} {list(tensor.shape)}")
        yield tensor


def write_stored(
    path: Path,
    storages: Mapping[str, Storage],
    read: Callable[[str], Tensor],
    dtype: torch.dtype,
    metadata: Mapping[str, str] | None = None,
    carried: Mapping[str, Stored] | None = None,
) -> None:
    """Writes each of our tensors as its `Storage` says."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, storage in storages.items():
            yield from zip(storage.keys, storage.split(read(name)), strict=True)

    shapes = {key: storage.shape for storage in storages.values() for key in storage.keys}
    write_tensors(path, shapes, dtype, tensors(), {**WEIGHTS_METADATA, **(metadata or {})}, carried)


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

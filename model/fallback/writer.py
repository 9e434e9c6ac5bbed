"""What the files that we write say of a model of transformers: a whole one, or an adapter's targets."""

import json
import re
from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from model.fallback.network import PREFIX
from model.fallback.reader import FallbackReader
from model.formats.reader import WeightReader
from model.formats.stored import load_as_declared
from model.formats.tensor_file import write_json


def peft_targets(names: Iterable[str], base: WeightReader) -> dict[str, Any]:
    """Whole names, since a last part such as `up_proj` may also match a module that was left out."""
    assert isinstance(base, FallbackReader)
    modules = [name.removesuffix(".lora_A.weight") for name in names if ".lora_A." in name]
    return {
        "target_modules": [module.removeprefix(PREFIX) for module in modules],
        "fan_in_fan_out": any(f"{module}.weight" in base.network.transposed for module in modules),
    }


def write_model(
    folder: Path,
    base: WeightReader,
    read: Callable[[str], Tensor],
    dtype: torch.dtype,
    shard_bytes: float = 5e9,
) -> None:
    """In the layout that the base was published in, a shard at a time."""
    assert isinstance(base, FallbackReader)
    config = json.loads(base.args.config_json) | {"dtype": str(dtype).removeprefix("torch.")}
    write_json(folder / "config.json", config)
    base.write_processor_files(folder)

    shards = _shards(base, shard_bytes / dtype.itemsize)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        tensors = {name.removeprefix(PREFIX): _as_loaded(base, name, read(name), dtype) for name in names}
        tensors = revert_weight_conversion(base.network.model, tensors)
        if number == len(shards):
            tensors |= {key: load_as_declared(stored) for key, stored in base.carried.items()}
        _save(folder / file, tensors)
        weight_map |= dict.fromkeys(tensors, file)
        del tensors
    if len(shards) > 1:
        total = sum((folder / file).stat().st_size for file in set(weight_map.values()))
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)


def _save(path: Path, tensors: dict[str, Tensor]) -> None:
    """With the library's writer, as their dtypes may differ."""
    try:
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.with_name("config.json").stat().st_mode)  # it would be its owner's alone


def _as_loaded(base: FallbackReader, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_floating_point():
        tensor = tensor.to(torch.float32 if base.network.stays_fp32(name, dtype) else dtype)
    return tensor.T if name in base.network.transposed else tensor


def _shards(base: FallbackReader, shard_numbers: float) -> list[list[str]]:
    """A block stays in one shard, since several of its tensors may be stored as one."""

    def block_of(name: str) -> str:
        numbered = re.match(r".*?\.\d+\.", name)
        return numbered.group() if numbered else name.rsplit(".", 2)[0]

    shards: list[list[str]] = []
    room = 0.0
    for _, group in groupby(base.shapes, block_of):
        names = list(group)
        size = sum(base.shapes[name].numel() for name in names)
        if size > room or not shards:
            shards.append([])
            room = shard_numbers
        shards[-1] += names
        room -= size
    return shards

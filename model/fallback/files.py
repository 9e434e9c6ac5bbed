"""Reads and writes the weights of a model that transformers runs."""

import json
import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ..args import ModelArgs, ModelError
from ..formats.reader import PROCESSOR_FILES, WeightReader
from ..formats.tensors import STORED_DTYPES, load_as_declared, write_json
from .network import PREFIX, Network

# --- A folder's tensors as transformers holds them in memory, one at a time.
#
# transformers' classes often differ from the published files: in names, or by stacking experts. We apply
# its conversion rules to a few tensors at a time, as its loader would hold the whole model on each rank.

# Constants that older files store, and that the classes now compute.
OLD_CONSTANTS = r"\.inv_freq$|position_ids$|\.masked_bias$|\.(attn|attention)\.bias$|\.causal_mask$"


class FallbackReader(WeightReader):
    """A WeightReader for a model that transformers runs. `shapes` includes the buffers that are stored."""

    def __init__(self, folder: Path, args: ModelArgs) -> None:
        self.folder = folder
        self.args = args
        self.network = Network(args)
        self._native = False
        self._stored = self._read_headers()
        self.carried = {}
        self.processor_files = {file.name: file.read_bytes() for file in folder.glob(PROCESSOR_FILES)}

        self._origins: dict[str, str] = {}  # maps a tensor's name to the key in `_recipes` that produces it
        # A recipe makes one or more tensors: transformers' converter, and its inputs as (file key, pattern).
        self._recipes: dict[str, tuple[Any, list[tuple[str, str]]]] = {}
        self._match_keys()
        self.shapes = self._checked_shapes()
        largest = max(self._stored.values(), key=lambda stored: torch.Size(stored.shape).numel())
        self.dtype = STORED_DTYPES.get(largest.dtype, torch.float32)

    def read(self, name: str) -> Tensor:
        tensor = self._make(self._origins[name], self._load_one)[self._stored_as[name]]
        return tensor.T if name in self.network.transposed else tensor

    @property
    def token_tables(self) -> list[str]:
        """Names only the output head, not the embedding: the head decides if a stop token is emitted."""
        head = self.network.model.get_output_embeddings().weight
        return [name for name, param in self.network.named_parameters() if param is head]

    def _load_one(self, key: str) -> Tensor:
        return self._load([key])[0]

    def _match_keys(self) -> None:
        model = self.network.model
        wanted = model.state_dict()
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        for key in sorted(self._stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name in wanted:
                _, parts = self._recipes.setdefault(name, (by_pattern[pattern] if pattern else None, []))
                parts.append((key, pattern or key))
            else:
                self._set_aside(key, name)
        model._weight_conversions = [rule for rule in rules if rule.was_used()]  # for `write_model` to undo

    def _set_aside(self, key: str, name: str) -> None:
        ignored = self.network.model._keys_to_ignore_on_load_unexpected or []
        if re.search(OLD_CONSTANTS, name):
            return
        if not any(re.search(pattern, name) for pattern in ignored):
            raise ModelError(f"{self.folder} holds the tensor {key}, which this architecture has no use for")
        self.carried[key] = self._stored[key]

    def _make(self, origin: str, load: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Loads the tensors in `_recipes[origin]`, and converts them to transformers' names and layout."""
        converter, parts = self._recipes[origin]
        if converter is None:
            return {origin: load(parts[0][0])}
        converter = deepcopy(converter)
        for key, pattern in parts:
            converter.add_tensor(origin, key, pattern, load(key))
        made = converter.convert(origin, model=self.network.model, config=self.network.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def _meta_tensor(self, key: str) -> Tensor:
        path, _, shape, dtype, *_ = self._stored[key]
        if dtype not in STORED_DTYPES and dtype not in ("I64", "I32", "BOOL"):
            raise ModelError(f"{path}: {key} is {dtype}; expected 16 or 32 bits")
        return torch.empty(shape, device="meta")

    def _checked_shapes(self) -> dict[str, torch.Size]:
        tied = self.network.tied_names()
        shapes = {name: each.shape for name, each in self.network.state_dict().items() if name not in tied}
        self._stored_as: dict[str, str] = {}  # a tied tensor may be stored under any of its names
        for origin in self._recipes:
            try:
                metas = self._make(origin, self._meta_tensor)
            except (RuntimeError, LookupError) as error:
                raise ModelError(f"{self.folder}: the parts of {origin} do not fit together") from error
            for made, meta in metas.items():
                name = tied.get(PREFIX + made, PREFIX + made)
                found = meta.T.shape if name in self.network.transposed else meta.shape
                if found != shapes.get(name):
                    expected = list(shapes.get(name, []))
                    raise ModelError(f"{self.folder}: {made} is {list(found)}; expected {expected}")
                if name not in self._origins:
                    self._origins[name] = origin
                    self._stored_as[name] = made
                elif not torch.equal(self.read(name), self._make(origin, self._load_one)[made]):
                    raise ModelError(f"{self.folder} says that {made} is tied, but it differs")

        computed = dict(self.network.named_buffers())
        may_lack = [OLD_CONSTANTS, *(self.network.model._keys_to_ignore_on_load_missing or [])]
        for name in sorted(shapes.keys() - self._origins.keys()):
            key = name.removeprefix(PREFIX)
            if name not in computed or not any(re.search(pattern, key) for pattern in may_lack):
                raise ModelError(f"{self.folder} lacks the tensor {key}, which its config calls for")
            del shapes[name]
        return shapes


# --- Writing: a whole transformers model, or the list of an adapter's target modules.


def peft_targets(names: Iterable[str], base: WeightReader) -> dict[str, Any]:
    """PEFT's config of the adapted modules, by full name: a suffix like `up_proj` could match others too."""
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
    """Writes the whole model, a shard at a time, in the layout that the base was published in."""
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
    """Uses safetensors' own writer, since the tensors' dtypes may differ and ours casts them all to one."""
    try:
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.with_name("config.json").stat().st_mode)  # safetensors makes the file owner-only


def _as_loaded(base: FallbackReader, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_floating_point():
        tensor = tensor.to(torch.float32 if base.network.stays_fp32(name, dtype) else dtype)
    return tensor.T if name in base.network.transposed else tensor


def _shards(base: FallbackReader, shard_numbers: float) -> list[list[str]]:
    """Groups tensor names into shards. A block is never split, as several tensors may be stored as one."""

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

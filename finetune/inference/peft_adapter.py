"""Reads a LoRA adapter in PEFT's format, and refuses any that would merge to another model than PEFT's."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from finetune.data.tokenize.vocabulary import read_json
from finetune.errors import UserError
from finetune.language.weights import merged_reader, peft_name
from finetune.records import TrainedWeights
from model.formats.native import stored_names
from model.formats.reader import WeightReader

# Any other key must be switched off, or at the value below.
UNDERSTOOD = {"r", "lora_alpha", "trainable_token_indices", "base_model_name_or_path", "revision"}
UNDERSTOOD |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout"}
UNDERSTOOD |= {"task_type", "inference_mode", "peft_version", "auto_mapping", "megatron_core"}
UNDERSTOOD |= {"qalora_group_size"}
NEUTRAL_VALUES = {"peft_type": "LORA", "bias": "none", "init_lora_weights": True}


class Adapter(NamedTuple):
    weights: TrainedWeights
    rank: int
    scaling: float
    token_ids: list[int]


def adapted_reader(folder: Path, base: WeightReader) -> Callable[[str], Tensor]:
    """Reads the base's weights with the adapter merged in."""
    adapter = read_adapter(folder, base)
    return merged_reader(adapter.weights, base, adapter.scaling, adapter.token_ids)


def read_adapter(folder: Path, base: WeightReader) -> Adapter:
    config = read_json(folder / "adapter_config.json")
    for key, value in config.items():
        if value and key not in UNDERSTOOD and value != NEUTRAL_VALUES.get(key):
            raise UserError(f"{folder} sets `{key}: {value}`, which is not supported. Merge it with PEFT")
    try:
        unused = load_file(folder / "adapter_model.safetensors")  # mapped, not read
        rank, scaling = config["r"], config["lora_alpha"] / config["r"]
        (token_ids,) = {tuple(ids) for ids in (config.get("trainable_token_indices") or {"": []}).values()}
    except (OSError, SafetensorError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"Cannot read the adapter in {folder} ({error!r}). Copy it again") from error

    tensors: dict[str, list[Tensor]] = {}  # by our name; a stack of experts has several
    shapes: dict[str, torch.Size] = {}
    for name, shape in base.shapes.items():
        parts = {"trained_rows": (len(token_ids), shape[-1])}
        if name.startswith("layers."):
            parts = {"lora_A.weight": (rank, shape[-1]), "lora_B.weight": (*shape[-2:-1], rank)}
        keys = {name.removesuffix("weight") + part: size for part, size in parts.items()}
        stored = {ours: [peft_name(key, base.args) for key in stored_names(ours, base.args)] for ours in keys}
        if all(key in unused and unused[key].shape == keys[ours] for ours in keys for key in stored[ours]):
            tensors |= {ours: [unused.pop(key) for key in stored[ours]] for ours in keys}
            shapes |= {ours: torch.Size((*shape[:-2], *size)) for ours, size in keys.items()}
    if unused or not tensors:
        raise UserError(
            f"The adapter in {folder} does not fit {base.folder} (at {min(unused, default='any tensor')}). "
            "Name the model that it was trained on with --base, or merge it with PEFT"
        )
    trained = TrainedWeights(shapes, lambda name: torch.stack(tensors[name]).reshape(shapes[name]))
    return Adapter(trained, rank, scaling, list(token_ids))

"""Reads a LoRA adapter in PEFT's format, and refuses any that would merge to another model than PEFT's."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from model.args import ModelArgs, ModelError
from model.formats.adapter import UNREADABLE, AdapterTensors, Described, Misfit
from model.formats.merged import merged_reader
from model.formats.names import PEFT_STACKS, has_fused_stacks, peft_name, stored_names
from model.formats.reader import WeightReader, read_json

# Any other key must be switched off, or at the value below.
UNDERSTOOD = {"r", "lora_alpha", "trainable_token_indices", "base_model_name_or_path", "revision"}
UNDERSTOOD |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout"}
UNDERSTOOD |= {"task_type", "inference_mode", "peft_version", "auto_mapping", "megatron_core"}
UNDERSTOOD |= {"qalora_group_size", "fan_in_fan_out"}
NEUTRAL_VALUES = {"peft_type": "LORA", "bias": "none", "init_lora_weights": True}


class Unsupported(ModelError):
    """A variant of LoRA. The message is the setting that asks for it."""


class Adapter(NamedTuple):
    weights: AdapterTensors
    rank: int
    scaling: float
    token_ids: list[int]


def load_peft(file: Path, model: ModelArgs) -> dict[str, Tensor]:
    """Mapped, not read."""
    stored = load_file(file)
    if model.wrapper:
        from model.formats.wrapper import text_adapter

        stored = text_adapter(stored)
    return stored


def with_our_stacks(stored: dict[str, Tensor], model: ModelArgs, rank: int) -> dict[str, Tensor]:
    if not model.moe:
        return stored
    if not has_fused_stacks(model):
        from model.formats.peft_versions import without_idle_down

        return without_idle_down(stored)
    from model.formats.peft_experts import unfolded

    return unfolded(stored, model, rank)


def describe_peft(folder: Path, stored: Mapping[str, Tensor], model: ModelArgs) -> Described:
    """Reads adapter_config.json. Like PEFT, it refuses tensors that contradict it."""
    config = read_json(folder / "adapter_config.json")
    are_matrices = all(name.endswith(".weight") for name in config.get("target_parameters") or [])
    if has_fused_stacks(model) or are_matrices:  # the tensors show what these name
        config.pop("target_parameters", None)
    for key, value in config.items():
        if value and key not in UNDERSTOOD and value != NEUTRAL_VALUES.get(key):
            raise Unsupported(f"`{key}: {value!s:.80}`")
    rank = config["r"]
    if _ranks(stored) - {rank}:
        raise ValueError(f"adapter_config.json gives the rank {rank}, which its tensors do not have")
    token_ids = _token_ids(config)
    if token_ids and not any(key.endswith(".trainable_tokens_delta") for key in stored):
        raise ValueError("adapter_config.json names trained tokens, but their rows are not stored")
    return Described(config["lora_alpha"] / rank, token_ids, rank)


def _ranks(stored: Mapping[str, Tensor]) -> set[int]:
    """Of all but the fused experts' adapters, which hold a multiple."""
    modules = {key: key.removesuffix(".lora_A.weight") for key in stored if key.endswith(".lora_A.weight")}
    return {len(stored[key]) for key, module in modules.items() if not module.endswith(PEFT_STACKS)}


def _token_ids(config: dict[str, Any]) -> list[int]:
    """PEFT takes a list, which is for the embedding, or a list for each table by name."""
    given = config.get("trainable_token_indices") or []
    if not isinstance(given, dict):
        return list(given)
    first, *others = given.values()
    if any(ids != first for ids in others):
        raise Unsupported(f"`trainable_token_indices: {given!s:.80}`")
    return list(first)


def read_adapter(folder: Path, base: WeightReader) -> Adapter:
    try:
        stored = load_peft(folder / "adapter_model.safetensors", base.args)
        described = describe_peft(folder, stored, base.args)
    except Unsupported as error:
        raise ModelError(f"{folder} sets {error}, which is not supported. Merge it with PEFT") from error
    except UNREADABLE as error:
        raise ModelError(f"Cannot read the adapter in {folder} ({error!r}). Copy it again") from error

    try:
        if not stored:
            raise Misfit("is empty", "any tensor")
        stored = with_our_stacks(stored, base.args, described.rank)
        shapes = _adapted_shapes(base, stored, described.rank, len(described.token_ids))
        weights = AdapterTensors(stored, shapes, base.args, partial(peft_name, model=base.args))
    except Misfit as error:
        raise ModelError(
            f"The adapter in {folder} does not fit {base.folder} (at {error.key}). "
            "Name the model that it was trained on with --base, or merge it with PEFT"
        ) from error
    return Adapter(weights, described.rank, described.scaling, described.token_ids)


def _adapted_shapes(
    base: WeightReader, stored: Mapping[str, Tensor], rank: int, n_tokens: int
) -> dict[str, torch.Size]:
    """All that an adapter must hold for each of the base's matrices that `stored` touches."""
    shapes: dict[str, torch.Size] = {}
    for name, shape in base.shapes.items():
        if len(shape) < 2:
            continue
        module = name.removesuffix(".weight")
        *experts, outputs, inputs = shape
        if module not in ("tok_embeddings", "output"):
            parts = {
                f"{module}.lora_A.weight": torch.Size([*experts, rank, inputs]),
                f"{module}.lora_B.weight": torch.Size([*experts, outputs, rank]),
            }
        else:
            parts = {f"{module}.trained_rows": torch.Size([n_tokens, inputs])}
        keys = (key for part in parts for key in stored_names(part, base.args))
        if any(peft_name(key, base.args) in stored for key in keys):
            shapes |= parts
    return shapes


def adapted_reader(folder: Path, base: WeightReader) -> Callable[[str], Tensor]:
    """Reads the base's weights with the adapter merged in."""
    adapter = read_adapter(folder, base)
    return merged_reader(adapter.weights, base, adapter.scaling, adapter.token_ids)

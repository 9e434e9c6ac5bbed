"""Goes once finetune/build/adapters.py calls `read_start_weights`."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ..args import ModelArgs, ModelError
from .hf import TEXT_PREFIX, loaded_name
from .native import NATIVE_SCALING
from .reader import read_config
from .tensors import stored_names, stored_shape

PEFT_PREFIX = "base_model.model."
PEFT_STACKS = (".experts", ".experts.base_layer")


def has_fused_stacks(args: ModelArgs) -> bool:
    return args.own_blocks and args.moe is not None


def text_adapter(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """A PEFT file's tensors, named as they are on the wrapper's class in today's transformers.

    Others train on an older class, or on the text part's own. Their bare `target_modules` also put
    adapters in the other towers, which text leaves at zero. Those are dropped.
    """
    tensors = {}
    for key, tensor in stored.items():
        if not key.startswith(PEFT_PREFIX):  # in Mistral's format
            return stored
        name = loaded_name(key.removeprefix(PEFT_PREFIX))
        if name.startswith(("model.layers.", "model.embed_tokens.")):
            name = TEXT_PREFIX + name.removeprefix("model.")
        lora_b = stored.get(key.replace(".lora_A.", ".lora_B.")) if ".lora_" in key else None
        is_in_a_tower = not name.startswith((TEXT_PREFIX, "lm_head."))
        if is_in_a_tower and lora_b is not None and not lora_b.any():
            continue
        tensors[PEFT_PREFIX + name] = tensor
    return tensors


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


# --- Reads what a Mistral-native lora.safetensors says of itself.


def describe_native(file: Path) -> Described:
    with safe_open(file, "pt") as opened:
        header = opened.metadata() or {}
    if "scaling" in header:
        scaling = float(header["scaling"]) / float(header["folded_into_B"])
        return Described(scaling, json.loads(header["token_ids"]))
    params = file.with_name("params.json")  # another trainer may give the scaling there
    lora = dict(read_config(params).get("lora") or {}) if params.is_file() else {}
    return Described(float(lora.get("scaling", NATIVE_SCALING)), [])


def unfolded(stored: Mapping[str, Tensor], model: ModelArgs, rank: int) -> dict[str, Tensor]:
    """A file's tensors, with the experts' named after their stacks and shaped as ours are."""
    assert model.moe
    count, hidden_dim = model.moe.num_experts, model.moe.hidden_dim
    folded = count * rank
    stack_by_shapes: dict[object, str] = {
        ((folded, model.dim), (2 * hidden_dim, folded)): "gate_up_proj",
        ((folded, hidden_dim), (model.dim, folded)): "down_proj",
    }
    tensors = dict(stored)
    for key in stored:
        wrapper = key.removesuffix(".lora_A.weight")
        if not wrapper.endswith(PEFT_STACKS):
            continue
        lora_a = tensors.pop(key)
        lora_b = tensors.pop(f"{wrapper}.lora_B.weight", torch.empty(0))
        stack = stack_by_shapes.get((lora_a.shape, lora_b.shape))
        module = f"{wrapper.removesuffix('.base_layer')}.{stack}"
        if stack is None or f"{module}.lora_A.weight" in tensors:
            raise Misfit(f"has {key} for experts of another number or size", key)
        tensors[f"{module}.lora_A.weight"] = lora_a.unflatten(0, (count, rank))
        tensors[f"{module}.lora_B.weight"] = lora_b.unflatten(1, (rank, count)).permute(2, 0, 1)
    return tensors


def without_idle_down(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A trained A is never all zeros."""
    downs = [key for key in stored if key.endswith((".w2.lora_A.weight", ".down_proj.lora_A.weight"))]
    if any(stored[key].any() for key in downs):
        return dict(stored)
    idle = {*downs, *(key.replace(".lora_A.", ".lora_B.") for key in downs)}
    return {key: tensor for key, tensor in stored.items() if key not in idle}


UNDERSTOOD = {"r", "lora_alpha", "trainable_token_indices", "base_model_name_or_path", "revision"}
UNDERSTOOD |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout"}
UNDERSTOOD |= {"task_type", "inference_mode", "peft_version", "auto_mapping", "megatron_core"}
UNDERSTOOD |= {"qalora_group_size", "fan_in_fan_out"}
NEUTRAL_VALUES = {"peft_type": "LORA", "bias": "none", "init_lora_weights": True}


class Unsupported(ModelError):
    """A variant of LoRA. The message is the setting that asks for it."""


def load_peft(file: Path, model: ModelArgs) -> dict[str, Tensor]:
    """Mapped, not read."""
    stored = load_file(file)
    if model.wrapper:
        stored = text_adapter(stored)
    return stored


def with_our_stacks(stored: dict[str, Tensor], model: ModelArgs, rank: int) -> dict[str, Tensor]:
    if not model.moe:
        return stored
    if not has_fused_stacks(model):
        return without_idle_down(stored)

    return unfolded(stored, model, rank)


def describe_peft(folder: Path, stored: Mapping[str, Tensor], model: ModelArgs) -> Described:
    """Reads adapter_config.json. Like PEFT, it refuses tensors that contradict it."""
    config = read_config(folder / "adapter_config.json")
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

"""LoRA adapters in PEFT's format and in Mistral's."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ..args import ModelArgs, ModelError
from .hf import text_adapter, text_modules
from .native import NATIVE_SCALING
from .reader import WeightReader, read_config
from .tensors import (
    FUSED_STACKS,
    PEFT_STACKS,
    WEIGHTS_VERSION,
    Tensors,
    has_fused_stacks,
    hf_name,
    peft_name,
    stored_names,
    stored_shape,
    write_json,
    write_stored,
    write_tensors,
)
from .writer import merged_reader

# --- What reading an adapter comes to in either format: matching a file's tensors with those expected.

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


# --- Adapters on the stacks of model/moe.py, in the form of PEFT's `target_parameters`.
#
# PEFT folds the experts into the rank: A is (experts x rank, in), and B is (out, rank x experts).
# Its keys do not name the stack. It wraps the experts' module once for each stack that is adapted,
# so that with both, `gate_up_proj`'s adapter lies in the `base_layer` of `down_proj`'s.


class FoldedAdapter:
    """An adapter's tensors in PEFT's shapes, under names that `peft_name` completes."""

    def __init__(self, adapter: Tensors) -> None:
        self.adapter = adapter
        self.our_names = {self._folded_name(name): name for name in adapter.shapes}
        self.shapes = {
            folded: _fold(name, torch.empty(adapter.shapes[name], device="meta")).shape
            for folded, name in self.our_names.items()
        }

    @property
    def target_parameters(self) -> list[str]:
        adapted = [stack for stack in FUSED_STACKS if any(stack in name for name in self.adapter.shapes)]
        return [stack.removeprefix(".") for stack in adapted]

    def _folded_name(self, name: str) -> str:
        module, _, part = name.rpartition(".lora_")
        if not module.endswith(FUSED_STACKS):
            return name
        experts, _, stack = module.rpartition(".")
        is_inner = stack == "gate_up_proj" and f"{experts}.down_proj.lora_{part}" in self.adapter.shapes
        return f"{experts}.base_layer.lora_{part}" if is_inner else f"{experts}.lora_{part}"

    def read(self, name: str) -> Tensor:
        return _fold(name, self.adapter.read(self.our_names[name]))


def _fold(name: str, tensor: Tensor) -> Tensor:
    if tensor.dim() < 3:
        return tensor
    return tensor.flatten(0, 1) if ".lora_A." in name else tensor.permute(1, 2, 0).flatten(1)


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


# --- Makes an adapter of a model with experts mean the same in PEFT 0.20, 0.21 and 0.22.
#
# These fuse the experts' matrices as they load, and take `gate_proj` and its kin to name the fused ones.

GATE_AND_DOWN = [("w1", "w2"), ("gate_proj", "down_proj")]
FEED_FORWARD = (".w1", ".w2", ".w3", ".gate_proj", ".up_proj", ".down_proj")


def mend_for_every_peft(folder: Path, model: ModelArgs) -> None:
    """Rewrites an adapter that we wrote. One that is already mended stays as it is."""
    has_experts = model.moe or (model.is_fallback and 'experts"' in model.config_json)  # as `num_experts`
    config = read_config(folder / "adapter_config.json")
    is_written_by_peft = "inference_mode" in config
    has_pattern = isinstance(config.get("target_modules"), str)  # a vision wrapper's, which names whole paths
    if not has_experts or has_fused_stacks(model) or is_written_by_peft or has_pattern:
        return
    file = folder / "adapter_model.safetensors"
    stored = load_file(file)
    for gate, down in GATE_AND_DOWN:
        if gate in config["target_modules"] and down not in config["target_modules"]:
            config["target_modules"].append(down)
            stored |= _idle_down(stored, gate, down)
            metadata = {"lean_finetune_version": str(WEIGHTS_VERSION)}
            file.unlink()  # it stays mapped
            shapes = {key: tensor.shape for key, tensor in stored.items()}
            write_tensors(file, shapes, torch.float32, stored.items(), metadata)
    write_json(folder / "adapter_config.json", config | _dense_as_parameters(config, stored))


def _idle_down(stored: Mapping[str, Tensor], gate: str, down: str) -> dict[str, Tensor]:
    """PEFT drops the experts' adapters on gate and up unless down has one too. So it gets one of zeros."""
    return {
        key.replace(f".{gate}.{part}.", f".{down}.{other}."): torch.zeros(tensor.T.shape)
        for part, other in [("lora_A", "lora_B"), ("lora_B", "lora_A")]
        for key, tensor in stored.items()
        if f".{gate}.{part}." in key
    }


def without_idle_down(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A trained A is never all zeros."""
    downs = [key for key in stored if key.endswith((".w2.lora_A.weight", ".down_proj.lora_A.weight"))]
    if any(stored[key].any() for key in downs):
        return dict(stored)
    idle = {*downs, *(key.replace(".lora_A.", ".lora_B.") for key in downs)}
    return {key: tensor for key, tensor in stored.items() if key not in idle}


def _dense_as_parameters(config: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Before 0.22, PEFT drops the adapters of dense layers and shared experts that are named as modules."""
    modules = (key.removeprefix("base_model.model.").removesuffix(".lora_A.weight") for key in keys)
    dense = sorted(name for name in modules if name.endswith(FEED_FORWARD) and ".experts." not in name)
    if not dense:
        return {}
    return {
        "target_modules": [name for name in config["target_modules"] if name not in dense],
        "exclude_modules": dense,
        "target_parameters": [f"{name}.weight" for name in dense],
        "lora_dropout": 0.0,  # PEFT refuses dropout on parameters
    }


# --- Reads a LoRA adapter in PEFT's format, and refuses any that would merge to another model than PEFT's.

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


# --- Writes a LoRA adapter in PEFT's format.


def write_peft(
    folder: Path,
    trained: Tensors,
    model: ModelArgs,
    rank: int,
    scaling: float,
    dropout: float,
    token_ids: list[int],
    base_name: str,
    **more_config: Any,
) -> None:
    stacks: list[str] = []
    if has_fused_stacks(model):
        trained = FoldedAdapter(trained)
        stacks = trained.target_parameters

    def modules_with(part: str) -> list[str]:
        names = (name.partition(part)[0] for name in trained.shapes if part in name)
        modules = (name for name in names if not name.endswith(PEFT_STACKS))
        return sorted({hf_name(name, model).rpartition(".")[2] for name in modules})

    alpha = float(scaling * rank)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0 if model.moe else dropout,  # PEFT refuses dropout on experts
        "target_modules": modules_with(".lora_A"),
    }
    if stacks:
        config["target_parameters"] = stacks
    if model.wrapper and config["target_modules"]:
        config["target_modules"] = text_modules(config["target_modules"])
    if token_ids:
        config["trainable_token_indices"] = dict.fromkeys(modules_with(".trained_rows"), token_ids)
    write_json(folder / "adapter_config.json", config | more_config)
    path = folder / "adapter_model.safetensors"
    write_stored(path, trained.shapes, trained.read, model, torch.float32, partial(peft_name, model=model))
    if model.moe or model.is_fallback:
        mend_for_every_peft(folder, model)

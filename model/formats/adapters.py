"""LoRA adapters in PEFT's format and in Mistral's: reading, merging and writing them."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ..args import ModelArgs, ModelError
from ..families.known import text_prefix
from ..lora import merge, without_token_rows
from .hf import loaded_name
from .native import NATIVE_SCALING, native_storage
from .reader import WeightReader, read_config
from .tensors import (
    FUSED_STACKS,
    WEIGHTS_METADATA,
    Storage,
    Tensors,
    hf_name,
    usual_storage,
    write_json,
    write_stored,
    write_tensors,
)

PEFT_CONFIG = "adapter_config.json"
PEFT_FILE = "adapter_model.safetensors"
PLACES = ["", PEFT_FILE, f"peft/{PEFT_FILE}", "lora.safetensors", "consolidated/lora.safetensors"]
PEFT_PREFIX = "base_model.model."
# PEFT's keys do not say which stack of experts is adapted: it wraps the `experts` module once per stack.
PEFT_STACKS = (".experts", ".experts.base_layer")
FEED_FORWARD = (".w1", ".w2", ".w3", ".gate_proj", ".up_proj", ".down_proj")

# Any other key of PEFT's config must be switched off, or at its value in NEUTRAL_VALUES.
UNDERSTOOD = {"r", "lora_alpha", "trainable_token_indices", "base_model_name_or_path", "revision"}
UNDERSTOOD |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout"}
UNDERSTOOD |= {"task_type", "inference_mode", "peft_version", "auto_mapping", "megatron_core"}
UNDERSTOOD |= {"qalora_group_size", "fan_in_fan_out"}
NEUTRAL_VALUES = {"peft_type": "LORA", "bias": "none", "init_lora_weights": True}

# --- Reading.


class Adapter(NamedTuple):
    weights: Tensors
    rank: int
    scaling: float
    token_ids: list[int]


class AdapterFile:
    """A PEFT or Mistral adapter. Call `select` with the tensors that it must hold, then `read` each one."""

    def __init__(self, path: Path, model: ModelArgs) -> None:
        self.path = path
        self.model = model
        self.shapes: Mapping[str, torch.Size] = {}
        try:
            self.stored = load_file(path)  # memory-maps the file, so no tensor is read yet
            is_peft = path.name == PEFT_FILE or any(key.startswith("base_model.") for key in self.stored)
            self.storage = partial(_peft_storage if is_peft else native_storage, args=model)
            if is_peft:
                self.stored = _with_usual_keys(self.stored, model)
                self.rank, self.scaling, self.token_ids = _describe_peft(path.parent, self.stored, model)
            else:
                self.rank, self.scaling, self.token_ids = _describe_native(path, self.stored)
        except ModelError:
            raise
        except (OSError, SafetensorError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise ModelError(
                f"Cannot read the adapter in {path.parent} ({error!r}). Copy it again"
            ) from error

    def select(self, shapes: Mapping[str, torch.Size], fix: str) -> None:
        """Checks that the file holds exactly `shapes`. If not, the error ends with the advice in `fix`."""
        storages = [self.storage(name, shape) for name, shape in shapes.items()]
        wanted = {key: list(storage.shape) for storage in storages for key in storage.keys}
        if not self.stored:
            raise self.misfit("is empty", fix)
        for key, shape in wanted.items():
            if key not in self.stored:
                raise self.misfit(f"lacks {key}", fix)
            if list(self.stored[key].shape) != shape:
                raise self.misfit(f"has {key} as {list(self.stored[key].shape)}, not {shape}", fix)
        if len(self.stored) > len(wanted):
            raise self.misfit(f"also holds {min(self.stored.keys() - wanted.keys())}", fix)
        self.shapes = shapes

    def misfit(self, reason: str, fix: str) -> ModelError:
        return ModelError(f"The adapter in {self.path.parent} does not fit this model: it {reason}. {fix}")

    def read(self, name: str) -> Tensor:
        storage = self.storage(name, self.shapes[name])
        joined = storage.join([self.stored[key] for key in storage.keys])
        # A view of the mapped file would change if the file did.
        return joined.clone(memory_format=torch.contiguous_format)


def read_adapter(folder: Path, base: WeightReader) -> Adapter:
    """Opens the PEFT adapter in `folder`, finding from its keys which of the base's matrices it adapts."""
    file = AdapterFile(folder / PEFT_FILE, base.args)
    shapes: dict[str, torch.Size] = {}
    for name, shape in base.shapes.items():
        parts = _adapter_shapes(name, shape, file.rank, len(file.token_ids))
        if any(key in file.stored for part in parts for key in file.storage(part, parts[part]).keys):
            shapes |= parts
    file.select(shapes, "Name the model that it was trained on with --base, or merge it with PEFT")
    return Adapter(file, file.rank, file.scaling, file.token_ids)


def _adapter_shapes(name: str, shape: torch.Size, rank: int, n_tokens: int) -> dict[str, torch.Size]:
    """The names and shapes of the adapter tensors for base tensor `name`: LoRA's A and B, or token rows."""
    if len(shape) < 2:
        return {}
    module = name.removesuffix(".weight")
    *experts, outputs, inputs = shape
    if module in ("tok_embeddings", "output"):
        return {f"{module}.trained_rows": torch.Size([n_tokens, inputs])}
    return {
        f"{module}.lora_A.weight": torch.Size([*experts, rank, inputs]),
        f"{module}.lora_B.weight": torch.Size([*experts, outputs, rank]),
    }


def read_start_weights(
    path: Path, shapes: Mapping[str, torch.Size], model: ModelArgs, scaling: float, token_ids: list[int]
) -> dict[str, Tensor]:
    """Loads a saved adapter to train further. B is rescaled to this run's `scaling`, to keep its effect."""
    found = next((path / place for place in PLACES if (path / place).is_file()), None)
    if found is None:
        raise ModelError(f"{path} holds neither a checkpoint nor an adapter")
    file = AdapterFile(found, model)
    fix = f"Use its model, `lora.rank: {file.rank}`, and its `lora.target_modules` and `lora.train_tokens`"
    if file.token_ids and file.token_ids != token_ids:
        raise file.misfit(f"trains the tokens {file.token_ids}", fix)
    # If the adapter trained no token rows, this run's rows start from the base model's.
    file.select(shapes if file.token_ids else without_token_rows(shapes), fix)
    factor = file.scaling / scaling
    return {name: file.read(name).float() * (factor if ".lora_B." in name else 1) for name in file.shapes}


def adapted_reader(folder: Path, base: WeightReader) -> Callable[[str], Tensor]:
    """Reads the base's weights with the adapter in `folder` merged in."""
    adapter = read_adapter(folder, base)
    return merged_reader(adapter.weights, base, adapter.scaling, adapter.token_ids)


def merged_reader(
    trained: Tensors, base: Tensors, scaling: float, token_ids: list[int]
) -> Callable[[str], Tensor]:
    """A reader that merges `trained` into the weights on disk, not training's rounded or quantised copy."""

    def read(name: str) -> Tensor:
        if name in trained.shapes:
            return trained.read(name)
        weight = base.read(name)
        module = name.removesuffix(".weight")
        if f"{module}.lora_A.weight" in trained.shapes:
            lora_a = trained.read(f"{module}.lora_A.weight").cpu()
            lora_b = trained.read(f"{module}.lora_B.weight").cpu()
            return merge(weight, lora_a, lora_b, scaling)
        if f"{module}.trained_rows" in trained.shapes:
            rows = trained.read(f"{module}.trained_rows").cpu().float()
            return weight.float().index_copy(0, torch.tensor(token_ids), rows)
        return weight

    return read


# --- Mistral's format: lora.safetensors.


def _describe_native(path: Path, stored: Mapping[str, Tensor]) -> tuple[int, float, list[int]]:
    """The rank, the scaling at which the stored B is meant to be used, and the trained tokens."""
    rank = next((tensor.size(-2) for key, tensor in stored.items() if ".lora_A." in key), 0)
    with safe_open(path, "pt") as file:
        header = file.metadata() or {}
    if "scaling" in header:
        scaling = float(header["scaling"]) / float(header["folded_into_B"])
        return rank, scaling, json.loads(header["token_ids"])
    params = path.with_name("params.json")  # another trainer may give the scaling there
    lora = dict(read_config(params).get("lora") or {}) if params.is_file() else {}
    return rank, float(lora.get("scaling", NATIVE_SCALING)), []


def write_native_adapter(
    path: Path, trained: Tensors, base: WeightReader, rank: int, scaling: float, token_ids: list[int]
) -> None:
    folded = scaling / NATIVE_SCALING

    def read(name: str) -> Tensor:
        return trained.read(name) * folded if ".lora_B." in name else trained.read(name)

    header = {"rank": rank, "scaling": scaling, "folded_into_B": folded, "token_ids": token_ids}
    storages = {name: native_storage(name, shape, base.args) for name, shape in trained.shapes.items()}
    # mistral-inference refuses an adapter whose dtype is not the model's.
    write_stored(path, storages, read, base.dtype, {key: json.dumps(value) for key, value in header.items()})


# --- PEFT's format.


def _has_fused_stacks(model: ModelArgs) -> bool:
    return model.own_blocks and model.moe is not None


def _peft_storage(name: str, shape: torch.Size, args: ModelArgs) -> Storage:
    """PEFT folds a stack's experts into the rank: A is (experts x rank, in), B (out, rank x experts)."""

    def peft_name(key: str) -> str:
        key = hf_name(key, args).replace("trained_rows", "token_adapter.trainable_tokens_delta")
        return PEFT_PREFIX + key

    usual = usual_storage(name, shape, args, peft_name)
    if len(usual.shape) < 3 or not _has_fused_stacks(args):
        return usual
    experts, rows, columns = shape
    if ".lora_A." in name:
        return usual._replace(shape=(experts * rows, columns), encode=lambda a: a.flatten(0, 1))
    return Storage(
        usual.keys,
        (rows, columns * experts),
        decode=lambda b: b.unflatten(1, (columns, experts)).permute(2, 0, 1),
        encode=lambda b: b.permute(1, 2, 0).flatten(1),
    )


def _with_usual_keys(stored: dict[str, Tensor], model: ModelArgs) -> dict[str, Tensor]:
    """Renames a PEFT file's tensors to the keys that `_peft_storage` gives, and drops all-zero extras."""
    if model.wrapper and all(key.startswith(PEFT_PREFIX) for key in stored):
        stored = _text_part(stored, text_prefix(model))
    if not model.moe:
        return stored
    if not _has_fused_stacks(model):
        downs = [key for key in stored if key.endswith((".w2.lora_A.weight", ".down_proj.lora_A.weight"))]
        if any(stored[key].any() for key in downs):
            return stored
        # These all-zero down adapters are `make_portable`'s placeholders: a trained A is never all zeros.
        added = {*downs, *(key.replace(".lora_A.", ".lora_B.") for key in downs)}
        return {key: tensor for key, tensor in stored.items() if key not in added}

    for module in [key.removesuffix(".lora_A.weight") for key in stored]:
        if module.endswith(PEFT_STACKS):  # only the shapes tell gate_up_proj from down_proj
            lora_a, lora_b = stored[f"{module}.lora_A.weight"], stored[f"{module}.lora_B.weight"]
            is_gate_up = (lora_a.size(1), len(lora_b)) == (model.dim, 2 * model.moe.hidden_dim)
            stack = module.removesuffix(".base_layer") + (".gate_up_proj" if is_gate_up else ".down_proj")
            if f"{stack}.lora_A.weight" not in stored:  # a duplicate is left for `select` to refuse
                for part in (".lora_A.weight", ".lora_B.weight"):
                    stored[stack + part] = stored.pop(module + part)
    return stored


def _text_part(stored: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Renames an adapter's tensors to their names in the multimodal class of current transformers.

    Other trainers use an older class, or the text-only one. Their bare `target_modules` also put
    adapters in the vision or audio towers, where training on text leaves B at zero. Those are dropped.
    """
    tensors = {}
    for key, tensor in stored.items():
        name = loaded_name(key.removeprefix(PEFT_PREFIX))
        if name.startswith(("model.layers.", "model.embed_tokens.")):
            name = prefix + name.removeprefix("model.")
        lora_b = stored.get(key.replace(".lora_A.", ".lora_B.")) if ".lora_" in key else None
        is_in_a_tower = not name.startswith((prefix, "lm_head."))
        if is_in_a_tower and lora_b is not None and not lora_b.any():
            continue
        tensors[PEFT_PREFIX + name] = tensor
    return tensors


def _describe_peft(
    folder: Path, stored: Mapping[str, Tensor], model: ModelArgs
) -> tuple[int, float, list[int]]:
    """The rank, scaling and trained tokens. Refuses settings that PEFT would merge differently from us."""
    config = read_config(folder / PEFT_CONFIG)
    are_matrices = all(name.endswith(".weight") for name in config.get("target_parameters") or [])
    if _has_fused_stacks(model) or are_matrices:  # the tensors already show which parameters are adapted
        config.pop("target_parameters", None)
    used = {key: value for key, value in config.items() if value and key not in UNDERSTOOD}
    unsupported = [key for key in used if used[key] != NEUTRAL_VALUES.get(key)]
    # PEFT gives either one list of ids, for the embedding, or a dict with a list for each module.
    tokens = config.get("trainable_token_indices") or []
    token_ids, *others = tokens.values() if isinstance(tokens, dict) else [tokens]
    if any(ids != token_ids for ids in others):
        unsupported.append("trainable_token_indices")
    if unsupported:
        setting = f"{unsupported[0]}: {config[unsupported[0]]!s:.80}"
        raise ModelError(f"{folder} sets `{setting}`, which is not supported. Merge it with PEFT")

    rank = config["r"]
    # Experts are skipped: a stack's A has (experts x rank) rows.
    ranks = {len(stored[key]) for key in stored if key.endswith(".lora_A.weight") and ".experts." not in key}
    if ranks - {rank}:
        raise ValueError(f"{PEFT_CONFIG} gives the rank {rank}, which its tensors do not have")
    if token_ids and not any(key.endswith(".trainable_tokens_delta") for key in stored):
        raise ValueError(f"{PEFT_CONFIG} names trained tokens, but their rows are not stored")
    return rank, config["lora_alpha"] / rank, list(token_ids)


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
    adapted = (stack for stack in FUSED_STACKS if any(stack in name for name in trained.shapes))
    stacks = tuple(adapted) if _has_fused_stacks(model) else ()

    def modules_with(part: str) -> list[str]:
        modules = (name.partition(part)[0] for name in trained.shapes if part in name)
        return sorted(
            {hf_name(name, model).rpartition(".")[2] for name in modules if not name.endswith(stacks)}
        )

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
        config["target_parameters"] = [stack.removeprefix(".") for stack in stacks]
    # A regex, since bare names like `q_proj` would also match in the vision or audio towers.
    if model.wrapper and config["target_modules"]:
        config["target_modules"] = (
            rf"{re.escape(text_prefix(model))}layers\..*\.({'|'.join(config['target_modules'])})"
        )
    if token_ids:
        config["trainable_token_indices"] = dict.fromkeys(modules_with(".trained_rows"), token_ids)
    write_json(folder / PEFT_CONFIG, config | more_config)

    storages = {name: _peft_storage(name, shape, model) for name, shape in trained.shapes.items()}
    # PEFT nests its wrappers, so the last stack is the outer `.experts`, and the first its `.base_layer`.
    for stack, wrapper in zip(reversed(stacks), PEFT_STACKS, strict=False):
        for name, storage in storages.items():
            storages[name] = storage._replace(keys=[key.replace(stack, wrapper) for key in storage.keys])
    write_stored(folder / PEFT_FILE, storages, trained.read, torch.float32)
    make_portable(folder, model)


def make_portable(folder: Path, model: ModelArgs) -> None:
    """Makes our adapter of a model with experts mean the same in PEFT 0.20, 0.21 and 0.22.

    These fuse the experts' matrices on loading, and take names like `gate_proj` to mean fused ones.
    """
    # For a model that transformers runs, look for a config key that ends like `num_experts`.
    has_experts = model.moe or (model.is_fallback and 'experts"' in model.config_json)
    config = read_config(folder / PEFT_CONFIG)
    targets = config.get("target_modules")
    is_written_by_peft = "inference_mode" in config
    if not has_experts or _has_fused_stacks(model) or is_written_by_peft or not isinstance(targets, list):
        return

    # PEFT drops the experts' adapters on gate and up unless down has one too, so down gets one of zeros.
    stored = load_file(folder / PEFT_FILE)
    for gate, down in [("w1", "w2"), ("gate_proj", "down_proj")]:
        if gate in targets and down not in targets:
            targets.append(down)
            for part, other in [("lora_A", "lora_B"), ("lora_B", "lora_A")]:
                for key in [key for key in stored if f".{gate}.{part}." in key]:
                    stored[key.replace(f".{gate}.{part}.", f".{down}.{other}.")] = torch.zeros(
                        stored[key].T.shape
                    )
            (folder / PEFT_FILE).unlink()  # `stored` still maps the old file
            shapes = {key: tensor.shape for key, tensor in stored.items()}
            write_tensors(folder / PEFT_FILE, shapes, torch.float32, stored.items(), WEIGHTS_METADATA)

    # Before 0.22, PEFT drops the adapters of dense layers and shared experts that are named as modules.
    modules = (key.removeprefix(PEFT_PREFIX).removesuffix(".lora_A.weight") for key in stored)
    dense = sorted(name for name in modules if name.endswith(FEED_FORWARD) and ".experts." not in name)
    if dense:
        config["target_modules"] = [name for name in targets if name not in dense]
        config["exclude_modules"] = dense
        config["target_parameters"] = [f"{name}.weight" for name in dense]
        config["lora_dropout"] = 0.0  # PEFT refuses dropout on parameters
    write_json(folder / PEFT_CONFIG, config)

"""Reads a PEFT or Mistral-native adapter as the weights that a run starts from."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from finetune.errors import SettingError
from finetune.inference.peft_adapter import NEUTRAL_VALUES, UNDERSTOOD
from finetune.language.weights import NATIVE_SCALING, peft_name
from model.args import ModelArgs
from model.formats.native import from_native_rows, stored_names
from model.formats.reader import read_json

PLACES = ["", "adapter_model.safetensors", "peft/adapter_model.safetensors"]
PLACES += ["lora.safetensors", "consolidated/lora.safetensors"]


class Described(NamedTuple):
    scaling: float  # at which B, as it is stored, is meant to be used
    token_ids: list[int]


def read_adapter_file(
    path: Path, shapes: dict[str, torch.Size], model: ModelArgs, scaling: float, token_ids: list[int]
) -> dict[str, Tensor]:
    """Under our names. B is rescaled, so that the model starts as the adapter left it at any `scaling`."""
    file = next((path / place for place in PLACES if (path / place).is_file()), None)
    if file is None:
        raise SettingError("resume.path", f"is {path}, which holds neither a checkpoint nor an adapter")
    try:
        stored = load_file(file)
        is_peft = any(key.startswith("base_model.") for key in stored)
        described = _describe_peft(file) if is_peft else _describe_native(file)
    except SettingError:
        raise
    except (OSError, SafetensorError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise SettingError("resume.path", f"is {path}, whose adapter cannot be read: {error!r}") from error

    def misfit(why: str) -> SettingError:
        keys = "`lora.rank`, `lora.target_modules` and `lora.train_tokens`"
        return SettingError("resume.path", f"does not fit this run: {file} {why}. Use its model, {keys}")

    if described.token_ids != token_ids:
        raise misfit(f"trains the tokens {described.token_ids}")
    tensors = {}
    for name, shape in shapes.items():
        parts = []
        for key in stored_names(name, model):
            key = peft_name(key, model) if is_peft else key
            if key not in stored:
                raise misfit(f"lacks {key}")
            if stored[key].shape != shape[-2:]:
                raise misfit(f"has {key} as {list(stored[key].shape)}, not {list(shape[-2:])}")
            parts.append(stored.pop(key).float())
        tensor = torch.stack(parts).reshape(shape) * (
            described.scaling / scaling if ".lora_B." in name else 1
        )
        tensors[name] = tensor if is_peft else from_native_rows(name, tensor, model.head_dim)
    if stored:
        raise misfit(f"also holds {min(stored)}")
    return tensors


def _describe_peft(file: Path) -> Described:
    config = read_json(file.with_name("adapter_config.json"))
    for key, value in config.items():
        if value and key not in UNDERSTOOD and value != NEUTRAL_VALUES.get(key):
            raise SettingError("resume.path", f"is an adapter with `{key}: {value}`, which is not supported")
    tokens = config.get("trainable_token_indices") or []
    (token_ids,) = {tuple(ids) for ids in (tokens.values() if isinstance(tokens, dict) else [tokens])}
    return Described(config["lora_alpha"] / config["r"], list(token_ids))


def _describe_native(file: Path) -> Described:
    with safe_open(file, "pt") as opened:
        header = opened.metadata() or {}
    if "scaling" in header:
        return Described(
            float(header["scaling"]) / float(header["folded_into_B"]), json.loads(header["token_ids"])
        )
    params = file.with_name("params.json")  # another trainer may give the scaling there
    lora = dict(read_json(params).get("lora") or {}) if params.is_file() else {}
    return Described(float(lora.get("scaling", NATIVE_SCALING)), [])

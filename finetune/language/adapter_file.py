"""Reads a PEFT or Mistral-native adapter as the weights that a run starts from."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from finetune.errors import SettingError
from model.args import ModelArgs
from model.formats.adapter import UNREADABLE, AdapterTensors, Misfit, stored_rank
from model.formats.names import peft_name
from model.formats.native import from_native_rows
from model.formats.native_adapter import describe_native
from model.formats.peft import Unsupported, describe_peft, load_peft, with_our_stacks
from model.lora import without_token_rows

PLACES = [
    "",
    "adapter_model.safetensors",
    "peft/adapter_model.safetensors",
    "lora.safetensors",
    "consolidated/lora.safetensors",
]


def read_adapter_file(
    path: Path, shapes: dict[str, torch.Size], model: ModelArgs, scaling: float, token_ids: list[int]
) -> dict[str, Tensor]:
    """Under our names. B is rescaled, so that the model starts as the adapter left it at any `scaling`."""
    file = next((path / place for place in PLACES if (path / place).is_file()), None)
    if file is None:
        raise SettingError("resume.path", f"is {path}, which holds neither a checkpoint nor an adapter")
    try:
        stored = load_peft(file, model)
        is_peft = any(key.startswith("base_model.") for key in stored)
        described = describe_peft(file.parent, stored, model) if is_peft else describe_native(file)
    except Unsupported as error:
        raise SettingError("resume.path", f"is an adapter with {error}, which is not supported") from error
    except UNREADABLE as error:
        raise SettingError("resume.path", f"is {path}, whose adapter cannot be read: {error!r}") from error

    rank = described.rank or stored_rank(stored)
    if not described.token_ids:  # any rows that this run trains start as the base's
        shapes = without_token_rows(shapes)
    elif described.token_ids != token_ids:
        raise _misfit(file, rank, f"trains the tokens {described.token_ids}")
    try:
        if is_peft:
            stored = with_our_stacks(stored, model, described.rank)
        adapter = AdapterTensors(stored, shapes, model, partial(peft_name, model=model) if is_peft else str)
    except Misfit as error:
        raise _misfit(file, rank, str(error)) from error

    tensors = {}
    for name in shapes:
        tensor = adapter.read(name).float()
        if ".lora_B." in name:
            tensor = tensor * (described.scaling / scaling)
        tensors[name] = (
            tensor if is_peft or model.own_blocks else from_native_rows(name, tensor, model.head_dim)
        )
    return tensors


def _misfit(file: Path, rank: int, why: str) -> SettingError:
    keys = f"`lora.rank: {rank}`, and its `lora.target_modules` and `lora.train_tokens`"
    return SettingError("resume.path", f"does not fit this run: {file} {why}. Use its model, {keys}")

"""Chooses what a checkpoint holds for other tools to load, in `consolidated/` and `peft/`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from finetune.args import LoraArgs
from finetune.language.inputs import Inputs
from finetune.records import TrainedWeights
from model.formats.native_writer import params_from_args, write_native_adapter, write_native_model
from model.formats.peft_writer import write_peft
from model.formats.reader import WeightReader
from model.formats.tensor_file import write_json

if TYPE_CHECKING:
    from finetune.build.held_base import HeldBase


def _write_model(
    folder: Path, base: WeightReader, dtype: torch.dtype, read: Callable[[str], torch.Tensor]
) -> None:
    if base.args.is_fallback:
        from model.fallback.writer import write_model

        write_model(folder, base, read, dtype)
    else:
        write_native_model(folder / "consolidated.safetensors", base, read, dtype)


def write_weights(
    folder: Path,
    trained: TrainedWeights,
    base: WeightReader,
    inputs: Inputs,
    lora: LoraArgs,
    held: "HeldBase | None",
    dtype: torch.dtype,
) -> None:
    """Without a `held` base, `consolidated/` gets only the adapter."""
    token_ids = inputs.trained_token_ids
    native = folder / "consolidated"
    write = partial(_write_model, native, base, dtype)
    is_whole = held and held.write_whole(native, write, trained, lora.scaling, token_ids)
    native.mkdir(exist_ok=True)
    if not (is_whole and base.args.is_fallback):
        write_json(native / "params.json", params_from_args(base.args))
    inputs.tokenizer.save(native)
    if not is_whole:
        write_native_adapter(native / "lora.safetensors", trained, base, lora.rank, lora.scaling, token_ids)
    if lora.enable:
        peft = folder / "peft"
        peft.mkdir()
        write_adapter(peft, trained, base, inputs, lora)
        inputs.tokenizer.save(peft)


def write_adapter(
    folder: Path, trained: TrainedWeights, base: WeightReader, inputs: Inputs, lora: LoraArgs
) -> None:
    source, token_ids = inputs.model_source, inputs.trained_token_ids
    more = {"revision": source.commit} if source.commit else {}
    if base.args.is_fallback:
        from model.fallback.writer import peft_targets

        more |= peft_targets(trained.shapes, base)
    write_peft(
        folder, trained, base.args, lora.rank, lora.scaling, lora.dropout, token_ids, source.name, **more
    )

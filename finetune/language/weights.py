"""Chooses what a checkpoint holds for other tools to load, in `consolidated/` and `peft/`."""

from pathlib import Path

import torch

from finetune.args import LoraArgs
from finetune.language.inputs import Inputs
from finetune.records import TrainedWeights
from model.formats.native_writer import params_from_args, write_native_adapter, write_native_model
from model.formats.peft_writer import write_peft
from model.formats.reader import WeightReader
from model.formats.tensor_file import write_json


def write_weights(
    folder: Path,
    trained: TrainedWeights,
    base: WeightReader,
    inputs: Inputs,
    lora: LoraArgs,
    adapter_only: bool,
    dtype: torch.dtype,
) -> None:
    token_ids = inputs.trained_token_ids
    native = folder / "consolidated"
    native.mkdir()
    if adapter_only or not base.args.is_fallback:
        write_json(native / "params.json", params_from_args(base.args))
    inputs.tokenizer.save(native)
    if adapter_only:
        write_native_adapter(native / "lora.safetensors", trained, base, lora.rank, lora.scaling, token_ids)
    else:
        from model.formats.merged import merged_reader

        read = merged_reader(trained, base, lora.scaling, token_ids)
        if base.args.is_fallback:
            from model.fallback.writer import write_model

            write_model(native, base, read, dtype)
        else:
            write_native_model(native / "consolidated.safetensors", base, read, dtype)
    if lora.enable:
        peft = folder / "peft"
        peft.mkdir()
        source = inputs.model_source
        more = {"revision": source.commit} if source.commit else {}
        if base.args.is_fallback:
            from model.fallback.writer import peft_targets

            more |= peft_targets(trained.shapes, base)
        write_peft(
            peft, trained, base.args, lora.rank, lora.scaling, lora.dropout, token_ids, source.name, **more
        )
        inputs.tokenizer.save(peft)

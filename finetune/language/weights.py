"""The parts of a checkpoint that other tools load: `consolidated/` and `peft/`."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.args import LoraArgs, TrainArgs
from finetune.language.inputs import Inputs
from finetune.records import TrainedWeights
from model.args import ModelArgs
from model.formats.hf import hf_name
from model.formats.native import params_from_args, stored_names, to_native_rows
from model.formats.reader import WeightReader
from model.formats.tensor_file import write_json, write_tensors
from model.lora import merge

WEIGHTS_VERSION = 1
NATIVE_SCALING = 2.0  # mistral-inference merges every adapter at this scaling


def write_weights(
    folder: Path,
    trained: TrainedWeights,
    base: WeightReader,
    inputs: Inputs,
    args: TrainArgs,
    dtype: torch.dtype,
) -> None:
    native = folder / "consolidated"
    native.mkdir()
    write_json(native / "params.json", params_from_args(base.args))
    inputs.tokenizer.save(native)
    token_ids = inputs.trained_token_ids
    if args.saves_adapter_only:
        _write_native_adapter(native / "lora.safetensors", trained, base, args.lora, token_ids)
    else:
        read = merged_reader(trained, base, args.lora.scaling, token_ids)
        write_native_model(native / "consolidated.safetensors", base, read, dtype)
    if args.lora.enable:
        (folder / "peft").mkdir()
        write_peft(folder / "peft", trained, base.args, args.lora, token_ids, inputs.model_source.name)
        inputs.tokenizer.save(folder / "peft")


def merged_reader(
    trained: TrainedWeights, base: WeightReader, scaling: float, token_ids: list[int]
) -> Callable[[str], Tensor]:
    """Merges into the weights on disk, not the rounded or quantised copy that training used."""

    def read(name: str) -> Tensor:
        if name in trained.shapes:
            return trained.read(name)
        weight = base.read(name)
        lora_a, lora_b, rows = (
            name.removesuffix("weight") + part for part in ("lora_A.weight", "lora_B.weight", "trained_rows")
        )
        if lora_a in trained.shapes:
            return merge(weight, trained.read(lora_a).cpu(), trained.read(lora_b).cpu(), scaling)
        if rows in trained.shapes:
            return weight.float().index_copy(0, torch.tensor(token_ids), trained.read(rows).cpu().float())
        return weight

    return read


def write_stored(
    path: Path,
    shapes: Mapping[str, torch.Size],
    read: Callable[[str], Tensor],
    model: ModelArgs,
    dtype: torch.dtype,
    rename: Callable[[str], str] = str,
    **metadata: str,
) -> None:
    """Writes tensors as both formats store them, with each stack of experts taken apart."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, shape in shapes.items():
            parts = read(name).unbind() if len(shape) == 3 else [read(name)]
            yield from zip(map(rename, stored_names(name, model)), parts, strict=True)

    stored = {rename(key): shape[-2:] for name, shape in shapes.items() for key in stored_names(name, model)}
    write_tensors(path, stored, dtype, tensors(), {"lean_finetune_version": str(WEIGHTS_VERSION), **metadata})


def write_native_model(
    path: Path, base: WeightReader, read: Callable[[str], Tensor], dtype: torch.dtype
) -> None:
    # mistral-inference cannot tie a head, so a tied one is written out as well.
    shapes = base.shapes | {"output.weight": base.shapes["tok_embeddings.weight"]}

    def read_native(name: str) -> Tensor:
        source = name if name in base.shapes else "tok_embeddings.weight"
        return to_native_rows(name, read(source), base.args.head_dim)

    write_stored(path, shapes, read_native, base.args, dtype)


def _write_native_adapter(
    path: Path, trained: TrainedWeights, base: WeightReader, lora: LoraArgs, token_ids: list[int]
) -> None:
    folded = lora.scaling / NATIVE_SCALING

    def read(name: str) -> Tensor:
        tensor = trained.read(name) * (folded if ".lora_B." in name else 1)
        return to_native_rows(name, tensor, base.args.head_dim)

    header = {"rank": lora.rank, "scaling": lora.scaling, "folded_into_B": folded, "token_ids": token_ids}
    metadata = {key: json.dumps(value) for key, value in header.items()}
    # mistral-inference refuses an adapter whose dtype is not the model's.
    write_stored(path, trained.shapes, read, base.args, base.dtype, str, **metadata)


def peft_name(name: str, model: ModelArgs) -> str:
    name = hf_name(name, model).replace("trained_rows", "token_adapter.trainable_tokens_delta")
    return f"base_model.model.{name}"


def write_peft(
    folder: Path,
    trained: TrainedWeights,
    model: ModelArgs,
    lora: LoraArgs,
    token_ids: list[int],
    base_name: str,
) -> None:
    def modules_with(part: str) -> list[str]:
        names = (name.partition(part)[0] for name in trained.shapes if part in name)
        return sorted({hf_name(name, model).rpartition(".")[2] for name in names})

    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": int(alpha) if (alpha := float(lora.scaling * lora.rank)).is_integer() else alpha,
        "lora_dropout": 0.0 if model.moe else lora.dropout,  # PEFT refuses dropout on experts
        "target_modules": modules_with(".lora_A"),
    }
    if token_ids:
        config["trainable_token_indices"] = dict.fromkeys(modules_with(".trained_rows"), token_ids)
    write_json(folder / "adapter_config.json", config)
    path, rename = folder / "adapter_model.safetensors", partial(peft_name, model=model)
    write_stored(path, trained.shapes, trained.read, model, torch.float32, rename)

"""Writes Mistral's format: params.json, and a whole model or an adapter."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model.args import ModelArgs
from model.formats.native import (
    CONFIG_VERSION,
    NATIVE_SCALING,
    OUR_KEY,
    OUR_VERSION,
    SIZES,
    args_from_params,
    to_native_rows,
)
from model.formats.reader import CARRIED_PREFIX, WeightReader
from model.formats.tensor_file import Tensors, write_stored


def params_from_args(args: ModelArgs) -> dict[str, Any]:
    if args.config_json:
        return {OUR_KEY: {"version": CONFIG_VERSION, "config": json.loads(args.config_json)}}
    params: dict[str, Any] = {name: getattr(args, name) for name in SIZES} | {"rope_theta": args.rope.theta}
    if any(args.windows):
        params["sliding_window"] = list(args.windows) if len(set(args.windows)) > 1 else args.windows[0]
    if args.moe:
        params["moe"] = {
            "num_experts": args.moe.num_experts,
            "num_experts_per_tok": args.moe.num_experts_per_tok,
        }
    if args.rope.kind == "yarn":
        from model.rope_scaling import write_native_yarn

        params["yarn"] = write_native_yarn(args.rope)
    if args.tied_embeddings:
        params["tied_embeddings"] = True
    if args.max_positions:
        params["max_position_embeddings"] = args.max_positions
    said = asdict(args_from_params(params))
    unsaid = {name: value for name, value in asdict(args).items() if value != said[name]}
    return params | {OUR_KEY: {"version": OUR_VERSION, **unsaid}}


def _in_native_order(name: str, tensor: Tensor, args: ModelArgs) -> Tensor:
    return tensor if args.own_blocks else to_native_rows(name, tensor, args.head_dim)


def write_native_model(
    path: Path, base: WeightReader, read: Callable[[str], Tensor], dtype: torch.dtype
) -> None:
    # mistral-inference cannot tie a head, so a tied one is written out as well.
    shapes = base.shapes | {"output.weight": base.shapes["tok_embeddings.weight"]}

    def read_native(name: str) -> Tensor:
        source = name if name in base.shapes else "tok_embeddings.weight"
        return _in_native_order(name, read(source), base.args)

    carried = {CARRIED_PREFIX + name: tensor for name, tensor in base.carried.items()}
    write_stored(path, shapes, read_native, base.args, dtype, str, carried)
    base.write_processor_files(path.parent)


def write_native_adapter(
    path: Path, trained: Tensors, base: WeightReader, rank: int, scaling: float, token_ids: list[int]
) -> None:
    folded = scaling / NATIVE_SCALING

    def read(name: str) -> Tensor:
        tensor = trained.read(name)
        if ".lora_B." in name:
            tensor = tensor * folded
        return _in_native_order(name, tensor, base.args)

    header = {"rank": rank, "scaling": scaling, "folded_into_B": folded, "token_ids": token_ids}
    metadata = {key: json.dumps(value) for key, value in header.items()}
    # mistral-inference refuses an adapter whose dtype is not the model's.
    write_stored(path, trained.shapes, read, base.args, base.dtype, str, None, **metadata)

"""Writes a model in Hugging Face's format or in Mistral's."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..args import ModelArgs, ModelError
from ..families.known import FAMILIES
from ..lora import merge
from ..rope import write_hf_scaling, write_native_yarn
from .hf import args_from_config, hf_shape, published_name, swap_layout
from .native import (
    CONFIG_VERSION,
    NATIVE_SCALING,
    OUR_KEY,
    OUR_VERSION,
    SIZES,
    args_from_params,
    to_native_rows,
)
from .reader import CARRIED_PREFIX, WeightReader
from .tensors import Tensors, hf_name, stored_names, write_json, write_stored

# --- A base model's weights with what was trained merged in, one tensor at a time.


def merged_reader(
    trained: Tensors, base: Tensors, scaling: float, token_ids: list[int]
) -> Callable[[str], Tensor]:
    """Merges into the weights on disk, not the rounded or quantised copy that training used."""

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


# --- Writes a model in Hugging Face's format: config.json, and the weights in shards.


def config_from_args(args: ModelArgs) -> dict[str, Any]:
    """In the spelling of transformers 4, which version 5 and the servers read too."""
    family = FAMILIES[args.family]
    if args.config_json or not family.write:
        return json.loads(args.config_json)
    config: dict[str, Any] = {
        "architectures": [family.architecture],
        "model_type": args.family,
        "hidden_size": args.dim,
        "num_hidden_layers": args.n_layers,
        "num_attention_heads": args.n_heads,
        "num_key_value_heads": args.n_kv_heads,
        "head_dim": args.head_dim,
        "intermediate_size": args.hidden_dim,
        "vocab_size": args.vocab_size,
        "hidden_act": "silu",
        "rms_norm_eps": args.norm_eps,
        "tie_word_embeddings": args.tied_embeddings,
        "rope_theta": args.rope.theta,
        "rope_scaling": write_hf_scaling(args.rope),
    }
    if args.max_positions:
        config["max_position_embeddings"] = args.max_positions
    config |= family.write(args)

    said = asdict(args_from_config(config))
    for name, value in asdict(args).items():
        if value != said[name]:
            raise ModelError(f"a {args.family} config.json cannot hold this model's `{name}`")
    return config


def write_hf_model(
    folder: Path, base: WeightReader, read: Callable[[str], Tensor], dtype: torch.dtype, shard_bytes: float
) -> None:
    args = base.args

    def rename(name: str) -> str:
        return _published_name(hf_name(name, args), args)

    def read_hf(name: str) -> Tensor:
        return swap_layout(name, read(name), args)

    sizes = {name: shape.numel() * dtype.itemsize for name, shape in base.shapes.items()}
    sizes |= {key: tensor.nbytes for key, tensor in base.carried.items()}
    shards = _shards(sizes, shard_bytes)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        shapes = {name: hf_shape(name, base.shapes[name], args) for name in names if name in base.shapes}
        carried = {_published_name(key, args): base.carried[key] for key in names if key in base.carried}
        write_stored(folder / file, shapes, read_hf, args, dtype, rename, carried)
        keys = [rename(key) for name in shapes for key in stored_names(name, args)]
        weight_map |= dict.fromkeys([*keys, *carried], file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)
    base.write_processor_files(folder)


def _published_name(key: str, args: ModelArgs) -> str:
    return published_name(key, args.wrapper) if args.wrapper else key


def _shards(sizes: Mapping[str, int], shard_bytes: float) -> list[list[str]]:
    """A tensor that is larger than `shard_bytes` gets a shard to itself."""
    shards: list[list[str]] = []
    room = 0.0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    return shards


# --- Writes Mistral's format: params.json, and a whole model or an adapter.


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

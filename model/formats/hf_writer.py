"""Writes a model in Hugging Face's format: config.json, and the weights in shards."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model.args import ModelArgs, ModelError
from model.families.known import family_named
from model.formats.hf import args_from_config
from model.formats.names import hf_name, stored_names
from model.formats.reader import WeightReader
from model.formats.stacks import hf_shape, swap_layout
from model.formats.tensor_file import write_json, write_stored
from model.formats.wrapper import published_name
from model.rope_scaling import write_hf_scaling


def config_from_args(args: ModelArgs) -> dict[str, Any]:
    """In the spelling of transformers 4, which version 5 and the servers read too."""
    family = family_named(args.family)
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

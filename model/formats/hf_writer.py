"""Writes a model in Hugging Face's format: config.json, and the weights in shards."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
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
    def read_hf(name: str) -> Tensor:
        return swap_layout(name, read(name), base.args)

    rename = partial(hf_name, args=base.args)
    hf_shapes = {name: hf_shape(name, shape, base.args) for name, shape in base.shapes.items()}
    shards = _shards(hf_shapes, dtype, shard_bytes)
    if len(shards) == 1:
        write_stored(folder / "model.safetensors", hf_shapes, read_hf, base.args, dtype, rename)
        return
    weight_map: dict[str, str] = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_stored(folder / file, shapes, read_hf, base.args, dtype, rename)
        weight_map |= {rename(key): file for name in shapes for key in stored_names(name, base.args)}
    total = dtype.itemsize * sum(shape.numel() for shape in base.shapes.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def _shards(
    shapes: Mapping[str, torch.Size], dtype: torch.dtype, shard_bytes: float
) -> list[dict[str, torch.Size]]:
    """A tensor that is larger than `shard_bytes` gets a shard to itself."""
    shards: list[dict[str, torch.Size]] = []
    room = 0.0
    for name, shape in shapes.items():
        size = shape.numel() * dtype.itemsize
        if size > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = shape
        room -= size
    return shards

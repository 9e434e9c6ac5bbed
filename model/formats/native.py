"""Reads Mistral's params.json and order of rows, which our checkpoints use for every family."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..args import MAX_LAYERS, ModelArgs, ModelError, MoeArgs, RopeArgs, refuse_fields, require_count
from ..families.known import FAMILIES, native_family
from ..rope import read_native_yarn
from .hf import args_from_config

OUR_KEY = "lean_finetune"  # holds what Mistral's own keys cannot say
OUR_VERSION = 1
CONFIG_VERSION = 2  # the key holds a whole config.json, for a family that Mistral's keys cannot describe
NATIVE_SCALING = 2.0  # mistral-inference merges every adapter at this scaling
SIZES = ("dim", "n_layers", "head_dim", "hidden_dim", "n_heads", "n_kv_heads", "norm_eps", "vocab_size")
KNOWN_KEYS = {*SIZES, "rope_theta", "sliding_window", "_sliding_window", "moe", "yarn", "tied_embeddings"}
KNOWN_KEYS |= {"max_position_embeddings", "max_seq_len", "max_batch_size", "model_type", OUR_KEY}
NEUTRAL_VALUES = {"activation": "silu", "model_type": "transformer", "causal": True, "use_biases": False}


def args_from_params(params: dict[str, Any]) -> ModelArgs:
    if params.get(OUR_KEY, {}).get("version") == CONFIG_VERSION:
        return args_from_config(params[OUR_KEY]["config"])
    for key in ("llama_4_scaling", "vision_encoder", "quantization"):
        if params.get(key):
            raise ModelError(
                f"a model with `{key}` is read only in Hugging Face's format. "
                "Use its config.json and model*.safetensors, which Mistral publishes beside this file"
            )
    refuse_fields(params, dict.fromkeys(params.keys() - KNOWN_KEYS) | NEUTRAL_VALUES)
    n_layers = require_count("n_layers", params["n_layers"], MAX_LAYERS)
    window = params.get("sliding_window") or params.get("_sliding_window")
    cycle = window if isinstance(window, list) else [window]
    moe = None
    experts = params.get("moe")
    if experts:
        refuse_fields(experts, dict.fromkeys(experts.keys() - {"num_experts", "num_experts_per_tok"}))
        moe = MoeArgs(experts["num_experts"], experts["num_experts_per_tok"], params["hidden_dim"])
    sizes: dict[str, Any] = {name: params[name] for name in SIZES}
    args = ModelArgs(
        family=native_family(has_experts=moe is not None, windows_differ=len(set(cycle)) > 1),
        **sizes,
        windows=tuple(cycle[layer % len(cycle)] for layer in range(n_layers)),
        rope=_rope(params),
        max_positions=params.get("max_position_embeddings") or params.get("max_seq_len"),
        tied_embeddings=bool(params.get("tied_embeddings")),
        moe=moe,
    )
    return _with_our_fields(args, dict(params[OUR_KEY])) if OUR_KEY in params else args


def _rope(params: dict[str, Any]) -> RopeArgs:
    theta = float(params.get("rope_theta") or 1e6)  # as mistral-inference will serve it
    if not params.get("yarn"):
        return RopeArgs(theta)

    return read_native_yarn(theta, params["yarn"])


def _with_our_fields(args: ModelArgs, ours: dict[str, Any]) -> ModelArgs:
    version = ours.pop("version")
    if version != OUR_VERSION:
        raise ModelError(f"`{OUR_KEY}` has version {version}, from a newer release. Upgrade lean-finetune")
    if ours.get("family", args.family) not in FAMILIES:
        raise ModelError(f"the family {ours['family']!r} is not supported")
    if "rope" in ours:
        ours["rope"] = RopeArgs(**ours["rope"])
    if "moe" in ours:
        dense_layers = tuple(ours["moe"]["dense_layers"])
        ours["moe"] = MoeArgs(**(ours["moe"] | {"dense_layers": dense_layers}))
    ours["no_rope_layers"] = tuple(ours.get("no_rope_layers", ()))
    return replace(args, **ours)


def _is_rotated(name: str) -> bool:
    return bool(re.search(r"\.(wq|wk|q_norm|k_norm)\.(weight|bias|lora_B\.weight)$", name))


def to_native_rows(name: str, tensor: Tensor, head_dim: int) -> Tensor:
    """Mistral turns neighbouring rows together; we turn row j with row j + head_dim / 2."""
    if not _is_rotated(name):
        return tensor
    return tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def from_native_rows(name: str, tensor: Tensor, head_dim: int) -> Tensor:
    if not _is_rotated(name):
        return tensor
    return tensor.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)

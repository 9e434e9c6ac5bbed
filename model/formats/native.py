"""Mistral's format: params.json and consolidated.safetensors. Our checkpoints use it for every family."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from ..args import MAX_LAYERS, ModelArgs, ModelError, MoeArgs, RopeArgs, refuse_fields, require_count
from ..families.family import ORIGINAL_LENGTH, Fields, refuse_unknown
from ..families.known import FAMILIES
from ..rope import yarn_gain
from .hf import args_from_config
from .tensors import BaseModel, Storage, usual_storage, write_stored

OUR_KEY = "lean_finetune"  # our entry in params.json, for settings that Mistral's keys cannot express
OUR_VERSION = 1
CONFIG_VERSION = 2  # OUR_KEY's version when it holds a whole config.json, as some families need
NATIVE_SCALING = 2.0  # mistral-inference merges every adapter at this scaling
SIZES = ("dim", "n_layers", "head_dim", "hidden_dim", "n_heads", "n_kv_heads", "norm_eps", "vocab_size")
KNOWN_KEYS = {*SIZES, "rope_theta", "sliding_window", "_sliding_window", "moe", "yarn", "tied_embeddings"}
KNOWN_KEYS |= {"max_position_embeddings", "max_seq_len", "max_batch_size", "model_type", OUR_KEY}
NEUTRAL_VALUES = {"activation": "silu", "model_type": "transformer", "causal": True, "use_biases": False}
CARRIED_PREFIX = "carried."  # marks tensors that we copy but never run, such as a vision tower's
ROTATED = re.compile(r"\.(wq|wk|q_norm|k_norm)\.(weight|bias|lora_B\.weight)$")


def args_from_params(params: Fields) -> ModelArgs:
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
    family = "ministral" if len(set(cycle)) > 1 else "mistral"  # params.json names no family
    moe = None
    experts = params.get("moe")
    if experts:
        refuse_unknown(experts, {"num_experts", "num_experts_per_tok"})
        moe = MoeArgs(experts["num_experts"], experts["num_experts_per_tok"], params["hidden_dim"])
    sizes: Fields = {name: params[name] for name in SIZES}
    args = ModelArgs(
        family="mixtral" if moe else family,
        **sizes,
        windows=tuple(cycle[layer % len(cycle)] for layer in range(n_layers)),
        rope=_read_rope(params),
        max_positions=params.get("max_position_embeddings") or params.get("max_seq_len"),
        tied_embeddings=bool(params.get("tied_embeddings")),
        moe=moe,
    )
    return _with_our_fields(args, dict(params[OUR_KEY])) if OUR_KEY in params else args


def _read_rope(params: Fields) -> RopeArgs:
    theta = float(params.get("rope_theta") or 1e6)  # mistral-inference's default
    yarn = params.get("yarn")
    if not yarn:
        return RopeArgs(theta)
    refuse_unknown(yarn, {"factor", ORIGINAL_LENGTH, "beta", "alpha", "apply_scale"})
    return RopeArgs(
        theta,
        "yarn",
        yarn["factor"],
        yarn[ORIGINAL_LENGTH],
        beta_fast=yarn.get("beta", 32),
        beta_slow=yarn.get("alpha", 1),
        attention_factor=yarn_gain(yarn["factor"]) if yarn.get("apply_scale", True) else 1.0,
    )


def _with_our_fields(args: ModelArgs, ours: Fields) -> ModelArgs:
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


def params_from_args(args: ModelArgs) -> Fields:
    if args.config_json:
        return {OUR_KEY: {"version": CONFIG_VERSION, "config": json.loads(args.config_json)}}
    params: Fields = {name: getattr(args, name) for name in SIZES} | {"rope_theta": args.rope.theta}
    if any(args.windows):
        params["sliding_window"] = list(args.windows) if len(set(args.windows)) > 1 else args.windows[0]
    if args.moe:
        params["moe"] = {
            "num_experts": args.moe.num_experts,
            "num_experts_per_tok": args.moe.num_experts_per_tok,
        }
    if args.rope.kind == "yarn":
        params["yarn"] = {
            "factor": args.rope.factor,
            ORIGINAL_LENGTH: args.rope.original_max_position_embeddings,
            "beta": args.rope.beta_fast,
            "alpha": args.rope.beta_slow,
            "apply_scale": args.rope.attention_factor != 1,
        }
    if args.tied_embeddings:
        params["tied_embeddings"] = True
    if args.max_positions:
        params["max_position_embeddings"] = args.max_positions
    read_back = asdict(args_from_params(params))
    unsaid = {name: value for name, value in asdict(args).items() if value != read_back[name]}
    return params | {OUR_KEY: {"version": OUR_VERSION, **unsaid}}


def native_storage(name: str, shape: torch.Size, args: ModelArgs) -> Storage:
    """Reorders q and k rows: Mistral's RoPE pairs row 2j with 2j+1; ours pairs j with j + head_dim / 2."""
    if args.own_blocks or not ROTATED.search(name):
        return usual_storage(name, shape, args)
    half = args.head_dim // 2
    return Storage(
        [name],
        shape,
        decode=lambda rows: rows.unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2),
        encode=lambda rows: rows.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2),
    )


def write_native_model(
    path: Path, base: BaseModel, read: Callable[[str], Tensor], dtype: torch.dtype
) -> None:
    # mistral-inference cannot tie a head, so a tied one is written out as well.
    shapes = {**base.shapes, "output.weight": base.shapes["tok_embeddings.weight"]}

    def read_untied(name: str) -> Tensor:
        return read(name if name in base.shapes else "tok_embeddings.weight")

    storages = {name: native_storage(name, shape, base.args) for name, shape in shapes.items()}
    carried = {CARRIED_PREFIX + name: tensor for name, tensor in base.carried.items()}
    write_stored(path, storages, read_untied, dtype, carried=carried)
    base.write_processor_files(path.parent)

"""The families whose blocks are those of model/transformer.py."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..args import ModelArgs, MoeArgs, require_count
from ..attention import Attend
from ..transformer import Attention, Block, Transformer
from .family import (
    NAME_PARTS,
    Family,
    Fields,
    Windows,
    first_window,
    layer_types,
    one_window_for_all,
    read_rope,
    windows_by_layer,
)

# --- Llama, and the many models that use its class, such as SmolLM2. No windows; biases are optional.


def _read_llama(config: Fields) -> Fields:
    return {
        "windows": one_window_for_all(config, None),
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "mlp_bias": bool(config.get("mlp_bias")),
    }


def _write_llama(args: ModelArgs) -> Fields:
    return {"attention_bias": args.out_bias, "mlp_bias": args.mlp_bias}


LLAMA = Family("LlamaForCausalLM", {}, _read_llama, _write_llama)


# --- Mistral: one sliding window for all layers, or none.

MISTRAL_DEFAULTS = {"num_key_value_heads": 8, "sliding_window": 4096}


def _read_mistral(config: Fields) -> Fields:
    return {
        "family": "ministral" if config.get("layer_types") else "mistral",  # as transformers decides
        "windows": windows_by_layer(config, config["sliding_window"], slides=lambda layer: True),
    }


def _write_mistral(args: ModelArgs) -> Fields:
    return {"sliding_window": first_window(args)}


MISTRAL = Family("MistralForCausalLM", MISTRAL_DEFAULTS, _read_mistral, _write_mistral)


# --- Ministral: Mistral, with a window on some layers only.

MINISTRAL_DEFAULTS = {"num_key_value_heads": 8, "sliding_window": 4096}


def _read_ministral(config: Fields) -> Fields:
    return {"windows": windows_by_layer(config, config["sliding_window"], slides=lambda layer: True)}


def _write_ministral(args: ModelArgs) -> Fields:
    return {"sliding_window": first_window(args), "layer_types": layer_types(args)}


# transformers goes by `model_type`. vLLM and llama.cpp go by the architecture, and know only Mistral's.
MINISTRAL = Family(
    "MistralForCausalLM",
    MINISTRAL_DEFAULTS,
    _read_ministral,
    _write_ministral,
    other_architecture="MinistralForCausalLM",
)


# --- Ministral 3's blocks: the plain ones, with queries that grow far into a sample, as in Llama 4.


@dataclass(frozen=True)
class QueryGain:
    beta: float
    span: int  # the gain steps up after each so many positions


class GainedAttention(Attention):
    def mix_heads(self, q: Tensor, k: Tensor, v: Tensor, rotation: Any, attend: Attend) -> Tensor:
        cos, sin, gain = rotation
        return super().mix_heads(q * gain, k, v, (cos, sin), attend)


class GainedBlock(Block):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__(args, layer)
        self.attention = GainedAttention(args)


class Ministral3(Transformer):
    block_class = GainedBlock

    def rotation(self, positions: Tensor, dtype: torch.dtype) -> Any:
        """The queries' gain, (tokens, 1), travels with the cosines and sines."""
        spans = positions[:, None] // self.args.details.span
        gain = 1 + self.args.details.beta * spans.float().log1p()
        return *super().rotation(positions, dtype), gain.to(dtype)


# --- Ministral 3 and Devstral 2: Mistral with YaRN, and a gain on far queries (model/families/plain.py).

MINISTRAL3_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144,
}
USUAL_ROPE: Fields = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _read_ministral3(config: Fields) -> Fields:
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or USUAL_ROPE)
    rope.pop("max_position_embeddings", None)  # a copy that transformers saves, and never reads
    beta = float(rope.pop("llama_4_scaling_beta"))
    key = "original_max_position_embeddings"
    span = require_count(key, config.get(key) or rope.get(key) or config["max_position_embeddings"])
    return {
        "windows": one_window_for_all(config, config.get("sliding_window")),
        "rope": read_rope(config | {"rope_scaling": rope, "rope_parameters": None}),
        "details": QueryGain(beta, span),
    }


MINISTRAL3 = Family("Ministral3ForCausalLM", MINISTRAL3_DEFAULTS, _read_ministral3, network=Ministral3)


# --- Mixtral: Mistral, with experts in every layer.

MIXTRAL_DEFAULTS = {
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 2,
}
MIXTRAL_NAME_PARTS = NAME_PARTS | {"feed_forward": "block_sparse_moe", "w1": "w1", "w2": "w2", "w3": "w3"}
OTHER_SPELLINGS = {"block_sparse_moe.gate": "mlp.gate"}  # the router, when saved with fused experts


def _read_mixtral(config: Fields) -> Fields:
    num_experts = config.get("num_experts") or config["num_local_experts"]
    return {
        "windows": one_window_for_all(config, config.get("sliding_window")),
        "moe": MoeArgs(num_experts, config["num_experts_per_tok"], config["intermediate_size"]),
    }


def _write_mixtral(args: ModelArgs) -> Fields:
    config: Fields = {"sliding_window": first_window(args)}
    if args.moe:
        config["num_local_experts"] = args.moe.num_experts
        config["num_experts_per_tok"] = args.moe.num_experts_per_tok
    return config


MIXTRAL = Family(
    "MixtralForCausalLM", MIXTRAL_DEFAULTS, _read_mixtral, _write_mixtral, MIXTRAL_NAME_PARTS, OTHER_SPELLINGS
)


# --- Qwen2 and 2.5: biases on queries, keys and values, and an optional window on the later layers.

QWEN2_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096}


def read_windows(config: Fields) -> Windows:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    first_sliding = config.get("max_window_layers", 28)
    return windows_by_layer(config, window, slides=lambda layer: layer >= first_sliding)


def _read_qwen2(config: Fields) -> Fields:
    return {"windows": read_windows(config), "qkv_bias": True}


def _write_qwen2(args: ModelArgs) -> Fields:
    return {
        "sliding_window": first_window(args),
        "use_sliding_window": any(args.windows),
        "layer_types": layer_types(args),
    }


QWEN2 = Family("Qwen2ForCausalLM", QWEN2_DEFAULTS, _read_qwen2, _write_qwen2)


# --- Qwen3: Qwen2's windows, and a norm on each head's query and key. Biases are optional.

QWEN3_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128}


def _read_qwen3(config: Fields) -> Fields:
    return {
        "windows": read_windows(config),
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "qk_norm": True,
    }


def _write_qwen3(args: ModelArgs) -> Fields:
    return {"attention_bias": args.out_bias} | _write_qwen2(args)


QWEN3 = Family("Qwen3ForCausalLM", QWEN3_DEFAULTS, _read_qwen3, _write_qwen3)


# --- Qwen3 with experts. Some layers may stay dense, and a window is for all layers or none.

QWEN3_MOE_DEFAULTS = {"num_key_value_heads": 4, "sliding_window": 4096, "num_experts_per_tok": 8}


def _read_qwen3_moe(config: Fields) -> Fields:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    return {
        "windows": one_window_for_all(config, window),
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "qk_norm": True,
        "moe": MoeArgs(
            num_experts=config.get("num_experts") or config["num_local_experts"],
            num_experts_per_tok=config["num_experts_per_tok"],
            hidden_dim=config["moe_intermediate_size"],
            renormalise=bool(config.get("norm_topk_prob")),
            dense_layers=_dense_layers(config),
        ),
    }


def _dense_layers(config: Fields) -> tuple[int, ...]:
    listed = config.get("mlp_only_layers") or []
    step = config.get("decoder_sparse_step", 1)
    layers = range(config["num_hidden_layers"])
    return tuple(layer for layer in layers if layer in listed or (layer + 1) % step != 0)


def _write_qwen3_moe(args: ModelArgs) -> Fields:
    config: Fields = {
        "attention_bias": args.out_bias,
        "sliding_window": first_window(args),
        "use_sliding_window": any(args.windows),
    }
    if args.moe:
        config["num_experts"] = args.moe.num_experts
        config["num_experts_per_tok"] = args.moe.num_experts_per_tok
        config["moe_intermediate_size"] = args.moe.hidden_dim
        config["norm_topk_prob"] = args.moe.renormalise
        config["mlp_only_layers"] = list(args.moe.dense_layers)
    return config


QWEN3_MOE = Family("Qwen3MoeForCausalLM", QWEN3_MOE_DEFAULTS, _read_qwen3_moe, _write_qwen3_moe)


# --- SmolLM3: Llama, but some layers have no rotary positions, and those may have a window.

SMOLLM3_DEFAULTS = {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}


def _read_smollm3(config: Fields) -> Fields:
    no_rope_layers = _no_rope_layers(config)
    sliding = no_rope_layers if config.get("use_sliding_window") else ()
    window = config.get("sliding_window")
    return {
        "windows": windows_by_layer(config, window, slides=lambda layer: layer in sliding),
        "no_rope_layers": no_rope_layers,
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "mlp_bias": bool(config.get("mlp_bias")),
    }


def _no_rope_layers(config: Fields) -> tuple[int, ...]:
    layers = range(config["num_hidden_layers"])
    uses_rope = config.get("no_rope_layers")  # despite its name, 1 means rope
    if uses_rope is not None:
        return tuple(layer for layer in layers if not uses_rope[layer])
    interval = config.get("no_rope_layer_interval", 4)
    return tuple(layer for layer in layers if (layer + 1) % interval == 0)


def _write_smollm3(args: ModelArgs) -> Fields:
    return {
        "attention_bias": args.out_bias,
        "mlp_bias": args.mlp_bias,
        "sliding_window": first_window(args),
        "use_sliding_window": any(args.windows),
        "layer_types": layer_types(args),
        "no_rope_layers": [0 if layer in args.no_rope_layers else 1 for layer in range(args.n_layers)],
    }


SMOLLM3 = Family("SmolLM3ForCausalLM", SMOLLM3_DEFAULTS, _read_smollm3, _write_smollm3)

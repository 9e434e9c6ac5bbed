"""The families whose blocks are those of model/transformer.py."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..args import ModelArgs, MoeArgs, require_count
from ..attention import Attend
from ..transformer import Attention, PlainBlock, Transformer
from . import family
from .family import ORIGINAL_LENGTH, Family, Fields, attention_biases, one_window_for_all, windows_by_layer

# --- Llama, and the many models that use its class, such as SmolLM2.


def _llama_biases(config: Fields) -> Fields:
    return attention_biases(config) | {"mlp_bias": bool(config.get("mlp_bias"))}


def _read_llama(config: Fields) -> Fields:
    return _llama_biases(config) | {"windows": one_window_for_all(config, None)}


LLAMA = Family("LlamaForCausalLM", {}, _read_llama, ("attention_bias", "mlp_bias"))

# --- Mistral has one sliding window for all layers, or none. Ministral has it on some layers only.


def _read_ministral(config: Fields) -> Fields:
    return {"windows": windows_by_layer(config, config["sliding_window"], slides=lambda layer: True)}


def _read_mistral(config: Fields) -> Fields:
    name = "ministral" if config.get("layer_types") else "mistral"  # as transformers decides
    return _read_ministral(config) | {"family": name}


MISTRAL = Family(
    "MistralForCausalLM",
    {"num_key_value_heads": 8, "sliding_window": 4096},
    _read_mistral,
    ("sliding_window",),
)
MINISTRAL = Family(
    MISTRAL.architecture,  # vLLM and llama.cpp know only this class. transformers goes by `model_type`
    MISTRAL.defaults,
    _read_ministral,
    ("sliding_window", "layer_types"),
    other_architecture="MinistralForCausalLM",
)

# --- Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with the position.

MINISTRAL3_ROPE: Fields = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL_LENGTH: 16384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True)
class QueryGain:
    beta: float
    span: int  # queries are multiplied by 1 + beta * log(1 + position // span)


class GainedAttention(Attention):
    def mix_heads(self, q: Tensor, k: Tensor, v: Tensor, rotation: Any, attend: Attend) -> Tensor:
        cos, sin, gain = rotation
        return super().mix_heads(q * gain, k, v, (cos, sin), attend)


class GainedBlock(PlainBlock):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__(args, layer)
        self.attention = GainedAttention(args)


class Ministral3(Transformer):
    block_class = GainedBlock

    def rotations(self, positions: Tensor, dtype: torch.dtype) -> Sequence[Any]:
        """Adds the queries' gain, (tokens, 1), to each layer's cos and sin, for `GainedAttention`."""
        spans = positions[:, None] // self.args.details.span
        gain = (1 + self.args.details.beta * spans.float().log1p()).to(dtype)
        return [(cos, sin, gain) for cos, sin in super().rotations(positions, dtype)]


def _read_ministral3(config: Fields) -> Fields:
    rope = dict(family.rope_settings(config) or MINISTRAL3_ROPE)
    rope.pop("max_position_embeddings", None)  # transformers copies it here, but never reads it
    beta = float(rope.pop("llama_4_scaling_beta"))
    span = config.get(ORIGINAL_LENGTH) or rope.get(ORIGINAL_LENGTH) or config["max_position_embeddings"]
    return {
        "windows": one_window_for_all(config, config.get("sliding_window")),
        "rope": family.read_rope(config | {"rope_scaling": rope, "rope_parameters": None}),
        "details": QueryGain(beta, require_count(ORIGINAL_LENGTH, span)),
    }


MINISTRAL3 = Family(
    "Ministral3ForCausalLM",
    {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144},
    _read_ministral3,
    network=Ministral3,
)

# --- Mixtral: Mistral, with experts in every layer.


def _read_mixtral(config: Fields) -> Fields:
    num_experts = config.get("num_experts") or config["num_local_experts"]
    return {
        "windows": one_window_for_all(config, config.get("sliding_window")),
        "moe": MoeArgs(num_experts, config["num_experts_per_tok"], config["intermediate_size"]),
    }


MIXTRAL = Family(
    "MixtralForCausalLM",
    {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
    _read_mixtral,
    ("sliding_window", "num_local_experts", "num_experts_per_tok"),
    name_parts=family.NAME_PARTS | {"feed_forward": "block_sparse_moe", "w1": "w1", "w2": "w2", "w3": "w3"},
)

# --- Qwen2 and 2.5 have biases, and may have a window on the later layers. Qwen3 norms queries and keys.

QWEN_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096}
WINDOW_KEYS = ("sliding_window", "use_sliding_window", "layer_types")


def _read_qwen2(config: Fields) -> Fields:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    first_sliding = config.get("max_window_layers", 28)
    windows = windows_by_layer(config, window, slides=lambda layer: layer >= first_sliding)
    return {"windows": windows, "qkv_bias": True}


def _read_qwen3(config: Fields) -> Fields:
    return _read_qwen2(config) | attention_biases(config) | {"qk_norm": True}


def _read_qwen3_moe(config: Fields) -> Fields:
    """Some layers may stay dense, and a window is for all layers or none."""
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    dense = config.get("mlp_only_layers") or []
    step = config.get("decoder_sparse_step", 1)
    layers = range(config["num_hidden_layers"])
    moe = MoeArgs(
        num_experts=config.get("num_experts") or config["num_local_experts"],
        num_experts_per_tok=config["num_experts_per_tok"],
        hidden_dim=config["moe_intermediate_size"],
        renormalise=bool(config.get("norm_topk_prob")),
        dense_layers=tuple(layer for layer in layers if layer in dense or (layer + 1) % step != 0),
    )
    return attention_biases(config) | {
        "windows": one_window_for_all(config, window),
        "qk_norm": True,
        "moe": moe,
    }


QWEN2 = Family("Qwen2ForCausalLM", QWEN_DEFAULTS, _read_qwen2, WINDOW_KEYS)
QWEN3 = Family(
    "Qwen3ForCausalLM", QWEN_DEFAULTS | {"head_dim": 128}, _read_qwen3, ("attention_bias", *WINDOW_KEYS)
)
QWEN3_MOE = Family(
    "Qwen3MoeForCausalLM",
    QWEN_DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
    _read_qwen3_moe,
    ("attention_bias", "sliding_window", "use_sliding_window")
    + ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob", "mlp_only_layers"),
)

# --- SmolLM3: Llama, but some layers have no rotary positions, and those may have a window.


def _read_smollm3(config: Fields) -> Fields:
    layers = range(config["num_hidden_layers"])
    uses_rope = config.get("no_rope_layers")  # despite the key's name, 1 means that a layer has RoPE
    if uses_rope is None:
        uses_rope = [(layer + 1) % config.get("no_rope_layer_interval", 4) != 0 for layer in layers]
    no_rope_layers = tuple(layer for layer in layers if not uses_rope[layer])
    sliding = no_rope_layers if config.get("use_sliding_window") else ()
    windows = windows_by_layer(config, config.get("sliding_window"), slides=lambda layer: layer in sliding)
    return _llama_biases(config) | {"windows": windows, "no_rope_layers": no_rope_layers}


SMOLLM3 = Family(
    "SmolLM3ForCausalLM",
    {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
    _read_smollm3,
    (*LLAMA.written_keys, *WINDOW_KEYS, "no_rope_layers"),
)

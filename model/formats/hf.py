"""Reads Hugging Face's format."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..args import MAX_LAYERS, ModelArgs, ModelError, refuse_fields, require_count
from ..families.family import read_rope
from ..families.known import FAMILIES
from .tensors import is_fused_stack

# --- A language model that is published inside a model for images or sound, with its config as `text_config`.
#
# The text part is trained. The reader hands on the other tensors, for exports to carry through.

TEXT_PREFIX = "model.language_model."  # in transformers' memory, and so in adapters and in `hf_name`
OLDER_PREFIXES = {"language_model.model.": TEXT_PREFIX, "language_model.lm_head.": "lm_head."}
PEFT_PREFIX = "base_model.model."


class Wrapper(NamedTuple):
    architecture: str  # the class in transformers
    families: tuple[str, ...]  # that it can hold. The first is assumed where `text_config` names none
    older_prefixes: bool = False  # whether its published files have OLDER_PREFIXES
    not_applied: tuple[str, ...] = ()  # keys of `text_config` that this class, unlike the family's, ignores


# By Hugging Face's `model_type`.
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", ("gemma3_text",), True, ("final_logit_softcapping",)),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", ("gemma4_text",)),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", ("gemma4_unified_text",)),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", ("mistral", "ministral3"), True),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",)),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",)),
}


def text_config_of(config: dict[str, Any]) -> dict[str, Any]:
    """The config that the text part would have alone."""
    name = config.get("model_type")
    if name not in WRAPPERS:
        known = ", ".join(WRAPPERS)
        raise ModelError(
            f"`model_type: {name!r:.80}` is not supported. With a `text_config`, these are: {known}"
        )
    wrapper = WRAPPERS[name]
    for architecture in config.get("architectures") or []:
        if architecture != wrapper.architecture:
            raise ModelError(
                f"`architectures` names {architecture!s:.80}; only {wrapper.architecture} is known"
            )

    text = {"model_type": wrapper.families[0]} | config["text_config"] | {"architectures": None}
    if text["model_type"] not in wrapper.families:
        raise ModelError(f"`model_type: {text['model_type']!r:.80}` is not supported inside {name}")
    refuse_fields(text, dict.fromkeys(wrapper.not_applied))

    # transformers ties by the outer key, but not if a head is stored, as it is when the inner key says no.
    # The reader checks the outcome against the tensors.
    stated = [part["tie_word_embeddings"] for part in (config, text) if "tie_word_embeddings" in part]
    if stated:
        text["tie_word_embeddings"] = all(stated)
    return text


def loaded_name(key: str) -> str:
    """What transformers calls a tensor of the text part, once it has loaded a file that calls it `key`."""
    for older, usual in OLDER_PREFIXES.items():
        if key.startswith(older):
            return usual + key.removeprefix(older)
    return key


def published_name(key: str, wrapper: str) -> str:
    """The reverse of `loaded_name`."""
    if WRAPPERS[wrapper].older_prefixes:
        for older, usual in OLDER_PREFIXES.items():
            if key.startswith(usual):
                return older + key.removeprefix(usual)
    return key


def text_modules(last_parts: Iterable[str]) -> str:
    """A pattern for PEFT's `target_modules`. Bare names would match in the other towers too."""
    return rf"{re.escape(TEXT_PREFIX)}layers\..*\.({'|'.join(last_parts)})"


def text_adapter(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """A PEFT file's tensors, named as they are on the wrapper's class in today's transformers.

    Others train on an older class, or on the text part's own. Their bare `target_modules` also put
    adapters in the other towers, which text leaves at zero. Those are dropped.
    """
    tensors = {}
    for key, tensor in stored.items():
        if not key.startswith(PEFT_PREFIX):  # in Mistral's format
            return stored
        name = loaded_name(key.removeprefix(PEFT_PREFIX))
        if name.startswith(("model.layers.", "model.embed_tokens.")):
            name = TEXT_PREFIX + name.removeprefix("model.")
        lora_b = stored.get(key.replace(".lora_A.", ".lora_B.")) if ".lora_" in key else None
        is_in_a_tower = not name.startswith((TEXT_PREFIX, "lm_head."))
        if is_in_a_tower and lora_b is not None and not lora_b.any():
            continue
        tensors[PEFT_PREFIX + name] = tensor
    return tensors


# --- Reads Hugging Face's config.json: here what all families share, and in model/families/ the rest.

NEUTRAL_VALUES = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "attention_dropout": 0,
    "router_jitter_noise": 0,
    "output_router_logits": False,  # asks for the load-balancing loss
    "llama_4_scaling_beta": None,
    "per_layer_config": {},
}
QUANTISATION_KEYS = ("quantization", "quantization_config", "compression_config")  # the reader checks these
ABOUT_THE_FILES = (
    "transformers_version",
    "_name_or_path",
    "auto_map",
    "dtype",
    "torch_dtype",
    *QUANTISATION_KEYS,
)


def args_from_config(config: dict[str, Any]) -> ModelArgs:
    if config.get("text_config") and config.get("model_type") not in FAMILIES:
        return _args_from_wrapper(config)
    name = config.get("model_type")
    if name not in FAMILIES:
        raise ModelError(f"`model_type: {name!r}` is not supported. These are: {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    for architecture in config.get("architectures") or []:
        if architecture not in (family.architecture, family.other_architecture):
            raise ModelError(f"`architectures` names {architecture}; only {family.architecture} is known")

    handed_on = _about_the_model(config)
    config = {"rope_theta": 1e4, "rms_norm_eps": 1e-6} | family.defaults | config
    refuse_fields(config, {key: value for key, value in NEUTRAL_VALUES.items() if key not in family.own_keys})
    n_layers = require_count("num_hidden_layers", config["num_hidden_layers"], MAX_LAYERS)
    n_heads = require_count("num_attention_heads", config["num_attention_heads"])
    shared = {
        "family": name,
        "dim": config["hidden_size"],
        "n_layers": n_layers,
        "n_heads": n_heads,
        "n_kv_heads": config.get("num_key_value_heads") or n_heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // n_heads,
        "hidden_dim": config.get("intermediate_size"),
        "vocab_size": config["vocab_size"],
        "norm_eps": float(config["rms_norm_eps"]),
        "max_positions": config.get("max_position_embeddings"),
        "tied_embeddings": bool(config.get("tie_word_embeddings")),
        "config_json": "" if family.write else json.dumps(handed_on, sort_keys=True),
    }
    own = family.read(config)
    if "rope" not in own:
        shared["rope"] = read_rope(config)
    return ModelArgs(**(shared | own))


def _args_from_wrapper(config: dict[str, Any]) -> ModelArgs:

    args = args_from_config(text_config_of(config))
    tied = {"tie_word_embeddings": args.tied_embeddings}  # said twice, so that no tool has to guess
    handed_on = _about_the_model(config) | tied
    handed_on["text_config"] = _about_the_model(config["text_config"]) | tied
    return replace(args, wrapper=config["model_type"], config_json=json.dumps(handed_on, sort_keys=True))


def _about_the_model(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in ABOUT_THE_FILES}


# --- How Hugging Face's files hold the stacks of model/moe.py. Ours are (experts, out, in).


def _is_transposed(name: str, args: ModelArgs) -> bool:
    return is_fused_stack(name) and FAMILIES[args.family].transposes_experts


def hf_shape(name: str, shape: torch.Size, args: ModelArgs) -> torch.Size:
    return torch.Size([shape[0], shape[2], shape[1]]) if _is_transposed(name, args) else shape


def swap_layout(name: str, tensor: Tensor, args: ModelArgs) -> Tensor:
    """From Hugging Face's layout to ours, or back."""
    return tensor.mT if _is_transposed(name, args) else tensor


def keys_by_expert(key: str, count: int) -> list[str]:
    """transformers also saves each expert apart. In this order, their rows join into the stack's."""
    experts, _, stack = key.rpartition(".")
    parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    return [f"{experts}.{expert}.{part}.weight" for expert in range(count) for part in parts]


def shape_of_each(keys: list[str], name: str, shape: torch.Size, args: ModelArgs) -> list[int]:
    """Of the tensors under `keys`: one whole stack, or its experts' matrices."""
    if len(keys) == 1:
        return list(hf_shape(name, shape, args))
    experts, rows, columns = shape
    return [experts * rows // len(keys), columns]


def join_experts(tensors: list[Tensor], name: str, shape: torch.Size, args: ModelArgs) -> Tensor:
    return swap_layout(name, tensors[0], args) if len(tensors) == 1 else torch.cat(tensors).view(shape)


# --- What is refused before transformers is imported, since installing it would not help.

OTHER_TASKS = ("ForMaskedLM", "ForPreTraining", "Classification", "ForQuestionAnswering")


def not_causal(name: str) -> ModelError:
    return ModelError(
        f"{name!s:.80} is not a causal language model. Only models that predict the next token can be tuned"
    )


def refuse_hopeless(fields: dict[str, Any]) -> None:
    architectures = fields.get("architectures") or []
    if not isinstance(architectures, list) or not all(isinstance(name, str) for name in architectures):
        raise ModelError("`architectures` must be a list of names")
    for name in architectures:
        if name.endswith(OTHER_TASKS):
            raise not_causal(name)
    if fields.get("is_encoder_decoder"):
        raise not_causal(f"The encoder-decoder {fields.get('model_type')}")

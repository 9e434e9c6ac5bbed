"""Hugging Face's format: config.json, and weights in one file or in shards.

A language model may lie inside a model for images or sound (a wrapper), with its config as `text_config`.
Only that part is trained. The other tensors are carried through to exports.
"""

import json
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from ..args import MAX_LAYERS, ModelArgs, ModelError, refuse_fields, require_count
from ..families.family import Fields, optional_config, read_rope, write_rope
from ..families.known import FAMILIES, TEXT_PREFIX, WRAPPERS
from .tensors import (
    BaseModel,
    Storage,
    hf_name,
    is_fused_stack,
    usual_storage,
    write_json,
    write_stored,
)

NEUTRAL_VALUES = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "attention_dropout": 0,
    "router_jitter_noise": 0,
    "output_router_logits": False,  # true would add the load-balancing loss
    "llama_4_scaling_beta": None,
    "per_layer_config": {},
}
QUANTISATION_KEYS = ("quantization", "quantization_config", "compression_config")  # reader.py checks these
ABOUT_THE_FILES = {"transformers_version", "_name_or_path", "auto_map", "dtype", "torch_dtype"}
ABOUT_THE_FILES |= set(QUANTISATION_KEYS)
OTHER_TASKS = ("ForMaskedLM", "ForPreTraining", "Classification", "ForQuestionAnswering")
OLDER_PREFIXES = {"language_model.model.": TEXT_PREFIX, "language_model.lm_head.": "lm_head."}

# --- config.json. Here is what all families share, and model/families/ has the rest.


def args_from_config(config: Fields) -> ModelArgs:
    name = config.get("model_type")
    if name in WRAPPERS and config.get("text_config"):
        return _args_from_wrapper(config)
    if name not in FAMILIES:
        known = ", ".join(WRAPPERS if config.get("text_config") else FAMILIES)
        raise ModelError(f"`model_type: {name!r:.80}` is not supported. These are: {known}")
    family = FAMILIES[name]
    _require_architecture(config, family.architecture, family.other_architecture)

    config_json = "" if family.written_keys else json.dumps(_about_the_model(config), sort_keys=True)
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
        "config_json": config_json,
    }
    own = family.read(config)
    if "rope" not in own:
        shared["rope"] = read_rope(config)
    return ModelArgs(**(shared | own))


def _args_from_wrapper(config: Fields) -> ModelArgs:
    name = config["model_type"]
    wrapper = WRAPPERS[name]
    _require_architecture(config, wrapper.architecture)
    text = {"model_type": wrapper.families[0]} | config["text_config"] | {"architectures": None}
    if text["model_type"] not in wrapper.families:
        raise ModelError(f"`model_type: {text['model_type']!r:.80}` is not supported inside {name}")

    # transformers ties embeddings by the outer config, unless the files hold a head, which they do when
    # `text_config` says untied. So the embeddings count as tied only if neither config says otherwise.
    # The reader checks the outcome against the tensors.
    stated = [part["tie_word_embeddings"] for part in (config, text) if "tie_word_embeddings" in part]
    if stated:
        text["tie_word_embeddings"] = all(stated)
    args = args_from_config(text)

    tied = {"tie_word_embeddings": args.tied_embeddings}  # in both places, so that no tool has to guess
    whole = _about_the_model(config) | tied | {"text_config": _about_the_model(config["text_config"]) | tied}
    return replace(args, wrapper=name, config_json=json.dumps(whole, sort_keys=True))


def _require_architecture(config: Fields, *known: str) -> None:
    for name in config.get("architectures") or []:
        if name not in known:
            raise ModelError(f"`architectures` names {name!s:.80}; only {known[0]} is known")


def _about_the_model(config: Fields) -> Fields:
    return {key: value for key, value in config.items() if key not in ABOUT_THE_FILES}


def not_causal(name: str) -> ModelError:
    return ModelError(
        f"{name!s:.80} is not a causal language model. Only models that predict the next token can be tuned"
    )


def refuse_hopeless(fields: Fields) -> None:
    """Refuses a model that is not a causal language model, which installing transformers would not fix."""
    architectures = fields.get("architectures") or []
    if not isinstance(architectures, list) or not all(isinstance(name, str) for name in architectures):
        raise ModelError("`architectures` must be a list of names")
    for name in architectures:
        if name.endswith(OTHER_TASKS):
            raise not_causal(name)
    if fields.get("is_encoder_decoder"):
        raise not_causal(f"The encoder-decoder {fields.get('model_type')}")


def config_from_args(args: ModelArgs) -> Fields:
    """The config.json for `args`, with transformers 4's key names, which version 5 and servers read too."""
    family = FAMILIES[args.family]
    if args.config_json:
        return json.loads(args.config_json)
    config: Fields = {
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
        "rope_scaling": write_rope(args.rope),
    }
    if args.max_positions:
        config["max_position_embeddings"] = args.max_positions
    optional = optional_config(args)
    config |= {key: optional[key] for key in family.written_keys}

    read_back = asdict(args_from_config(config))
    for name, value in asdict(args).items():
        if value != read_back[name]:
            raise ModelError(f"a {args.family} config.json cannot hold this model's `{name}`")
    return config


# --- The weights.


def hf_storage(name: str, shape: torch.Size, args: ModelArgs, stored: Container[str]) -> Storage:
    """How tensor `name` is stored: the first layout whose keys are in `stored`, or else the usual one."""
    forms = list(_storages(name, shape, args))
    return next((form for form in forms if form.keys[0] in stored), forms[0])


def _storages(name: str, shape: torch.Size, args: ModelArgs) -> Iterator[Storage]:
    """The layouts in which `name` may be stored, the usual one first. Experts may be separate or stacked."""
    usual = usual_storage(name, shape, args, lambda key: hf_name(key, args))
    if is_fused_stack(name) and FAMILIES[args.family].transposes_experts:
        yield Storage(usual.keys, (shape[0], shape[2], shape[1]), lambda x: x.mT, lambda x: x.mT)
    else:
        yield usual

    key = usual.keys[0].replace(".block_sparse_moe.", ".mlp.")  # Mixtral with stacked experts says `mlp`
    if ".experts." not in name:
        yield usual._replace(keys=[key])
    elif is_fused_stack(name):
        count, rows, columns = shape
        experts, _, stack = key.rpartition(".")
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        keys = [f"{experts}.{expert}.{part}.weight" for expert in range(count) for part in parts]
        yield usual._replace(keys=keys, shape=(rows // len(parts), columns))
    elif not args.own_blocks:
        count, rows, columns = shape
        experts = key.partition(".experts.")[0] + ".experts"
        if ".w2." in name:
            yield Storage([f"{experts}.down_proj"], shape)
        else:
            half = 0 if ".w1." in name else 1
            yield Storage(
                [f"{experts}.gate_up_proj"], (count, 2 * rows, columns), lambda x: x.chunk(2, 1)[half]
            )


def loaded_name(key: str) -> str:
    """The name that transformers gives a multimodal model's stored `key`: older prefixes are updated."""
    for older, usual in OLDER_PREFIXES.items():
        if key.startswith(older):
            return usual + key.removeprefix(older)
    return key


def _published_name(key: str, args: ModelArgs) -> str:
    """The reverse of `loaded_name`."""
    if args.wrapper and WRAPPERS[args.wrapper].older_prefixes:
        for older, usual in OLDER_PREFIXES.items():
            if key.startswith(usual):
                return older + key.removeprefix(usual)
    return key


def write_hf_model(
    folder: Path, base: BaseModel, read: Callable[[str], Tensor], dtype: torch.dtype, shard_bytes: float
) -> None:
    def published(name: str) -> Storage:
        usual = next(_storages(name, base.shapes[name], base.args))
        return usual._replace(keys=[_published_name(key, base.args) for key in usual.keys])

    sizes = {name: shape.numel() * dtype.itemsize for name, shape in base.shapes.items()}
    sizes |= {key: tensor.nbytes for key, tensor in base.carried.items()}
    shards = _shards(sizes, shard_bytes)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        storages = {name: published(name) for name in names if name in base.shapes}
        carried = {_published_name(key, base.args): base.carried[key] for key in names if key in base.carried}
        write_stored(folder / file, storages, read, dtype, carried=carried)
        keys = [key for storage in storages.values() for key in storage.keys]
        weight_map |= dict.fromkeys([*keys, *carried], file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)
    base.write_processor_files(folder)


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

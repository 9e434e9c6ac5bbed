"""Which class of transformers runs a config.json. Only transformers' own classes are ever used."""

import json
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from model.args import FALLBACK, MAX_LAYERS, ModelArgs, ModelError, refuse_fields, require_count
from model.fallback.refusals import not_causal
from model.formats.hf import ABOUT_THE_FILES

# These can name code on the Hub, which transformers would fetch and run.
NAMES_CODE = ("auto_map", "attn_implementation", "experts_implementation")


def describe(fields: dict[str, Any]) -> ModelArgs:
    handed_on = {key: value for key, value in _without_code(fields).items() if key not in ABOUT_THE_FILES}
    config_json = json.dumps(handed_on, sort_keys=True)
    _require_built_in(fields)
    require_count("num_hidden_layers", fields.get("num_hidden_layers") or 1, MAX_LAYERS)
    try:
        config = config_of(config_json)
        text = config.get_text_config(decoder=True)
    except Exception as error:  # each config class has checks of its own
        raise ModelError(f"transformers refuses it: {' '.join(str(error).split()):.300}") from error
    _require_causal(config)
    refuse_fields(vars(text), {"output_router_logits": False})  # asks for the load-balancing loss

    n_layers = require_count("num_hidden_layers", getattr(text, "num_hidden_layers", 1), MAX_LAYERS)
    return ModelArgs(
        family=FALLBACK,
        # Only our own network, its memory plan and its count of FLOPs read these sizes.
        dim=1,
        n_heads=1,
        n_kv_heads=1,
        head_dim=2,
        hidden_dim=1,
        norm_eps=0,
        n_layers=n_layers,
        windows=(None,) * n_layers,
        vocab_size=getattr(text, "vocab_size", 0),
        max_positions=_max_positions(text),
        config_json=config_json,
        own_blocks=True,
        # Gemma 2 and 3 overflow, and nothing in a config says which other models do.
        fits_float16=False,
    )


def _without_code(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    kept = (key for key in fields if not any(part in key for part in NAMES_CODE))
    return {key: _without_code(fields[key]) for key in kept}


def _require_built_in(fields: dict[str, Any]) -> None:
    name = fields.get("model_type")
    is_known = isinstance(name, str) and name in transformers.CONFIG_MAPPING
    has_classes = all(hasattr(transformers, kind) for kind in fields.get("architectures") or [])
    if fields.get("auto_map") and not (is_known and has_classes):
        raise ModelError(
            f"`model_type: {name!r:.80}` needs the code in the model's repository, which is never run. "
            "Use a release of the model that transformers has built in"
        )
    if not is_known:
        raise ModelError(
            f"`model_type: {name!r:.80}` is unknown here and to transformers {transformers.__version__}. "
            "If the model is newer, upgrade transformers"
        )


def _require_causal(config: Any) -> None:
    name = config.model_type
    kind = class_name(config)
    is_encoder = name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not kind or config.is_encoder_decoder or (is_encoder and not getattr(config, "is_decoder", False)):
        raise not_causal(name)
    for architecture in config.architectures or []:
        if architecture != kind and hasattr(transformers, architecture):
            raise not_causal(architecture)


def _max_positions(text: Any) -> int | None:
    count = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return count if isinstance(count, int) and count > 0 else None


def config_of(config_json: str) -> Any:
    def special_float(fields: dict[str, Any]) -> Any:  # how transformers writes infinity
        return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields

    fields = json.loads(config_json, object_hook=special_float)
    name = fields["model_type"]
    if name == "mistral" and "layer_types" in fields:  # transformers' own loader reads it so
        name = fields["model_type"] = "ministral"
        fields["architectures"] = None
    return transformers.CONFIG_MAPPING[name].from_dict(fields)


def class_name(config: Any) -> str:
    """A model that also takes images is run whole, so that exports and adapters fit the published class."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type, "")
    with_images = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type, "")
    return with_images if with_images in (config.architectures or []) else causal or with_images


def position_limit(args: ModelArgs) -> int | None:
    """Rotary positions go on past the length that a model was made for. A table of them ends there."""
    text = config_of(args.config_json).get_text_config(decoder=True)
    return None if getattr(text, "rope_parameters", None) else args.max_positions

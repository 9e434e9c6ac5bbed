"""A language model that is published inside a model for images or sound, with its config as `text_config`.

The text part is trained. The reader hands on the other tensors, for exports to carry through.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from model.args import ModelError, refuse_fields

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

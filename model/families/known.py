"""The families that can be run.

To add one, describe it as a `Family` and name it here and in tests/tiny_models.py. If the blocks of
model/transformer.py compute it, it goes in plain.py. If not, it gets a file with its blocks, like phi3.py.
"""

from typing import NamedTuple

from ..args import ModelArgs
from ..transformer import Transformer
from . import gemma3, gemma4, gpt_oss, phi3, plain, qwen3_5

TEXT_PREFIX = "model.language_model."  # starts the names of most wrappers' text tensors in transformers

# By Hugging Face's `model_type`.
FAMILIES = {
    "llama": plain.LLAMA,
    "mistral": plain.MISTRAL,
    "ministral": plain.MINISTRAL,
    "ministral3": plain.MINISTRAL3,
    "mixtral": plain.MIXTRAL,
    "phi3": phi3.PHI3,
    "qwen2": plain.QWEN2,
    "qwen3": plain.QWEN3,
    "qwen3_moe": plain.QWEN3_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "smollm3": plain.SMOLLM3,
    "gpt_oss": gpt_oss.GPT_OSS,
    "gemma3_text": gemma3.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
}


class Wrapper(NamedTuple):
    """A model for images or sound that holds a language model, whose config is its `text_config`."""

    architecture: str  # the class in transformers
    families: tuple[str, ...]  # its language model's possible `model_type`s. The first is the default
    older_prefixes: bool = False  # whether its published tensors' names begin with `language_model.`
    text_prefix: str = TEXT_PREFIX


# By Hugging Face's `model_type`.
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", ("gemma3_text",), older_prefixes=True),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", ("gemma4_text",)),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", ("gemma4_unified_text",)),
    "idefics3": Wrapper("Idefics3ForConditionalGeneration", ("llama",), text_prefix="model.text_model."),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", ("mistral", "ministral3"), older_prefixes=True),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",)),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",)),
}


def text_prefix(args: ModelArgs) -> str:
    """What the names of the language model's tensors start with in transformers, other than the head's."""
    return WRAPPERS[args.wrapper].text_prefix if args.wrapper else "model."


def new_network(args: ModelArgs) -> Transformer:
    return FAMILIES[args.family].network(args)

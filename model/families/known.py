"""The families that can be run. Each is the file of its name, imported when a model needs it."""

from importlib import import_module

from model.args import ModelArgs
from model.families.family import Family
from model.transformer import Transformer

# By Hugging Face's `model_type`.
FAMILIES = (
    "llama",
    "mistral",
    "ministral",
    "ministral3",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "smollm3",
    "gpt_oss",
    "gemma3_text",
    "gemma4_text",
    "gemma4_unified_text",
)


def family_named(name: str) -> Family:
    """`name` must be one of FAMILIES."""
    return import_module(f"{__package__}.{name}").FAMILY


def new_network(args: ModelArgs) -> Transformer:
    return family_named(args.family).network(args)


def native_family(has_experts: bool, windows_differ: bool) -> str:
    """Mistral's params.json names no family."""
    if has_experts:
        return "mixtral"
    return "ministral" if windows_differ else "mistral"

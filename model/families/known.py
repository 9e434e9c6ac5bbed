"""The families that can be run."""

from ..args import ModelArgs
from ..transformer import Transformer
from . import gemma3, gemma4, gpt_oss, phi3, plain, qwen3_5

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


def new_network(args: ModelArgs) -> Transformer:
    return FAMILIES[args.family].network(args)


def native_family(has_experts: bool, windows_differ: bool) -> str:
    """Mistral's params.json names no family."""
    if has_experts:
        return "mixtral"
    return "ministral" if windows_differ else "mistral"

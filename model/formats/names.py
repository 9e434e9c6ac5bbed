"""What each format calls our tensors. Our own names are Mistral's."""

import torch

from model.args import ModelArgs
from model.families.known import family_named

FUSED_STACKS = (".experts.gate_up_proj", ".experts.down_proj")  # the modules of model/blocks/experts.py
PEFT_STACKS = (".experts", ".experts.base_layer")  # what PEFT calls their adapters: see peft_experts.py


def has_fused_stacks(args: ModelArgs) -> bool:
    return args.own_blocks and args.moe is not None


def is_fused_stack(name: str) -> bool:
    return name.removesuffix(".weight").endswith(FUSED_STACKS)


def stored_names(name: str, args: ModelArgs) -> list[str]:
    """Every format stores the plain blocks' stack of experts as one tensor for each expert."""
    if args.own_blocks or args.moe is None or ".experts." not in name:
        return [name]
    return [name.replace(".experts.", f".experts.{expert}.") for expert in range(args.moe.num_experts)]


def stored_shape(shape: torch.Size, args: ModelArgs) -> torch.Size:
    """Of each of `stored_names`."""
    return shape if args.own_blocks else shape[-2:]


def hf_name(name: str, args: ModelArgs) -> str:
    """Only the name differs: our rows are in Hugging Face's order."""
    if args.is_fallback:
        return name.removeprefix("model.")
    if is_fused_stack(name):  # there a bare parameter, not a module
        name = name.removesuffix(".weight")
    parts = family_named(args.family).name_parts
    renamed = ".".join(parts.get(part, part) for part in name.split("."))
    return renamed if renamed.startswith("lm_head") else text_prefix(args) + renamed


def text_prefix(args: ModelArgs) -> str:
    return "model.language_model." if args.wrapper else "model."


def peft_name(name: str, model: ModelArgs) -> str:
    name = hf_name(name, model).replace("trained_rows", "token_adapter.trainable_tokens_delta")
    return f"base_model.model.{name}"

"""Applies `base_dtype` to the frozen linear layers of a model's blocks."""

import logging
import sys
from collections.abc import Iterable

import torch
from torch import nn

from finetune.build.adapters import projections_of
from finetune.errors import SettingError, import_extra
from model.args import ModelArgs
from model.families.known import new_network
from model.lora import is_projection
from model.quantised import QuantisedLinear
from model.storage import NF4_BLOCK, stored_as

QUANTISED = ("float8", "nf4")


def check_base_dtype(kind: str, model: ModelArgs) -> None:
    if kind != "nf4":
        return
    with torch.device("meta"):
        projections = projections_of(new_network(model))
    widths = [module.get_parameter("weight").size(-1) for module in projections.values()]
    odd = [width for width in widths if width % NF4_BLOCK]
    if odd:
        raise SettingError(
            "base_dtype",
            f"nf4 needs widths divisible by {NF4_BLOCK}, and this model has {odd[0]}. Use float8",
        )


def import_bitsandbytes(purpose: str) -> None:
    """On a CPU with bf16, its import asks the Hub for a kernel that is never called here, and on a refusal
    advises `trust_remote_code`. So the `kernels` package, which does the asking, is hidden meanwhile.
    """
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    level = logger.level
    kernels = sys.modules.get("kernels")
    logger.setLevel(logging.ERROR)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_extra("bitsandbytes", "nf4", purpose)
    finally:
        logger.setLevel(level)
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def quantise_frozen(blocks: Iterable[nn.Module], kind: str, device: torch.device) -> None:
    if kind == "nf4":
        import_bitsandbytes("`base_dtype: nf4`")
    for block in blocks:
        for name, layer in list(block.named_modules()):
            if is_projection(name, layer) and not layer.get_parameter("weight").requires_grad:
                quantised = QuantisedLinear(layer, stored_as(name, kind), device)
                if kind != "float8":  # nf4 keeps keys and values in FP8, but multiplies them widened
                    quantised.multiplies_in_float8 = False
                block.set_submodule(name, quantised)

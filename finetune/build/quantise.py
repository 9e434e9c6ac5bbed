"""Applies `base_dtype` to the frozen linear layers of a model's blocks."""

from collections.abc import Iterable

import torch
from torch import nn

from finetune.errors import SettingError, import_extra
from model.args import ModelArgs
from model.moe import GroupedLinear, MoeLayer
from model.quantised import QuantisedLinear
from model.storage import NF4_BLOCK, stored_as


def check_base_dtype(kind: str, model: ModelArgs) -> None:
    if kind != "nf4":
        return
    widths = [model.dim, model.n_heads * model.head_dim, model.hidden_dim]
    if model.moe:
        widths.append(model.moe.hidden_dim)
    odd = [width for width in widths if width % NF4_BLOCK]
    if odd:
        raise SettingError(
            "base_dtype",
            f"nf4 needs widths divisible by {NF4_BLOCK}, and this model has {odd[0]}. Use float8",
        )


def quantise_frozen(blocks: Iterable[nn.Module], kind: str, device: torch.device) -> None:
    """Routers are left alone: they are tiny, and a rounding there sends a token to another expert."""
    if kind == "nf4":
        import_extra("bitsandbytes", "nf4", "`base_dtype: nf4`")
    for block in blocks:
        for name, layer in list(block.named_modules()):
            parent = block.get_submodule(name.rpartition(".")[0])
            is_frozen = isinstance(layer, nn.Linear | GroupedLinear) and not layer.weight.requires_grad
            if is_frozen and not isinstance(parent, MoeLayer):
                quantised = QuantisedLinear(layer, stored_as(name, kind), device)
                if kind != "float8":  # nf4 keeps keys and values in FP8, but multiplies them widened
                    quantised.multiplies_in_float8 = False
                block.set_submodule(name, quantised)

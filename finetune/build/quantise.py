"""Applies `base_dtype` to the frozen linear layers of a model's blocks."""

from collections.abc import Iterable

import torch
from torch import nn

from finetune.errors import SettingError, import_extra
from model.args import ModelArgs
from model.moe import GroupedLinear, MoeLayer
from model.quantised import NF4_BLOCK, QuantisedLinear


def check_base_dtype(kind: str, model: ModelArgs) -> None:
    if kind != "nf4":
        return
    widths = [model.dim, model.n_heads * model.head_dim, model.hidden_dim, model.moe and model.moe.hidden_dim]
    if odd := [width for width in widths if width and width % NF4_BLOCK]:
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
                quantised.multiplies_in_float8 &= kind == "float8"
                block.set_submodule(name, quantised)


def stored_as(name: str, kind: str) -> str:
    """Keys and values are a small share of the weights, and in 4 bits cause a quarter of the error."""
    return "float8" if kind == "nf4" and {"wk", "wv"} & set(name.split(".")) else kind

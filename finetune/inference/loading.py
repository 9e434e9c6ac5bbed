"""A saved model's weights onto the device, one at a time, and quantised on the way if that is asked for."""

from typing import get_args, get_type_hints

import torch

from finetune.args import TrainArgs, require
from finetune.build.adapters import projections_of
from finetune.build.hub import as_user_errors
from finetune.build.quantise import import_bitsandbytes, quantise_frozen
from finetune.inference.saved import Weights
from finetune.ranks.distributed import get_device
from finetune.shards import fill
from finetune.wrapped_model import load_stored
from model.families.known import new_network
from model.formats.peft import Adapter, read_adapter
from model.lora import LoRALinear
from model.transformer import Transformer

BASE_DTYPES = [kind for kind in get_args(get_type_hints(TrainArgs)["base_dtype"]) if kind]


def require_base_dtype(kind: str) -> None:
    choices = ", ".join(BASE_DTYPES)
    require(not kind or kind in BASE_DTYPES, "--base_dtype", f"must be one of {choices}, not {kind!r:.80}")
    if kind == "nf4":
        import_bitsandbytes("`--base_dtype nf4`")


def adapter_to_keep_apart(weights: Weights, dtype: torch.dtype, base_dtype: str = "") -> Adapter | None:
    """Merged into weights of fewer than 32 bits, most of a small update would round away."""
    if not weights.adapter or (dtype == torch.float32 and not base_dtype):
        return None
    with as_user_errors():
        return read_adapter(weights.adapter, weights.stored)


def load_part(weights: Weights, modules: list[str], dtype: torch.dtype, base_dtype: str) -> Transformer:
    """Loads the modules with these names. The rest stay on the meta device."""
    device = get_device()
    adapter = adapter_to_keep_apart(weights, dtype, base_dtype)
    with torch.device("meta"):
        model = new_network(weights.stored.args).requires_grad_(False)
        if adapter:
            _wrap_adapted_projections(model, adapter)
    model.to(dtype)
    if base_dtype:
        quantise_frozen(model.layers, base_dtype, device)
    model.requires_grad_(False).eval()

    for part in modules:
        module = model.get_submodule(part).to_empty(device=device)
        for name, param in module.named_parameters(prefix=part):
            if adapter and ".lora_" in name:
                fill(param, adapter.weights.read(name))
            elif ".base." in name:
                load_stored(model, name, weights.stored.read)  # without the adapter
            else:
                load_stored(model, name, weights.read)
    return model


def _wrap_adapted_projections(model: Transformer, adapter: Adapter) -> None:
    """What else an adapter changes, such as token rows or a router, is merged."""
    for name, module in projections_of(model).items():
        if f"{name}.lora_A.weight" in adapter.weights.shapes:
            model.set_submodule(name, LoRALinear(module, adapter.rank, adapter.scaling, dropout=0))

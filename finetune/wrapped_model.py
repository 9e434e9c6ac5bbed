"""Builds the model on the meta device, adds adapters, speed-ups and sharding, then streams the weights in."""

from collections.abc import Sequence
from pathlib import Path

import torch

from finetune.adapters import add_adapters
from finetune.args import LoraArgs
from finetune.distributed import get_device, together
from finetune.hub import find_model
from finetune.parallel import Parallel, fill
from finetune.speedups import speed_up
from model.files import WeightReader
from model.lora import initial_adapter, plain_name
from model.transformer import Transformer


def load_model(
    folder: Path | str,
    lora: LoraArgs,
    checkpoint: bool,
    param_dtype: torch.dtype,
    *,
    compile: bool = False,
    seed: int = 0,
    token_ids: Sequence[int] = (),
    parallel: Parallel | None = None,
) -> Transformer:
    """Call it on every rank. `token_ids` are `lora.train_tokens`, once a tokenizer has looked them up."""
    with together():
        weights = find_model(folder).open_weights()
        with torch.device("meta"):
            model = Transformer(weights.args)
            adapters = add_adapters(model, lora, token_ids) if lora.enable else set()
    model.to(param_dtype)
    speed_up(list(model.layers), checkpoint, compile)
    (parallel or Parallel()).shard(model, model.layers, adapters)
    with together():
        model.to_empty(device=get_device())
        _load_weights(model, weights, seed, token_ids)
    return model


def _load_weights(model: Transformer, weights: WeightReader, seed: int, token_ids: Sequence[int]) -> None:
    generator = torch.Generator().manual_seed(seed)  # the same adapter on every rank and device
    for name, param in model.named_parameters():
        if ".lora_" in name:
            fill(param, initial_adapter(name, param.shape, generator))
        elif name.endswith(".trained_rows"):
            fill(param, weights.read(name.replace("trained_rows", "weight"))[list(token_ids)])
        else:
            fill(param, weights.read(plain_name(name)))

"""Builds the model on the meta device, adds adapters, speed-ups and sharding, then streams the weights in."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from finetune.args import LoraArgs
from finetune.build.adapters import add_adapters, quantise_frozen, token_ids_to_train
from finetune.build.base_model import ModelSource, find_model
from finetune.build.memory import Keep, MemoryPlan
from finetune.build.speedups import speed_up_transformer
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.model.args import ModelArgs
from finetune.model.families.known import new_network
from finetune.model.formats.reader import WeightReader
from finetune.model.lora import initial_adapter, plain_name
from finetune.model.transformer import Transformer
from finetune.ranks.group import fail_on_all_ranks, get_device
from finetune.ranks.mesh import Parallel
from finetune.ranks.splits import split_transformer
from finetune.shards import fill


def load_model(
    folder: Path | str | ModelSource,
    lora: LoraArgs,
    checkpoint: bool | MemoryPlan,
    param_dtype: torch.dtype,
    *,
    base_dtype: str = "",
    compile: bool = False,
    seed: int = 0,
    token_ids: Sequence[int] = (),
    parallel: Parallel | None = None,
) -> Transformer:
    """Call it on every rank. `token_ids` are those of `lora.train_tokens`, if they are known already."""
    parallel = parallel or Parallel()
    with fail_on_all_ranks():
        source = folder if isinstance(folder, ModelSource) else find_model(folder)
        if lora.train_tokens and not token_ids:
            token_ids = token_ids_to_train(lora.train_tokens, load_tokenizer(source.folder))
        weights = source.open_weights()
        model = build_model(
            weights.args, lora, checkpoint, param_dtype, parallel, base_dtype, compile, token_ids
        )
        model.to_empty(device=get_device())
        load_weights(model, weights, seed, token_ids)
    return model


def build_model(
    args: ModelArgs,
    lora: LoraArgs,
    plan: bool | MemoryPlan,
    dtype: torch.dtype,
    parallel: Parallel,
    base_dtype: str = "",
    compile: bool = False,
    token_ids: Sequence[int] = (),
) -> Transformer:
    """All but the numbers: it stays on the meta device."""
    device = get_device()
    with torch.device("meta"):
        model = new_network(args)
        if lora.enable:
            add_adapters(model, lora, token_ids)
    model.to(dtype)
    if base_dtype and getattr(torch, base_dtype, None) != dtype:
        quantise_frozen(model.layers, base_dtype, device)
    if "tp" in parallel.axes:
        split_transformer(model, parallel.axes["tp"])

    if not isinstance(plan, MemoryPlan):
        plan = MemoryPlan((Keep.INPUT if plan else Keep.EVERYTHING,) * args.n_layers)
    if compile or plan.recomputes:
        speed_up_transformer(model, plan, lora, compile, device, dtype, parallel.degrees.tp)

    # Frozen tables stay whole, like the adapters: they would be gathered for all of every pass.
    frozen_in_blocks = {param for param in model.layers.parameters() if not param.requires_grad}
    kept_whole = set(model.parameters()) - frozen_in_blocks if lora.enable else set()
    parallel.shard(model, model.layers, kept_whole)
    return model


def load_weights(model: Transformer, weights: WeightReader, seed: int, token_ids: Sequence[int]) -> None:
    generator = torch.Generator().manual_seed(seed)  # the same adapter on every rank and device
    for name, param in model.named_parameters():
        if ".lora_" in name:
            fill(param, initial_adapter(name, param.shape, generator))
        elif name.endswith(".trained_rows"):
            fill(param, weights.read(name.replace("trained_rows", "weight"))[list(token_ids)])
        else:
            load_stored(model, name, weights.read)


def load_stored(model: Transformer, name: str, read: Callable[[str], torch.Tensor]) -> None:
    """Fills a parameter that a model's files hold. A quantised weight brings its scales with it."""
    param = model.get_parameter(name)
    module: Any = model.get_submodule(name.rpartition(".")[0])
    is_quantised = hasattr(module, "scales") and param is not module.bias
    if not is_quantised:
        fill(param, read(plain_name(name)))
    elif param is module.weight:
        codes, scales = module.encode(read(plain_name(name)))
        fill(module.weight, codes)
        fill(module.scales, scales)

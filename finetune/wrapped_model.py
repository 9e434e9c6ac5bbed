"""Builds the model on the meta device, adds adapters, speed-ups and sharding, then streams the weights in."""

from collections.abc import Sequence
from pathlib import Path

import torch

from finetune.args import LoraArgs
from finetune.build.adapters import add_adapters, can_fuse
from finetune.build.hub import find_model
from finetune.build.quantise import quantise_frozen
from finetune.build.speedups import Keep, MemoryPlan, fuse, speed_up
from finetune.build.train_tokens import token_ids_to_train
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.ranks.degrees import split_shape
from finetune.ranks.distributed import get_device, together
from finetune.ranks.hardware import has_flex_attention
from finetune.ranks.mesh import Parallel
from finetune.ranks.tensor import split_transformer
from finetune.shards import fill
from model.args import ModelArgs
from model.formats.reader import WeightReader
from model.lora import initial_adapter, plain_name
from model.moe import has_grouped_kernel
from model.quantised import QuantisedLinear, quantise
from model.transformer import Transformer


def load_model(
    folder: Path | str,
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
    with together():
        source = find_model(folder)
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
        model = Transformer(args)
        if lora.enable:
            add_adapters(model, lora, token_ids)
    model.to(dtype)
    if base_dtype and getattr(torch, base_dtype, None) != dtype:
        quantise_frozen(model.layers, base_dtype, device)
    if "tp" in parallel.axes:
        split_transformer(model, parallel.axes["tp"])

    if not isinstance(plan, MemoryPlan):
        plan = MemoryPlan((Keep.INPUT if plan else Keep.EVERYTHING,) * args.n_layers)
    blocks, tp = list(model.layers), parallel.degrees.tp
    if compile and has_flex_attention(device) and can_fuse(lora, args, tp):
        fuse(blocks, plan, device)
    else:
        rank = lora.rank if lora.enable else 0
        whole_graph = compile and _is_whole_graph(split_shape(args, tp), rank, device, dtype)
        speed_up(blocks, plan, device, rank, compile, whole_graph, flat_tokens=True)

    parallel.shard(model, model.layers, {p for p in model.parameters() if lora.enable and p.requires_grad})
    return model


def _is_whole_graph(args: ModelArgs, rank: int, device: torch.device, dtype: torch.dtype) -> bool:
    """The plain attention and expert loops run outside the compiler, and so break a block's graph."""
    experts_fuse = not args.moe or has_grouped_kernel(device, dtype, args.dim, args.moe.hidden_dim, rank)
    return has_flex_attention(device) and experts_fuse


def load_weights(model: Transformer, weights: WeightReader, seed: int, token_ids: Sequence[int]) -> None:
    generator = torch.Generator().manual_seed(seed)  # the same adapter on every rank and device
    for name, param in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        if ".lora_" in name:
            fill(param, initial_adapter(name, param.shape, generator))
        elif name.endswith(".trained_rows"):
            fill(param, weights.read(name.replace("trained_rows", "weight"))[list(token_ids)])
        elif not isinstance(module, QuantisedLinear) or param is module.bias:
            fill(param, weights.read(plain_name(name)))
        elif param is module.weight:
            codes, scales = quantise(weights.read(plain_name(name)).to(param.device), module.kind)
            fill(module.weight, codes)
            fill(module.scales, scales)

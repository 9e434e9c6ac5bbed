"""Builds a model on the meta device, adds adapters, speed-ups and sharding, then streams the weights in."""

from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from finetune.args import LoraArgs
from finetune.build.adapters import add_adapters, quantise_frozen, token_ids_to_train
from finetune.build.base_model import ModelSource, find_model
from finetune.build.memory import Keep, MemoryPlan
from finetune.build.speedups import speed_up_transformer
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.model.args import ModelArgs
from finetune.model.families.known import new_network
from finetune.model.formats.tensors import Tensors
from finetune.model.lora import initial_adapter, plain_name
from finetune.model.quantised import QuantisedLinear
from finetune.model.transformer import Transformer
from finetune.ranks.group import fail_on_all_ranks, get_device
from finetune.ranks.mesh import Parallel, fill
from finetune.ranks.splits import split_transformer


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
    """Builds and loads the model. Call on every rank. `token_ids`: `lora.train_tokens` as ids, if known."""
    parallel = parallel or Parallel()
    with fail_on_all_ranks():
        source = folder if isinstance(folder, ModelSource) else find_model(folder)
        if lora.train_tokens and not token_ids:
            token_ids = token_ids_to_train(lora.train_tokens, load_tokenizer(source.folder))
        weights = source.open_weights()
        model = build_model(
            weights.args, lora, checkpoint, param_dtype, parallel, base_dtype, compile, token_ids
        )
        load_weights(model, weights, seed, token_ids)
    return model


def new_model(args: ModelArgs, dtype: torch.dtype) -> Any:
    """The model of either backend, with its parameters on the meta device."""
    if args.is_fallback:
        from finetune.model.fallback.network import Network

        return Network(args, dtype)
    with torch.device("meta"):
        return new_network(args).to(dtype)


def trainable_model(
    args: ModelArgs, lora: LoraArgs, dtype: torch.dtype, token_ids: Sequence[int] = ()
) -> Any:
    """A `new_model` with any adapters added, in which only the parameters to train require a gradient."""
    model = new_model(args, dtype)
    if lora.enable:
        add_adapters(model, lora, token_ids)
    elif args.is_fallback:
        model.freeze_towers()
    # Even parameters that transformers keeps in fp32 are cast, as the optimizer has its own fp32 copies.
    cast_trainable(model, dtype)
    return model


def cast_trainable(model: nn.Module, dtype: torch.dtype) -> None:
    for param in model.parameters():
        if param.requires_grad:
            param.data = param.data.to(dtype)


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
    """Our own transformer, ready to train except that it is still on the meta device."""
    device = get_device()
    model = trainable_model(args, lora, dtype, token_ids)
    if base_dtype and getattr(torch, base_dtype, None) != dtype:
        quantise_frozen(model.layers, base_dtype, device)
    if "tp" in parallel.axes:
        split_transformer(model, parallel.axes["tp"])

    if not isinstance(plan, MemoryPlan):
        plan = MemoryPlan((Keep.INPUT if plan else Keep.EVERYTHING,) * args.n_layers)
    if compile or plan.recomputes:
        speed_up_transformer(model, plan, lora, compile, device, dtype, parallel.degrees.tp)

    # With LoRA, the embedding and head are not sharded: FSDP would keep them gathered all through each pass.
    frozen_in_blocks = {param for param in model.layers.parameters() if not param.requires_grad}
    kept_whole = set(model.parameters()) - frozen_in_blocks if lora.enable else set()
    parallel.shard(model, model.layers, kept_whole)
    return model


def load_weights(model: nn.Module, base: Tensors, seed: int, token_ids: Sequence[int] = ()) -> None:
    """Loads the base model's weights, and initialises any adapters."""
    generator = torch.Generator().manual_seed(seed)  # so every rank and device starts from the same adapter

    def read(name: str) -> Tensor:
        if ".lora_A." in name or ".lora_B." in name:
            return initial_adapter(name, model.get_parameter(name).shape, generator)
        if name.endswith(".trained_rows"):
            return base.read(name.replace("trained_rows", "weight"))[list(token_ids)]
        return base.read(plain_name(name))

    stream_weights(model, read, base.shapes)


def stream_weights(
    model: nn.Module, read: Callable[[str], Tensor], stored: Container[str], prefix: str = ""
) -> None:
    """Moves `model` from the meta device to this rank's, and fills it one tensor at a time.

    `read` is called with `prefix` + a tensor's name. Buffers that are not in `stored` keep their values.
    """
    _allocate(model, get_device())
    for name, param in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if not isinstance(owner, QuantisedLinear) or param is owner.bias:
            fill(param, read(prefix + name))
        elif param is owner.weight:
            quantised, scales = owner.encode(read(prefix + name))
            fill(owner.weight, quantised)
            fill(owner.scales, scales)
    for name, buffer in model.named_buffers():
        if prefix + name in stored:
            fill(buffer, read(prefix + name))


def _allocate(model: nn.Module, device: torch.device) -> None:
    """Like `to_empty`, but keeps computed buffers and tied weights, which `to_empty` would lose."""
    buffers = model.named_buffers(remove_duplicate=False)
    kept = {name: buffer.to(device) for name, buffer in buffers if not buffer.is_meta}
    first_names = {param: name for name, param in model.named_parameters()}
    names = {name: first_names[param] for name, param in model.named_parameters(remove_duplicate=False)}
    model.to_empty(device=device)
    kept |= {name: model.get_parameter(first) for name, first in names.items() if name != first}
    for name, tensor in kept.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)

"""diffusers' transformer with our adapters, quantisation, speed-ups and sharding, applied in that order."""

from typing import Any

import torch
from torch import nn

from finetune.args import LoraArgs
from finetune.build.plan import Keep, MemoryPlan
from finetune.build.quantise import quantise_frozen
from finetune.build.speedups import speed_up
from finetune.diffusion.attention import keep_graphs_apart
from finetune.diffusion.base_weights import TransformerWeights
from finetune.diffusion.pipeline import Pipeline
from finetune.errors import SettingError, did_you_mean
from finetune.ranks.distributed import get_device, together
from finetune.ranks.mesh import Parallel
from finetune.wrapped_model import load_weights
from model.lora import LoRALinear


def stacks_of(model: nn.Module) -> dict[str, nn.ModuleList]:
    return {name: child for name, child in model.named_children() if isinstance(child, nn.ModuleList)}


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    stacks = stacks_of(model).items()
    return {f"{name}.{index}": block for name, stack in stacks for index, block in enumerate(stack)}


def feed_forwards(model: nn.Module) -> list[Any]:
    modules = (module for block in blocks_of(model).values() for module in block.modules())
    return [module for module in modules if type(module).__name__ == "FeedForward"]


def _ends_in(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


def lora_targets(model: nn.Module, lora: LoraArgs) -> list[str]:
    """The linear layers in the blocks whose names end as `lora.target_modules` says."""
    modules = (pair for name, block in blocks_of(model).items() for pair in block.named_modules(prefix=name))
    linear = [name for name, module in modules if isinstance(module, nn.Linear)]
    if lora.target_modules in ([], ["all-linear"]):
        return linear
    for end in lora.target_modules:
        if not any(_ends_in(name, end) for name in linear):
            known = list(dict.fromkeys(name.split(".", 2)[2] for name in linear))
            mend = f"Choose among the ends of {', '.join(known)}.{did_you_mean(end, known)}"
            raise SettingError("lora.target_modules", f"names {end}. {mend}")
    return [name for name in linear if any(_ends_in(name, end) for end in lora.target_modules)]


def add_adapters(model: nn.Module, lora: LoraArgs) -> None:
    model.requires_grad_(False)
    for name in lora_targets(model, lora):
        with torch.device("meta"):
            adapted = LoRALinear(model.get_submodule(name), lora.rank, lora.scaling, lora.dropout)
        model.set_submodule(name, adapted)


def load_network(
    pipeline: Pipeline,
    weights: TransformerWeights,
    lora: LoraArgs,
    dtype: torch.dtype,
    parallel: Parallel,
    *,
    base_dtype: str,
    recompute: bool,
    compile: bool,
    seed: int,
) -> Any:
    """Call it on every rank."""
    device = get_device()
    with together():
        model = pipeline.without_weights("transformer")
    blocks = list(blocks_of(model).values())
    if lora.enable:
        add_adapters(model, lora)
    _cast_parameters(model, dtype)
    if base_dtype and getattr(torch, base_dtype, None) != dtype:
        quantise_frozen(blocks, base_dtype, device)
    if "tp" in parallel.axes:
        from finetune.ranks.tensor import split_module

        for module in feed_forwards(model):
            split_module(module, ["net.0.proj"], "net.2", parallel.axes["tp"])

    keep = Keep.INPUT if recompute else Keep.EVERYTHING
    plan = MemoryPlan((keep,) * len(blocks))
    if compile:
        keep_graphs_apart(blocks)
    speed_up(blocks, plan, device, compile=compile, whole_graph=compile and not parallel.context)
    if parallel.context:
        from finetune.diffusion.context import split_context

        split_context(model, parallel.context)
    adapters = {param for param in model.parameters() if lora.enable and param.requires_grad}
    parallel.shard(model, blocks, adapters)

    with together():
        buffers = dict(model.named_buffers())
        model.to_empty(device=device)
        for name, buffer in model.named_buffers():
            buffer.copy_(weights.read(name) if name in weights.shapes else buffers[name])
        load_weights(model, weights, seed, ())  # type: ignore[arg-type]
    return model.train()


def _cast_parameters(model: Any, dtype: torch.dtype) -> None:
    """Not `model.to`, which would round the rotary tables."""
    kept_in_fp32 = model._keep_in_fp32_modules or []
    for name, param in model.named_parameters():
        if param.requires_grad or set(name.split(".")).isdisjoint(kept_in_fp32):
            param.data = param.data.to(dtype)

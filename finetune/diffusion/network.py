"""diffusers' transformer with our adapters, quantisation, speed-ups and sharding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel

from finetune.args import LoraArgs
from finetune.build.adapters import quantise_frozen
from finetune.build.memory import Keep, MemoryPlan
from finetune.build.speedups import speed_up
from finetune.diffusion.pipeline import Pipeline, TransformerWeights
from finetune.errors import SettingError, did_you_mean
from finetune.model.attention import SAFE_KERNELS
from finetune.model.lora import LoRALinear
from finetune.ranks.group import fail_on_all_ranks, get_device
from finetune.ranks.mesh import Parallel
from finetune.ranks.splits import split_module
from finetune.wrapped_model import load_weights

# --- Keeps cuDNN's attention out of the passes that take gradients.
#
# It keeps the backward plan from the first time that the process saw a shape, and then misreads, without an
# error, an output's gradient that has other strides.


def attention_layers(model: nn.Module) -> list[nn.Module]:
    """Those that take one of diffusers' backends. Any others call PyTorch's attention directly."""
    with_processor = [module for module in model.modules() if hasattr(module, "processor")]
    return [layer for layer in with_processor if hasattr(layer.processor, "_attention_backend")]


@contextmanager
def without_cudnn_attention(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Put it around both passes: recomputing and context parallelism run attention again going back."""
    _replace_cudnn_backend(layers)
    # A compiled graph has its kernel built in, but its key in the disk cache does not say which were allowed.
    config: Any = torch.compiler.config
    tag = f"{config.cache_key_tag}+no-cudnn-attention"
    with sdpa_kernel(SAFE_KERNELS), config.patch(cache_key_tag=tag):
        yield


def _replace_cudnn_backend(layers: Sequence[nn.Module]) -> None:
    """diffusers' own cuDNN backend overrides PyTorch's flags. A layer's choice outranks the process's."""
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    default, _ = _AttentionBackendRegistry.get_active_backend()
    for layer in layers:
        processor: Any = layer.processor
        if (processor._attention_backend or default) == AttentionBackendName._NATIVE_CUDNN:
            processor._attention_backend = AttentionBackendName.NATIVE


def keep_graphs_apart(blocks: Sequence[nn.Module]) -> None:
    """Call it before compiling. In memory, graphs are found by their function, whatever kernels were allowed.

    Behind a function of ours, a block cannot get a graph that other code compiled for its class.
    """
    for block in blocks:
        block.forward = partial(_own_forward, block.forward)


def _own_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


# --- diffusers' transformer with our adapters, quantisation, speed-ups and sharding, applied in that order.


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
    with fail_on_all_ranks():
        model = pipeline.without_weights("transformer")
    blocks = list(blocks_of(model).values())
    if lora.enable:
        add_adapters(model, lora)
    _cast_parameters(model, dtype)
    if base_dtype and getattr(torch, base_dtype, None) != dtype:
        quantise_frozen(blocks, base_dtype, device)
    if "tp" in parallel.axes:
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

    with fail_on_all_ranks():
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

"""diffusers' transformer with our adapters, quantisation, speed-ups and sharding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel

from finetune.args import LoraArgs, TrainArgs
from finetune.build.adapters import quantise_frozen
from finetune.build.memory import Keep, MemoryPlan
from finetune.build.speedups import speed_up
from finetune.diffusion.pipeline import Pipeline
from finetune.diffusion.weights import TransformerWeights
from finetune.errors import SettingError, did_you_mean
from finetune.model.attention import SAFE_KERNELS
from finetune.model.lora import LoRALinear
from finetune.ranks.group import fail_on_all_ranks, get_device, get_rank, get_world_size
from finetune.ranks.mesh import Parallel
from finetune.ranks.splits import split_module
from finetune.wrapped_model import load_weights


def stacks_of(model: nn.Module) -> dict[str, nn.ModuleList]:
    return {name: child for name, child in model.named_children() if isinstance(child, nn.ModuleList)}


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    stacks = stacks_of(model).items()
    return {f"{name}.{index}": block for name, stack in stacks for index, block in enumerate(stack)}


def feed_forwards(model: nn.Module) -> list[Any]:
    modules = (module for block in blocks_of(model).values() for module in block.modules())
    return [module for module in modules if type(module).__name__ == "FeedForward"]


def lora_targets(model: nn.Module, lora: LoraArgs) -> list[str]:
    """The linear layers in the blocks whose names end as `lora.target_modules` says."""
    modules = (pair for name, block in blocks_of(model).items() for pair in block.named_modules(prefix=name))
    linear = [name for name, module in modules if isinstance(module, nn.Linear)]
    if lora.target_modules in ([], ["all-linear"]):
        return linear
    for end in lora.target_modules:
        if not any(f".{name}".endswith(f".{end}") for name in linear):
            known = list(dict.fromkeys(name.split(".", 2)[2] for name in linear))
            fix = f"Choose among the ends of {', '.join(known)}.{did_you_mean(end, known)}"
            raise SettingError("lora.target_modules", f"names {end}. {fix}")
    return [name for name in linear if any(f".{name}".endswith(f".{end}") for end in lora.target_modules)]


def add_adapters(model: nn.Module, lora: LoraArgs) -> None:
    model.requires_grad_(False)
    for name in lora_targets(model, lora):
        with torch.device("meta"):
            adapted = LoRALinear(model.get_submodule(name), lora.rank, lora.scaling, lora.dropout)
        model.set_submodule(name, adapted)


def load_network(
    pipeline: Pipeline,
    weights: TransformerWeights,
    args: TrainArgs,
    dtype: torch.dtype,
    parallel: Parallel,
    compile: bool,
) -> Any:
    """Builds the transformer with its adapters, shards it, and loads its weights. Call it on every rank."""
    device = get_device()
    with fail_on_all_ranks():
        model = pipeline.without_weights("transformer")
    blocks = list(blocks_of(model).values())
    if args.lora.enable:
        add_adapters(model, args.lora)
    for name, param in model.named_parameters():  # not `model.to`, which would cast RoPE's buffers too
        if param.requires_grad or set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or []):
            param.data = param.data.to(dtype)
    if args.base_dtype and getattr(torch, args.base_dtype, None) != dtype:
        quantise_frozen(blocks, args.base_dtype, device)
    if "tp" in parallel.axes:
        for module in feed_forwards(model):
            split_module(module, ["net.0.proj"], "net.2", parallel.axes["tp"])

    plan = MemoryPlan((Keep.INPUT if args.checkpoint else Keep.EVERYTHING,) * len(blocks))
    if compile:
        keep_graphs_apart(blocks)
    speed_up(blocks, plan, device, compile=compile, whole_graph=compile and not parallel.context)
    if parallel.context:
        _split_context(model, parallel.context)
    adapters = {param for param in model.parameters() if args.lora.enable and param.requires_grad}
    parallel.shard(model, blocks, adapters)
    with fail_on_all_ranks():
        load_weights(model, weights, args.seed)
    return model.train()


def _split_context(model: Any, mesh: Any) -> None:
    """Ulysses context parallelism, as `enable_parallelism` sets it up, but on our mesh and on any device.

    The output is gathered, and a rank's backward pass covers only its own tokens.
    """
    from diffusers.hooks.context_parallel import apply_context_parallel
    from diffusers.models._modeling_parallel import ContextParallelConfig, ParallelConfig

    context = ContextParallelConfig(ulysses_degree=mesh.size())
    config = ParallelConfig(context_parallel_config=context)
    mesh = mesh._unflatten(0, (1, mesh.size()), ("ring", "ulysses"))
    config.setup(get_rank(), get_world_size(), get_device(), mesh=mesh)
    for processor in model.attn_processors.values():
        processor._parallel_config = config
    # Wan's plan would split per-token timesteps, and warn that ours are per sample. So drop that entry.
    plan = {name: how for name, how in model._cp_plan.items() if name or "timestep" not in how}
    apply_context_parallel(model, context, plan)


# --- Keeps cuDNN's attention out of training: its gradient can be wrong, as model/kernels/attention.py says.


def attention_layers(model: nn.Module) -> list[nn.Module]:
    """The attention layers that use one of diffusers' backends. Others call PyTorch's attention directly."""
    with_processor = [module for module in model.modules() if hasattr(module, "processor")]
    return [layer for layer in with_processor if hasattr(layer.processor, "_attention_backend")]


@contextmanager
def without_cudnn_attention(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Disables cuDNN attention. Wrap backward too: recomputation and context parallelism rerun attention."""
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    # diffusers' own cuDNN backend overrides PyTorch's flags. A layer's choice overrides the default.
    default, _ = _AttentionBackendRegistry.get_active_backend()
    for layer in layers:
        processor: Any = layer.processor
        if (processor._attention_backend or default) == AttentionBackendName._NATIVE_CUDNN:
            processor._attention_backend = AttentionBackendName.NATIVE

    # A compiled graph has its kernel built in, but the disk cache's key ignores which were allowed: tag it.
    config: Any = torch.compiler.config
    tag = f"{config.cache_key_tag}+no-cudnn-attention"
    with sdpa_kernel(SAFE_KERNELS), config.patch(cache_key_tag=tag):
        yield


def keep_graphs_apart(blocks: Sequence[nn.Module]) -> None:
    """Stops the blocks reusing a graph that other code compiled, perhaps with cuDNN. Call before compiling.

    The compiler caches graphs by function, whatever kernels were allowed, so each block gets our wrapper.
    """
    for block in blocks:
        block.forward = partial(_own_forward, block.forward)


def _own_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)

"""diffusers' transformer with our adapters, quantisation, speed-ups and sharding, applied in that order."""

from typing import Any

import torch
from torch import nn

from finetune.args import LoraArgs, TrainArgs
from finetune.build.plan import Keep, MemoryPlan
from finetune.build.quantise import quantise_frozen
from finetune.build.speedups import speed_up
from finetune.diffusion.attention import keep_graphs_apart
from finetune.diffusion.pipeline import Pipeline, TransformerWeights
from finetune.errors import SettingError, did_you_mean
from finetune.ranks.distributed import get_device, get_rank, get_world_size, together
from finetune.ranks.mesh import Parallel
from finetune.ranks.tensor import split_module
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


def lora_targets(model: nn.Module, lora: LoraArgs) -> list[str]:
    """The linear layers in the blocks whose names end as `lora.target_modules` says."""
    modules = (pair for name, block in blocks_of(model).items() for pair in block.named_modules(prefix=name))
    linear = [name for name, module in modules if isinstance(module, nn.Linear)]
    if lora.target_modules in ([], ["all-linear"]):
        return linear
    for end in lora.target_modules:
        if not any(f".{name}".endswith(f".{end}") for name in linear):
            known = list(dict.fromkeys(name.split(".", 2)[2] for name in linear))
            mend = f"Choose among the ends of {', '.join(known)}.{did_you_mean(end, known)}"
            raise SettingError("lora.target_modules", f"names {end}. {mend}")
    return [name for name in linear if any(f".{name}".endswith(f".{end}") for end in lora.target_modules)]


def add_adapters(model: nn.Module, lora: LoraArgs) -> None:
    model.requires_grad_(False)
    for name in lora_targets(model, lora):
        with torch.device("meta"):
            adapted = LoRALinear(model.get_submodule(name), lora.rank, lora.scaling, lora.dropout)
        model.set_submodule(name, adapted)


def load_network(
    args: TrainArgs,
    pipeline: Pipeline,
    weights: TransformerWeights,
    dtype: torch.dtype,
    parallel: Parallel,
    compile: bool,
) -> Any:
    """Call it on every rank."""
    device, lora = get_device(), args.lora
    with together():
        model = pipeline.without_weights("transformer")
    blocks = list(blocks_of(model).values())
    if lora.enable:
        add_adapters(model, lora)
    for name, param in model.named_parameters():  # not `model.to`, which would round the rotary tables
        if param.requires_grad or set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or []):
            param.data = param.data.to(dtype)
    if args.base_dtype and getattr(torch, args.base_dtype, None) != dtype:
        quantise_frozen(blocks, args.base_dtype, device)
    for module in feed_forwards(model) if "tp" in parallel.axes else []:
        split_module(module, ["net.0.proj"], "net.2", parallel.axes["tp"])

    plan = MemoryPlan((Keep.INPUT if args.checkpoint else Keep.EVERYTHING,) * len(blocks))
    if compile:
        keep_graphs_apart(blocks)
    speed_up(blocks, plan, device, compile=compile, whole_graph=compile and not parallel.context)
    if parallel.context:
        _split_context(model, parallel.context)
    parallel.shard(
        model, blocks, {param for param in model.parameters() if lora.enable and param.requires_grad}
    )
    with together():
        buffers = dict(model.named_buffers())
        model.to_empty(device=device)
        for name, buffer in model.named_buffers():
            buffer.copy_(weights.read(name) if name in weights.shapes else buffers[name])
        load_weights(model, weights, args.seed, ())  # type: ignore[arg-type]
    return model.train()


def _split_context(model: Any, mesh: Any) -> None:
    """What `enable_parallelism` does, but on our mesh, and without needing a GPU.

    Each rank holds a stretch of the tokens, and trades them for heads around attention. The output is
    gathered, and a rank's backward pass covers its own stretch.
    """
    from diffusers.hooks.context_parallel import apply_context_parallel
    from diffusers.models._modeling_parallel import ContextParallelConfig, ParallelConfig

    context = ContextParallelConfig(ulysses_degree=mesh.size())
    config = ParallelConfig(context_parallel_config=context)
    mesh = mesh._unflatten(0, (1, mesh.size()), ("ring", "ulysses"))
    config.setup(get_rank(), get_world_size(), get_device(), mesh=mesh)
    for processor in model.attn_processors.values():
        processor._parallel_config = config
    # Wan's plan also splits a timestep for each token, and would warn of ours, which is one for each sample.
    plan = {name: how for name, how in model._cp_plan.items() if name or "timestep" not in how}
    apply_context_parallel(model, context, plan)

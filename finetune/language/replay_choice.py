"""Whether a run's passes are replayed as CUDA graphs, and the line that says why not."""

import logging
from dataclasses import replace

import torch

from finetune.build.memory import MemoryModel
from finetune.build.plan import Keep, MemoryPlan
from finetune.ranks.peak_flops import peak_flops
from model.moe import has_grouped_kernel

logger = logging.getLogger(__name__)

# The host takes about half of this to launch a block's kernels. A card that takes longer never waits.
BUSY_BLOCK_SECONDS = 0.01
UNKNOWN_CARD_FLOPS = 1e14


def replays(memory: MemoryModel, available: float, device: torch.device, is_absent: bool = False) -> bool:
    """A card that `is_absent`, and only planned for, is taken to be able: that is the larger estimate."""
    setting = memory.args.cuda_graphs
    if setting is False:
        return False
    # `auto` gives up no speed for the graphs' buffers. `true` makes room for them.
    plan, _ = replace(memory, replayed=setting is True).choose(available)
    reason = _why_impossible(memory, plan, device, is_absent)
    if setting == "auto":
        reason = reason or _why_unproven(memory) or _why_useless(memory, plan, available, device)
    if reason and setting is True:
        logger.warning(f"`cuda_graphs` is true, but {reason}. Going on without them")
    elif reason and device.type == "cuda":
        logger.info(f"CUDA graphs are off, as {reason}")
    return not reason


def _why_impossible(memory: MemoryModel, plan: MemoryPlan, device: torch.device, is_absent: bool) -> str:
    model, lora = memory.model, memory.args.lora
    if device.type != "cuda":
        return "this run is not on a GPU"
    if memory.args.preference.loss:
        return "a preference loss has other shapes for every batch"
    if not memory.compiled:
        return "the blocks are not compiled, and plain attention runs other kernels for every batch"
    if model.linear_layers:
        return "linear attention launches other kernels for every batch"
    if memory.degrees.weight_shards * memory.degrees.tp > 1:
        return "the ranks exchange tensors in the middle of a pass"
    if Keep.INPUT_ON_HOST in plan.keeps:
        return "blocks keep their inputs on the host"
    if lora.dropout and plan.tile:
        return "the tiles draw their dropout masks again from a random state on the host"
    if model.moe:
        widths = (model.dim, model.moe.hidden_dim, lora.rank if lora.enable else 0)
        if not (is_absent or has_grouped_kernel(device, memory.dtype, *widths)):
            return "the host reads the experts' routing, unless on Hopper in bf16 with a rank divisible by 8"
    return ""


def _why_unproven(memory: MemoryModel) -> str:
    """`auto` keeps to the kind of run for which replaying has been measured on a card."""
    lora = memory.args.lora
    unproven = {
        "full tuning": not lora.enable,
        "several cards": memory.degrees.data_ranks * memory.degrees.cp > 1,
        "experts": memory.model.moe is not None,
        f"{memory.model.family} blocks": memory.model.own_blocks,
        "dropout": lora.dropout > 0,
    }
    for name, applies in unproven.items():
        if applies:
            return f"they are unmeasured with {name}. `cuda_graphs: true` tries them"
    return ""


def _why_useless(memory: MemoryModel, plan: MemoryPlan, available: float, device: torch.device) -> str:
    model = memory.model
    attention = 2 * (model.n_heads + model.n_kv_heads) * model.head_dim
    block_weights = model.dim * (attention + 3 * model.shape_of(model.n_layers - 1).hidden_dim)
    block_seconds = 4 * block_weights * memory.tokens / (peak_flops(device) or UNKNOWN_CARD_FLOPS)
    if block_seconds > BUSY_BLOCK_SECONDS:
        return "a micro-batch of this size keeps the card busy without them"
    if not replace(memory, replayed=True).fits(plan, available):
        return "their buffers would not fit in memory"
    return ""

"""The device that a run is planned for: the memory that it has, and the time that it will take."""

import math
import time
from itertools import islice

import torch

from finetune.args import ParallelArgs, TrainArgs
from finetune.build.memory import GIB, MemoryModel
from finetune.data.batches import steps_of
from finetune.data.packing import Packer
from finetune.data.source import Source
from finetune.engine.flops import batch_flops
from finetune.engine.graphs import replays
from finetune.errors import UserError
from finetune.model.args import ModelArgs
from finetune.ranks import apple_gpu
from finetune.ranks.group import get_device, get_world_size
from finetune.ranks.hardware import resolve_compile, resolve_dtype
from finetune.ranks.memory import memory_available
from finetune.ranks.mesh import Degrees, fit_degrees
from finetune.records import RunPlan

DRIVER_BYTES = 0.6 * GIB  # what CUDA takes of a card before any tensor
ABSENT_CARD_FLOPS = 165e12  # an RTX 4090's, for a card that is not here to be timed
BUSY_SHARE = {"cpu": 0.7, "mps": 0.5, "cuda": 0.5}  # of the rate of plain products, what a whole step reaches
CPU_GAIN_IN_16_BITS = 3
CPU_PASS_TOKENS = 150  # a pass's fixed cost is that of so many tokens in fp32. It rules small steps
COMPILING_SECONDS = 60
SAMPLED_STEPS = 8


def fewest_ranks(parallel: ParallelArgs) -> int:
    return (parallel.dp_degree or 1) * (parallel.dp_shards or 1) * parallel.tp_degree * parallel.cp_degree


def planned_degrees(args: TrainArgs) -> Degrees:
    """Of the ranks that are running, or else of those that the settings call for."""
    ranks = get_world_size() if get_world_size() > 1 else fewest_ranks(args.parallel)
    return fit_degrees(args.parallel, ranks)


def require_memory(gpu_gib: float, args: TrainArgs, model: ModelArgs, degrees: Degrees) -> None:
    if model.is_fallback:  # whose memory is not estimated
        return
    memory, available = memory_on(gpu_gib, args, model, degrees)
    plan, explanation = memory.choose(available)
    if not memory.fits(plan, available):
        where = f"a GPU of {gpu_gib:g} GiB" if gpu_gib else "this machine (--gpu_gib plans for another)"
        raise UserError(f"No memory plan fits {where}. {explanation}")


def memory_on(
    gpu_gib: float, args: TrainArgs, model: ModelArgs, degrees: Degrees
) -> tuple[MemoryModel, float]:
    """The estimate and the bytes available, on a bf16 card of that size or, with 0, on this machine."""
    if gpu_gib:
        device = torch.device("cuda")
        dtype = torch.bfloat16 if args.param_dtype == "auto" else getattr(torch, args.param_dtype)
        compiled = args.compile is not False
        available = max(gpu_gib * GIB - DRIVER_BYTES, 0)
    else:
        is_on_apple_gpu = apple_gpu.is_present() and not apple_gpu.why_unused(args, model)
        device = apple_gpu.DEVICE if is_on_apple_gpu else get_device()
        dtype = resolve_dtype(args.param_dtype, device, model.fits_float16)
        compiled = resolve_compile(args.compile, device, dtype)
        available = memory_available(device)
    memory = MemoryModel(args, model, dtype, device.type, compiled, degrees)
    if args.cuda_graphs is True:
        memory.replayed = replays(memory, available, device, is_absent=bool(gpu_gib))
    return memory, available


def describe_time(
    gpu_gib: float, memory: MemoryModel, sources: list[Source], plan: RunPlan, passes: float
) -> str:
    """`passes` is the run's arithmetic over that of its training steps alone."""
    args = memory.args
    packer = Packer(sources, args.seq_len, args.seed, args.epochs)
    steps = list(islice(steps_of(packer, args, plan.packs_per_step), SAMPLED_STEPS))
    batches = [batch for step in steps for batch in step.batches]
    flops = sum(batch_flops(memory.model, batch, args.lora.enable) for batch in batches)
    if math.isnan(flops):  # a model of transformers, taken to have plain blocks
        weights = memory.model.dim * (12 * memory.model.dim * memory.model.n_layers + memory.model.vocab_size)
        flops = 6 * weights * sum(step.tokens for step in steps)
    if memory.device_type == "cpu":
        fixed = flops * CPU_PASS_TOKENS * len(batches) / sum(len(batch.x) for batch in batches)
        gain = 1 if memory.dtype == torch.float32 else CPU_GAIN_IN_16_BITS
        flops = fixed + flops / gain
        rate = _rate_of_products(get_device(), torch.float32)
    else:
        rate = (
            ABSENT_CARD_FLOPS
            if gpu_gib
            else _rate_of_products(torch.device(memory.device_type), memory.dtype)
        )
    flops *= passes * plan.total_steps / len(steps)
    seconds = flops / (BUSY_SHARE[memory.device_type] * rate)
    if memory.compiled:
        seconds += COMPILING_SECONDS
    where = "on a card like an RTX 4090" if gpu_gib else "here"
    return f"Training will take roughly {_in_words(seconds)} {where}."


def _rate_of_products(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s, at the best of a few tries."""
    side = 512 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def _in_words(seconds: float) -> str:
    if seconds < 90:
        return "a minute"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:,.0f} hours"

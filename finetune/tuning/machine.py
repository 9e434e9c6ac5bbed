"""The memory and the time that a planned run will take, on this machine or on a GPU of a given size."""

import math
import shutil
import time
from itertools import islice

import numpy as np
import torch

from finetune.args import ParallelArgs, TrainArgs
from finetune.build.memory import GIB, MemoryModel
from finetune.data.batches import steps_of
from finetune.data.findings import count_of
from finetune.data.packing import Packer, length_warnings, plan_steps
from finetune.data.source import has_conflicting_answer
from finetune.engine.flops import batch_flops
from finetune.engine.graphs import replays
from finetune.errors import UserError, require
from finetune.inference.teacher import Teacher
from finetune.model.args import ModelArgs
from finetune.ranks.group import alone, get_device, get_world_size
from finetune.ranks.hardware import (
    APPLE_GPU,
    has_apple_gpu,
    resolve_compile,
    resolve_dtype,
    unsupported_on_apple_gpu,
)
from finetune.ranks.memory import memory_available
from finetune.ranks.mesh import Degrees, fit_degrees
from finetune.records import Step
from finetune.tasks.inputs import Inputs
from finetune.vision.tower import cost_of

MAX_GPU_GIB = 10**6
DRIVER_BYTES = 0.6 * GIB  # GPU memory that CUDA itself takes, before any tensor is allocated
ABSENT_GPU_FLOPS = 165e12  # an RTX 4090's FLOP/s, assumed when --gpu_gib plans for another machine
UTILISATION = {"cpu": 0.7, "mps": 0.5, "cuda": 0.5}  # a whole step's FLOP/s, as a share of a plain matmul's
CPU_GAIN_IN_16_BITS = 3
CPU_OVERHEAD_TOKENS = 150  # a CPU pass has a fixed cost, equal to computing this many tokens in fp32
RECOMPUTE_COST = 1.4
COMPILING_SECONDS = 60
SAMPLED_STEPS = 8


def require_gpu_size(gpu_gib: float) -> None:
    require(0 <= gpu_gib <= MAX_GPU_GIB, "--gpu_gib", f"must be above 0 and at most {MAX_GPU_GIB:,}")


def fewest_ranks(parallel: ParallelArgs) -> int:
    return (parallel.dp_degree or 1) * (parallel.dp_shards or 1) * parallel.tp_degree * parallel.cp_degree


def planned_degrees(args: TrainArgs) -> Degrees:
    """The parallel degrees for the running ranks or, in one process, for the fewest ranks allowed."""
    ranks = get_world_size() if get_world_size() > 1 else fewest_ranks(args.parallel)
    return fit_degrees(args.parallel, ranks)


def teacher_bytes(args: TrainArgs, inputs: Inputs) -> float:
    """The memory that a teacher's weights take, or 0. Refuses a teacher that does not fit the student."""
    if not args.reinforcement.teacher:
        return 0
    with alone():  # `fit` chooses its settings on one rank
        return Teacher(args, inputs).nbytes


def require_memory(
    gpu_gib: float, args: TrainArgs, model: ModelArgs, degrees: Degrees, teacher: float
) -> None:
    if model.is_fallback:  # memory is not estimated for the transformers backend
        return
    memory, available = memory_on(gpu_gib, args, model, degrees, teacher)
    plan, explanation = memory.choose(available)
    if not memory.fits(plan, available):
        where = f"a GPU of {gpu_gib:g} GiB" if gpu_gib else "this machine (--gpu_gib plans for another)"
        beside = f", beside a teacher of {teacher / GIB:.1f} GiB" if teacher else ""
        raise UserError(f"No memory plan fits {where}{beside}. {explanation}")


def memory_on(
    gpu_gib: float, args: TrainArgs, model: ModelArgs, degrees: Degrees, teacher: float = 0
) -> tuple[MemoryModel, float]:
    """The memory model and the bytes available, on a bf16 GPU of `gpu_gib` GiB or (if 0) this machine.

    A teacher's weights take `teacher` bytes first.
    """
    if gpu_gib:
        device = torch.device("cuda")
        dtype = torch.bfloat16 if args.param_dtype == "auto" else getattr(torch, args.param_dtype)
        compiled = args.compile is not False
        available = gpu_gib * GIB - DRIVER_BYTES
    else:
        is_on_apple_gpu = has_apple_gpu() and not unsupported_on_apple_gpu(args, model, get_world_size())
        device = APPLE_GPU if is_on_apple_gpu else get_device()
        dtype = resolve_dtype(args.param_dtype, device, model.fits_float16)
        compiled = resolve_compile(args.compile, device, dtype)
        available = memory_available(device)
    available = max(available - teacher, 0)
    memory = MemoryModel(args, model, dtype, device.type, compiled, degrees)
    if args.cuda_graphs is True:
        memory.replayed = replays(memory, available, device, is_absent=bool(gpu_gib))
    return memory, available


def image_costs(args: TrainArgs, inputs: Inputs, gpu_gib: float) -> list[str]:
    """Lines on the images' tokens, their cache and the vision tower's time. Empty if there are no images."""
    pictures, vision, model = inputs.datasets.pictures, inputs.tokenizer.vision, inputs.model_source.args
    if not pictures:
        return []
    memory, _ = memory_on(gpu_gib, args, model, planned_degrees(args))
    tokens = np.array([vision.tokens_of(picture) for picture in pictures])
    size, flops = cost_of(vision, model, memory.dtype)
    free = shutil.disk_usage(args.cache_folder).free
    seconds = flops / _flops_per_second(memory, is_absent=bool(gpu_gib))
    each = f"{tokens.min():,} to {tokens.max():,}" if np.ptp(tokens) else f"{tokens[0]:,}"
    lines = [
        f"{count_of(len(pictures), 'distinct image')} of {each} tokens each, {tokens.sum():,} in all.",
        f"Their cache takes {size / 2**20:,.1f} MiB, and `cache_dir` has {free / 2**20:,.0f} MiB free.",
        f"The vision tower encodes them once, in roughly {_in_words(seconds)}.",
    ]
    if size > free:
        lines.append("Warning: unless they are cached already, free some space or lower `data.image_size`.")
    return lines


def forecast(args: TrainArgs, inputs: Inputs, gpu_gib: float, teacher: float) -> list[str]:
    """The warnings, memory plan and time estimate that `init` prints. Raises if the run would not fit."""
    model, datasets = inputs.model_source.args, inputs.datasets
    plan = plan_steps(args, datasets.train)
    degrees = planned_degrees(args)
    require_memory(gpu_gib, args, model, degrees, teacher)
    memory, available = memory_on(gpu_gib, args, model, degrees, teacher)
    lines = length_warnings(args, datasets.train, plan) + image_costs(args, inputs, gpu_gib)
    rows = int(has_conflicting_answer(datasets.train).sum())
    if rows and not args.preference.loss:  # preference pairs often share a prompt on purpose
        lines.append(
            f"{count_of(rows, 'row')} answer an earlier prompt differently. `finetune check` shows where."
        )

    cost = 1.0  # the whole run's time, as a multiple of the time of its plain training steps
    if not model.is_fallback:
        memory_plan, explanation = memory.choose(available)
        lines.append(explanation)
        cost = RECOMPUTE_COST if memory_plan.recomputes else 1.0
    if args.reinforcement.is_on:  # its time depends on the answers that the model will give
        return lines
    # Forward-only passes cost half: the reference model's over the training data, and each evaluation.
    if args.preference.needs_reference:
        cost += 0.5 / max(args.epochs or 1, 1)
    evaluations = 1 + (plan.total_steps / args.eval_freq if args.eval_freq else 1)
    eval_tokens = evaluations * sum(int(source.sizes.sum()) for source in datasets.eval)
    cost += 0.5 * eval_tokens / (plan.total_steps * plan.packs_per_step * args.seq_len)

    packer = Packer(datasets.train, args.seq_len, args.seed, args.epochs)
    steps = list(islice(steps_of(packer, args, plan.packs_per_step), SAMPLED_STEPS))
    seconds = cost * plan.total_steps * _seconds_of(steps, memory, is_absent=bool(gpu_gib)) / len(steps)
    seconds += COMPILING_SECONDS if memory.compiled else 0
    where = "on a GPU like an RTX 4090" if gpu_gib else "here"
    return [*lines, f"Training will take roughly {_in_words(seconds)} {where}."]


def _seconds_of(steps: list[Step], memory: MemoryModel, is_absent: bool) -> float:
    model = memory.model
    batches = [batch for step in steps for batch in step.batches]
    flops = sum(batch_flops(model, batch, memory.args.lora.enable) for batch in batches)
    if math.isnan(flops):  # the transformers backend has no FLOP count, so assume standard blocks
        weights = model.dim * (12 * model.dim * model.n_layers + model.vocab_size)
        flops = 6 * weights * sum(step.tokens for step in steps)
    overhead = CPU_OVERHEAD_TOKENS * len(batches) / sum(len(batch.x) for batch in batches)
    return flops / _flops_per_second(memory, is_absent, overhead)


def _flops_per_second(memory: MemoryModel, is_absent: bool, cpu_overhead: float = 0) -> float:
    """A whole pass's speed. `cpu_overhead` is its fixed cost on a CPU, as a share of its work in fp32."""
    device = torch.device(memory.device_type)
    if device.type == "cpu":
        cost = cpu_overhead + (1 if memory.dtype == torch.float32 else 1 / CPU_GAIN_IN_16_BITS)
        rate = _matmul_flops(device, torch.float32) / cost
    else:
        rate = ABSENT_GPU_FLOPS if is_absent else _matmul_flops(device, memory.dtype)
    return UTILISATION[device.type] * rate


def _matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The device's measured matmul FLOP/s, from the fastest of ten tries."""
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

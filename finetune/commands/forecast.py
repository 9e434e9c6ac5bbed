"""What `finetune check` predicts about a run's cost: its memory, and the saving from shared prefixes."""

from dataclasses import replace
from itertools import islice

import torch

from finetune.args import TrainArgs
from finetune.build.memory import GIB, MemoryModel
from finetune.data.loader import plan_run, steps_of
from finetune.data.order import Packer
from finetune.data.source import Source
from finetune.ranks.degrees import Degrees
from finetune.ranks.device_memory import memory_available
from finetune.ranks.distributed import get_device
from finetune.ranks.hardware import resolve_compile, resolve_dtype
from model.args import ModelArgs

SIMULATED_TOKENS = 2**21
LARGER_STEP = 4
DRIVER_BYTES = 0.6 * GIB  # what CUDA takes of a card before any tensor


def describe_memory(args: TrainArgs, model: ModelArgs, gpu_gib: float, degrees: Degrees) -> str:
    if gpu_gib:
        dtype = torch.bfloat16 if args.param_dtype == "auto" else getattr(torch, args.param_dtype)
        kind, compiled, available = "cuda", args.compile is not False, max(gpu_gib * GIB - DRIVER_BYTES, 0)
        where = f"On a GPU of {gpu_gib:g} GiB"
    else:
        device = get_device()
        dtype = resolve_dtype(args.param_dtype, device)
        compiled = resolve_compile(args.compile, device, dtype)
        kind, available = device.type, memory_available(device)
        where = f"On this machine's {'GPU' if kind == 'cuda' else 'CPU'} (`--gpu_gib 24` asks about a card)"
    _, explanation = MemoryModel(args, model, dtype, kind, compiled, degrees).choose(available)
    return f"{where}, in {str(dtype).removeprefix('torch.')}:\n{explanation}"


def _saving(args: TrainArgs, sources: list[Source], packs: int) -> float:
    """Tokens before sharing over tokens after, when a rank has `packs` packs in a step."""
    tokens = sum(int(source.sizes.sum()) for source in sources)
    steps = max(min(SIMULATED_TOKENS, tokens) // (packs * args.seq_len), 1)
    # One epoch at most, or rows that meet themselves would pass for a saving.
    planned = list(islice(steps_of(Packer(sources, args.seq_len, args.seed, 1), args, packs), steps))
    return sum(step.tokens for step in planned) / sum(len(b.x) for step in planned for b in step.batches)


def describe_sharing(args: TrainArgs, sources: list[Source], data_ranks: int) -> str:
    packs = -(-plan_run(args, sources, data_ranks).packs_per_step // data_ranks)
    sharing = replace(args, data=replace(args.data, share_prefixes=True))
    now, larger = _saving(sharing, sources, packs), _saving(sharing, sources, LARGER_STEP * packs)
    line = f"{now:.2f} times fewer tokens are computed"
    if not args.data.share_prefixes:
        line = f"Off. With `data.share_prefixes: true`, {line}"
    if larger > 1.25 * now:
        line += (
            f"\nMore samples in a step would save more: {larger:.2f} times with "
            f"`packs_per_step: {LARGER_STEP * packs * data_ranks}`. That also makes fewer, larger updates."
        )
    return line

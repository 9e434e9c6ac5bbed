"""What `finetune check` predicts about a run: its length, its memory, and the saving from shared prefixes."""

import math
from dataclasses import replace
from itertools import islice

import numpy as np

from finetune.args import TrainArgs
from finetune.data.findings import count_of, printable
from finetune.data.loader import plan_run, steps_of
from finetune.data.order import Packer
from finetune.data.run_length import length_warnings
from finetune.data.source import Source
from finetune.ranks.degrees import Degrees
from finetune.tuning.machine import memory_on
from model.args import ModelArgs

SIMULATED_PACKS = 20_000
SIMULATED_PACK_TOKENS = 2**26  # so that huge packs are fewer
SIMULATED_TOKENS = 2**21


def describe_run(args: TrainArgs, sources: list[Source], gpus: int) -> str:
    plan = plan_run(args, sources, gpus)
    planned = plan.total_steps * plan.packs_per_step
    drawn = np.zeros(len(sources))  # samples of each source
    fills = []  # tokens of each pack
    simulated = min(planned, SIMULATED_PACKS, SIMULATED_PACK_TOKENS // args.seq_len)
    for pack in islice(Packer(sources, args.seq_len, args.seed, args.epochs), simulated):
        fills.append(sum(int(sources[source].sizes[index]) for source, index in pack))
        drawn += np.bincount([source for source, _ in pack], minlength=len(sources))
    epochs = drawn / [len(source.sizes) for source in sources]
    estimated = planned > simulated and len(fills) == simulated
    if estimated:
        pace = np.array([(source.weight or len(source.rows)) / len(source.rows) for source in sources])
        epochs = pace * planned * np.mean(fills) / (pace @ [source.sizes.sum() for source in sources])

    lines = [
        f"{count_of(plan.total_steps, 'step')} of {count_of(plan.packs_per_step, 'pack')}",
        f"packing efficiency {np.mean(fills) / args.seq_len:.1%}: the share of a pack that holds tokens",
        *(f"{count:.2f} epochs of {source.name}" for source, count in zip(sources, epochs, strict=True)),
    ]
    if estimated:
        lines.append(f"(estimated from the first {simulated:,} packs)")
    if args.packs_per_step is None and gpus == 1:
        effect = "fewer steps" if args.epochs else "more epochs"
        lines.append(f"This is for one GPU (see `--gpus`). More GPUs make larger steps, and so {effect}.")
    lines += [f"Warning: {warning}" for warning in length_warnings(args, sources, plan)]
    return printable("\n".join(lines))


def describe_memory(args: TrainArgs, model: ModelArgs, gpu_gib: float, degrees: Degrees) -> str:
    memory, available = memory_on(gpu_gib, args, model, degrees)
    if gpu_gib:
        where = f"On a GPU of {gpu_gib:g} GiB"
    else:
        device = "CPU" if memory.device_type == "cpu" else "GPU"
        where = f"On this machine's {device} (`--gpu_gib 24` asks about a card)"
    _, explanation = memory.choose(available)
    return f"{where}, in {str(memory.dtype).removeprefix('torch.')}:\n{explanation}"


def describe_sharing(args: TrainArgs, sources: list[Source], data_ranks: int) -> str:
    packs = math.ceil(plan_run(args, sources, data_ranks).packs_per_step / data_ranks)
    sharing = replace(args, data=replace(args.data, share_prefixes=True))
    tokens = sum(int(source.sizes.sum()) for source in sources)
    steps = max(min(SIMULATED_TOKENS, tokens) // (packs * args.seq_len), 1)
    # One epoch at most, or rows that meet themselves would pass for a saving.
    planned = list(islice(steps_of(Packer(sources, args.seq_len, args.seed, 1), sharing, packs), steps))
    computed = sum(len(batch.x) for step in planned for batch in step.batches)
    saving = sum(step.tokens for step in planned) / computed
    line = f"{saving:.2f} times fewer tokens are computed, within one epoch"
    return line if args.data.share_prefixes else f"Off. With `data.share_prefixes: true`, {line}"

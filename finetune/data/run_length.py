"""Warnings about a run that is too short or too long for its data, each with the setting that mends it."""

import math
from collections.abc import Sequence

from finetune.args import TrainArgs
from finetune.data.findings import count_of
from finetune.data.order import Packer
from finetune.data.source import Source
from finetune.records import RunPlan

FEW_STEPS = 30
ENOUGH_STEPS = 100
MANY_EPOCHS = 20
SMALL_PART = 0.5  # of an epoch
SIMULATED_PACKS = 100
SIMULATED_TOKENS = 2**18


def length_warnings(args: TrainArgs, sources: Sequence[Source], plan: RunPlan) -> list[str]:
    epochs = args.epochs or _epochs_of(args, sources, plan)
    steps_in_an_epoch = plan.total_steps / epochs
    length = "Set `epochs: {}`" if args.epochs else "Set `epochs: {}` in place of `max_steps`"
    warnings = []
    if epochs > MANY_EPOCHS:
        warnings.append(
            f"The run sees each row {epochs:,.0f} times, and may learn them by heart. {length.format(5)}."
        )
    if epochs < SMALL_PART:
        steps = f"about {count_of(round(steps_in_an_epoch), 'update')}"
        warnings.append(f"The run sees only {epochs:.1%} of the data. {length.format(1)}, for {steps}.")
    elif plan.total_steps < FEW_STEPS:
        mend = _for_more_steps(args, sources, plan, epochs)
        warnings.append(
            f"The run makes only {count_of(plan.total_steps, 'update')}, which teaches little. {mend}"
        )
    return warnings


def _epochs_of(args: TrainArgs, sources: Sequence[Source], plan: RunPlan) -> float:
    planned = plan.total_steps * plan.packs_per_step
    simulated = min(planned, SIMULATED_PACKS, max(SIMULATED_TOKENS // args.seq_len, 1))
    packer = Packer(sources, args.seq_len, args.seed)
    for _ in range(simulated):
        next(packer)
    return packer.epochs_done * planned / simulated


def _for_more_steps(args: TrainArgs, sources: Sequence[Source], plan: RunPlan, epochs: float) -> str:
    epoch_tokens = sum(int(source.sizes.sum()) for source in sources)
    epochs = min(max(math.ceil(epochs), 3), MANY_EPOCHS)
    wanted = epochs * epoch_tokens / ENOUGH_STEPS  # tokens in a step
    longest = max(int(source.sizes.max()) for source in sources)
    seq_len = min(args.seq_len, 64 * math.ceil(max(wanted, longest) / 64))
    packs = max(round(wanted / seq_len), 1)
    settings = [f"epochs: {epochs}"] if epochs != args.epochs else []
    if seq_len < args.seq_len:
        settings.append(f"seq_len: {seq_len}")
    if packs < plan.packs_per_step:
        settings.append(f"packs_per_step: {packs}")
        settings += ["num_microbatches: 1"] if args.num_microbatches > 1 else []
    if not settings:
        return "Add rows, or raise `epochs`."
    instead = "" if args.epochs else ", without `max_steps`"
    return "Set " + " and ".join(f"`{setting}`" for setting in settings) + f"{instead}."

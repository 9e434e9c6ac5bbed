"""Warnings about a run that is too short or too long for its data, each with the setting that mends it."""

import math
from collections.abc import Sequence

import numpy as np

from finetune.args import TrainArgs
from finetune.data.findings import count_of
from finetune.data.order import Packer
from finetune.data.source import Source
from finetune.records import RunPlan

FEW_STEPS = 30
ENOUGH_STEPS = 100
USUAL_EPOCHS = 5
MANY_EPOCHS = 20
SMALL_PART = 0.5  # of an epoch
FEWEST_ROWS_FOR_AN_OUTLIER = 20
SIMULATED_PACKS = 100
SIMULATED_TOKENS = 2**18


def length_warnings(args: TrainArgs, sources: Sequence[Source], plan: RunPlan) -> list[str]:
    epochs = args.epochs or _epochs_of(args, sources, plan)
    if epochs > MANY_EPOCHS:
        problem = f"sees each row {epochs:,.0f} times, and may learn them by heart"
    elif epochs < SMALL_PART:
        problem = f"sees only {epochs:.1%} of the data"
    elif plan.total_steps < FEW_STEPS:
        problem = f"makes only {count_of(plan.total_steps, 'update')}, which teaches little"
    else:
        return []
    return [f"The run {problem}. {_mend(args, sources, plan, epochs)}"]


def longest_but_outliers(chat_sizes: np.ndarray, step_tokens: float) -> int:
    """An outlier would make every step over four times as large. At most one row in a hundred is one."""
    if len(chat_sizes) < FEWEST_ROWS_FOR_AN_OUTLIER:
        return int(chat_sizes.max(initial=0))
    most_outliers = max(len(chat_sizes) // 100, 1)
    usual = np.sort(chat_sizes)[-1 - most_outliers]
    return int(chat_sizes[chat_sizes <= 4 * max(usual, step_tokens)].max())


def _epochs_of(args: TrainArgs, sources: Sequence[Source], plan: RunPlan) -> float:
    planned = plan.total_steps * plan.packs_per_step
    simulated = min(planned, SIMULATED_PACKS, max(SIMULATED_TOKENS // args.seq_len, 1))
    packer = Packer(sources, args.seq_len, args.seed)
    for _ in range(simulated):
        next(packer)
    return packer.epochs_done * planned / simulated


def _mend(args: TrainArgs, sources: Sequence[Source], plan: RunPlan, epochs: float) -> str:
    """A usual number of epochs, and smaller steps if those would make too few updates."""
    steps_in_an_epoch = plan.total_steps / epochs
    most = max(round(epochs), USUAL_EPOCHS) if epochs <= MANY_EPOCHS else USUAL_EPOCHS
    epochs = min(math.ceil(ENOUGH_STEPS / steps_in_an_epoch), most)
    settings: dict[str, float] = {"epochs": epochs} if epochs != args.epochs else {}
    outliers = 0
    if epochs * steps_in_an_epoch < 2 * FEW_STEPS:
        step_tokens = epochs * sum(int(source.sizes.sum()) for source in sources) / ENOUGH_STEPS
        chats = np.concatenate([source.chat_sizes for source in sources])
        longest = longest_but_outliers(chats, step_tokens)
        outliers = int((chats > longest).sum())
        seq_len = min(args.seq_len, 64 * math.ceil(max(step_tokens, longest) / 64))
        packs = max(round(step_tokens / seq_len), 1)
        if seq_len < args.seq_len:
            settings["seq_len"] = seq_len
        if packs < plan.packs_per_step:
            settings["packs_per_step"] = packs
            if args.num_microbatches > 1:
                settings["num_microbatches"] = 1
    if not settings:
        return "Add rows, or raise `epochs`."
    instead = "" if args.epochs else ", without `max_steps`"
    if outliers:
        instead += f", which leaves {count_of(outliers, 'very long row')} to `data.too_long`"
    return "Set " + " and ".join(f"`{key}: {value}`" for key, value in settings.items()) + f"{instead}."

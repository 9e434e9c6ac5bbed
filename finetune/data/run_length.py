"""The epochs that fit the data, and warnings about a given length that does not."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from finetune.args import TrainArgs
from finetune.data.findings import count_of
from finetune.data.order import Packer
from finetune.data.source import Source
from finetune.records import RunPlan

ENOUGH_TRAINED_TOKENS = 60_000  # a file with fewer is seen again
LABEL_TOKENS = 12  # an answer this short says little, and bears more epochs
FEWEST_UPDATES = 50  # if the rows allow fewer, there are more epochs
MOST_EPOCHS = 10

FEW_STEPS = 30
MANY_EPOCHS = 20
SMALL_PART = 0.5  # of an epoch
SIMULATED_PACKS = 100
SIMULATED_TOKENS = 2**18


def usual_epochs(sources: Sequence[Source]) -> int:
    targets = np.concatenate([source.targets for source in sources])
    most = 5 if targets.mean() <= LABEL_TOKENS else 3
    return int(np.clip(round(ENOUGH_TRAINED_TOKENS / targets.sum()), 1, most))


def epochs_for(args: TrainArgs, sources: Sequence[Source]) -> int:
    """The updates are counted for one GPU, so that the choice does not depend on the machine."""
    packs_per_step = args.packs_per_step or args.batch_size * args.num_microbatches
    enough_packs = (FEWEST_UPDATES - 1) * packs_per_step + 1
    for epochs in range(usual_epochs(sources), MOST_EPOCHS):
        packs = islice(Packer(sources, args.seq_len, args.seed, epochs), enough_packs)
        if sum(1 for _ in packs) == enough_packs:
            return epochs
    return MOST_EPOCHS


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
    return [f"The run {problem}. `finetune init` chooses a length and a step's size that fit the data."]


def _epochs_of(args: TrainArgs, sources: Sequence[Source], plan: RunPlan) -> float:
    planned = plan.total_steps * plan.packs_per_step
    simulated = min(planned, SIMULATED_PACKS, max(SIMULATED_TOKENS // args.seq_len, 1))
    packer = Packer(sources, args.seq_len, args.seed)
    for _ in range(simulated):
        next(packer)
    return packer.epochs_done * planned / simulated

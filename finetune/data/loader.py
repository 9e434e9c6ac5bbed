"""The steps of a run, as one rank sees them."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from finetune.args import MAX_STEP_TOKENS, TrainArgs
from finetune.data.order import Packer
from finetune.data.source import Source
from finetune.data.tree import micro_batches
from finetune.errors import SettingError
from finetune.records import Position, RunPlan, Step

Item = TypeVar("Item")


def plan_run(args: TrainArgs, sources: Sequence[Source], data_ranks: int = 1) -> RunPlan:
    by_microbatches = args.batch_size * args.num_microbatches * data_ranks
    if args.num_microbatches > 1 and args.packs_per_step not in (None, by_microbatches):
        raise SettingError("num_microbatches", "and `packs_per_step` give different step sizes. Keep one")
    packs_per_step = args.packs_per_step or by_microbatches
    if packs_per_step * args.seq_len > MAX_STEP_TOKENS:
        raise SettingError(
            "seq_len",
            f"x {packs_per_step:,} packs is over the limit of {MAX_STEP_TOKENS:,} tokens in a step. "
            "Lower it, `batch_size`, `num_microbatches` or `packs_per_step`",
        )
    total_steps = args.max_steps or steps_left(args, sources, packs_per_step, Position())
    return RunPlan(packs_per_step, total_steps)


def steps_left(args: TrainArgs, sources: Sequence[Source], packs_per_step: int, start: Position) -> int:
    """Until `epochs` are done."""
    packs = sum(1 for _ in Packer(sources, args.seq_len, args.seed, args.epochs, start))
    return math.ceil(packs / packs_per_step)


def steps_of(
    packer: Packer,
    args: TrainArgs,
    packs_per_step: int,
    data_rank: int = 0,
    data_ranks: int = 1,
    can_share: bool = True,
) -> Iterator[Step]:
    """Every rank plans the whole step from the samples' sizes, and reads only its own packs."""
    if args.preference.loss:
        from finetune.data.pair_batches import pair_steps

        yield from pair_steps(packer, args, packs_per_step, data_rank, data_ranks, can_share)
        return
    sources = packer.sources
    while packs := list(islice(packer, packs_per_step)):
        own = [[sources[source].sample(i) for source, i in pack] for pack in packs[data_rank::data_ranks]]
        batches = micro_batches(own, args.batch_size, args.seq_len, args.data.share_prefixes)
        yield Step(
            batches,
            count=sum(int(sources[source].targets[i]) for pack in packs for source, i in pack),
            tokens=sum(int(sources[source].sizes[i]) for pack in packs for source, i in pack),
            epochs_done=packer.epochs_done,
            position=packer.position,
        )


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Prepares the next item on a thread while the current one is in use."""
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = thread.submit(next, items, None)
            yield item

"""Which groups make up each pack, and how long a run is. Only the sources, the seed and `seq_len` decide."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from finetune.args import MAX_STEP_TOKENS, TrainArgs
from finetune.data.findings import count_of
from finetune.data.source import Source
from finetune.errors import SettingError
from finetune.records import Position, RunPlan

logger = logging.getLogger(__name__)

ORDER_VERSION = 1  # raise it with any change to the packs that a seed gives
LOOKAHEAD = 256  # how many groups a pack may choose among to fill its last gap
ROWS_OF_AN_IMAGE = 8  # this many rows about one image are drawn together, so that they can share its tokens

# For choosing `epochs`
ENOUGH_TRAINED_TOKENS = 60_000  # smaller data gets more epochs, to approach this total
LABEL_TOKENS = 12  # answers this short on average are like labels, and get up to 5 epochs instead of 3
FEWEST_UPDATES = 50  # epochs are added until the run has this many steps
MOST_EPOCHS = 10

# For warning that a run is too short or too long
FEW_STEPS = 30
MANY_EPOCHS = 20
FEW_EPOCHS = 0.5
SIMULATED_PACKS = 100
SIMULATED_TOKENS = 2**18

Pack = list[tuple[int, int]]  # for each group in the pack: its source's index, and its index in that source


def _epoch_draws(sources: Sequence[Source], epoch: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row of an epoch: its source's index, and its draw (how many rows that source gave before)."""
    sizes = np.array([len(source.row_starts) - 1 for source in sources])
    total = int(sizes.sum())
    weighted = any(source.weight is not None for source in sources)
    shares = np.array([source.weight for source in sources] if weighted else sizes, float)
    shares /= shares.sum()
    firsts, lasts = epoch * sizes, (epoch + 1) * sizes
    if weighted:
        margin = len(sources) + 1  # covers the rounding of where this epoch starts and ends
        firsts = np.maximum((shares * epoch * total).astype(int) - margin, 0)
        lasts = (shares * (epoch + 1) * total).astype(int) + margin
    source_of = np.repeat(np.arange(len(sources)), lasts - firsts)
    draws = np.concatenate([np.arange(first, last) for first, last in zip(firsts, lasts, strict=True)])
    if not weighted and not any(source.shuffle for source in sources):
        return source_of, draws
    # A source's k-th row is due at time (k + 1/2) / share, which keeps the shares exact at every length.
    due = (draws + 0.5) / shares[source_of]
    skipped = epoch * total - int(firsts.sum())
    order = np.argsort(due, kind="stable")[skipped : skipped + total]
    return source_of[order], draws[order]


def _rows_drawn(source: Source, index: int, draws: np.ndarray, seed: int | None) -> np.ndarray:
    """Maps a source's ascending draws to row indices. Each pass over the source is shuffled afresh."""
    row_count = len(source.row_starts) - 1
    passes, rows = np.divmod(draws, row_count)
    if source.shuffle and seed is not None:
        numbers, starts = np.unique(passes, return_index=True)
        for number, part in zip(numbers, np.split(rows, starts[1:]), strict=False):
            # NumPy keeps RandomState's streams fixed across releases, unlike Generator's.
            random = np.random.RandomState([*divmod(seed, 2**32), index, number])
            part[:] = _shuffled(source, random)[part]  # `part` is a view, so this writes into `rows`
    return rows


def _shuffled(source: Source, random: np.random.RandomState) -> np.ndarray:
    """The rows in a random order, in which those with the same first image come in runs."""
    order = random.permutation(len(source.row_starts) - 1)
    rows, images = source.images()
    if not len(rows):
        return order
    first_image = dict(zip(rows[::-1].tolist(), images[::-1].tolist(), strict=True))
    runs: list[list[int]] = []
    latest: dict[int | None, list[int]] = {}  # an image -> its latest run
    for row in order.tolist():
        image = first_image.get(row)
        if image is None or image not in latest or len(latest[image]) == ROWS_OF_AN_IMAGE:
            latest[image] = []
            runs.append(latest[image])
        latest[image].append(row)
    return np.concatenate([runs[index] for index in random.permutation(len(runs))])


def _epoch_order(sources: Sequence[Source], seed: int | None, epoch: int, share: float) -> np.ndarray:
    """[groups, 3]: (source, group, size) for the first `share` of an epoch's rows."""
    source_of, draws = _epoch_draws(sources, epoch)
    kept = max(round(share * len(draws)), 1 if epoch == 0 else 0)  # however short, a run trains on something
    source_of, draws = source_of[:kept], draws[:kept]
    firsts, counts = np.empty((2, kept), np.int64)  # each row's first group, and its number of groups
    for index, source in enumerate(sources):
        own = source_of == index
        rows = _rows_drawn(source, index, draws[own], seed)
        firsts[own] = source.row_starts[rows]
        counts[own] = source.row_starts[rows + 1] - source.row_starts[rows]

    source_of = np.repeat(source_of, counts)
    row_offsets = np.cumsum(counts) - counts
    groups = np.repeat(firsts - row_offsets, counts) + np.arange(len(source_of))
    sizes = np.empty_like(groups)
    for index, source in enumerate(sources):
        sizes[source_of == index] = source.sizes[groups[source_of == index]]
    return np.stack([source_of, groups, sizes], axis=1)


class Packer(Iterator[Pack]):
    """Packs whole groups, first fit. Each epoch is used up before the next, so one pack may span both.

    Without `epochs` it never ends. A `seed` of None keeps the files' order.
    A prompt that the model answers itself has the size 1, so `seq_len` then counts the prompts in a pack.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        seq_len: int,
        seed: int | None,
        epochs: float | None = None,
        start: Position | None = None,
    ) -> None:
        self.sources = sources
        self._seq_len = seq_len
        self._seed = seed
        self._swaps = not any(len(source.images()[0]) for source in sources)  # swaps part an image's rows
        self._epochs = np.inf if epochs is None else epochs
        self._enter(start or Position())

    @property
    def position(self) -> Position:
        return Position(self._epoch, self._drawn, tuple(self._waiting))

    @property
    def epochs_done(self) -> float:
        return self._epoch + (self._drawn - len(self._waiting)) / max(self._epoch_length, 1)

    def _enter(self, position: Position) -> None:
        self._epoch = position.epoch
        share = float(np.clip(self._epochs - self._epoch, 0, 1))
        self._order = _epoch_order(self.sources, self._seed, self._epoch, share)
        if self.sources[0].has_prompts:
            self._order[:, 2] = 1
        self._epoch_length = len(self._order) / (share or 1)
        # A stored position may lie past the end, if `epochs` was lowered since.
        self._drawn = min(position.drawn, len(self._order))
        self._waiting = [place for place in position.waiting if place < len(self._order)]

    def __next__(self) -> Pack:
        pack: Pack = []
        room = self._seq_len
        while True:
            fresh = range(self._drawn, min(self._drawn + LOOKAHEAD - len(self._waiting), len(self._order)))
            self._waiting += fresh
            self._drawn += len(fresh)
            if not self._waiting and self._epoch + 1 < self._epochs:
                self._enter(Position(self._epoch + 1))
            elif taken := self._fill(pack, room):
                room -= taken
            elif pack:
                return pack
            else:
                raise StopIteration

    def _fill(self, pack: Pack, room: int) -> int:
        """Moves each waiting group that fits into the pack, oldest first. Returns the tokens moved."""
        sizes = self._order[self._waiting, 2]
        stays = np.ones(len(sizes), bool)
        gap = room
        moved = []
        while (fits := np.flatnonzero(stays & (sizes <= gap))).size:
            moved.append(fits[0])
            stays[fits[0]] = False
            gap -= int(sizes[fits[0]])
        # Swapping one packed group for a longer waiting one closes most of the gap. The oldest stays in.
        gains = sizes - sizes[moved[1:], None]  # [moved - 1, waiting]
        gains[~stays | (gains > gap)] = 0
        if self._swaps and gains.max(initial=0) > 0:
            shorter, longer = np.unravel_index(gains.argmax(), gains.shape)
            moved[shorter + 1] = longer
            gap -= int(gains.max())
        places = [self._waiting.pop(index) for index in sorted(moved, reverse=True)]
        pack += [(source, group) for source, group, _ in self._order[places[::-1]].tolist()]
        return room - gap


def train_packer(args: TrainArgs, sources: Sequence[Source], start: Position | None = None) -> Packer:
    """The run's packs. With a reward or a teacher, a pack is a whole step's prompts."""
    room = args.reinforcement.prompts if args.reinforcement.is_on else args.seq_len
    return Packer(sources, room, args.seed, args.epochs, start)


def room_for(sources: Sequence[Source], seq_len: int) -> int:
    """A pack size that fits every group, for sources whose rows were allowed to exceed `seq_len`."""
    return max(seq_len, *(int(source.sizes.max()) for source in sources))


# --- The length of a run


def plan_steps(args: TrainArgs, sources: Sequence[Source], data_ranks: int = 1) -> RunPlan:
    by_microbatches = args.batch_size * args.num_microbatches * data_ranks
    if args.num_microbatches > 1 and args.packs_per_step not in (None, by_microbatches):
        raise SettingError("num_microbatches", "and `packs_per_step` give different step sizes. Keep one")
    packs_per_step = 1 if args.reinforcement.is_on else args.packs_per_step or by_microbatches
    if packs_per_step * args.seq_len > MAX_STEP_TOKENS:
        raise SettingError(
            "seq_len",
            f"x {packs_per_step:,} packs is over the limit of {MAX_STEP_TOKENS:,} tokens in a step. "
            "Lower it, `batch_size`, `num_microbatches` or `packs_per_step`",
        )
    return RunPlan(packs_per_step, args.max_steps or steps_left(args, sources, packs_per_step, Position()))


def steps_left(args: TrainArgs, sources: Sequence[Source], packs_per_step: int, start: Position) -> int:
    """The number of steps from `start` until `epochs` are done."""
    packs = sum(1 for _ in train_packer(args, sources, start))
    return math.ceil(packs / packs_per_step)


def seek(
    args: TrainArgs,
    sources: Sequence[Source],
    plan: RunPlan,
    steps_done: int,
    saved: dict[str, Any] | None,
    same_data: bool,
) -> Position:
    """Implements `Task.seek` for a task whose steps come from a Packer."""
    position = Position(saved["epoch"]) if saved else Position()
    if saved and same_data:
        position = Position(saved["epoch"], saved["drawn"], tuple(saved["waiting"]))
    elif saved:
        logger.warning(f"The place in the old data means nothing now, so epoch {position.epoch + 1} restarts")
    if args.epochs and steps_done:
        plan.total_steps = steps_done + steps_left(args, sources, plan.packs_per_step, position)
    return position


def usual_epochs(sources: Sequence[Source]) -> int:
    targets = np.concatenate([source.targets for source in sources])
    most = 5 if targets.mean() <= LABEL_TOKENS else 3
    return int(np.clip(round(ENOUGH_TRAINED_TOKENS / targets.sum()), 1, most))


def epochs_for(args: TrainArgs, sources: Sequence[Source]) -> int:
    """The default `epochs`. Steps are counted as if on one GPU, so the machine does not affect it."""
    if args.reinforcement.is_on:
        rows = sum(len(source.rows) for source in sources)
        return math.ceil(FEW_STEPS * args.reinforcement.prompts / rows)
    packs_per_step = args.packs_per_step or args.batch_size * args.num_microbatches
    enough_packs = (FEWEST_UPDATES - 1) * packs_per_step + 1
    for epochs in range(usual_epochs(sources), MOST_EPOCHS):
        packs = islice(Packer(sources, args.seq_len, args.seed, epochs), enough_packs)
        if sum(1 for _ in packs) == enough_packs:
            return epochs
    return MOST_EPOCHS


def length_warnings(args: TrainArgs, sources: Sequence[Source], plan: RunPlan) -> list[str]:
    if args.reinforcement.is_on:  # each step samples new answers, so neither few nor many epochs do harm
        return []
    epochs = args.epochs
    if not epochs:  # `max_steps` sets the length, so estimate the epochs from the first packs
        planned = plan.total_steps * plan.packs_per_step
        simulated = min(planned, SIMULATED_PACKS, max(SIMULATED_TOKENS // args.seq_len, 1))
        packer = Packer(sources, args.seq_len, args.seed)
        list(islice(packer, simulated))
        epochs = packer.epochs_done * planned / simulated
    if epochs > MANY_EPOCHS:
        problem = f"sees each row {epochs:,.0f} times, and may learn them by heart"
    elif epochs < FEW_EPOCHS:
        problem = f"sees only {epochs:.1%} of the data"
    elif plan.total_steps < FEW_STEPS:
        problem = f"makes only {count_of(plan.total_steps, 'update')}, which teaches little"
    else:
        return []
    return [f"The run {problem}. `finetune init` chooses a length and a step's size that fit the data."]

"""Which samples make up each pack, and how many steps a run has."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from finetune.args import TrainArgs
from finetune.data.findings import count_of
from finetune.data.source import Source
from finetune.records import Position, RunPlan

# --- Sources with weights. A source's weight is its share of the rows that are drawn.


def weighted_draws(
    weights: Sequence[float | None], epoch: int, epoch_rows: int
) -> tuple[np.ndarray, list[np.ndarray], int]:
    """Each source's share; its draws in and around the epoch; and how many of all those precede the epoch."""
    shares = np.array(weights, float)
    shares /= shares.sum()
    # A margin on both sides covers the rounding of where this epoch starts and ends.
    margin = len(weights) + 1
    firsts = np.maximum((shares * epoch * epoch_rows).astype(int) - margin, 0)
    lasts = (shares * (epoch + 1) * epoch_rows).astype(int) + margin
    draws = [np.arange(first, last) for first, last in zip(firsts, lasts, strict=True)]
    return shares, draws, epoch * epoch_rows - int(firsts.sum())


# --- Which samples make up each pack: a function of the sources, the seed and `seq_len` alone.

ORDER_VERSION = 1  # raise it with any change to the packs that a seed gives
LOOKAHEAD = 256  # how many samples a pack may choose among to fill its last gap

Pack = list[tuple[int, int]]  # (source, sample)


def _epoch_rows(sources: Sequence[Source], epoch: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row of an epoch: its source, and its draw, which is how many rows that source gave before."""
    sizes = np.array([len(source.row_starts) - 1 for source in sources])
    total = int(sizes.sum())
    weighted = any(source.weight is not None for source in sources)
    if weighted:
        shares, draws, skipped = weighted_draws([source.weight for source in sources], epoch, total)
    else:
        shares = sizes / total
        draws = [np.arange(epoch * size, (epoch + 1) * size) for size in sizes]
        skipped = 0
    source_of = np.repeat(np.arange(len(sources)), [len(draw) for draw in draws])
    all_draws = np.concatenate(draws)
    if not weighted and not any(source.shuffle for source in sources):
        return source_of, all_draws
    # A source's k-th row is due at time (k + 1/2) / share, which keeps the shares exact at every length.
    due = (all_draws + 0.5) / shares[source_of]
    order = np.argsort(due, kind="stable")[skipped : skipped + total]
    return source_of[order], all_draws[order]


def _rows_drawn(source: Source, index: int, draws: np.ndarray, seed: int | None) -> np.ndarray:
    """The row that each of a source's rising draws gives. Each pass over it is shuffled afresh."""
    row_count = len(source.row_starts) - 1
    passes, rows = np.divmod(draws, row_count)
    if source.shuffle and seed is not None:
        numbers, starts = np.unique(passes, return_index=True)
        for number, part in zip(numbers, np.split(rows, starts[1:]), strict=False):
            # NumPy keeps RandomState's streams fixed across releases, unlike Generator's.
            random = np.random.RandomState([*divmod(seed, 2**32), index, number])
            part[:] = random.permutation(row_count)[part]  # a view of `rows`
    return rows


def _epoch_samples(sources: Sequence[Source], seed: int | None, epoch: int, share: float) -> np.ndarray:
    """[samples, 3]: (source, sample, size) for the first `share` of an epoch's rows."""
    source_of, draws = _epoch_rows(sources, epoch)
    kept = round(share * len(draws))
    if epoch == 0:
        kept = max(kept, 1)  # however short, a run trains on something
    source_of = source_of[:kept]
    draws = draws[:kept]
    first_sample = np.empty(kept, np.int64)
    sample_count = np.empty(kept, np.int64)
    for index, source in enumerate(sources):
        own = source_of == index
        rows = _rows_drawn(source, index, draws[own], seed)
        first_sample[own] = source.row_starts[rows]
        sample_count[own] = source.row_starts[rows + 1] - source.row_starts[rows]

    source_of = np.repeat(source_of, sample_count)
    row_offsets = np.cumsum(sample_count) - sample_count
    samples = np.repeat(first_sample - row_offsets, sample_count) + np.arange(len(source_of))
    sizes = np.empty_like(samples)
    for index, source in enumerate(sources):
        sizes[source_of == index] = source.sizes[samples[source_of == index]]
    return np.stack([source_of, samples, sizes], axis=1)


def room_for(sources: Sequence[Source], seq_len: int) -> int:
    """The size of a pack, for sources that may have been let grow past `seq_len`."""
    return max(seq_len, *(int(source.sizes.max()) for source in sources))


class Packer(Iterator[Pack]):
    """Whole samples, first fit. An epoch is used up before the next begins, in mid-pack if need be.

    Without `epochs` it never ends. A `seed` of None keeps the files' order.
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
        self._drawn = position.drawn
        self._waiting = list(position.waiting)  # places in `order` that are drawn, but in no pack yet
        share = float(np.clip(self._epochs - self._epoch, 0, 1))
        self.order = _epoch_samples(self.sources, self._seed, self._epoch, share)
        self._epoch_length = len(self.order) / (share or 1)

    def __next__(self) -> Pack:
        pack: Pack = []
        room = self._seq_len
        while True:
            wanted = LOOKAHEAD - len(self._waiting)
            fresh = range(self._drawn, min(self._drawn + wanted, len(self.order)))
            self._waiting += fresh
            self._drawn += len(fresh)
            if not self._waiting and self._epoch + 1 < self._epochs:
                self._enter(Position(self._epoch + 1))
                continue
            taken = self._fill(pack, room)
            if not taken:
                break
            room -= taken
        if not pack:
            raise StopIteration
        return pack

    def _fill(self, pack: Pack, room: int) -> int:
        """Moves each waiting sample that fits into the pack, oldest first. Returns the tokens moved."""
        sizes = self.order[self._waiting, 2]
        stays = np.ones(len(sizes), bool)
        gap = room
        moved = []
        while True:
            fits = np.flatnonzero(stays & (sizes <= gap))
            if not fits.size:
                break
            oldest = fits[0]
            moved.append(oldest)
            stays[oldest] = False
            gap -= int(sizes[oldest])
        # One exchange for a slightly longer sample closes most of the gap. The oldest always goes.
        gains = sizes - sizes[moved[1:], None]  # [moved - 1, waiting]
        gains[~stays | (gains > gap)] = 0
        if gains.max(initial=0) > 0:
            shorter, longer = np.unravel_index(gains.argmax(), gains.shape)
            moved[shorter + 1] = longer
            gap -= int(gains.max())
        moved.sort()
        places = [self._waiting[index] for index in moved]
        for index in reversed(moved):
            del self._waiting[index]
        pack += [(source, sample) for source, sample, _ in self.order[places].tolist()]
        return room - gap


# --- The epochs that fit the data, and warnings about a given length that does not.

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

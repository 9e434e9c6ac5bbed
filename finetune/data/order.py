"""Which samples make up each pack: a function of the sources, the seed and `seq_len` alone."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from finetune.records import Position

if TYPE_CHECKING:
    from finetune.data.source import Source

ORDER_VERSION = 1  # raise it with any change to the packs that a seed gives
LOOKAHEAD = 256  # how many samples a pack may choose among to fill its last gap

Pack = list[tuple[int, int]]  # (source, sample)


def _epoch_rows(sources: Sequence["Source"], epoch: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row of an epoch: its source, and how many rows that source gave before it."""
    sizes = np.array([len(source.row_starts) - 1 for source in sources])
    total = int(sizes.sum())
    if all(source.weight is None for source in sources):
        draws = [np.arange(epoch * size, (epoch + 1) * size) for size in sizes]
        shares, skipped = sizes / total, 0
        if not any(source.shuffle for source in sources):
            return np.repeat(np.arange(len(sources)), sizes), np.concatenate(draws)
    else:
        shares = np.array([source.weight for source in sources], float)
        shares /= shares.sum()
        # A margin on both sides covers the rounding of where this epoch starts and ends.
        margin = len(sources) + 1
        firsts = np.maximum((shares * epoch * total).astype(int) - margin, 0)
        lasts = (shares * (epoch + 1) * total).astype(int) + margin
        draws = [np.arange(first, last) for first, last in zip(firsts, lasts, strict=True)]
        skipped = epoch * total - int(firsts.sum())
    # A source's k-th row is due at time (k + 1/2) / share, which keeps the shares exact at every length.
    due = np.concatenate([(draw + 0.5) / share for draw, share in zip(draws, shares, strict=True)])
    order = np.argsort(due, kind="stable")[skipped : skipped + total]
    return np.repeat(np.arange(len(sources)), [len(draw) for draw in draws])[order], np.concatenate(draws)[
        order
    ]


def _epoch_samples(sources: Sequence["Source"], seed: int | None, epoch: int, share: float) -> np.ndarray:
    """(source, sample, size) for the first `share` of an epoch's rows."""
    source_of, draws = _epoch_rows(sources, epoch)
    kept = round(share * len(draws)) or int(epoch == 0)
    source_of, draws = source_of[:kept], draws[:kept]
    first_sample, sample_count = np.empty((2, kept), np.int64)
    for index, source in enumerate(sources):
        row_count = len(source.row_starts) - 1
        passes, rows = np.divmod(draws[source_of == index], row_count)
        if source.shuffle and seed is not None:
            numbers, starts = np.unique(passes, return_index=True)
            for number, part in zip(numbers, np.split(rows, starts[1:]), strict=False):
                # NumPy keeps RandomState's streams fixed across releases, unlike Generator's.
                random = np.random.RandomState([*divmod(seed, 2**32), index, number])
                part[:] = random.permutation(row_count)[part]
        first_sample[source_of == index] = source.row_starts[rows]
        sample_count[source_of == index] = source.row_starts[rows + 1] - source.row_starts[rows]

    source_of = np.repeat(source_of, sample_count)
    row_offsets = np.cumsum(sample_count) - sample_count
    samples = np.repeat(first_sample - row_offsets, sample_count) + np.arange(len(source_of))
    sizes = np.empty_like(samples)
    for index, source in enumerate(sources):
        sizes[source_of == index] = source.sizes[samples[source_of == index]]
    return np.stack([source_of, samples, sizes], axis=1)


class Packer(Iterator[Pack]):
    """Whole samples, first fit. An epoch is used up before the next begins, in mid-pack if need be.

    Without `epochs` it never ends. A `seed` of None keeps the files' order.
    """

    def __init__(
        self,
        sources: Sequence["Source"],
        seq_len: int,
        seed: int | None,
        epochs: float | None = None,
        start: Position | None = None,
    ) -> None:
        self.sources, self._seq_len, self._seed = sources, seq_len, seed
        self._epochs = np.inf if epochs is None else epochs
        self._enter(start or Position())

    @property
    def position(self) -> Position:
        return Position(self._epoch, self._drawn, tuple(self._waiting))

    @property
    def epochs_done(self) -> float:
        return self._epoch + (self._drawn - len(self._waiting)) / max(self._epoch_length, 1)

    def _enter(self, position: Position) -> None:
        self._epoch, self._drawn, self._waiting = position.epoch, position.drawn, list(position.waiting)
        share = float(np.clip(self._epochs - self._epoch, 0, 1))
        self.order = _epoch_samples(self.sources, self._seed, self._epoch, share)
        self._epoch_length = len(self.order) / (share or 1)

    def __next__(self) -> Pack:
        pack: Pack = []
        room = self._seq_len
        while True:
            drawn = max(min(self._drawn + LOOKAHEAD - len(self._waiting), len(self.order)), self._drawn)
            self._waiting += range(self._drawn, drawn)
            self._drawn = drawn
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
        stays, gap, moved = np.ones(len(sizes), bool), room, []
        while (fits := np.flatnonzero(stays & (sizes <= gap))).size:
            stays[fits[0]], gap = False, gap - int(sizes[fits[0]])
            moved.append(fits[0])
        # One exchange for a slightly longer sample closes most of the gap. The oldest always goes.
        gains = (sizes - sizes[moved[1:], None]) * stays
        gains[gains > gap] = 0
        if gains.max(initial=0) > 0:
            shorter, longer = np.unravel_index(gains.argmax(), gains.shape)
            moved[shorter + 1], gap = longer, gap - int(gains.max())
        places = [self._waiting.pop(index) for index in sorted(moved, reverse=True)][::-1]
        pack += [(source, sample) for source, sample, _ in self.order[places].tolist()]
        return room - gap

"""From our flat batches to the rectangles that transformers takes."""

import math
from typing import NamedTuple

import numpy as np

from finetune.records import Batch
from model.attention import branches

PACKED_WIDTH = 512  # a row's mask is a dense square. Longer samples get a row each


class Rows(NamedTuple):
    tokens: np.ndarray  # (rows, width). Padding comes last, where no sample sees it
    positions: np.ndarray | None  # None if each row is one sample
    places: np.ndarray  # of the batch's `rows`, in the flattened tokens


def samples_of(batch: Batch) -> list[Batch]:
    """Each branch of the trees, with a copy of the prefix that it shared."""
    samples = []
    for length, path in branches(batch.positions):
        first = path[-length]
        own = (batch.rows >= first) & (batch.rows < first + length)
        rows = batch.positions[batch.rows[own]]
        predictions = (rows, batch.targets[own], batch.counts[own])
        samples.append(Batch(batch.x[path], batch.y[path], batch.positions[path], *predictions))
    return samples


def _joined(samples: list[Batch]) -> Batch:
    starts = np.cumsum([0, *(len(sample.x) for sample in samples[:-1])])
    return Batch(
        x=np.concatenate([sample.x for sample in samples]),
        y=np.concatenate([sample.y for sample in samples]),
        positions=np.concatenate([sample.positions for sample in samples]),
        rows=np.concatenate([start + sample.rows for start, sample in zip(starts, samples, strict=True)]),
        targets=np.concatenate([sample.targets for sample in samples]),
        counts=np.concatenate([sample.counts for sample in samples]),
    )


def cut(batches: list[Batch], capacity: int, packed_width: int) -> list[Batch]:
    """The same samples with nothing shared, in batches of `capacity` tokens at most.

    Samples beyond `packed_width` need a row each. Those of like length go together, and their padding counts.
    """
    if any(batch.pairs for batch in batches):  # those come so already, and must stay whole
        return batches
    samples = [sample for batch in batches for sample in samples_of(batch)]
    samples.sort(key=lambda sample: -len(sample.x))
    groups: list[list[Batch]] = []
    room = 0
    for sample in samples:
        longest = len(groups[-1][0].x) if groups else 0
        size = longest if longest > packed_width else len(sample.x)
        if size > room or not groups:
            groups.append([])
            room = capacity
            size = len(sample.x)
        groups[-1].append(sample)
        room -= size
    return [_joined(group) for group in groups]


def in_rows(batch: Batch, packed_width: int) -> Rows:
    """The batch must be one that `cut` gave."""
    sizes = batch.sizes
    packs = max(sizes) <= packed_width
    count = math.ceil(len(batch.x) / packed_width) if packs else len(sizes)
    while True:
        fills = np.zeros(count, np.int64)
        corners = []  # each sample's row and first column
        for size in sizes:
            row = int(fills.argmin())
            corners.append((row, int(fills[row])))
            fills[row] += size
        if not packs or fills.max() <= packed_width:
            break
        count += 1

    width = int(fills.max())
    starts = np.array([row * width + column for row, column in corners])
    places = np.repeat(starts, sizes) + batch.positions  # of every token
    tokens = np.full(count * width, batch.x[0])
    tokens[places] = batch.x
    if not packs:
        return Rows(tokens.reshape(count, width), None, places[batch.rows])
    positions = np.maximum(np.arange(width) - fills[:, None], 0)  # padding is one more sample
    positions.flat[places] = batch.positions
    return Rows(tokens.reshape(count, width), positions, places[batch.rows])

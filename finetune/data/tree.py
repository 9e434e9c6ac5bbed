"""Samples become micro-batches: prefix trees, in which each distinct token is run once.

Plain packing is the tree in which nothing is shared. model/attention.py describes the layout.
"""

from collections.abc import Sequence

import numpy as np

from finetune.data.types import Sample
from finetune.records import Batch


def idle_batch() -> Batch:
    """For a rank with nothing left to do, which must still join the others' collectives."""
    zeros = np.zeros(2, np.int64)
    return Batch(zeros, zeros, np.arange(2), np.arange(2), zeros, np.zeros(2, np.float32))


def _shared_length(first: Sample, second: Sample) -> int:
    length = min(len(first.tokens), len(second.tokens)) - 1
    differences = np.flatnonzero(first.tokens[:length] != second.tokens[:length])
    return int(differences[0]) if differences.size else length


def _relatives_together(samples: Sequence[Sample]) -> list[Sample]:
    return sorted(samples, key=lambda sample: sample.tokens[:-1].astype(np.int32).tobytes())


def build_batch(samples: Sequence[Sample], share_prefixes: bool) -> Batch:
    if share_prefixes:
        samples = _relatives_together(samples)
    tokens, predictions = [], []
    path = np.empty(0, np.int64)  # where each token of the current sample lies in the batch
    length = 0
    for index, sample in enumerate(samples):
        shared = _shared_length(samples[index - 1], sample) if share_prefixes and index else 0
        ids = sample.tokens.astype(np.int64)
        fresh = np.arange(shared, len(ids) - 1)
        tokens.append(np.stack([ids[fresh], ids[fresh + 1], fresh]))
        path = np.concatenate([path[:shared], length + fresh - shared])
        length += len(fresh)
        predictions.append((path << 32 | ids[1:])[sample.trained[1:].astype(bool)])
    distinct, counts = np.unique(np.concatenate(predictions), return_counts=True)
    x, y, positions = np.concatenate(tokens, axis=1)
    return Batch(x, y, positions, distinct >> 32, distinct & 0xFFFFFFFF, counts.astype(np.float32))


def _cut(samples: Sequence[Sample], capacity: int) -> list[list[Sample]]:
    """Cuts the depth-first order into runs whose trees fit; the prefix at each cut is run twice."""
    groups: list[list[Sample]] = []
    room = 0
    for sample in _relatives_together(samples):
        size = len(sample.tokens) - 1
        fresh = size - _shared_length(groups[-1][-1], sample) if groups else size
        if fresh > room:
            groups.append([])
            room, fresh = capacity, size
        groups[-1].append(sample)
        room -= fresh
    return groups


def micro_batches(packs: Sequence[list[Sample]], batch_size: int, seq_len: int, share: bool) -> list[Batch]:
    """As few batches of at most `batch_size * seq_len` tokens as hold these packs' samples."""
    groups = [sum(packs[i : i + batch_size], []) for i in range(0, len(packs), batch_size)]
    batches = [build_batch(group, share) for group in groups]
    if not share or len(groups) <= 1:
        return batches
    # With little to share, the packs as they came are tighter than any cut of the sorted samples.
    samples = [sample for pack in packs for sample in pack]
    regrouped = [build_batch(group, share) for group in _cut(samples, batch_size * seq_len)]
    return min(batches, regrouped, key=lambda choice: (len(choice), sum(len(batch.x) for batch in choice)))

"""Samples become micro-batches: prefix trees, in which each distinct token is run once.

Plain packing is the tree in which nothing is shared. model/attention.py describes the layout.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from finetune.data.prefixes import place_in_tree, shared_length
from finetune.data.types import Sample
from finetune.records import Batch


def idle_batch() -> Batch:
    """For a rank with nothing left to do, which must still join the others' collectives."""
    zeros = np.zeros(2, np.int64)
    return Batch(zeros, zeros, np.arange(2), np.arange(2), zeros, np.zeros(2, np.float32))


def grow_tree(
    sequences: Sequence[np.ndarray], shared_lengths: Sequence[int]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Gives the tree's tokens, their positions, and each sequence's path: where its tokens lie in the tree.

    Each sequence shares its first `shared_lengths` tokens with the one before it.
    """
    tokens, positions, paths = [], [], []
    path = np.empty(0, np.int64)
    size = 0
    for sequence, shared in zip(sequences, shared_lengths, strict=True):
        fresh = len(sequence) - shared
        tokens.append(sequence[shared:])
        positions.append(shared + np.arange(fresh))
        path = np.concatenate([path[:shared], size + np.arange(fresh)])
        paths.append(path)
        size += fresh
    return np.concatenate(tokens), np.concatenate(positions), paths


def build_batch(samples: Sequence[Sample], share_prefixes: bool) -> Batch:
    if share_prefixes:
        samples = sorted(samples, key=place_in_tree)
    batch, _ = batch_with_predictions(samples, share_prefixes)
    return batch


def batch_with_predictions(samples: Sequence[Sample], share_prefixes: bool) -> tuple[Batch, list[np.ndarray]]:
    """Also gives what each sample predicts. To share, they must be in depth-first order."""
    shared_lengths = [0] * len(samples)
    if share_prefixes:
        shared_lengths[1:] = [shared_length(*pair) for pair in pairwise(samples)]
    inputs = [sample.tokens[:-1].astype(np.int64) for sample in samples]
    x, positions, paths = grow_tree(inputs, shared_lengths)

    y = []
    predictions = []  # a place in the batch and its target, as the high and low halves of one integer
    for sample, shared, path in zip(samples, shared_lengths, paths, strict=True):
        targets = sample.tokens[1:].astype(np.int64)
        y.append(targets[shared:])
        predictions.append((path << 32 | targets)[sample.trained[1:].astype(bool)])
    distinct, counts = np.unique(np.concatenate(predictions), return_counts=True)
    rows = distinct >> 32
    targets = distinct & 0xFFFFFFFF
    return Batch(x, np.concatenate(y), positions, rows, targets, counts.astype(np.float32)), predictions


def _cut(samples: Sequence[Sample], capacity: int) -> list[list[Sample]]:
    """Cuts the depth-first order into runs whose trees fit; the prefix at each cut is run twice."""
    groups: list[list[Sample]] = []
    room = 0
    for sample in sorted(samples, key=place_in_tree):
        size = len(sample.tokens) - 1
        shared = shared_length(groups[-1][-1], sample) if groups else 0
        fresh = size - shared
        if fresh > room:
            groups.append([])
            room = capacity
            fresh = size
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

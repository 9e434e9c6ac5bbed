"""Packs become steps of micro-batches. Each is a prefix tree, in which a common prefix is computed once.

Plain packing is the tree in which nothing is shared. model/attention.py describes the layout.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise

import numpy as np

from finetune.args import TrainArgs
from finetune.data.packing import Packer
from finetune.data.types import Group, Sample, shared_length, tree_order, tree_size, unshared_size
from finetune.records import Batch, Step


def grow_tree(
    sequences: Sequence[np.ndarray], shared_lengths: Sequence[int]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Builds a prefix tree. Returns its tokens, their positions, and each sequence's indices into them.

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


def batch_with_entries(samples: Sequence[Sample], share_prefixes: bool) -> tuple[Batch, list[np.ndarray]]:
    """Builds a batch, and lists for each sample the indices of its targets in `Batch.targets`."""
    order = list(range(len(samples)))
    shared_lengths = [0] * len(samples)
    if share_prefixes:
        order.sort(key=lambda index: tree_order(samples[index]))
        shared_lengths[1:] = [shared_length(samples[a], samples[b]) for a, b in pairwise(order)]
    x, positions, paths = grow_tree([samples[i].tokens[:-1].astype(np.int64) for i in order], shared_lengths)

    y = []
    predictions = {}  # for each sample, its (index in `x`, target) pairs, each packed into one int64
    for index, shared, path in zip(order, shared_lengths, paths, strict=True):
        targets = samples[index].tokens[1:].astype(np.int64)
        y.append(targets[shared:])
        predictions[index] = (path << 32 | targets)[samples[index].trained[1:].astype(bool)]
    distinct, counts = np.unique(np.concatenate(list(predictions.values())), return_counts=True)
    rows, targets = distinct >> 32, distinct & 0xFFFFFFFF
    batch = Batch(x, np.concatenate(y), positions, rows, targets, counts.astype(np.float32))
    return batch, [distinct.searchsorted(predictions[index]) for index in range(len(samples))]


def build_batch(samples: Sequence[Sample], share_prefixes: bool) -> Batch:
    return batch_with_entries(samples, share_prefixes)[0]


def idle_batch() -> Batch:
    """A dummy batch with no loss, so that a rank with no work still joins the other ranks' collectives."""
    zeros = np.zeros(2, np.int64)
    return Batch(zeros, zeros, np.arange(2), np.arange(2), zeros, np.zeros(2, np.float32))


def samples_of(groups: Sequence[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def cut_packs(
    packs: list[list[Group]], args: TrainArgs, can_share: bool = True
) -> list[tuple[list[Group], bool]]:
    """The groups of each micro-batch, and whether it shares prefixes. No group is split.

    A micro-batch holds `batch_size * seq_len` tokens. One that would overflow without prefix sharing
    shares even if `data.share_prefixes` is off, provided that `can_share`.
    """
    capacity = args.batch_size * args.seq_len
    share = can_share and args.data.share_prefixes
    groups = [group for pack in packs for group in pack]
    parts = [sum(packs[i : i + args.batch_size], []) for i in range(0, len(packs), args.batch_size)]
    if share and len(parts) > 1:
        # Sorting puts common prefixes together, but keep the original packs if they take less work.
        parts = min(parts, cut_groups(groups, capacity, share), key=_passes_and_tokens)
    elif not share and any(len(group.samples) > 1 for group in groups):
        # Packs were sized assuming that a group's samples share their prefix, so recut them.
        parts = cut_groups(groups, capacity, share)
    return [(part, share or (can_share and unshared_size(samples_of(part)) > capacity)) for part in parts]


def cut_groups(groups: Sequence[Group], capacity: int, share: bool) -> list[list[Group]]:
    """Cuts the groups into runs of up to `capacity` tokens: in tree order if `share`, else widest first."""
    cost = _shared_cost if share else _padded_cost
    if share:
        groups = sorted(groups, key=lambda group: tree_order(group.samples[0]))
    else:
        groups = sorted(groups, key=_width, reverse=True)
    runs: list[list[Group]] = []
    room = 0
    for group in groups:
        if not runs or (added := cost(runs[-1], group)) > room:
            runs.append([])
            room, added = capacity, cost([], group)
        runs[-1].append(group)
        room -= added
    return runs


def _shared_cost(run: list[Group], group: Group) -> int:
    """The tokens that `group` adds if it shares only with the run's last group: an upper bound."""
    before = samples_of(run[-1:])
    return tree_size(before + group.samples) - tree_size(before)


def _padded_cost(run: list[Group], group: Group) -> int:
    """The tokens that `group` adds if padded to the run's longest (first) group, as transformers may need."""
    return len(group.samples) * _width(run[0] if run else group)


def _width(group: Group) -> int:
    return max(len(sample.tokens) - 1 for sample in group.samples)


def _passes_and_tokens(parts: list[list[Group]]) -> tuple[int, int]:
    return len(parts), sum(tree_size(samples_of(part)) for part in parts)


def plain_batches(packs: list[list[Group]], args: TrainArgs) -> list[Batch]:
    return [build_batch(samples_of(groups), share) for groups, share in cut_packs(packs, args)]


def steps_of(
    packer: Packer,
    args: TrainArgs,
    packs_per_step: int,
    data_rank: int = 0,
    data_ranks: int = 1,
    make_batches: Callable[[list[list[Group]], TrainArgs], list[Batch]] = plain_batches,
) -> Iterator[Step]:
    """Every rank plans and counts the whole step, and makes micro-batches only of its own packs."""
    sources = packer.sources
    while packs := list(islice(packer, packs_per_step)):
        own = [[sources[source].group(i) for source, i in pack] for pack in packs[data_rank::data_ranks]]
        yield Step(
            make_batches(own, args),
            count=sum(int(sources[source].targets[i]) for pack in packs for source, i in pack),
            tokens=sum(sources[source].unshared_size(i) for pack in packs for source, i in pack),
            epochs_done=packer.epochs_done,
            position=packer.position,
        )


def one_ahead(steps: Iterator[Step]) -> Iterator[Step]:
    """Prefetches the next step on a thread. Not for steps that depend on the current weights."""
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, steps, None)
        while (step := upcoming.result()) is not None:
            upcoming = thread.submit(next, steps, None)
            yield step

"""Packs become steps of micro-batches, in which a shared prefix is computed once."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice, pairwise
from typing import TypeVar, cast

import numpy as np

from finetune.args import MAX_STEP_TOKENS, TrainArgs
from finetune.data.dataset import PairSource
from finetune.data.packing import Packer
from finetune.data.source import Source
from finetune.data.types import Pair, Sample, place_in_tree, shared_length, tree_size, unshared_size
from finetune.errors import SettingError
from finetune.records import Batch, Pairs, Position, RunPlan, Step

# --- Samples become micro-batches: prefix trees, in which each distinct token is run once.
#
# Plain packing is the tree in which nothing is shared. model/attention.py describes the layout.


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


# --- Pairs become micro-batches, as samples do in tree.py. Both sides of a pair always lie in the same one.


def pair_steps(
    packer: Packer, args: TrainArgs, packs_per_step: int, data_rank: int, data_ranks: int, can_share: bool
) -> Iterator[Step]:
    """Every rank reads the whole step's pairs, to count them, and lays out only its own."""
    sources = cast(Sequence[PairSource], packer.sources)
    scores_prompt = args.preference.loss == "orpo"
    while planned := list(islice(packer, packs_per_step)):
        packs = [[sources[source].pair(index) for source, index in pack] for pack in planned]
        pairs = [pair for pack in packs for pair in pack]
        supervised = [sample for pair in pairs for sample in _supervised(pair, scores_prompt)]
        yield Step(
            _micro_batches(packs[data_rank::data_ranks], args, can_share, scores_prompt),
            count=len(pairs),
            tokens=sum(unshared_size(pair.samples) for pair in pairs),
            epochs_done=packer.epochs_done,
            position=packer.position,
            chosen_tokens=sum(int(sample.trained.sum()) for sample in supervised),
        )


def pair_batch(pairs: Sequence[Pair], share_prefixes: bool, scores_prompt: bool = False) -> Batch:
    """`counts` weigh the supervised term: the chosen answers, and with `scores_prompt` their prompts."""
    members = []  # for each sample: its side, the sample as it is scored, and the mask of its answer
    for number, pair in enumerate(pairs):
        for scored, sample in zip(_supervised(pair, scores_prompt), pair.chosen, strict=True):
            members.append((2 * number, scored, sample.trained))
        members += [(2 * number + 1, sample, sample.trained) for sample in pair.rejected]
    if share_prefixes:
        members.sort(key=lambda member: place_in_tree(member[1]))
    batch, predictions = batch_with_predictions([sample for _, sample, _ in members], share_prefixes)

    distinct = batch.rows << 32 | batch.targets
    counts = np.zeros_like(batch.counts)
    answers: list[list[np.ndarray]] = [[] for _ in range(2 * len(pairs))]
    for (side, sample, is_answer), own in zip(members, predictions, strict=True):
        entries = np.searchsorted(distinct, own)  # [the sample's targets]
        answers[side].append(entries[is_answer[sample.trained]])
        if side % 2 == 0:
            counts[entries] += 1
    by_side = [np.concatenate(parts) for parts in answers]
    sides = np.repeat(np.arange(len(by_side)), [len(entries) for entries in by_side])
    ids = np.array([pair.id for pair in pairs], np.int64)
    return replace(batch, counts=counts, pairs=Pairs(ids, np.concatenate(by_side), sides))


def _supervised(pair: Pair, scores_prompt: bool) -> list[Sample]:
    """The chosen side, with the targets of the supervised term marked."""
    if not scores_prompt:
        return pair.chosen
    first, *others = pair.chosen
    trained = first.trained.copy()
    trained[1 : trained.argmax()] = True
    return [Sample(first.tokens, trained), *others]


def _micro_batches(
    packs: list[list[Pair]], args: TrainArgs, can_share: bool, scores_prompt: bool
) -> list[Batch]:
    capacity = args.batch_size * args.seq_len
    pairs = [pair for pack in packs for pair in pack]
    if can_share and args.data.share_prefixes:
        groups = [sum(packs[i : i + args.batch_size], []) for i in range(0, len(packs), args.batch_size)]
        if len(groups) > 1:  # with little to share, the packs as they came are the tighter
            groups = min(groups, _cut_shared(pairs, capacity), key=_cost)
        return [pair_batch(group, True, scores_prompt) for group in groups]

    batches = []
    for group in _cut_unshared(pairs, capacity):
        must_share = can_share and unshared_size(_samples_of(group)) > capacity  # a lone, long pair
        batches.append(pair_batch(group, must_share, scores_prompt))
    return batches


def _cut_shared(pairs: list[Pair], capacity: int) -> list[list[Pair]]:
    """Runs of relatives whose trees fit. A pair adds no more to a run than it adds to its neighbour."""
    groups: list[list[Pair]] = []
    room = 0
    for pair in sorted(pairs, key=lambda pair: place_in_tree(pair.chosen[0])):
        before = groups[-1][-1].samples if groups else []
        fresh = tree_size(before + pair.samples) - tree_size(before)
        if fresh > room or not groups:
            groups.append([])
            room = capacity
            fresh = pair.size
        groups[-1].append(pair)
        room -= fresh
    return groups


def _cut_unshared(pairs: list[Pair], capacity: int) -> list[list[Pair]]:
    """Pairs of like length go together, and fit even if each sample is padded, as transformers may need."""
    groups: list[list[Pair]] = []
    room = 0  # in samples
    for pair in sorted(pairs, key=_width, reverse=True):
        if len(pair.samples) > room:
            groups.append([])
            room = capacity // _width(pair)
        groups[-1].append(pair)
        room -= len(pair.samples)
    return groups


def _cost(groups: list[list[Pair]]) -> tuple[int, int]:
    return len(groups), sum(tree_size(_samples_of(group)) for group in groups)


def _samples_of(pairs: list[Pair]) -> list[Sample]:
    return [sample for pair in pairs for sample in pair.samples]


def _width(pair: Pair) -> int:
    return max(len(sample.tokens) - 1 for sample in pair.samples)


# --- The steps of a run, as one rank sees them.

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

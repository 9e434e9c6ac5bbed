"""Pairs become micro-batches, as samples do in tree.py. Both sides of a pair always lie in the same one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import cast

import numpy as np

from finetune.args import TrainArgs
from finetune.data.order import Packer
from finetune.data.pair import Pair
from finetune.data.pair_source import PairSource
from finetune.data.prefixes import place_in_tree, tree_size, unshared_size
from finetune.data.tree import batch_with_predictions
from finetune.data.types import Sample
from finetune.records import Batch, Pairs, Step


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

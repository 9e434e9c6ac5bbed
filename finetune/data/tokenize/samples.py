"""From a template's text, with the places of its replies, to tokens and masks."""

from bisect import bisect_left
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from finetune.data.tokenize.vocabulary import Vocabulary
from finetune.data.types import Sample, make_sample


class Part(NamedTuple):
    """The text of one training sequence, and the `start:end` of each reply that it trains."""

    text: str
    replies: list[tuple[int, int]]
    indices: list[int]  # of those replies among the messages


def samples_of(part: Part, vocabulary: Vocabulary) -> list[Sample]:
    """Trains each `start:end` span of the text after the tokens that `text[:start]` has on its own."""
    text, replies, _ = part
    cuts = sorted({0, *(found.start() for found in vocabulary.boundary.finditer(text))})
    pieces = [vocabulary.encode(text[start:end]) for start, end in pairwise([*cuts, len(text)])]
    offsets = [0, *accumulate(map(len, pieces))]
    tokens = np.concatenate(pieces)

    def cut_at(position: int) -> tuple[int, np.ndarray, bool]:
        """`text[:position]` is `tokens[:shared]` and a tail. Does the tail stay as it is in `tokens`?"""
        piece = max(bisect_left(cuts, position) - 1, 0)
        tail = vocabulary.encode(text[cuts[piece] : position])
        stays = tail.tobytes() == pieces[piece][: len(tail)].tobytes()
        return offsets[piece], tail, stays

    samples = []
    spans = []
    for start, end in replies:
        shared, tail, clean_start = cut_at(start)
        end_shared, end_tail, clean_end = cut_at(end)
        if clean_start and clean_end:
            spans.append((shared + len(tail), end_shared + len(end_tail)))
        else:  # say, a reply's first newline fuses with its header's last: a server never sees that token
            from finetune.data.tokenize.splitting import check_split_size

            if spans and end == replies[-1][1]:  # keep the conversation's end in the last sample
                samples.append(make_sample(tokens, spans))
                spans = []
            alone = np.concatenate([tokens[:shared], tail, vocabulary.encode_continuation(text[start:end])])
            samples.append(make_sample(alone, [(shared + len(tail), len(alone))]))
            check_split_size(len(samples), len(samples) * len(alone))
    if spans:
        samples.append(make_sample(tokens, spans))
    return samples

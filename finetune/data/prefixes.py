"""How much samples have in common. A sample's last token is only a target, and takes no place in a tree."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from finetune.data.types import Sample


def shared_length(first: Sample, second: Sample) -> int:
    length = min(len(first.tokens), len(second.tokens)) - 1
    differences = np.flatnonzero(first.tokens[:length] != second.tokens[:length])
    return int(differences[0]) if differences.size else length


def place_in_tree(sample: Sample) -> bytes:
    """Sorted by this, samples are in depth-first order: relatives lie together."""
    return sample.tokens[:-1].astype(np.int32).tobytes()


def unshared_size(samples: Sequence[Sample]) -> int:
    return sum(len(sample.tokens) - 1 for sample in samples)


def tree_size(samples: Sequence[Sample]) -> int:
    neighbours = pairwise(sorted(samples, key=place_in_tree))
    return unshared_size(samples) - sum(shared_length(first, second) for first, second in neighbours)

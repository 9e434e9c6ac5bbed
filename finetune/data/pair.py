"""A pair in tokens: the samples of its chosen side, and those of its rejected side."""

import hashlib
from bisect import bisect_right
from typing import NamedTuple

from finetune.data.prefixes import tree_size
from finetune.data.types import Sample


class Pair(NamedTuple):
    """A side is one sample, unless its chat format splits it. Only the answers are trained."""

    chosen: list[Sample]
    rejected: list[Sample]

    @property
    def samples(self) -> list[Sample]:
        return self.chosen + self.rejected

    @property
    def size(self) -> int:
        """What it takes of a pack: the start that its sides share counts once."""
        return tree_size(self.samples)

    @property
    def id(self) -> int:
        """A signed 64-bit hash of its tokens and masks."""
        digest = hashlib.sha256(b"".join(_hash_of(side) for side in self))
        return int.from_bytes(digest.digest()[:8], signed=True)

    @property
    def is_tied(self) -> bool:
        return _hash_of(self.chosen) == _hash_of(self.rejected)

    def cut_to_fit(self, size: int) -> "Pair":
        """Ends all samples at one place, so a short answer stays whole. A side may be left with nothing."""
        longest = max(len(sample.tokens) for sample in self.samples)
        lengths = range(1, longest + 1)
        length = bisect_right(lengths, size, key=lambda length: self._cut_at(length).size)
        sides = self._cut_at(length)
        return Pair(*([sample for sample in side if sample.trained.any()] for side in sides))

    def _cut_at(self, length: int) -> "Pair":
        return Pair(*([Sample(tokens[:length], mask[:length]) for tokens, mask in side] for side in self))


def _hash_of(side: list[Sample]) -> bytes:
    return hashlib.sha256(b"".join(tokens.tobytes() + mask.tobytes() for tokens, mask in side)).digest()

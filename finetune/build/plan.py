"""What each block keeps between the passes, and the order in which plans are tried."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from model.attention import FLEX_BLOCK

TILE = 8192  # tokens. Tiles are not made smaller once they are down to this


class Keep(IntEnum):
    """What a block keeps for its backward pass. It computes the rest again."""

    EVERYTHING = 0
    PRODUCTS = 1  # the outputs of attention and of the large products
    ATTENTION = 2  # attention's output, the dearest byte for byte; a fused block keeps its inputs too
    INPUT = 3
    INPUT_ON_HOST = 4


@dataclass(frozen=True)
class MemoryPlan:
    keeps: tuple[Keep, ...]  # for each block
    tile: int | None = None  # how many tokens go through a feed-forward at a time

    @property
    def recomputes(self) -> bool:
        return max(self.keeps) > Keep.EVERYTHING or self.tile is not None

    def __str__(self) -> str:
        parts = [
            f"{self.keeps.count(keep)} blocks keep {keep.name.lower().replace('_', ' ')}"
            for keep in sorted(set(self.keeps))
        ]
        if self.tile:
            parts.append(f"feed-forward in tiles of {self.tile}")
        return ", ".join(parts)


def fastest_first(checkpoint: bool | str, blocks: int, tokens: int, on_gpu: bool) -> Iterator[MemoryPlan]:
    """The plans that the `checkpoint` setting allows. Each has one more block keep less."""
    if checkpoint == "auto":
        richest = Keep.EVERYTHING
        leanest = Keep.INPUT_ON_HOST if on_gpu else Keep.INPUT
    else:
        fixed = {False: Keep.EVERYTHING, True: Keep.INPUT, "offload": Keep.INPUT_ON_HOST}
        richest = leanest = fixed[checkpoint]
    for keeps in _ever_leaner(richest, leanest, blocks):
        yield MemoryPlan(keeps)

    # Every tile but the last is computed once more, so they are as few as will do.
    tile = tokens
    while checkpoint is not False and tile > TILE:
        tile = FLEX_BLOCK * math.ceil(tile / 2 / FLEX_BLOCK)
        for keeps in _ever_leaner(max(richest, Keep.INPUT), leanest, blocks):
            yield MemoryPlan(keeps, tile)


def _ever_leaner(richest: Keep, leanest: Keep, blocks: int) -> Iterator[tuple[Keep, ...]]:
    for level in range(richest, leanest):
        for leaner in range(blocks):
            yield (Keep(level + 1),) * leaner + (Keep(level),) * (blocks - leaner)
    yield (leanest,) * blocks

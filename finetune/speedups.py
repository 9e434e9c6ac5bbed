"""Recompute, offload, tiling and compile, applied to each block from outside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from finetune.offload import Offloader

Forward = Callable[..., Any]


class Keep(IntEnum):
    """What a block keeps for its backward pass. It computes the rest again."""

    EVERYTHING = 0
    PRODUCTS = 1  # the outputs of attention and of the large products
    ATTENTION = 2  # attention's output, which in a long document is the dearest byte for byte
    INPUT = 3
    INPUT_ON_HOST = 4


@dataclass(frozen=True)
class MemoryPlan:
    keeps: tuple[Keep, ...]  # for each block
    tile: int | None = None  # how many tokens go through a feed-forward at a time

    def __str__(self) -> str:
        levels = (
            f"{self.keeps.count(keep)} blocks keep {keep.name.lower().replace('_', ' ')}"
            for keep in sorted(set(self.keeps))
        )
        return ", ".join(levels) + (f", feed-forward in tiles of {self.tile}" if self.tile else "")


PRODUCT_OPS = ("mm", "addmm", "_grouped_mm", "_scaled_mm", "widened_product")


def _policy(keep: Keep, lora_rank: int, _: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = op.__name__.partition(".")[0]
    is_dear = name == "flex_attention" or name.startswith("_scaled_dot_product")
    if keep == Keep.PRODUCTS and name in PRODUCT_OPS:
        # An adapter's B widens a few columns: as large to keep as the base product, and nearly free to redo.
        is_dear = args[name == "addmm"].size(-1) != lora_rank
    return CheckpointPolicy.MUST_SAVE if is_dear else CheckpointPolicy.PREFER_RECOMPUTE


def _recomputing(forward: Forward, contexts: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **contexts, **kwargs)


def _in_tiles(feed: Forward, tile: int, x: Tensor) -> Tensor:
    parts = x.split(tile)
    for part in parts:
        torch._dynamo.maybe_mark_dynamic(part, 0)
    return torch.cat([_recomputing(feed, {}, part) for part in parts])


def speed_up(
    blocks: Sequence[nn.Module],
    plan: MemoryPlan,
    device: torch.device,
    lora_rank: int = 0,
    compile: bool = False,
    whole_graph: bool = False,
) -> None:
    """Replaces methods in place, so parameters keep their names and FSDP's hooks stay outside.

    Where a block compiles to a `whole_graph`, recomputing goes inside it, and the compiler drops what
    the backward pass does not need. Across a graph break that would silently compile nothing.
    """
    if compile:
        # All blocks share a few graphs: first or last, training or not, for each padded length.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 512
    compiled: Forward = partial(torch.compile, dynamic=False) if compile else lambda function: function
    selective = {
        keep: {"context_fn": partial(create_selective_checkpoint_contexts, partial(_policy, keep, lora_rank))}
        for keep in (Keep.PRODUCTS, Keep.ATTENTION)
    }
    offloader = Offloader(device)
    for block, keep in zip(blocks, plan.keeps, strict=True):
        methods, forward, contexts = vars(block), block.forward, selective.get(keep, {})
        if plan.tile:  # compiled in halves, so that the compiler cannot overlap the tiles
            methods.update(mix=compiled(block.mix), feed=partial(_in_tiles, compiled(block.feed), plan.tile))
            forward = partial(_recomputing, forward, contexts)
        elif keep == Keep.EVERYTHING:
            forward = compiled(forward)
        elif whole_graph:
            forward = partial(compiled(_recomputing), forward, contexts)
        else:
            forward = partial(_recomputing, compiled(forward), contexts)
        methods["forward"] = partial(offloader.run, forward) if keep == Keep.INPUT_ON_HOST else forward

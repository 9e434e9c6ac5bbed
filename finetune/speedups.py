"""Recompute and compile, applied to each block from outside."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def speed_up(blocks: Sequence[nn.Module], recompute: bool, compile: bool) -> None:
    """Replaces each `forward` in place, so parameters keep their names and FSDP's hooks stay outside."""
    for block in blocks:
        forward: Callable[..., Any] = block.forward
        if compile:
            forward = torch.compile(forward, dynamic=False)
        if recompute:
            forward = partial(_recomputed, forward)
        block.forward = forward

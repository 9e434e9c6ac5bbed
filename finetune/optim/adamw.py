"""AdamW, in PyTorch's fused kernel. All is decided on the device, so the host never waits."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from finetune.args import OptimArgs


def import_package() -> None:
    """It needs no extra."""


def build(groups: list[dict[str, Any]], optim: OptimArgs, is_lora: bool) -> torch.optim.Optimizer:
    first_beta, second_beta = optim.betas
    betas = (first_beta, second_beta)
    return torch.optim.AdamW(groups, optim.lr, betas, optim.eps, optim.weight_decay, fused=True)


def step(inner: Any, divisor: Tensor, is_bad: Tensor) -> None:
    # The fused kernel reads these two attributes, as it does under torch.amp.GradScaler:
    # it divides the gradients by the first, and does nothing if the second is set.
    inner.grad_scale = divisor
    inner.found_inf = is_bad.float()
    inner.step()


def shipped_weight(master: Tensor, read_state: Callable[[str], Tensor | None], betas: list[float]) -> Tensor:
    return master


def averaged_weights(inner: torch.optim.Optimizer, model: nn.Module) -> AbstractContextManager[None]:
    """It keeps no average: the model is scored as it is."""
    return nullcontext()

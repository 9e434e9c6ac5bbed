"""AdamW, in PyTorch's fused kernel. All is decided on the device, so the host never waits."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from finetune.args import OptimArgs
from finetune.shards import local_part


def import_package() -> None:
    """It needs no extra."""


def build(groups: list[dict[str, Any]], optim: OptimArgs, is_lora: bool) -> torch.optim.Optimizer:
    first_beta, second_beta = optim.betas
    betas = (first_beta, second_beta)
    return torch.optim.AdamW(groups, optim.lr, betas, optim.eps, optim.weight_decay, fused=True)


def step(inner: Any, divisor: Tensor, is_bad: Tensor) -> None:
    if divisor.is_mps:  # where some releases of the fused kernel silently ignore the attributes below
        return step_from_the_host(inner, divisor, is_bad)
    # The fused kernel reads these two attributes, as it does under torch.amp.GradScaler:
    # it divides the gradients by the first, and does nothing if the second is set.
    inner.grad_scale = divisor
    inner.found_inf = is_bad.float()
    inner.step()


def step_from_the_host(inner: torch.optim.Optimizer, divisor: Tensor, is_bad: Tensor) -> None:
    """For any optimizer. The host waits for the device, to learn whether to step."""
    if is_bad:
        return
    params = [param for group in inner.param_groups for param in group["params"]]
    torch._foreach_div_([local_part(param.grad) for param in params if param.grad is not None], divisor)
    inner.step()


def shipped_weight(master: Tensor, read_state: Callable[[str], Tensor | None], betas: list[float]) -> Tensor:
    return master


def averaged_weights(inner: torch.optim.Optimizer, model: nn.Module) -> AbstractContextManager[None]:
    """It keeps no average: the model is scored as it is."""
    return nullcontext()

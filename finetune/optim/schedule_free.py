"""Schedule-free AdamW, from the schedulefree package.

Gradients are taken at the masters, y. The model to score and ship is the running average x, which
follows from y and the optimizer's z. The package's `eval()` and `train()` turn y into x and back in
place, which rounds y each time. Here x is computed aside, so evaluating and saving change nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from finetune.args import OptimArgs
from finetune.errors import import_extra
from finetune.mixed_precision import master_of
from finetune.optim.adamw import step_from_the_host


def import_package() -> Any:
    return import_extra("schedulefree", "schedulefree", "`optim.name: schedule_free`")


def build(groups: list[dict[str, Any]], optim: OptimArgs, is_lora: bool) -> torch.optim.Optimizer:
    # The loop's `constant` schedule is the warm-up. `foreach` takes a further copy of all that is trained.
    inner = import_package().AdamWScheduleFree(
        groups, optim.lr, tuple(optim.betas), optim.eps, optim.weight_decay, foreach=is_lora
    )
    inner.train()
    return inner


step = step_from_the_host  # the package counts its steps there


def average(y: Tensor, z: Tensor, first_beta: float) -> Tensor:
    return y.lerp(z, 1 - 1 / first_beta)


def shipped_weight(master: Tensor, read_state: Callable[[str], Tensor | None], betas: list[float]) -> Tensor:
    z = read_state("z")
    if z is None:  # no step has updated this weight yet
        return master
    return average(master, z, betas[0])


@contextmanager
def averaged_weights(inner: torch.optim.Optimizer, model: nn.Module) -> Iterator[None]:
    """The model holds x for a while."""
    kept = []
    with torch.no_grad():
        for param, state in inner.state.items():
            if "z" in state:
                y = master_of(param)
                kept.append((param, y.clone() if param.dtype == y.dtype else y))  # fp32 is its own master
                param.copy_(average(y, state["z"], inner.defaults["betas"][0]))
    yield
    for module in model.modules():
        if kept and isinstance(module, FSDPModule):
            module.reshard()  # without a backward pass, FSDP would go on using the x that it gathered
    with torch.no_grad():
        for param, y in kept:
            param.copy_(y)

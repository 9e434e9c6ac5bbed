"""The gated delta rule as one operator, so that a block compiles to a single graph for every forest.

It keeps only its inputs for the backward pass, which runs it again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model.attention import branches
from model.recurrent.plain import Inputs, PlainRule

KERNEL_DEVICES = ("cuda",)  # where fla.py is tried


@lru_cache(maxsize=2)
def _rule_for(kind: Callable[..., Any], positions: bytes, device: torch.device) -> Any:
    """All the layers of a pass share one."""
    return kind(branches(np.frombuffer(positions, np.int64)), device)


def _by_best_rule(work: Callable[[Any], Any], inputs: Inputs, host_positions: Tensor) -> Any:
    positions = host_positions.numpy().tobytes()
    device = inputs.v.device
    if device.type in KERNEL_DEVICES:
        from model.recurrent.fla import FlaRule, attempt

        result = attempt(lambda: work(_rule_for(FlaRule, positions, device)), inputs)
        if result is not None:
            return result
    return work(_rule_for(PlainRule, positions, device))


@contextmanager
def _own_autograd(records: bool) -> Iterator[None]:
    """Inside an operator autograd is off, and `enable_grad` alone would not bring it back.

    What it saves here is no concern of recomputing or offloading, whose hooks may be in force.
    """
    as_it_is = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.set_grad_enabled(records), as_it_is:
        yield


@torch.library.custom_op("lean_finetune::delta_rule", mutates_args=())
def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, host_positions: Tensor) -> Tensor:
    inputs = Inputs(q, k, v, g, beta)
    with _own_autograd(records=False):
        return _by_best_rule(lambda rule: rule.output(inputs), inputs, host_positions).contiguous()


@torch.library.custom_op("lean_finetune::delta_rule_backward", mutates_args=())
def _backward(
    output_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, host_positions: Tensor
) -> list[Tensor]:
    with _own_autograd(records=True):
        inputs = Inputs(*(x.detach().requires_grad_() for x in (q, k, v, g, beta)))
        grads = _by_best_rule(lambda rule: rule.gradients(inputs, output_grad), inputs, host_positions)
    return [grad.contiguous() for grad in grads]


@delta_rule.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, host_positions: Tensor) -> Tensor:
    return v.new_empty(v.shape)


@_backward.register_fake
def _(output_grad: Tensor, *inputs: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs[:-1]]


delta_rule.register_autograd(
    lambda ctx, grad: (*_backward(grad, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

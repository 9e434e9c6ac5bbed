"""What linear attention gets in place of `attend`: a convolution and the delta rule, over a token forest.

The delta rule is one custom op, so that a block compiles to a single graph for every forest.
It saves only its inputs for the backward pass, which runs it again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import branches, to_device
from .plain import Inputs, PlainRule

KERNEL_DEVICES = ("cuda",)  # the device types on which fla's Triton kernels are tried


@lru_cache(maxsize=2)
def _rule_for(kind: Callable[..., Any], positions: bytes, device: torch.device) -> Any:
    """Builds a FlaRule or PlainRule for these positions. Cached, so that all layers of a pass share it."""
    return kind(branches(np.frombuffer(positions, np.int64)), device)


def _by_best_rule(work: Callable[[Any], Any], inputs: Inputs, host_positions: Tensor) -> Any:
    positions = host_positions.numpy().tobytes()
    device = inputs.v.device
    if device.type in KERNEL_DEVICES:
        from .fla import FlaRule, attempt

        result = attempt(lambda: work(_rule_for(FlaRule, positions, device)), inputs)
        if result is not None:
            return result
    return work(_rule_for(PlainRule, positions, device))


@contextmanager
def _own_autograd(records: bool) -> Iterator[None]:
    """Allows autograd inside a custom op, where it is off and `enable_grad` alone would not bring it back.

    Also overrides the saved-tensor hooks of recomputation or offloading, which must not see these tensors.
    """
    plain_hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.set_grad_enabled(records), plain_hooks:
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


class Recurrence(Protocol):
    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        """Causal and depthwise. `x` is (tokens, channels), and `taps` (width, channels), oldest first."""

    def delta_rule(self, inputs: Inputs) -> Tensor: ...


def last_tokens(path: np.ndarray, width: int) -> np.ndarray:
    """The last `width` token indices of `path`. A short path is left-padded with -1, standing for zeros."""
    tail = path[-width:]
    return np.concatenate([np.full(width - len(tail), -1), tail])


class Forest:
    """The Recurrence for packed samples and shared prefixes, laid out as model/attention.py describes."""

    def __init__(self, positions: np.ndarray, width: int, device: torch.device) -> None:
        # At the start of a branch, the preceding tokens in the batch are not all ancestors.
        windows = []
        for length, path in branches(positions):
            shared = len(path) - length
            for own in range(min(length, width)):
                windows.append(last_tokens(path[: shared + own + 1], width))
        every_window = np.stack(windows)
        sources = np.unique(every_window[every_window >= 0])
        among_sources = np.where(every_window >= 0, np.searchsorted(sources, every_window), len(sources))

        self.heads = to_device(every_window[:, -1].copy(), device)
        self.sources = to_device(sources, device)
        self.windows = to_device(among_sources, device)
        self.host_positions = torch.tensor(positions, dtype=torch.int64, device="cpu")
        for tensor in (self.heads, self.sources, self.windows, self.host_positions):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        """Convolves as if the tokens were one document, then corrects the first tokens of each branch."""
        output = x * taps[0]
        for tap in taps[1:].unbind():  # shifting the sum instead of `x` means autograd saves only `x`
            output = torch.addcmul(output.roll(1, 0), x, tap)

        # In fp32, as the gradients of many branches add up in a fork's last tokens.
        sources = F.pad(x.index_select(0, self.sources).float(), (0, 0, 0, 1))
        at_heads = (F.embedding(self.windows, sources) * taps).sum(1)
        return output.index_copy_(0, self.heads, at_heads.to(x.dtype))

    def delta_rule(self, inputs: Inputs) -> Tensor:
        return delta_rule(*inputs, self.host_positions)

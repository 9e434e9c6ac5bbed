"""Cross-entropy: the plain form over logits, and the form that the loop uses, which never holds them all."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Logits held at once. A GPU needs large products to be busy; a CPU gains from staying near its cache.
CHUNK_LOGITS = {"cuda": 2**26, "cpu": 2**23}


def compute_loss_with_mask(logits: Tensor, target: Tensor, target_mask: Tensor | None) -> Tensor:
    """The mean over the tokens that the mask keeps; zero if it keeps none."""
    losses = F.cross_entropy(logits.float(), target, reduction="none")
    if target_mask is None:
        return losses.mean()
    return (losses * target_mask).sum() / target_mask.sum().clamp(min=1e-12)


def _score(logits: Tensor, targets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss and its gradient, which is `counts * (softmax - one_hot)`."""
    targets, counts = targets[:, None], counts[:, None]
    log_probs = logits.float().log_softmax(-1)
    chosen = log_probs.gather(1, targets)
    grad = log_probs.exp_().mul_(counts).to(logits.dtype)
    return -(chosen * counts).sum(), grad.scatter_(1, targets, (chosen.expm1() * counts).to(grad.dtype))


@cache
def _compiled_score() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_score, dynamic=True)


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, counts: Tensor, score: Callable[..., Any]
    ) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden) if hidden.requires_grad else None
        head_grad = (
            torch.zeros_like(head, dtype=torch.float32)
            if hidden.requires_grad and head.requires_grad
            else None
        )
        chunk_rows = max(CHUNK_LOGITS[hidden.device.type] // len(head), 1)
        for start in range(0, len(hidden), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            chunk_loss, logit_grad = score(hidden[chunk] @ head.T, targets[chunk], counts[chunk])
            loss += chunk_loss
            if hidden_grad is not None:
                torch.mm(logit_grad, head, out=hidden_grad[chunk])
            if head_grad is not None:
                head_grad += logit_grad.T @ hidden[chunk]
        ctx.save_for_backward(hidden_grad, head_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in fp32, where the factor is exact. Autograd casts each result to its input's dtype.
        grads = (None if grad is None else grad.float() * factor for grad in ctx.saved_tensors)
        return *grads, None, None, None


def summed_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, counts: Tensor, compiled: bool = False
) -> Tensor:
    """The loss of `targets` under `hidden @ head.T`, each row taken `counts` times."""
    return _ChunkedLoss.apply(hidden, head, targets, counts, _compiled_score() if compiled else _score)

"""Cross-entropy: from given logits, or in chunks from hidden states, so that not all logits exist at once."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.model.table import PatchedTable, Table, logits_of

# Logits per chunk. A GPU needs large matrix products to stay busy; a CPU is faster if they fit its cache.
CHUNK_LOGITS = {"cuda": 2**26, "mps": 2**25, "cpu": 2**23}

# (logits, targets, row weights) -> (each row's weighted loss, the gradient of their sum for the logits)
Score = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def compute_loss_with_mask(logits: Tensor, target: Tensor, target_mask: Tensor | None) -> Tensor:
    """The mean over the tokens that the mask keeps; zero if it keeps none."""
    losses = F.cross_entropy(logits.float(), target, reduction="none")
    if target_mask is None:
        return losses.mean()
    return (losses * target_mask).sum() / target_mask.sum().clamp(min=1e-12)


def _score(logits: Tensor, targets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient of their sum, which is `counts * (softmax - one_hot)`."""
    targets, counts = targets[:, None], counts[:, None]
    log_probs = logits.float().log_softmax(-1)
    chosen = log_probs.gather(1, targets)
    grad = log_probs.exp_().mul_(counts).to(logits.dtype)
    grad.scatter_(1, targets, (chosen.expm1() * counts).to(grad.dtype))
    return -(chosen * counts)[:, 0], grad


def _fusable_score(logits: Tensor, targets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """`_score` with no gather or scatter, which compiles to one kernel that stores no fp32 logits."""
    is_target = torch.arange(logits.size(1), device=logits.device) == targets[:, None]
    log_probs = logits.float().log_softmax(-1)
    chosen = torch.where(is_target, log_probs, 0).sum(-1)
    grad = (log_probs.exp() - is_target.float()) * counts[:, None]
    return -chosen * counts, grad.to(logits.dtype)


def _capped_score(
    score: Score, softcap: float, logits: Tensor, targets: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """`score` of `softcap * tanh(logits / softcap)`, whose slope is `1 - tanh^2`."""
    squashed = (logits.float() / softcap).tanh_()
    losses, grad = score(squashed * softcap, targets, counts)
    slope = squashed.square_().neg_().add_(1)
    return losses, grad.mul_(slope).to(logits.dtype)


@cache
def _compiled_score(softcap: float | None = None) -> Score:
    """Compiles one graph for any number of rows. The vocabulary's size is static, for a faster kernel."""
    plain = partial(_capped_score, _fusable_score, softcap) if softcap else _fusable_score
    compiled = torch.compile(plain, dynamic=False)

    def score(logits: Tensor, targets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        if len(logits) == 1:  # torch.compile would recompile for a single row, so duplicate the row
            losses, grad = score(logits.repeat(2, 1), targets.repeat(2), counts.repeat(2))
            return losses[:1], grad[:1]
        for tensor in (logits, targets, counts):
            torch._dynamo.mark_dynamic(tensor, 0)
        return compiled(logits, targets, counts)

    return score


def _score_function(compiled: bool, softcap: float | None) -> Score:
    if compiled:
        return _compiled_score(softcap)
    return partial(_capped_score, _score, softcap) if softcap else _score


def _chunks_of(hidden: Tensor, head: Table) -> Iterator[slice]:
    vocabulary = len(head.frozen if isinstance(head, PatchedTable) else head)
    rows = max(CHUNK_LOGITS[hidden.device.type] // vocabulary, 1)
    return (slice(start, start + rows) for start in range(0, len(hidden), rows))


def _back_to_hidden(logit_grad: Tensor, head: Table, out: Tensor) -> Tensor:
    """Backpropagates through the output head, writing the hidden states' gradient to `out`.

    Returns the columns of `logit_grad` for the head's trainable rows: all, unless it is a PatchedTable.
    """
    if isinstance(head, Tensor):
        torch.mm(logit_grad, head, out=out)
        return logit_grad
    trained_columns = logit_grad.index_select(1, head.ids)  # (tokens, trainable rows of the head)
    logit_grad.index_fill_(1, head.ids, 0)  # the frozen rows that were replaced had no part in the logits
    torch.mm(logit_grad, head.frozen, out=out)
    out.addmm_(trained_columns, head.rows)
    return trained_columns


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, head: Table, targets: Tensor, counts: Tensor, score: Score
    ) -> Tensor:
        """`weight` is the part of `head` that can learn: autograd sees only tensors that are arguments."""
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden) if hidden.requires_grad else None
        trains_head = hidden.requires_grad and weight.requires_grad
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if trains_head else None
        for chunk in _chunks_of(hidden, head):
            losses, logit_grad = score(logits_of(hidden[chunk], head), targets[chunk], counts[chunk])
            loss += losses.sum()
            if hidden_grad is not None:
                logit_grad = _back_to_hidden(logit_grad, head, out=hidden_grad[chunk])
            if weight_grad is not None:
                weight_grad += logit_grad.T @ hidden[chunk]
        ctx.save_for_backward(hidden_grad, weight_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in fp32, where the factor is exact. Autograd casts each result to its input's dtype.
        grads = (None if grad is None else grad.float() * factor for grad in ctx.saved_tensors)
        return *grads, None, None, None, None


def summed_loss(
    hidden: Tensor,
    head: Table,
    targets: Tensor,
    counts: Tensor,
    compiled: bool = False,
    softcap: float | None = None,
) -> Tensor:
    """The summed cross-entropy of `logits_of(hidden, head, softcap)`, with rows weighted by `counts`."""
    weight = head.rows if isinstance(head, PatchedTable) else head
    return _ChunkedLoss.apply(hidden, weight, head, targets, counts, _score_function(compiled, softcap))


class _ChunkedLogProbs(torch.autograd.Function):
    """Like `_ChunkedLoss`, but for when each row's weight in the loss is known only in the backward pass.

    Each hidden state's gradient is taken while its logits exist, and weighted later.
    The gradient of a fully trained head sums over the rows, so it needs the logits a second time.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, head: Table, targets: Tensor, score: Score
    ) -> Tensor:
        """`weight` is the part of `head` that can learn: autograd sees only tensors that are arguments."""
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        ones = torch.ones_like(losses)
        hidden_grad = torch.empty_like(hidden) if hidden.requires_grad else None
        trained_columns = (
            hidden.new_empty(len(hidden), len(weight)) if isinstance(head, PatchedTable) else None
        )
        for chunk in _chunks_of(hidden, head):
            losses[chunk], logit_grad = score(logits_of(hidden[chunk], head), targets[chunk], ones[chunk])
            if hidden_grad is not None:
                logit_grad = _back_to_hidden(logit_grad, head, out=hidden_grad[chunk])
                if trained_columns is not None:
                    trained_columns[chunk] = logit_grad
        ctx.score = score
        ctx.save_for_backward(hidden, weight, targets, hidden_grad, trained_columns)
        return -losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, hidden_grad, trained_columns = ctx.saved_tensors
        hidden, weight = hidden.detach(), weight.detach()  # a change in `requires_grad` would recompile
        factors = -grad
        weight_grad = None
        if trained_columns is not None:
            weight_grad = (trained_columns.float() * factors[:, None]).T @ hidden.float()
        elif ctx.needs_input_grad[1]:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
            for chunk in _chunks_of(hidden, weight):
                _, logit_grad = ctx.score(logits_of(hidden[chunk], weight), targets[chunk], factors[chunk])
                weight_grad += logit_grad.T @ hidden[chunk]
        return hidden_grad.float() * factors[:, None], weight_grad, None, None, None


def target_log_probs(
    hidden: Tensor, head: Table, targets: Tensor, compiled: bool = False, softcap: float | None = None
) -> Tensor:
    """Each target's log-probability under `logits_of(hidden, head, softcap)`: (rows,), in fp32."""
    weight = head.rows if isinstance(head, PatchedTable) else head
    return _ChunkedLogProbs.apply(hidden, weight, head, targets, _score_function(compiled, softcap))

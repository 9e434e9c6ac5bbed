"""The preference losses, and the log-probabilities that they are made of."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.args import PreferenceArgs
from finetune.engine.passes import Passes
from finetune.loss import Score, back_to_hidden, chunks_of, score_function
from finetune.model.attention import to_device
from finetune.model.cards import widest_float
from finetune.model.table import PatchedTable, Table, logits_of
from finetune.records import Batch, Pairs

if TYPE_CHECKING:
    from finetune.engine.fallback import FallbackPasses

# --- The preference losses, as functions of each answer's log-probability. The metrics have TRL's names.

NEARLY_CERTAIN = -1e-12  # a log-probability of 0 would have infinite odds


def needs_reference(args: PreferenceArgs) -> bool:
    return args.loss in ("dpo", "ipo")


def summed_metrics(
    args: PreferenceArgs, log_probs: Tensor, reference: Tensor, lengths: Tensor, nll: Tensor
) -> dict[str, Tensor]:
    """Sums over the pairs, with the loss first. Divided by the step's pairs, each is the step's mean.

    `log_probs`, `reference` and `lengths` are (pairs, 2): of the chosen answer, and of the rejected one.
    `nll` is these pairs' part of the supervised term, scaled for that same division.
    """
    per_token = log_probs / lengths
    gains = log_probs - reference
    rewards = args.beta * (gains if needs_reference(args) else per_token)
    margins = _lead(rewards)

    more = {}
    if args.loss == "dpo":
        losses = -F.logsigmoid(margins)
    elif args.loss == "ipo":
        losses = (_lead(gains / lengths) - 1 / (2 * args.beta)) ** 2
    elif args.loss == "simpo":
        losses = -F.logsigmoid(margins - args.gamma)
    else:  # orpo
        log_odds = _lead(per_token - torch.log(-per_token.clamp(max=NEARLY_CERTAIN).expm1()))
        losses = -args.beta * F.logsigmoid(log_odds)
        more = {"log_odds_ratio": F.logsigmoid(log_odds), "log_odds_chosen": log_odds}

    shown = log_probs if needs_reference(args) else per_token
    of_pairs = {
        "loss": losses,
        "rewards/chosen": rewards[:, 0],
        "rewards/rejected": rewards[:, 1],
        "rewards/margins": margins,
        "rewards/accuracies": margins > 0,
        "logps/chosen": shown[:, 0],
        "logps/rejected": shown[:, 1],
        "logps/accuracies": _lead(per_token) > 0,  # ours: it needs no reference, so it can judge that too
        **more,
    }
    sums = {name: values.sum(dtype=log_probs.dtype) for name, values in of_pairs.items()}
    nll_weight = 1 if args.loss == "orpo" else args.sft_weight
    return sums | {"loss": sums["loss"] + nll_weight * nll, "nll_loss": nll}


def _lead(values: Tensor) -> Tensor:
    """Of each chosen answer over the rejected one."""
    return values[:, 0] - values[:, 1]


# --- The log-probability of each target, and of each answer. As in finetune/loss.py, logits come in chunks.

NO_PAIRS = Pairs(*np.zeros((3, 0), np.int64))  # of an idle rank's batch


class _ChunkedLogProbs(torch.autograd.Function):
    """A row's weight in the loss is known only once every row is scored.

    So each hidden state's gradient is taken while its logits exist, and weighted later. The head's gradient
    mixes the rows, so only a head that is trained in full has its logits computed a second time.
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
        for chunk in chunks_of(hidden, head):
            losses[chunk], logit_grad = score(logits_of(hidden[chunk], head), targets[chunk], ones[chunk])
            if hidden_grad is not None:
                logit_grad = back_to_hidden(logit_grad, head, out=hidden_grad[chunk])
                if trained_columns is not None:
                    trained_columns[chunk] = logit_grad
        ctx.score = score
        ctx.save_for_backward(hidden, weight, targets, hidden_grad, trained_columns)
        return -losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, hidden_grad, trained_columns = ctx.saved_tensors
        hidden, weight = hidden.detach(), weight.detach()  # as the compiled score knows its inputs
        factors = -grad
        weight_grad = None
        if trained_columns is not None:
            weight_grad = (trained_columns.float() * factors[:, None]).T @ hidden.float()
        elif ctx.needs_input_grad[1]:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
            for chunk in chunks_of(hidden, weight):
                _, logit_grad = ctx.score(logits_of(hidden[chunk], weight), targets[chunk], factors[chunk])
                weight_grad += logit_grad.T @ hidden[chunk]
        return hidden_grad.float() * factors[:, None], weight_grad, None, None, None


def target_log_probs(
    hidden: Tensor, head: Table, targets: Tensor, compiled: bool = False, softcap: float | None = None
) -> Tensor:
    """(rows,), in fp32: of `targets` under `logits_of(hidden, head, softcap)`."""
    weight = head.rows if isinstance(head, PatchedTable) else head
    return _ChunkedLogProbs.apply(hidden, weight, head, targets, score_function(compiled, softcap))


def row_log_probs(passes: "Passes | FallbackPasses", batch: Batch) -> Tensor:
    """One for each of the batch's `rows`."""
    if not isinstance(passes, Passes):
        return _through_transformers(passes, batch)
    padded = passes.to_device(passes.padded(batch))
    head = partial(target_log_probs, targets=padded.targets, compiled=passes.compiled)
    return passes.model(padded.x, layout=padded.layout, rows=padded.rows, head=head)[: len(batch.rows)]


def _through_transformers(passes: "FallbackPasses", batch: Batch) -> Tensor:
    inputs, targets = passes.inputs_of(batch)
    rule = passes.logit_rule
    if rule is None:
        return -F.cross_entropy(passes.network(*inputs).float(), targets, reduction="none")

    def head(states: Tensor, table: Tensor) -> Tensor:
        return target_log_probs(states * rule.scale, table, targets, softcap=rule.softcap)

    return passes.network(*inputs, head)


def sum_answers(of_rows: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each answer's log-probability, as (pairs, 2), and the chosen answers' summed loss.

    In fp64: a reward is a small difference of two long sums, which a GPU adds up in no fixed order.
    """
    pairs = batch.pairs or NO_PAIRS
    arrays = (pairs.entries, pairs.sides, batch.counts)
    entries, sides, counts = (to_device(array, of_rows.device) for array in arrays)
    of_rows = of_rows.to(widest_float(of_rows.device))
    answers = of_rows.new_zeros(2 * len(pairs.ids)).index_add(0, sides, of_rows[entries])
    return answers.view(-1, 2), -(of_rows * counts).sum()

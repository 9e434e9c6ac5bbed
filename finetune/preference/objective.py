"""The preference losses, as functions of each answer's log-probability. The metrics have TRL's names."""

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.args import PreferenceArgs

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

"""A language model that learns from pairs of answers.

To add a loss, write its function, list it in OBJECTIVES, and allow its name in `PreferenceArgs.loss`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.args import PreferenceArgs, TrainArgs
from finetune.data.batches import batch_with_entries, cut_packs, steps_of
from finetune.data.packing import Packer, room_for
from finetune.data.source import Source
from finetune.data.types import Group, Sample
from finetune.model.attention import to_device
from finetune.model.cards import widest_float
from finetune.ranks.group import from_all_ranks
from finetune.ranks.mesh import Parallel
from finetune.records import Batch, Position, Step
from finetune.tasks.inputs import Inputs
from finetune.tasks.supervised import LanguageTask

NEARLY_CERTAIN = -1e-12  # ORPO's cap on log-probabilities, since 0 would give infinite odds


class Answers(NamedTuple):
    """Each field is (pairs, 2): column 0 is for the chosen answer, and column 1 for the rejected one."""

    lengths: Tensor  # in tokens
    per_token: Tensor  # the mean log-probability
    log_ratios: Tensor  # the summed log-probability, less the reference's
    rewards: Tensor  # beta times `log_ratios`; without a reference, beta times `per_token`


def margin(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


def dpo(args: PreferenceArgs, answers: Answers) -> dict[str, Tensor]:
    return {"loss": -F.logsigmoid(margin(answers.rewards))}


def ipo(args: PreferenceArgs, answers: Answers) -> dict[str, Tensor]:
    return {"loss": (margin(answers.log_ratios / answers.lengths) - 1 / (2 * args.beta)) ** 2}


def simpo(args: PreferenceArgs, answers: Answers) -> dict[str, Tensor]:
    return {"loss": -F.logsigmoid(margin(answers.rewards) - args.gamma)}


def orpo(args: PreferenceArgs, answers: Answers) -> dict[str, Tensor]:
    log_odds = margin(answers.per_token - torch.log(-answers.per_token.clamp(max=NEARLY_CERTAIN).expm1()))
    ratio = F.logsigmoid(log_odds)
    return {"loss": -args.beta * ratio, "log_odds_ratio": ratio, "log_odds_chosen": log_odds}


class Objective(NamedTuple):
    of_pairs: Callable[[PreferenceArgs, Answers], dict[str, Tensor]]  # per-pair loss and extra metrics
    trains_prompt: bool = False  # its supervised term covers the prompt too, and has weight 1


OBJECTIVES = {
    "dpo": Objective(dpo),
    "ipo": Objective(ipo),
    "simpo": Objective(simpo),
    "orpo": Objective(orpo, trains_prompt=True),
}


def summed_metrics(
    args: PreferenceArgs, log_probs: Tensor, reference: Tensor, lengths: Tensor, nll: Tensor
) -> dict[str, Tensor]:
    """Sums over the pairs, under TRL's names, with the loss first. The loop divides them by the step's pairs.

    `nll` is these pairs' part of the supervised term, scaled for that division. The others are (pairs, 2).
    """
    objective = OBJECTIVES[args.loss]
    per_token = log_probs / lengths
    log_ratios = log_probs - reference
    rewards = args.beta * (log_ratios if args.needs_reference else per_token)
    shown = log_probs if args.needs_reference else per_token
    own = objective.of_pairs(args, Answers(lengths, per_token, log_ratios, rewards))
    of_pairs = {
        "loss": own["loss"],
        "rewards/chosen": rewards[:, 0],
        "rewards/rejected": rewards[:, 1],
        "rewards/margins": margin(rewards),
        "rewards/accuracies": margin(rewards) > 0,
        "logps/chosen": shown[:, 0],
        "logps/rejected": shown[:, 1],
        "logps/accuracies": margin(per_token) > 0,  # not in TRL; needs no reference, so is useful at step 0
    } | own
    sums = {name: values.sum(dtype=log_probs.dtype) for name, values in of_pairs.items()}
    nll_weight = 1 if objective.trains_prompt else args.sft_weight
    return sums | {"loss": sums["loss"] + nll_weight * nll, "nll_loss": nll}


# --- Micro-batches of pairs

_empty = partial(np.empty, 0, np.int64)


@dataclass
class PairBatch(Batch):
    """A micro-batch of pairs. `loss_weights` weigh only the supervised term. An idle batch has no pairs."""

    ids: np.ndarray = field(default_factory=_empty)  # [pairs]: `Group.id`
    entries: np.ndarray = field(default_factory=_empty)  # [answer tokens]: indices into `targets`
    answers: np.ndarray = field(default_factory=_empty)  # [answer tokens]: 2 * pair, plus 1 if rejected
    pairs_per_token: float = 0  # rescales the supervised term to a token mean, as the loop divides by pairs

    @property
    def lengths(self) -> np.ndarray:
        return np.bincount(self.answers).reshape(-1, 2)

    def sum_answers(self, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """Sums the tokens' log-probabilities for each answer, as (pairs, 2). Also gives the supervised loss.

        In fp64: a reward is a small difference of two long sums, which a GPU adds up in no fixed order.
        """
        device = log_probs.device
        entries, answers, counts = (
            to_device(each, device) for each in (self.entries, self.answers, self.loss_weights)
        )
        log_probs = log_probs.to(widest_float(device))
        sums = log_probs.new_zeros(2 * len(self.ids)).index_add(0, answers, log_probs[entries])
        return sums.view(-1, 2), -(log_probs * counts).sum()


def _pair_batch(pairs: list[Group], share_prefixes: bool, trains_prompt: bool) -> PairBatch:
    # For each sample: its answer's index, the sample, and a copy whose mask may also cover the prompt.
    numbers, samples, scored = [], [], []
    for number, answer in enumerate(answer for pair in pairs for answer in pair.answers):
        first, *others = answer
        trained = first.trained.copy()
        if trains_prompt and number % 2 == 0:
            trained[1 : trained.argmax()] = True
        numbers += [number] * len(answer)
        samples += answer
        scored += [Sample(first.tokens, trained), *others]
    batch, entries = batch_with_entries(scored, share_prefixes)

    batch.loss_weights[:] = 0
    for index, number in enumerate(numbers):
        if number % 2 == 0:
            batch.loss_weights[entries[index]] += 1
        entries[index] = entries[index][samples[index].trained[scored[index].trained]]  # drop prompt tokens
    ids = np.array([pair.id for pair in pairs], np.int64)
    answers = np.repeat(numbers, [len(each) for each in entries])
    return PairBatch(**vars(batch), ids=ids, entries=np.concatenate(entries), answers=answers)


def make_pair_batches(packs: list[list[Group]], args: TrainArgs, can_share: bool = True) -> list[Batch]:
    trains_prompt = OBJECTIVES[args.preference.loss].trains_prompt
    return [_pair_batch(pairs, share, trains_prompt) for pairs, share in cut_packs(packs, args, can_share)]


def pair_batches(sources: Sequence[Source], args: TrainArgs, can_share: bool) -> list[PairBatch]:
    """Batches for scoring, which cover each pair once, a pack at a time."""
    args = replace(args, batch_size=1, seq_len=room_for(sources, args.seq_len))
    packer = Packer(sources, args.seq_len, seed=None, epochs=1)
    steps = steps_of(packer, args, 1, make_batches=partial(make_pair_batches, can_share=can_share))
    return [batch for step in steps for batch in step.batches]


# --- The task


class PreferenceTask(LanguageTask):
    has_perplexity = False
    by_log_probs = True

    def __init__(self, args: TrainArgs, inputs: Inputs, parallel: Parallel) -> None:
        super().__init__(args, inputs, parallel)
        self.idle_batch = PairBatch(**vars(self.idle_batch))
        none = torch.empty(0, 2)
        self.metrics = tuple(summed_metrics(args.preference, none, none, none, torch.zeros(())))

    def make_batches(self, packs: list[list[Group]], args: TrainArgs) -> list[Batch]:
        return make_pair_batches(packs, args, self.engine.shares_prefixes)

    def train_steps(self, start: Position | None = None) -> Iterator[Step]:
        return map(self._counted_in_pairs, super().train_steps(start))

    def eval_steps(self) -> Iterator[Step]:
        pairs_per_token = self._eval_pairs_per_token
        return (self._counted_in_pairs(step, pairs_per_token) for step in super().eval_steps())

    @cached_property
    def _eval_pairs_per_token(self) -> float:
        pairs, tokens = self._totals(
            batch for step in self.steps(self.eval_packer()) for batch in step.batches
        )
        return pairs / tokens

    def _counted_in_pairs(self, step: Step, pairs_per_token: float = 0) -> Step:
        pairs, tokens = self._totals(step.batches)
        batches = [
            replace(batch, pairs_per_token=pairs_per_token or pairs / tokens) for batch in step.batches
        ]
        return replace(step, batches=batches, count=pairs, count_name="pairs")

    def _totals(self, batches: Iterable[PairBatch]) -> list[int]:
        """The pairs and the supervised tokens of all ranks."""
        own = np.sum([(len(batch.ids), int(batch.loss_weights.sum())) for batch in batches], axis=0)
        return (np.sum(from_all_ranks(own), axis=0) // self.parallel.degrees.tp).tolist()

    def reference_of(self, batch: PairBatch) -> np.ndarray:
        """The reference's log-probabilities, (pairs, 2). Zeros here; `TaskWithReference` overrides it."""
        return np.zeros((len(batch.ids), 2), np.float32)

    def loss(self, batch: PairBatch) -> Tensor:
        log_probs, nll = batch.sum_answers(self.engine.log_probs(batch))
        reference = to_device(self.reference_of(batch), self.device)
        lengths = to_device(batch.lengths, self.device)
        sums = summed_metrics(
            self.args.preference, log_probs, reference, lengths, nll * batch.pairs_per_token
        )
        return torch.stack(list(sums.values())) / self.parallel.degrees.tp  # TP ranks all hold the same sums

    def backward(self, batch: PairBatch, factor: Tensor) -> Tensor:
        sums = self.loss(batch)
        (sums[0] * factor).backward()
        return sums.detach()

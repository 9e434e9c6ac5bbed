"""A language model that learns from pairs of answers. A step's count is its pairs, not its tokens."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.args import TrainArgs
from finetune.build.fingerprint import BASE
from finetune.language.inputs import Inputs
from finetune.language.passes import Passes
from finetune.language.task import LanguageTask
from finetune.preference.log_probs import NO_PAIRS, row_log_probs, sum_answers
from finetune.preference.objective import needs_reference, summed_metrics
from finetune.preference.reference_pass import ReferencePass
from finetune.ranks.distributed import together
from finetune.ranks.mesh import Parallel
from finetune.records import Batch, Position, Step, TrainedWeights
from model.attention import to_device


class PairBatch(NamedTuple):
    batch: Batch
    pairs_per_token: float  # the loop divides by pairs, and the supervised term is a mean over tokens


class PreferenceTask(LanguageTask):
    has_perplexity = False

    def __init__(self, args: TrainArgs, inputs: Inputs, parallel: Parallel, checkpoint: Path | None) -> None:
        """`checkpoint` is the one whose step the run goes on from."""
        super().__init__(args, inputs, parallel)
        self.base_digest = ""  # known once `fingerprints` has read the weights, which is before `seek`
        none = torch.empty(0, 2)
        self.metrics = tuple(summed_metrics(args.preference, none, none, none, torch.zeros(())))
        with together():
            self.reference_pass = (
                ReferencePass(self, checkpoint) if needs_reference(args.preference) else None
            )

    def fingerprints(self) -> dict[str, str]:
        fingerprints = super().fingerprints()
        self.base_digest = fingerprints[BASE]
        return fingerprints

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool) -> Position:
        position = super().seek(steps_done, saved, same_data)
        if self.reference_pass:
            steps_left = self.plan.total_steps - steps_done
            self.reference_pass.plan(
                position, steps_left, is_continued=bool(saved), base_digest=self.base_digest
            )
        return position

    def warm_up(self) -> None:
        scores = self.has_eval or bool(self.reference_pass)
        self.engine.warm_up(self.steps.first_batches(), self.longest_sample, scores, self.trial_loss)
        if self.reference_pass:
            self.reference_pass.run()

    def trial_loss(self, passes: Passes, batch: Batch) -> Tensor:
        """It takes the kernels of a pair's loss, which is a difference of like terms and so too noisy."""
        return -(row_log_probs(passes, batch) * to_device(batch.counts, passes.device)).sum()

    def train_steps(self, start: Position | None = None) -> Iterator[Step]:
        for step in super().train_steps(start):
            step.batches = [PairBatch(batch, step.count / step.chosen_tokens) for batch in step.batches]
            yield step

    def eval_steps(self) -> Iterator[Step]:
        pairs_per_token = self._eval_pairs_per_token
        for step in super().eval_steps():
            step.batches = [PairBatch(batch, pairs_per_token) for batch in step.batches]
            yield step

    @cached_property
    def _eval_pairs_per_token(self) -> float:
        pairs, tokens = np.sum([(step.count, step.chosen_tokens) for step in super().eval_steps()], axis=0)
        return float(pairs / tokens)

    def loss(self, part: Any) -> Tensor:
        batch, pairs_per_token = part
        pairs = batch.pairs or NO_PAIRS
        log_probs, nll = sum_answers(row_log_probs(self.engine.passes, batch), batch)
        reference = torch.zeros_like(log_probs)
        if self.reference_pass:
            reference = to_device(self.reference_pass.reference.of(pairs.ids), self.device)
        lengths = to_device(pairs.lengths, self.device)
        sums = summed_metrics(self.args.preference, log_probs, reference, lengths, nll * pairs_per_token)
        return torch.stack(list(sums.values())) / self.parallel.degrees.tp  # each of those ranks has it all

    def backward(self, part: Any, factor: Tensor) -> Tensor:
        sums = self.loss(part)
        (sums[0] * factor).backward()
        return sums.detach()

    def write_weights(self, folder: Path, trained: TrainedWeights) -> None:
        super().write_weights(folder, trained)
        if self.reference_pass:
            self.reference_pass.write(folder)

    def weights_bytes(self) -> int:
        adapter = self.reference_pass.adapter if self.reference_pass else {}
        return super().weights_bytes() + 4 * sum(tensor.numel() for tensor in adapter.values())

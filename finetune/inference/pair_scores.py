"""`eval` on pairs: training's own metrics for each model, with rewards measured from the run's reference."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.data.loader import steps_of
from finetune.data.order import Packer, room_for
from finetune.data.source import Source
from finetune.errors import SharedError
from finetune.inference.job import Job
from finetune.inference.runner import Runner, in_groups
from finetune.inference.session import Session
from finetune.language.passes import DeviceBatch
from finetune.monitoring.shares import share
from finetune.preference.log_probs import row_log_probs, sum_answers, target_log_probs
from finetune.preference.objective import needs_reference, summed_metrics
from finetune.preference.reference import FOLDER, read_reference
from finetune.ranks.distributed import together
from finetune.records import Batch
from model.attention import lay_out


class PairScores:
    """Make it on every rank. It loads the reference for a while, unless the base is scored anyway."""

    def __init__(self, session: Session, sources: list[Source]) -> None:
        self.session = session
        settings = session.saved.settings
        self.args = replace(settings, batch_size=1, seq_len=room_for(sources, settings.seq_len))
        packer = Packer(sources, self.args.seq_len, seed=None, epochs=1)
        steps = list(steps_of(packer, self.args, 1, can_share=not session.args.is_fallback))
        self.batches = [batch for step in steps for batch in step.batches]
        self.chosen_tokens = sum(step.chosen_tokens for step in steps)
        pairs = [batch.pairs for batch in self.batches if batch.pairs]
        self.ids = np.concatenate([each.ids for each in pairs])
        self.lengths = torch.from_numpy(np.concatenate([each.lengths for each in pairs]))
        self.reference: Tensor | None = None
        self.origin = ""  # of the reference, if the loss has one
        if needs_reference(self.args.preference):
            self._find_reference()

    def _find_reference(self) -> None:
        session, saved = self.session, self.session.saved
        checkpoint = saved.origin.checkpoint
        with together():
            stored = read_reference(checkpoint) if checkpoint else None
        self.origin = stored.origin if stored else "base"
        if self.origin == "full weights" and saved.is_base_given:
            self.origin = "base"

        if stored and self.origin == "full weights":
            if not np.isin(self.ids, stored.ids).all():
                raise SharedError(
                    "The run's reference did not score these pairs, and its weights are not kept. "
                    "Name the checkpoint that the run started from: --base CHECKPOINT/consolidated"
                )
            self.reference = torch.from_numpy(stored.of(self.ids))
        elif checkpoint and self.origin == "adapter":
            self.reference, _ = self._measure(session.load("base", adapter=checkpoint / FOLDER))
        elif "base" not in session.names:
            self.reference, _ = self._measure(session.load("base"))

    def of(self, runner: Runner) -> dict[str, Any]:
        log_probs, nll = self._measure(runner)
        if self.reference is None:
            self.reference = log_probs
        pairs = len(log_probs)
        nll = nll * pairs / self.chosen_tokens
        sums = summed_metrics(self.args.preference, log_probs, self.reference, self.lengths, nll)
        return {
            name: share(int(total), pairs) if name.endswith("accuracies") else total.item() / pairs
            for name, total in sums.items()
        }

    def _measure(self, runner: Runner) -> tuple[Tensor, Tensor]:
        """Each answer's log-probability, and the chosen answers' summed loss."""
        own: list[tuple[list[list[float]], float]] = []
        with self.session.explain_out_of_memory("lower --seq_len"):
            for group in in_groups(runner.own_share(self.batches), runner.stages):
                for batch, of_rows in zip(group, _row_log_probs(runner, group), strict=True):
                    answers, nll = sum_answers(torch.tensor(of_rows), batch)
                    own.append((answers.tolist(), nll.item()))
        gathered = runner.gather(own)
        log_probs = torch.tensor([pair for answers, _ in gathered for pair in answers], dtype=torch.float64)
        if not log_probs.isfinite().all():
            raise SharedError("The loss is not finite. Try --param_dtype float32, or another checkpoint")
        return log_probs, log_probs.new_tensor(sum(nll for _, nll in gathered))


@torch.no_grad()
def _row_log_probs(runner: Any, batches: list[Batch]) -> list[list[float]]:
    if runner.args.is_fallback:
        return [row_log_probs(runner.passes, batch).tolist() for batch in batches]
    jobs = []
    for batch in batches:
        layout = lay_out(batch.positions, runner.args.windows, runner.device, runner.dtype)
        on_device = DeviceBatch.of(batch, layout, runner.device)
        jobs.append(
            Job(on_device.x, layout, on_device.rows, partial(target_log_probs, targets=on_device.targets))
        )
    return runner.run(jobs)

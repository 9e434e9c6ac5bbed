"""Old names, until their last users have moved to tasks/preference.py."""

from typing import Any

from finetune.data import batches
from finetune.loss import target_log_probs  # noqa: F401
from finetune.records import Position, Step
from finetune.tasks.preference import needs_reference, pair_batches, summed_metrics  # noqa: F401


def row_log_probs(passes: Any, batch: Any) -> Any:
    return passes.log_probs(batch)


def sum_answers(log_probs: Any, batch: Any) -> Any:
    return batch.sum_answers(log_probs)


def _steps(packer: Any, args: Any, can_share: bool) -> list[Step]:
    made = pair_batches(packer.sources, args, can_share)
    return [Step(made, 0, 0, 0, Position(), chosen_tokens=sum(int(each.counts.sum()) for each in made))]


batches.OLD.append(_steps)

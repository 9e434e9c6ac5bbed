"""Says when a run's eval loss has stopped falling, and which step was its best."""

import logging
import math
from typing import Any

from finetune.args import EarlyStoppingArgs, TrainArgs
from finetune.ranks.distributed import from_all_ranks
from finetune.run.best import KEY, best_step
from finetune.run.record import Record
from finetune.task import Task

logger = logging.getLogger(__name__)


def search_for_best(args: TrainArgs, record: Record, task: Task) -> "EarlyStopping | None":
    """Without `patience`, an earlier start's best is kept until a step beats it on the same eval data."""
    eval_data = _describe_eval_data(task)
    if args.early_stopping.patience or (_is_scored_on(record.extra[KEY], eval_data) and not args.no_ckpt):
        return EarlyStopping(args.early_stopping, record, eval_data)
    logger.warning(
        f"No new checkpoint can be compared with the best, so the run's folder still means step "
        f"{best_step(record)} to `eval`, `generate` and `export`. Give them a checkpoint to use a later one"
    )
    return None


def _describe_eval_data(task: Task) -> dict[str, Any]:
    sizes = [(step.count, step.tokens) for step in task.eval_steps()] if task.has_eval else []
    totals = [sum(column) for column in zip(*sizes, strict=True)]
    return {"eval_size": totals, "eval_fingerprint": task.plan.eval_fingerprint}


def _is_scored_on(search: dict[str, Any], eval_data: dict[str, Any]) -> bool:
    """A search from an earlier release has only the size."""
    return all(search[key] == value for key, value in eval_data.items() if key in search)


class EarlyStopping:
    def __init__(self, args: EarlyStoppingArgs, record: Record, eval_data: dict[str, Any]) -> None:
        """Made on every rank. It keeps the search that the record holds, if that still means the same."""
        self.args = args
        if KEY in record.extra and not _is_scored_on(record.extra[KEY], eval_data):
            logger.warning("The eval data changed, so early stopping forgets its best loss")
            del record.extra[KEY]
        new_search = {"step": None, "loss": None, "misses": 0}
        self.search = record.extra.setdefault(KEY, new_search)  # changed in place, for the next checkpoint
        self.search.update(eval_data)

    @property
    def has_stopped(self) -> bool:
        return 0 < self.args.patience <= self.search["misses"]

    def note_eval(self, number: int, loss: float) -> bool:
        """Whether this step must be saved: it is the best so far, or the last."""
        search = self.search
        loss = from_all_ranks(loss)[0]  # ranks that disagreed by one bit would part ways
        to_beat = search["loss"] - self.args.min_delta if search["step"] else math.inf
        if loss < to_beat:
            search.update(step=number, loss=loss, misses=0)
        else:
            search["misses"] += 1
        if self.has_stopped:
            logger.info(f"Stopping early at step {number}: {search['misses']} evaluation(s) without a gain")
        return self.has_stopped or search["step"] == number

    def describe_best(self, eval_losses: list[float]) -> None:
        """The starting model is no candidate, as it has no checkpoint. So say when it would have won."""
        if not (self.search["step"] and eval_losses):
            return
        loss = self.search["loss"]
        logger.info(f"The best checkpoint is step {self.search['step']}, with eval loss {loss:.4f}")
        if loss >= eval_losses[0]:
            logger.warning(
                f"No checkpoint beats the model that the run started from ({eval_losses[0]:.4f}). "
                "Keep that model, or try a lower `optim.lr` or `eval_freq`"
            )

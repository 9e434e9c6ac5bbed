"""Says when a run's eval loss has stopped falling, and which step was its best."""

import logging
import math
from typing import Any

from finetune.args import EarlyStoppingArgs, TrainArgs
from finetune.ranks.distributed import from_all_ranks
from finetune.run.best import IS_OUTDATED, KEY, best_step
from finetune.run.record import Record
from finetune.task import Task

logger = logging.getLogger(__name__)

FEWEST_ROWS_TO_JUDGE = 10  # the loss of fewer is too noisy to pick a checkpoint by


def search_for_best(args: TrainArgs, record: Record, task: Task) -> "EarlyStopping | None":
    """None if this start picks no checkpoint. Under `data.version: 1`, only `patience` begins a search."""
    if args.no_ckpt:
        return None
    can_judge = task.plan.data_size.get("eval_rows", 0) >= FEWEST_ROWS_TO_JUDGE and args.data.version > 1
    eval_data = _describe_eval_data(task)
    goes_on = best_step(record) and _is_scored_on(record.extra[KEY], eval_data)
    if can_judge or goes_on or args.early_stopping.patience:
        return EarlyStopping(args.early_stopping, record, eval_data)
    if best_step(record):
        record.extra[KEY][IS_OUTDATED] = True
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
            logger.warning("The eval data changed, so the run forgets its best loss")
            del record.extra[KEY]
        new_search = {"step": None, "loss": None, "misses": 0}
        self.search = record.extra.setdefault(KEY, new_search)  # changed in place, for the next checkpoint
        self.search.update(eval_data)
        self.search.pop(IS_OUTDATED, None)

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

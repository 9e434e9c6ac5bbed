"""Ends a run whose eval loss has stopped falling, and keeps track of its best checkpoint.

The search lives in the run's record, so each checkpoint carries it. `best.json` is only a copy.
"""

import json
import logging
import math
from pathlib import Path

from finetune.args import TrainArgs, require
from finetune.ranks.distributed import from_all_ranks, together
from finetune.run.manifest import write_atomically
from finetune.run.record import Record
from finetune.task import Task

logger = logging.getLogger(__name__)

KEY, MARKER = "early_stopping", "best.json"


def best_step(record: Record) -> int | None:
    return record.extra.get(KEY, {}).get("step")


def has_stopped(record: Record, args: TrainArgs) -> bool:
    return 0 < args.early_stopping.patience <= record.extra.get(KEY, {}).get("misses", 0)


def marker_of(record: Record) -> bytes | None:
    return json.dumps({"version": 1, "step": step}).encode() if (step := best_step(record)) else None


def mark_best(checkpoints: Path, record: Record) -> None:
    if marker := marker_of(record):
        write_atomically(checkpoints / MARKER, marker)
    else:
        (checkpoints / MARKER).unlink(missing_ok=True)


def begin_search(record: Record, task: Task) -> None:
    """Call it on every rank. It keeps the search that the record holds, if that still means the same."""
    if not task.args.early_stopping.patience:
        record.extra.pop(KEY, None)
        return
    with together():
        require(task.has_eval, "early_stopping.patience", "needs eval data. Set `data.eval_fraction`")
    sizes = [(step.count, step.tokens) for step in task.eval_steps()]
    eval_size = [sum(column) for column in zip(*sizes, strict=True)]
    if KEY in record.extra and record.extra[KEY]["eval_size"] != eval_size:
        logger.warning("The eval data changed, so early stopping forgets its best loss")
        del record.extra[KEY]
    record.extra.setdefault(KEY, {"step": None, "loss": None, "misses": 0, "eval_size": eval_size})


def note_eval(record: Record, args: TrainArgs, number: int, loss: float) -> bool:
    """Whether this step must be saved: it is the best so far, or the last."""
    if not (search := record.extra.get(KEY)):
        return False
    loss = from_all_ranks(loss)[0]  # ranks that disagreed by one bit would part ways
    if loss < (search["loss"] - args.early_stopping.min_delta if search["step"] else math.inf):
        search.update(step=number, loss=loss, misses=0)
    else:
        search["misses"] += 1
    if is_over := has_stopped(record, args):
        logger.info(f"Stopping early at step {number}: {search['misses']} evaluation(s) without a gain")
    return is_over or search["step"] == number


def describe_best(record: Record, eval_losses: list[float]) -> None:
    """The starting model is no candidate, as it has no checkpoint. So say when it would have won."""
    if (step := best_step(record)) and eval_losses:
        loss = record.extra[KEY]["loss"]
        logger.info(f"The best checkpoint is step {step}, with eval loss {loss:.4f}")
        if loss >= eval_losses[0]:
            logger.warning(
                f"No checkpoint beats the model that the run started from ({eval_losses[0]:.4f}). "
                "Keep that model, or try a lower `optim.lr` or `eval_freq`"
            )

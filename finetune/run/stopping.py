"""What ends a run early: its eval loss, a gradient that is not finite, or a signal."""

import logging
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch

from finetune.args import EarlyStoppingArgs, TrainArgs
from finetune.errors import SharedError
from finetune.interrupts import INTERRUPTED, STOP_SIGNALS, Stopped, handling
from finetune.model.cards import widest_float
from finetune.ranks.group import end_ranks, from_all_ranks, get_rank
from finetune.run.record import BEST_KEY, IS_OUTDATED, Record, best_step
from finetune.task import Task

logger = logging.getLogger(__name__)

# --- The loss on held-out data, masked and summed exactly as in training.


@torch.no_grad()
def evaluate(task: Task) -> dict[str, float]:
    """The mean of each metric over all the eval data, on every rank."""
    sums = torch.zeros(len(task.metrics), dtype=widest_float(task.device), device=task.device)
    count = 0
    task.model.eval()
    for step in task.eval_steps():
        count += step.count
        for batch in step.batches:
            sums += task.loss(batch)
    task.model.train()
    means = task.parallel.sum_over_ranks(sums) / count
    return dict(zip(task.metrics, means.tolist(), strict=True))


# --- Ends a run whose gradient is not finite. The optimizer has already left that step out.


class Diverged(SharedError):
    """The settings are at fault, so a sweep can go on with others."""


def stop_if_bad(row: dict[str, float], scales_loss: bool) -> None:
    """Given a step's metrics, which every rank reads alike. With fp16, the loss scale falls first."""
    if math.isfinite(row["grad_norm"]):
        return
    if scales_loss and row["loss_scale"] >= 1:
        logger.info(f"step {row['step']}: fp16 overflowed; skipped, loss scale now {row['loss_scale']:g}")
        return
    mend = "Use `param_dtype: float32` or `bfloat16`" if scales_loss else "Try a lower `optim.lr`"
    raise Diverged(
        f"The gradient of step {row['step']} is not finite (loss {row['loss']:g}). It was not applied, "
        f"and saved checkpoints are unharmed. {mend}, and check that the base weights are sound"
    )


# --- Says when a run's eval loss has stopped falling, and which step was its best.

FEWEST_ROWS_TO_JUDGE = 10  # the loss of fewer is too noisy to pick a checkpoint by


def search_for_best(args: TrainArgs, record: Record, task: Task) -> "EarlyStopping | None":
    """None if this start picks no checkpoint. Under `data.version: 1`, only `patience` begins a search."""
    if args.no_ckpt:
        return None
    can_judge = task.plan.data_size.get("eval_rows", 0) >= FEWEST_ROWS_TO_JUDGE and args.data.version > 1
    eval_data = _describe_eval_data(task)
    goes_on = best_step(record) and _is_scored_on(record.extra[BEST_KEY], eval_data)
    if can_judge or goes_on or args.early_stopping.patience:
        return EarlyStopping(args.early_stopping, record, eval_data)
    if best_step(record):
        record.extra[BEST_KEY][IS_OUTDATED] = True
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
        if BEST_KEY in record.extra and not _is_scored_on(record.extra[BEST_KEY], eval_data):
            logger.warning("The eval data changed, so the run forgets its best loss")
            del record.extra[BEST_KEY]
        new_search = {"step": None, "loss": None, "misses": 0}
        self.search = record.extra.setdefault(
            BEST_KEY, new_search
        )  # changed in place, for the next checkpoint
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


# --- Turns SIGTERM, SIGHUP, SIGUSR1 and Ctrl-C into a request to stop, which the loop grants after its step.


class _GivenUp(Stopped):
    """By a second Ctrl-C, of which the other ranks know nothing."""


class StopRequests:
    def __init__(self) -> None:
        self.received = 0
        self._is_listening = False
        self._handlers = ExitStack()

    def __enter__(self) -> "StopRequests":
        return self

    def listen(self) -> None:
        """Called before each update. Until the first there is nothing to save, and signals act as usual."""
        if not self._is_listening:
            numbers = set(STOP_SIGNALS)
            if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
                numbers.remove(signal.SIGHUP)
            self._handlers.enter_context(handling(numbers, self._note))
            self._is_listening = True

    def _note(self, number: int, _frame: object) -> None:
        # Only Ctrl-C can insist: a scheduler and torchrun may each send the same SIGTERM.
        if number == self.received == signal.SIGINT:
            raise _GivenUp(number)
        if not self.received and get_rank() == 0:
            with suppress(OSError):  # not through logging, whose locks the interrupted code may hold
                os.write(2, b"\nFinishing this step before stopping\n")
        self.received = number

    def __exit__(self, kind: type | None, *_: object) -> None:
        """A request during the last step or save still counts, or the caller would start its next run."""
        self._handlers.close()
        if kind is None:
            number = max(from_all_ranks(self.received))
            if number:
                logger.info(f"Stopped by {signal.Signals(number).name}. The run is finished")
                _raise_on_every_rank(number)


def stop_run(stop_signal: int, step: int, no_ckpt: bool) -> NoReturn:
    """Grants the request. Called on every rank, once the step's save has ended."""
    then = "`no_ckpt` is set, so nothing is saved" if no_ckpt else "The same command resumes"
    logger.info(f"Stopped by {signal.Signals(stop_signal).name} after step {step}. {then}")
    _raise_on_every_rank(stop_signal)


def _raise_on_every_rank(number: int) -> NoReturn:
    from_all_ranks(None)  # a launcher ends all ranks when the first exits
    raise Stopped(number)


@contextmanager
def exiting_when_stopped() -> Iterator[None]:
    """With the status that the signal itself would have given."""
    try:
        yield
    except Stopped as stop:
        if isinstance(stop, _GivenUp):
            end_ranks(INTERRUPTED)
        sys.exit(128 + stop.signal)

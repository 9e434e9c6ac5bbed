"""What ends a run early: a gradient that is not finite, an eval loss that stopped falling, or a signal."""

import logging
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from finetune.args import EarlyStoppingArgs, TrainArgs
from finetune.errors import SharedError
from finetune.interrupts import INTERRUPTED, STOP_SIGNALS, Stopped, handling
from finetune.ranks.group import end_ranks, from_all_ranks, get_rank
from finetune.run.record import BEST_KEY, IS_OUTDATED, JUDGES, Record, best_step
from finetune.task import Task

logger = logging.getLogger(__name__)

FEWEST_ROWS_TO_JUDGE = 10  # with fewer eval rows, the loss is too noisy to pick a checkpoint by


class Diverged(SharedError):
    """The gradient is not finite. The settings are at fault, so a sweep can go on with its other runs."""


def stop_if_bad(row: dict[str, float], scales_loss: bool) -> None:
    """Raises on every rank if the gradient was not finite (so was skipped), unless fp16 can rescale."""
    if math.isfinite(row["grad_norm"]):
        return
    if scales_loss and row["loss_scale"] >= 1:
        logger.info(f"step {row['step']}: fp16 overflowed; skipped, loss scale now {row['loss_scale']:g}")
        return
    fix = "Use `param_dtype: float32` or `bfloat16`" if scales_loss else "Try a lower `optim.lr`"
    raise Diverged(
        f"The gradient of step {row['step']} is not finite (loss {row['loss']:g}). It was not applied, "
        f"and saved checkpoints are unharmed. {fix}, and check that the base weights are sound"
    )


@dataclass
class EarlyStopping:
    args: EarlyStoppingArgs
    # The best step, its loss and the evals since. Part of the run's record, so checkpoints save each change.
    search: dict[str, Any]

    @property
    def has_stopped(self) -> bool:
        return 0 < self.args.patience <= self.search["misses"]

    def note_eval(self, number: int, loss: float) -> bool:
        """Records an eval loss. Returns whether to save this step: it is the best so far, or the last."""
        search = self.search
        loss = from_all_ranks(loss)[0]  # all use rank 0's loss, or rounding could stop only some ranks
        to_beat = search["loss"] - self.args.min_delta if search["step"] else math.inf
        if loss < to_beat:
            search.update(step=number, loss=loss, misses=0)
        else:
            search["misses"] += 1
        if self.has_stopped:
            logger.info(f"Stopping early at step {number}: {search['misses']} evaluation(s) without a gain")
        return self.has_stopped or search["step"] == number


def search_for_best(args: TrainArgs, record: Record, task: Task) -> EarlyStopping | None:
    """Tracks the best checkpoint, afresh if the eval data changed. None if the run picks no best."""
    if args.no_ckpt:
        return None
    eval_data = _describe_judges(record, task) if args.reinforcement.is_on else _describe_eval_data(task)
    search = record.extra.get(BEST_KEY, {})
    # Earlier releases stored only `eval_size`, so a missing key counts as equal.
    is_same_data = all(search.get(key, value) == value for key, value in eval_data.items())
    # Under `data.version: 1`, the best checkpoint is tracked only if `patience` is set.
    can_judge = task.plan.data_size.get("eval_rows", 0) >= FEWEST_ROWS_TO_JUDGE and args.data.version > 1
    if not (can_judge or args.early_stopping.patience or (best_step(record) and is_same_data)):
        if best_step(record):
            search[IS_OUTDATED] = True
        return None
    if not is_same_data:
        changed = "eval data or what judges it" if args.reinforcement.is_on else "eval data"
        logger.warning(f"The {changed} changed, so the run forgets its best loss")
        del record.extra[BEST_KEY]
    search = record.extra.setdefault(BEST_KEY, {"step": None, "loss": None, "misses": 0})
    search.update(eval_data)
    search.pop(IS_OUTDATED, None)
    return EarlyStopping(args.early_stopping, search)


def _describe_eval_data(task: Task) -> dict[str, Any]:
    sizes = [(step.count, step.tokens) for step in task.eval_steps()] if task.has_eval else []
    totals = [sum(column) for column in zip(*sizes, strict=True)]
    return {"eval_size": totals, "eval_fingerprint": task.plan.eval_fingerprint}


def _describe_judges(record: Record, task: Task) -> dict[str, Any]:
    judges = [record.fingerprints[name] for name in JUDGES]
    return {"judges": judges, "eval_fingerprint": task.plan.eval_fingerprint}


class _SecondCtrlC(Stopped):
    """Abandons the current step at once, without agreeing on it with the other ranks."""


class StopRequests:
    """Turns SIGTERM, SIGHUP, SIGUSR1 and Ctrl-C into a request, which the loop grants after its step."""

    def __init__(self) -> None:
        self.received = 0  # the latest signal's number, or 0 if none has come
        self._is_listening = False
        self._handlers = ExitStack()

    def __enter__(self) -> "StopRequests":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """Also stops for a signal during the last step or save, lest a sweep go on to its next run."""
        self._handlers.close()
        if kind is None and (number := max(from_all_ranks(self.received))):
            stop_run(number, ". The run is finished")

    def listen(self) -> None:
        """Installs the signal handlers, once. Until the first update there is nothing to save."""
        if not self._is_listening:
            numbers = set(STOP_SIGNALS)
            if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
                numbers.remove(signal.SIGHUP)
            self._handlers.enter_context(handling(numbers, self._note))
            self._is_listening = True

    def _note(self, number: int, _frame: object) -> None:
        # Only a second Ctrl-C stops at once: a scheduler and torchrun may each send the same SIGTERM.
        if number == self.received == signal.SIGINT:
            raise _SecondCtrlC(number)
        if not self.received and get_rank() == 0:
            with suppress(OSError):  # not through logging, whose locks the interrupted code may hold
                os.write(2, b"\nFinishing this step before stopping\n")
        self.received = number


def stop_run(stop_signal: int, detail: str) -> NoReturn:
    """Ends the run for a stop signal. Called on every rank, once the step's save has ended."""
    logger.info(f"Stopped by {signal.Signals(stop_signal).name}{detail}")
    from_all_ranks(None)  # a barrier, as a launcher kills all ranks when the first exits
    raise Stopped(stop_signal)


@contextmanager
def exiting_when_stopped() -> Iterator[None]:
    """Exits with the status that the signal itself would have given."""
    try:
        yield
    except Stopped as stop:
        if isinstance(stop, _SecondCtrlC):
            end_ranks(INTERRUPTED)
        sys.exit(128 + stop.signal)

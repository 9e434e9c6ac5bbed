"""Turns SIGTERM, SIGHUP, SIGUSR1 and Ctrl-C into a request to stop, which the loop grants after its step."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from finetune.interrupts import INTERRUPTED, STOP_SIGNALS, Stopped, handling
from finetune.ranks.distributed import end_ranks, from_all_ranks, get_rank

logger = logging.getLogger(__name__)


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

"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a request to stop, which the loop grants after its step."""

import logging
import os
import signal
import threading
from contextlib import suppress
from typing import Any, NoReturn

from finetune.ranks.distributed import from_all_ranks, get_rank

logger = logging.getLogger(__name__)


class Stopped(KeyboardInterrupt):
    """Raised on every rank, once the run is saved."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.signal).name}"


class StopRequests:
    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():  # Python gives no other thread signals
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _frame: object) -> None:
        # Only Ctrl-C can insist: a scheduler and torchrun may each send the same SIGTERM.
        if number == self.received == signal.SIGINT:
            raise Stopped(number)
        if not self.received and get_rank() == 0:
            with suppress(OSError):  # not through logging, whose locks the interrupted code may hold
                os.write(2, b"\nFinishing this step before stopping\n")
        self.received = number

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def stop_run(stop_signal: int, step: int, no_ckpt: bool) -> NoReturn:
    """Grants the request. Called on every rank, once the step's save has ended."""
    then = "`no_ckpt` is set, so nothing is saved" if no_ckpt else "The same command resumes"
    logger.info(f"Stopped by {signal.Signals(stop_signal).name} after step {step}. {then}")
    from_all_ranks(None)  # a launcher ends all ranks when the first exits
    raise Stopped(stop_signal)

"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a request to stop, which the loop grants after its step."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any

from finetune.ranks.distributed import get_rank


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
        if threading.current_thread() is threading.main_thread():  # Python gives no other thread signals
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                self._handlers[number] = signal.signal(number, self._note)

    def _note(self, number: int, _frame: object) -> None:
        # Only Ctrl-C can insist: a scheduler and torchrun may each send the same SIGTERM.
        if number == self.received == signal.SIGINT:
            raise Stopped(number)
        if not self.received and get_rank() == 0:
            with suppress(OSError):  # not through logging, whose locks the interrupted code may hold
                os.write(2, b"\nFinishing this step before stopping\n")
        self.received = number

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

"""The signals that stop a command. They end it at once, unless it has something to save or clean up."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
INTERRUPTED = "Interrupted"


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.signal).name}"


def heeded_signals() -> list[int]:
    """The stop signals, less ignored ones: SIGHUP under nohup, or Ctrl-C in a script's background job."""
    return [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def handling(numbers: Iterable[int], handler: Any) -> Iterator[None]:
    earlier = {}
    if threading.current_thread() is threading.main_thread():  # only the main thread may set handlers
        earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, signal.SIG_DFL if own is None else own)


def ending_at_once() -> AbstractContextManager[None]:
    """Lets a signal kill the process. An exception would wait for a download, the compiler or a rank."""
    if os.getpid() == 1:  # a container's first process gets only the signals that it handles
        return handling(heeded_signals(), lambda number, _frame: os._exit(128 + number))
    return handling(heeded_signals(), signal.SIG_DFL)


def raise_stopped(number: int, _frame: object) -> NoReturn:
    """A signal handler for code that cleans up when an exception passes through it."""
    raise Stopped(number)

"""Ends every rank when one fails, and shows the cause once.

A rank that waits for a dead one hangs in NCCL, or prints a traceback that hides the real one. So a
thread on each rank trades news with the others. A failed rank stays alive until all have heard.
"""

import os
import signal
import sys
import threading
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from finetune.interrupts import INTERRUPTED

BEAT_SECONDS = 1.0
GRACE_SECONDS = 2.0  # for ranks that met the same error and are still closing their files
SILENCE = timedelta(minutes=5)  # a dead process is noticed at once; this is for a machine that vanishes
LOST = (
    "Error: A rank was killed, or its machine cannot be reached. Its launcher's output names the signal; "
    "SIGKILL often means that the machine ran out of memory. The same command resumes the run"
)


class Heartbeat(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.group = dist.new_group(backend="gloo", timeout=SILENCE)
        self.news: str | None = None  # None while this rank works; then its error, or "" for none
        self.has_news = threading.Event()

    def end(self, error: str = "") -> None:
        """Returns only if some rank has ended well. Otherwise the thread ends the process."""
        self.news = error
        self.has_news.set()
        self.join()

    def run(self) -> None:
        try:
            news = self._wait_for_news()
        except (RuntimeError, ValueError):
            if not dist.is_initialized():  # the program has left the group by itself
                return
            _exit(LOST if os.environ.get("LOCAL_RANK", "0") == "0" else "")
        error = next(filter(None, news), "")
        if not error:
            return
        try:
            if dist.get_rank() == 0:
                print(error, file=sys.stderr, flush=True)
            elif os.environ.get("LOCAL_RANK") == "0":
                print("Error: The run failed. Rank 0's output shows why", file=sys.stderr, flush=True)
            self.has_news.wait(GRACE_SECONDS)
            self._trade()  # a launcher ends all ranks when the first exits
        finally:
            _exit("", 128 + signal.SIGINT if error == INTERRUPTED else 1)

    def _wait_for_news(self) -> list[Any]:
        while True:
            news = self._trade()
            if set(news) != {None}:
                return news
            self.has_news.wait(BEAT_SECONDS)

    def _trade(self) -> list[Any]:
        news = [None] * self.group.size()
        dist.all_gather_object(news, self.news, group=self.group)
        return news


def end_heartbeat(error: str) -> None:
    """A process group that the caller started has none."""
    for thread in threading.enumerate():
        if isinstance(thread, Heartbeat):
            thread.end(error)


def _exit(message: str, status: int = 1) -> NoReturn:
    """Without Python's clean-up, which would wait for collectives that can never finish."""
    try:
        sys.stdout.flush()
        if message:
            print(message, file=sys.stderr, flush=True)
    finally:
        os._exit(status)

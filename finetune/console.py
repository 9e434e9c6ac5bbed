"""What a command shows in the terminal."""

import errno
import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

# --- Lets a command go on when nobody reads its output any more, as after `| head` or a closed terminal.

READER_IS_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)


class _Stream:
    def __init__(self, stream: Any, is_log: bool) -> None:
        self._stream = stream or io.StringIO()  # Python gives None for one that was closed from the start
        self._is_log = is_log

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._surviving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in READER_IS_GONE:
                # For all who write there: libraries that hold the stream, and Python's last flush.
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())
            elif not self._is_log:
                raise


@contextmanager
def surviving_lost_output(is_log: bool) -> Iterator[None]:
    """A log may also lose lines to a full disk. Results may not."""
    plain = sys.stdout, sys.stderr
    streams = _Stream(sys.stdout, is_log), _Stream(sys.stderr, is_log=True)
    sys.stdout, sys.stderr = streams
    try:
        yield
    finally:
        sys.stdout, sys.stderr = plain
        for stream in streams:
            stream.flush()


# --- Log lines that keep clear of the progress bar, from one rank only.


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stdout)
        sys.stdout.flush()


@contextmanager
def console_logging(rank: int = 0) -> Iterator[None]:
    logger = logging.getLogger("finetune")
    handler = _AboveTheBar()
    level = logger.level
    if not logger.hasHandlers():  # a caller who set logging up keeps their own handlers
        logger.addHandler(handler)
    if rank > 0:
        logger.setLevel(logging.ERROR)
    elif level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def recorded_log() -> Iterator[io.StringIO]:
    """A copy of what the body logs."""
    logger = logging.getLogger("finetune")
    handler = logging.StreamHandler(io.StringIO())
    logger.addHandler(handler)
    try:
        yield handler.stream
    finally:
        logger.removeHandler(handler)


# --- A progress bar that shows nothing, for huggingface_hub.


class NoBar(tqdm):
    """For the small files, which are looked up at every start."""

    def __init__(self, *args: Any, name: str = "", **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


# --- The titled sections in which `finetune check` reports.


def show_sections(*sections: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for section in filter(None, sections):
        print(section.encode(encoding, "backslashreplace").decode(encoding), end="\n\n", flush=True)


def titled(title: str, body: str) -> str:
    return "\n  ".join([title, *body.split("\n")]) if body else ""

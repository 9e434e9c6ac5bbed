"""Log lines that keep clear of the progress bar, from one rank only."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm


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

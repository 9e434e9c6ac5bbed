"""What a command shows in the terminal: results, tables and the log. Only rank 0 shows any."""

import errno
import io
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # control codes and lone surrogates
READER_IS_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)


def _is_rank_0() -> bool:
    """Whether this is rank 0. Works without importing PyTorch, and before the process group exists."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Escapes control codes, which a terminal would act on, and characters that it cannot print."""
    return UNPRINTABLE.sub(lambda char: ascii(char[0])[1:-1], text)


def say(text: str = "", end: str = "\n") -> None:
    """Prints a result to standard output on rank 0, with control codes escaped."""
    if _is_rank_0():
        _print(printable(text), end)


def _print(text: str, end: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def format_table(rows: Sequence[Sequence[str]], text_columns: int | None = None) -> str:
    """The first `text_columns` columns, or else all, are aligned left. The rest are aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = list(map(str.rjust, row, widths))
        cells[:text_columns] = map(str.ljust, row[:text_columns], widths)
        lines.append("   ".join(cells).rstrip())
    return "\n".join(lines)


def show_sections(*sections: str) -> None:
    """Prints without escaping, as sections may hold colour codes. The caller must escape a user's text."""
    for section in filter(None, sections):
        _print(section, end="\n\n")


def titled(title: str, body: str) -> str:
    return "\n  ".join([title, *body.split("\n")]) if body else ""


class NoBar(tqdm):
    """A progress bar that shows nothing, for huggingface_hub's look-ups of small files."""

    def __init__(self, *args: Any, name: str = "", **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


class _AboveTheBar(logging.Handler):
    def __init__(self, to_stderr: bool) -> None:
        super().__init__()
        self.to_stderr = to_stderr

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if self.to_stderr else sys.stdout
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=stream)
        stream.flush()


@contextmanager
def console_logging(*, to_stderr: bool = False) -> Iterator[None]:
    """Shows the log during a `with` block, or a decorated function. Commands with results use stderr."""
    logger = logging.getLogger("finetune")
    handler = _AboveTheBar(to_stderr)
    level = logger.level
    if not logger.hasHandlers():  # a caller who set logging up keeps their own handlers
        logger.addHandler(handler)
    if not _is_rank_0():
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
    """Yields a buffer that gets a copy of everything logged in the `with` block."""
    logger = logging.getLogger("finetune")
    handler = logging.StreamHandler(io.StringIO())
    logger.addHandler(handler)
    try:
        yield handler.stream
    finally:
        logger.removeHandler(handler)


class _SurvivingStream:
    def __init__(self, stream: Any, is_log: bool) -> None:
        self._stream = stream or io.StringIO()  # None if the stream was closed when Python started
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
                # Redirect the descriptor, since libraries and Python's last flush write to it too.
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())
            elif not self._is_log:
                raise


@contextmanager
def surviving_lost_output(is_log: bool) -> Iterator[None]:
    """Lets the body go on when nobody reads its output any more, as after `| head` or a closed terminal.

    `is_log` says that standard output is only a log, which may also lose lines to a full disk.
    """
    plain = sys.stdout, sys.stderr
    streams = _SurvivingStream(sys.stdout, is_log), _SurvivingStream(sys.stderr, is_log=True)
    sys.stdout, sys.stderr = streams
    try:
        yield
    finally:
        sys.stdout, sys.stderr = plain
        for stream in streams:
            stream.flush()

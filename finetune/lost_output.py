"""Lets a command go on when nobody reads its output any more, as after `| head` or a closed terminal."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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

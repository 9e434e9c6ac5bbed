"""A command's output appears whole or not at all, so a failure leaves nothing in the way of the retry."""

import errno
import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from finetune.interrupts import handling, heeded_signals, raise_stopped


@contextmanager
def scratch_beside(final: Path, token: str = "") -> Iterator[Path]:
    """A hidden folder that goes when the body ends. Ranks that give the same `token` share it."""
    prefix = f".{final.name[:50]}.partial-"  # a name has at most 255 bytes
    scratch = final.with_name(prefix + (token or uuid.uuid4().hex))
    for other in final.parent.glob(glob.escape(prefix) + "[0-9a-f]" * 32):
        if other != scratch:
            with suppress(OSError), _locked(other, fcntl.LOCK_EX):  # so its command was killed
                shutil.rmtree(other)

    with handling(heeded_signals(), raise_stopped), ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        with suppress(OSError):  # some file systems have no locks
            stack.enter_context(_locked(scratch, fcntl.LOCK_SH))
        yield scratch


@contextmanager
def _locked(folder: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def whole_text_file(path: Path, may_replace: bool) -> Iterator[TextIO]:
    """Gives a draft to write, which becomes `path` if all goes well."""
    if may_replace and path.exists() and not path.is_file():  # a pipe or a device
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        return

    final = path.resolve()  # a link stays one
    with scratch_beside(final) as scratch:
        draft = scratch / "draft"
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if final.exists():
            if not may_replace:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            shutil.copymode(final, draft)
        draft.replace(final)

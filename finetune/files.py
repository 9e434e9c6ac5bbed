"""Small JSON files, and output that appears whole or not at all."""

import errno
import fcntl
import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from finetune.errors import UserError
from finetune.interrupts import handling, heeded_signals, raise_stopped

# --- The small JSON files that lie in the folders of runs, exports and tokenizers.


def read_json(path: Path) -> dict[str, Any]:
    """An absent file counts as empty."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({error}). Copy or download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object. Copy or download it again.")
    return content


# --- A command's output appears whole or not at all, so a failure leaves nothing in the way of the retry.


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


# --- An export's folder appears whole or not at all, and overwrites nothing.


def is_free(final: Path) -> bool:
    if not final.exists():
        return True
    return final.is_dir() and not any(final.iterdir()) and final != Path.cwd()


@contextmanager
def appearing_whole(final: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill, which becomes `final` if all goes well."""
    final.parent.mkdir(parents=True, exist_ok=True)
    with scratch_beside(final) as scratch:
        folder = scratch / "export"
        folder.mkdir()
        yield folder
        folder.rename(final)  # fails if anything has appeared there

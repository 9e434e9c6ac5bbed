"""Reads small JSON files, and writes files and folders so that they appear whole or not at all."""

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

MAX_JSON_BYTES = 64 * 2**20


def read_json(path: Path, version: int | None = None) -> dict[str, Any]:
    """The file's JSON object, or {} if it is absent. Refuses one whose "version" is above `version`."""
    try:
        if not path.is_file():
            return {}
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {MAX_JSON_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} ({error}). Copy or download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object. Copy or download it again.")
    if version:
        require_version(content.get("version"), version, path)
    return content


def require_version(found: object, newest: int, place: object) -> None:
    """Refuses stored data whose version this release cannot read. `found` may be a number or text."""
    if not str(found).isdecimal():
        raise UserError(f"{place} is damaged: it has no valid version")
    if int(str(found)) > newest:
        raise newer_release(found, place)


def newer_release(version: object, place: object) -> UserError:
    return UserError(f"{place} has version {version}, from a newer release. Upgrade lean-finetune")


def json_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def unfinished(path: Path) -> Path:
    """The hidden name of a file or folder while it is written or removed."""
    return path.with_name(f".{path.name}.partial")


def write_atomically(path: Path, content: bytes, is_shared: bool = False) -> None:
    """Survives a kill or a power cut. `is_shared`: other processes may write the same path meanwhile."""
    draft = unfinished(path.with_name(uuid.uuid4().hex) if is_shared else path)
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


# --- A command's output. A failure leaves nothing in the way of the retry.


@contextmanager
def scratch_beside(final: Path, token: str = "") -> Iterator[Path]:
    """A hidden folder that is removed when the body ends. Ranks that give the same `token` share it."""
    prefix = f".{final.name[:50]}.partial-"  # shortened, as a file name is limited to 255 bytes
    scratch = final.with_name(prefix + (token or uuid.uuid4().hex))
    for other in final.parent.glob(glob.escape(prefix) + "[0-9a-f]" * 32):
        if other != scratch:
            with suppress(OSError), _opened(other) as descriptor:
                # Removes a dead process's leftover. A live process holds a lock, so this call would raise.
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)

    with handling(heeded_signals(), raise_stopped), ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(stack.enter_context(_opened(scratch)), fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield scratch


@contextmanager
def whole_text_file(path: Path, may_replace: bool) -> Iterator[TextIO]:
    """Yields a temporary file to write, which is renamed to `path` if the body succeeds."""
    if may_replace and path.exists() and not path.is_file():  # a pipe or a device: write to it directly
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        return

    final = path.resolve()  # write through a symlink, and keep it
    with scratch_beside(final) as scratch:
        draft = scratch / "draft"
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        sync(draft)
        if final.exists():
            if not may_replace:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            shutil.copymode(final, draft)
        draft.replace(final)


def is_free(final: Path) -> bool:
    """Whether `appearing_whole` can make this folder."""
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
        folder.rename(final)  # fails if `final` has gained any files in the meantime


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)

"""What every call from Python shares: its log, its errors, and the reading of its options and rows."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from finetune.config import convert, verbatim
from finetune.console import console_logging
from finetune.data.in_memory import Rows, plain
from finetune.errors import UserError, did_you_mean, require
from finetune.ranks.group import join_ranks

PathName = str | os.PathLike[str]


@contextmanager
def as_a_library(is_loaded: bool = False) -> Iterator[None]:
    """Shows the log during a call, and adds the Python spelling to errors that name command-line flags."""
    join_ranks()
    try:
        with console_logging():
            yield
    except UserError as error:
        message = re.sub(r"(?m)^( *)command line: ", r"\1", str(error))
        if re.search(r"(?<![\w-])--[a-z]", message):
            message += "\nIn Python, --name VALUE is name=VALUE, and --group.name is group={'name': ...}"
        if is_loaded and "`data." in message:
            message += "\nA model takes such settings when it is opened: finetune.load(path, data={...})"
        raise UserError(message) from None


def checked(options: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    """Checks and converts each option by its annotation in `kinds`, as the command line does."""
    for name in options:
        if name not in kinds:
            raise UserError(f"`{name}` is not an option of this call.{did_you_mean(name, kinds)}")
    return {name: convert(value, kinds[name], name) for name, value in options.items()}


def path_or_rows(data: Any, name: str, is_for_training: bool = False) -> str | Rows:
    if not isinstance(data, str | os.PathLike):
        return Rows(data, name, is_for_training)
    require(bool(data), name, "is empty. Give a path, or rows")
    return os.fspath(data)


def dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """From nested keywords to dotted keys."""
    overrides: dict[str, Any] = {}
    for name, value in plain(settings).items():
        key = prefix + name
        if isinstance(value, dict):
            overrides |= dotted(value, f"{key}.")
            continue
        if key.startswith("data.columns.") and value is not None:  # a DataFrame's columns may be integers
            value = list(map(str, value)) if isinstance(value, list) else str(value)
        overrides[key] = value
    return verbatim(overrides)


@contextmanager
def stored_in(folder: Path, source: str | Rows) -> Iterator[str]:
    """Yields the data's path. In-memory rows go to a file in `folder`, kept only if run.json names it."""
    if isinstance(source, str):
        yield source
        return
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    files_before = set(folder.iterdir())
    record = folder / "run.json"
    with source.in_file(folder) as path:
        try:
            yield str(path)
        finally:
            if path not in files_before and not (record.is_file() and path.name in record.read_text()):
                path.unlink(missing_ok=True)
            if is_new:
                with suppress(OSError):  # fails unless the folder is empty
                    folder.rmdir()


def image_folder_of(source: str | Rows) -> str:
    """Paths in a file start from its folder. Those of in-memory rows start from the current one."""
    return "." if isinstance(source, Rows) else ""

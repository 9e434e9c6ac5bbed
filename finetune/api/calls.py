"""What every call from Python shares: its log, its errors, and the checking of its options and data."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from finetune.args import require
from finetune.config import convert
from finetune.data.in_memory import Rows
from finetune.errors import UserError, did_you_mean
from finetune.monitoring.console import console_logging
from finetune.ranks.distributed import get_rank, join_ranks

PathName = str | os.PathLike[str]


@contextmanager
def as_a_library(is_loaded: bool = False) -> Iterator[None]:
    """Shows the log for the time of a call. Messages are the commands', and may name their flags."""
    join_ranks()
    try:
        with console_logging(get_rank()):
            yield
    except UserError as error:
        message = re.sub(r"(?m)^( *)command line: ", r"\1", str(error))
        if re.search(r"(?<![\w-])--[a-z]", message):
            message += "\nIn Python, --name VALUE is name=VALUE, and --group.name is group={'name': ...}"
        if is_loaded and "`data." in message:
            message += "\nA model takes such settings when it is opened: finetune.load(path, data={...})"
        raise UserError(message) from None


def checked(options: Mapping[str, Any], callee: Callable[..., Any]) -> dict[str, Any]:
    """Each as the command line would check it, by the annotation of its parameter."""
    kinds = callee.__annotations__
    for name in options:
        if name not in kinds:
            raise UserError(f"`{name}` is not an option of this call.{did_you_mean(name, kinds)}")
    return {name: convert(value, kinds[name], name) for name, value in options.items()}


def path_or_rows(data: Any, name: str, is_for_training: bool = False) -> str | Rows:
    if not isinstance(data, str | os.PathLike):
        return Rows(data, name, is_for_training)
    require(bool(data), name, "is empty. Give a path, or rows")
    return os.fspath(data)


@contextmanager
def kept_in(folder: Path, source: str | Rows) -> Iterator[str]:
    """A path to the data. Rows get a file in the run's folder, which stays if the run has recorded it."""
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
                with suppress(OSError):  # it goes only if it is empty
                    folder.rmdir()

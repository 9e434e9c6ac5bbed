"""Runs a function as a command. A user's mistake ends in a message, not a traceback."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence

import fire

from finetune.errors import SharedError, UserError, did_you_mean


def _check_arguments(command: Callable[..., None], argv: Sequence[str]) -> list[str]:
    """Fire runs a command first and complains of leftover words afterwards, hours later for training.

    It also reads values as Python, and a lone `--no_eval` as `_eval=False`. So every value is handed
    to it quoted, and a lone flag as "true".
    """
    words, flags = [], {}
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        if not re.match(r"--[A-Za-z]", word):
            words.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        if not equals:
            value = rest.pop(0) if rest and not re.match(r"--[A-Za-z]", rest[0]) else "true"
        if (name := name.replace("-", "_")) in flags:
            raise UserError(f"--{name} is given twice. Keep one")
        flags[name] = value
    signature = inspect.signature(command)
    try:
        signature.bind(*words, **flags)
    except TypeError as error:
        hints = "".join(
            did_you_mean(name, signature.parameters) for name in flags.keys() - signature.parameters
        )
        raise UserError(f"{error}.{hints} Options are written `--key value`; see --help") from error
    return [*map(repr, words), *(f"--{name}={value!r}" for name, value in flags.items())]


def run_command(command: Callable[..., None], name: str, argv: Sequence[str] | None = None) -> None:
    """The command receives every value as the text that was typed."""
    argv = sys.argv[1:] if argv is None else argv
    wants_help = "--help" in argv or argv == ["-h"]
    try:
        fire.Fire(command, ["--", "--help"] if wants_help else _check_arguments(command, argv), name)
    except SharedError as error:
        from finetune.distributed import from_all_ranks, get_rank

        if get_rank() == 0:
            print(f"Error: {error}", file=sys.stderr, flush=True)
        from_all_ranks(None)  # a launcher ends all ranks when the first exits, so let rank 0 speak first
        sys.exit(1)
    except UserError as error:
        sys.exit(f"Error: {error}")

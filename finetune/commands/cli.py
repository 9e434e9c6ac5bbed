"""Runs a function as a command. A user's mistake ends in a message, not a traceback."""

import errno
import inspect
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

from finetune.config import BOOLEANS, Unquoted, convert
from finetune.data_args import TEXT_SETTINGS
from finetune.errors import UserError, did_you_mean, key_alone
from finetune.interrupts import INTERRUPTED, Stopped, ending_at_once
from finetune.lost_output import surviving_lost_output

FLAG = re.compile(r"--[A-Za-z]")
DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def run_command(command: Callable[..., Any], name: str, argv: Sequence[str] | None = None) -> None:
    """Each value is converted as its parameter's annotation says. `**settings` get the typed text."""
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or argv == ["-h"]:
        from finetune.commands.help import help_text

        print(help_text(Path(inspect.getfile(command)), command.__name__, name))
        sys.exit(0)
    try:
        with ending_at_once(), surviving_lost_output(is_log=False):
            arguments = _parse(inspect.signature(command), argv)
            command(*arguments.args, **arguments.kwargs)
    except KeyboardInterrupt as interrupt:
        _end_ranks(INTERRUPTED)
        with surviving_lost_output(is_log=True):
            print(INTERRUPTED, file=sys.stderr)
        sys.exit(128 + (interrupt.signal if isinstance(interrupt, Stopped) else signal.SIGINT))
    except Exception as error:
        message = _without_traceback(error)
        _end_ranks(message)
        if not message:
            raise
        sys.exit(message)


def _without_traceback(error: Exception) -> str | None:
    """None for what the user cannot mend."""
    if isinstance(error, UserError):
        return f"Error: {error}"
    if isinstance(error, OSError) and error.errno in DISK_IS_FULL:
        return f"Error: {error}. Free some space, and run the same command"
    return None


def _end_ranks(message: str | None) -> None:
    """With no message, they show the traceback."""
    distributed = sys.modules.get("finetune.ranks.distributed")  # not imported here: it loads PyTorch
    if distributed:
        distributed.end_ranks(message or f"Error: {distributed.describe_failure()}")


def _parse(signature: inspect.Signature, argv: Sequence[str]) -> inspect.BoundArguments:
    """Not fire's parser, which reads users' text as Python, and complains of leftover words after the
    command has run: hours later, for training.
    """
    parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    kinds = {parameter.name: parameter.annotation for parameter in parameters}
    options = [parameter.name for parameter in parameters if parameter.default is not parameter.empty]
    words, flags = _split(argv, kinds, options)
    try:
        bound = signature.bind(*words, **flags)
    except TypeError as error:
        hints = "".join(did_you_mean(name, kinds) for name in flags.keys() - kinds)
        raise UserError(f"{error}.{hints} Options are written `--key value`; see --help") from error
    if "dump" not in flags and "=" in bound.arguments.get("dump", ""):  # a setting without its dashes
        raise UserError("There is a word too many. Options are written `--key value`; see --help")
    for name in bound.arguments.keys() & kinds:
        if not isinstance(bound.arguments[name], tuple):  # `*words` stay text
            bound.arguments[name] = convert(Unquoted(bound.arguments[name]), kinds[name], f"--{name}")
    for name, kind in kinds.items():
        if kind == bool | None:  # a switch that was not typed is left to the command to decide
            bound.arguments.setdefault(name, None)
    for name in bound.arguments.keys() & {"out", "dump"}:
        if "://" in bound.arguments[name]:
            raise UserError(f"`{name}` is a URL. Write to a local path, and then copy that")
    return bound


def _split(
    argv: Sequence[str], kinds: dict[str, Any], options: list[str]
) -> tuple[list[str], dict[str, str]]:
    """Into plain words, and each flag's value by its name."""
    words = []
    flags = {}
    rest = list(argv)
    while rest:
        word = _long_form(rest.pop(0), options)
        if not FLAG.match(word):
            words.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        name = key_alone(name).replace("-", "_")
        if name in flags:
            raise UserError(f"--{name} is given twice. Keep one")
        flags[name] = value if equals else _take_value(name, kinds.get(name), rest)
        if name == "system" and not flags[name]:  # as a parameter, empty means the run's
            flags["data.system"] = flags.pop(name)
        if name in TEXT_SETTINGS:  # a shell leaves \n as two characters; \\n keeps it so
            flags[name] = re.sub(r"\\(\\)?n", lambda found: "\\n" if found[1] else "\n", flags[name])
    return words, flags


def _long_form(word: str, options: list[str]) -> str:
    """`-x` stands for the only option that starts with x."""
    meant = [name for name in options if word == f"-{name[0]}"]
    # `--base_dtype` does not take `-b` away from `--base`.
    meant = [name for name in meant if name.rpartition("_")[0] not in options]
    return f"--{meant[0]}" if len(meant) == 1 else word


def _take_value(name: str, kind: Any, rest: list[str]) -> str:
    """Removes the flag's value from the start of `rest`, if it is there. A setting has no `kind` yet."""
    if bool in (kind, *get_args(kind)):
        return rest.pop(0) if rest and rest[0].lower() in BOOLEANS else "true"
    if rest and not FLAG.match(rest[0]):
        return rest.pop(0)
    if kind is None and name not in TEXT_SETTINGS:
        return "true"
    raise UserError(f"--{name} needs a value. If that starts with --, write --{name}=VALUE")

"""Runs a function as a command. A user's mistake ends in a message, not a traceback.

We parse flags ourselves, because a general parser must guess at undeclared ones. Python Fire reads
`--no_eval` as `_eval=False` and a missing value as `True`, and keeps the last of a repeated flag.
"""

import errno
import inspect
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from finetune.commands.help import help_text
from finetune.config import BOOLEANS, TEXT_SETTINGS, Unquoted, choices_of, convert
from finetune.console import surviving_lost_output
from finetune.errors import UserError, did_you_mean, key_alone
from finetune.interrupts import INTERRUPTED, Stopped, ending_at_once

FLAG = re.compile(r"--[A-Za-z]")
USAGE = "Options are written `--key value`; see --help"
DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def run_command(command: Callable[..., Any], name: str, argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or argv == ["-h"]:
        sys.stdout.write(help_text(Path(inspect.getfile(inspect.unwrap(command))), command.__name__, name))
        return
    try:
        with ending_at_once(), surviving_lost_output(is_log=False):
            arguments = parse(inspect.signature(command), argv)
            command(*arguments.args, **arguments.kwargs)
    except KeyboardInterrupt as interrupt:
        _end_ranks(INTERRUPTED)
        with surviving_lost_output(is_log=True):
            print(INTERRUPTED, file=sys.stderr)
        sys.exit(128 + (interrupt.signal if isinstance(interrupt, Stopped) else signal.SIGINT))
    except Exception as error:
        if isinstance(error, UserError):
            message = f"Error: {error}"
        elif isinstance(error, OSError) and error.errno in DISK_IS_FULL:
            message = f"Error: {error}. Free some space, and run the same command"
        else:
            _end_ranks(None)
            raise
        _end_ranks(message)
        sys.exit(message)


def _end_ranks(message: str | None) -> None:
    """Ends the other ranks, so that none waits for this one. With no `message`, shows the traceback."""
    group = sys.modules.get("finetune.ranks.group")  # not imported here, as it loads PyTorch
    if group:
        group.end_ranks(message or f"Error: {group.describe_failure()}")


def parse(signature: inspect.Signature, argv: Sequence[str]) -> inspect.BoundArguments:
    """Each value is converted as its parameter's annotation says. `*words` and `**settings` stay text."""
    named = [
        each
        for each in signature.parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    kinds = {each.name: each.annotation for each in named}
    words, flags = _split(argv, kinds)
    try:
        bound = signature.bind(*words, **flags)
    except TypeError as error:
        hints = "".join(did_you_mean(name, kinds) for name in flags.keys() - kinds)
        raise UserError(f"{error}.{hints} {USAGE}") from error

    values = bound.arguments
    for each in named:
        name = each.name
        if name not in values:
            if each.annotation == bool | None:  # None tells the command that this switch was not typed
                values[name] = None
        elif name not in flags and each.default is not each.empty:  # an option's value given without its flag
            raise UserError(f"too many positional arguments. {USAGE}")
        elif name in ("out", "dump") and "://" in values[name]:
            raise UserError(f"`{name}` is a URL. Write to a local path, and then copy that")
        else:
            given = values[name]
            typed = list(map(Unquoted, given)) if isinstance(given, list) else Unquoted(given)
            values[name] = convert(typed, each.annotation, f"--{name}")
    return bound


def _split(argv: Sequence[str], kinds: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Splits `argv` into positional arguments and a dict from each flag's name to its value."""
    words = []
    flags: dict[str, Any] = {}
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        if re.match("-[A-Za-z]", word):
            raise UserError(f"{word[:2]} is not an option. {USAGE}")
        if not FLAG.match(word):
            words.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        name = key_alone(name).replace("-", "_")
        may_repeat = list[str] in choices_of(kinds.get(name))
        if name in flags and not may_repeat:
            raise UserError(f"--{name} is given twice. Keep one")
        if not equals:
            value = _take_value(name, kinds.get(name), rest)
        # `--system ""` should clear the run's system prompt, but commands take `system=""` as not given.
        if name == "system" and not value:
            name = "data.system"
        if name in (*TEXT_SETTINGS, "stop"):  # turns a typed \n into a newline; \\n gives a literal \n
            value = re.sub(r"\\(\\)?n", lambda found: "\\n" if found[1] else "\n", value)
        flags[name] = [*flags.get(name, []), value] if may_repeat else value
    return words, flags


def _take_value(name: str, kind: Any, rest: list[str]) -> str:
    """Pops the flag's value off `rest`; a bare switch gives "true". `kind` is None for a run setting."""
    if bool in choices_of(kind):
        return rest.pop(0) if rest and rest[0].lower() in BOOLEANS else "true"
    if rest and not FLAG.match(rest[0]):
        return rest.pop(0)
    if kind is None and name not in TEXT_SETTINGS:
        return "true"
    raise UserError(f"--{name} needs a value. If that starts with --, write --{name}=VALUE")

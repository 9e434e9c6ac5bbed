"""Runs a function as a command. A user's mistake ends in a message, not a traceback."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, get_args

from finetune.config import BOOLEANS, Unquoted, convert
from finetune.errors import UserError, did_you_mean


def _parse(signature: inspect.Signature, argv: Sequence[str]) -> inspect.BoundArguments:
    """Fire only writes the help. As a parser it would read users' text as Python, and complain of
    leftover words after the command has run: hours later, for training.
    """
    kinds = {
        name: parameter.annotation
        for name, parameter in signature.parameters.items()
        if parameter.kind != parameter.VAR_KEYWORD
    }
    options = [name for name in kinds if signature.parameters[name].default is not signature.empty]
    # `--base_dtype` does not take `-b` away from `--base`.
    options = [name for name in options if name.rpartition("_")[0] not in options]
    words, flags = [], {}
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        if len(meant := [name for name in options if word == f"-{name[0]}"]) == 1:  # as the help offers
            word = f"--{meant[0]}"
        if not re.match(r"--[A-Za-z]", word):
            words.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        if (name := name.replace("-", "_")) in flags:
            raise UserError(f"--{name} is given twice. Keep one")
        if not equals:
            is_switch = bool in (kinds.get(name), *get_args(kinds.get(name)))
            if rest and (rest[0].lower() in BOOLEANS if is_switch else not re.match(r"--[A-Za-z]", rest[0])):
                value = rest.pop(0)
            elif is_switch or name not in kinds:
                value = "true"
            else:
                raise UserError(f"--{name} needs a value. If that starts with --, write --{name}=VALUE")
        flags[name] = value
    try:
        bound = signature.bind(*words, **flags)
    except TypeError as error:
        hints = "".join(did_you_mean(name, kinds) for name in flags.keys() - kinds)
        raise UserError(f"{error}.{hints} Options are written `--key value`; see --help") from error
    for name in bound.arguments.keys() & kinds:
        if not isinstance(bound.arguments[name], tuple):  # `*words` stay text
            bound.arguments[name] = convert(Unquoted(bound.arguments[name]), kinds[name], f"--{name}")
    return bound


def run_command(command: Callable[..., Any], name: str, argv: Sequence[str] | None = None) -> None:
    """Each value is converted as its parameter's annotation says. `**settings` get the typed text."""
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or argv == ["-h"]:
        import fire

        fire.Fire(command, ["--", "--help"], name)
    try:
        arguments = _parse(inspect.signature(command), argv)
        command(*arguments.args, **arguments.kwargs)
    except Exception as error:
        is_mistake = isinstance(error, UserError)
        distributed = sys.modules.get("finetune.ranks.distributed")  # not imported here: it loads PyTorch
        if distributed:
            distributed.end_ranks(f"Error: {error if is_mistake else distributed.describe_failure()}")
        if not is_mistake:
            raise
        sys.exit(f"Error: {error}")

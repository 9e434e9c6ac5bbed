"""Runs a function as a command. A user's mistake ends in a message, not a traceback."""

import ast
import errno
import inspect
import json
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from finetune.args import TEXT_SETTINGS, TrainArgs
from finetune.commands import ROOT
from finetune.config import BOOLEANS, MODEL_SETTINGS, Unquoted, choices_of, convert, setting_types
from finetune.console import surviving_lost_output
from finetune.errors import UserError, did_you_mean, key_alone
from finetune.interrupts import INTERRUPTED, Stopped, ending_at_once

# --- `--help`, read from a command's source: importing the command would load PyTorch, which takes seconds.
#
# A command's docstring may end with `Args:`, of `name: meaning` lines, and then `Example:`.


def help_text(source: Path, function_name: str, name: str) -> str:
    """A command that takes `**overrides` takes every setting. `name` is what the user typed."""
    module = ast.parse(source.read_bytes())
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    function = next(node for node in functions if node.name == function_name)
    about, _, example = (ast.get_docstring(function) or "").partition("\nExample:\n")
    about, _, listed = about.partition("\nArgs:\n")
    meanings = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {5,}.*)*)", listed, re.MULTILINE))

    given = function.args
    words = given.args[: len(given.args) - len(given.defaults)] + ([given.vararg] if given.vararg else [])
    usage = [name, *(word.arg.upper() for word in words), "[--option VALUE ...]"]
    rows = [(word.arg.upper(), meanings[word.arg]) for word in words if word.arg in meanings]
    options = given.args[len(given.args) - len(given.defaults) :] + given.kwonlyargs
    for option, default in zip(options, given.defaults + given.kw_defaults, strict=True):
        typed = _typed(_defined_as(option.annotation, module)) if option.annotation else "TEXT"
        note = _default_note(_value_of(default, module)) if default else "(required)"
        rows.append((f"--{option.arg} {typed}", f"{meanings.get(option.arg, '')} {note}"))

    parts = [f"Usage: {' '.join(usage)}", about, _table(rows)]
    if given.kwarg and given.kwarg.arg == "overrides":
        parts.append("Settings, each a YAML key and a flag. docs/settings.md explains them:\n" + _settings())
    elif given.kwarg:
        flags = ", ".join(f"--{key}" for key in MODEL_SETTINGS)
        parts.append(f"It also takes some of a run's settings, among them:\n  {flags}")
    if example:
        parts.append(f"Example:\n{example}")
    return "\n\n".join(part.rstrip() for part in parts if part)


def _table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"  {left:34}  {' '.join(right.split())}".rstrip() for left, right in rows)


def _default_note(default: Any) -> str:
    if default is None or default is False or default in ("", [], {}):
        return ""
    return f"(default: {default if isinstance(default, str) else json.dumps(default)})"


def _value_of(default: ast.expr, module: ast.Module) -> Any:
    try:
        return ast.literal_eval(_defined_as(default, module))
    except ValueError:  # computed, so it is left unsaid
        return None


def _defined_as(node: ast.expr, scope: ast.Module | ast.ClassDef) -> ast.expr:
    """Follows a name such as `Kind` or `Sampling.max_tokens` to what our source assigns to it."""
    first, _, rest = ast.unparse(node).partition(".")
    for line in scope.body:
        match line:
            case ast.Assign([ast.Name(name)], value) if name == first:
                return value
            case ast.AnnAssign(ast.Name(name), _, value) if value and name == first:
                return value
            case ast.ClassDef(name) if name == first:
                return _defined_as(ast.Name(rest), line)
            case ast.ImportFrom(str(origin), names) if any(each.name == first for each in names):
                source = ROOT / f"{origin.replace('.', '/')}.py"
                return _defined_as(node, ast.parse(source.read_bytes())) if source.exists() else node
    return node


def _typed(annotation: ast.expr) -> str:
    """What follows an option, from the text of its type. A switch needs nothing."""
    text = ast.unparse(annotation)
    words = re.findall(r"'([^']+)'", text)
    kinds = {"int": "N", "float": "X", "str": "TEXT"}
    words += [shown for kind, shown in kinds.items() if re.search(rf"\b{kind}\b", text)]
    return "|".join(words)


def _settings() -> str:

    rows = []
    for key, kind in setting_types().items():
        default: Any = TrainArgs()
        for name in key.split("."):
            default = getattr(default, name)
        rows.append((f"--{key} {_values_of(kind)}", _default_note(default)))
    return _table(rows)


def _values_of(kind: Any) -> str:

    shown = {int: "N", float: "X", str: "TEXT", bool: "true|false", NoneType: "null", list: "[...]"}
    words: list[str] = []
    for choice in choices_of(kind):
        if get_origin(choice) is Literal:
            words += filter(None, get_args(choice))
        else:
            words.append(shown.get(get_origin(choice) or choice, "{...}"))
    return "|".join(words)


# --- Runs a function as a command. A user's mistake ends in a message, not a traceback.

FLAG = re.compile(r"--[A-Za-z]")
DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def run_command(command: Callable[..., Any], name: str, argv: Sequence[str] | None = None) -> None:
    """Each value is converted as its parameter's annotation says. `**settings` get the typed text."""
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or argv == ["-h"]:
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

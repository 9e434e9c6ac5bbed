"""`--help`, read from a command's source, since importing the command would take seconds to load PyTorch.

A command's docstring may end with `Args:`, of `name: meaning` lines, and then `Example:`.
"""

import ast
import inspect
import json
import re
from functools import reduce
from pathlib import Path
from typing import Any

from finetune.commands import ROOT
from finetune.config import MODEL_SETTINGS, setting_types

# The placeholder shown for each type of value. A boolean option takes no value, so it has none.
OPTION_VALUES = {"int": "N", "float": "X", "str": "TEXT", "dict": "{...}"}
SETTING_VALUES = OPTION_VALUES | {"list": "[...]", "bool": "true|false", "None": "null"}


def help_text(source: Path, function_name: str, typed_name: str) -> str:
    module = ast.parse(source.read_bytes())
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    function = functions[function_name]
    about, _, example = (ast.get_docstring(function) or "").partition("\nExample:\n")
    about, _, listed = about.partition("\nArgs:\n")
    meanings = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {5,}.*)*)", listed, re.MULTILINE))

    given = function.args
    required = len(given.args) - len(given.defaults)
    words = [word.arg for word in (*given.args[:required], given.vararg) if word]
    lines = [_line(word.upper(), meanings[word]) for word in words if word in meanings]
    options = given.args[required:] + given.kwonlyargs
    for option, default in zip(options, given.defaults + given.kw_defaults, strict=True):
        value = _placeholder(_resolve(option.annotation, module), OPTION_VALUES) if option.annotation else ""
        note = _default_note(ast.literal_eval(_resolve(default, module))) if default else "(required)"
        lines.append(_line(f"--{option.arg} {value}", f"{meanings.get(option.arg, '')} {note}"))

    usage = " ".join([typed_name, *map(str.upper, words), "[--option VALUE ...]"])
    parts = [f"Usage: {usage}", about, "\n".join(lines)]
    if given.kwarg and given.kwarg.arg == "overrides":  # such a command accepts every setting
        parts.append(f"Settings, each a YAML key and a flag. docs/settings.md explains them:\n{_settings()}")
    elif given.kwarg:
        parts.append(
            "It also takes some of a run's settings, among them:\n  --" + ", --".join(MODEL_SETTINGS)
        )
    if example:
        parts.append(f"Example:\n{example}")
    return "\n\n".join(part.rstrip() for part in parts if part) + "\n"


def _settings() -> str:
    from finetune.args import TrainArgs  # slow to import, and half of the commands do not need it

    defaults = TrainArgs()
    lines = []
    for key, kind in setting_types(TrainArgs).items():
        value = _placeholder(inspect.formatannotation(kind), SETTING_VALUES)
        lines.append(_line(f"--{key} {value}", _default_note(reduce(getattr, key.split("."), defaults))))
    return "\n".join(lines)


def _resolve(node: ast.expr, scope: ast.Module | ast.ClassDef) -> str:
    """The source of `node`. For a name such as `Sampling.max_tokens`, it is the source of its value."""
    first, _, rest = ast.unparse(node).partition(".")
    for line in scope.body:
        match line:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ) if name == first:
                # The only call expected here is `bounded(default, ...)`, so take its first argument.
                return ast.unparse(value.args[0] if isinstance(value, ast.Call) else value)
            case ast.ClassDef(name) if name == first:
                return _resolve(ast.Name(rest), line)
            case ast.ImportFrom(str(origin), names) if any(each.name == first for each in names):
                source = ROOT / f"{origin.replace('.', '/')}.py"
                if source.exists():
                    return _resolve(node, ast.parse(source.read_bytes()))
    return ast.unparse(node)


def _placeholder(annotation: str, values: dict[str, str]) -> str:
    """The help placeholder for a type annotation, such as `N|epoch` for `int | Literal['epoch']`."""
    outer = re.sub(r"(list|dict)\[.*\]", r"\1", annotation)
    words = (choice or values.get(name) for choice, name in re.findall(r"'([^']*)'|(\w+)", outer))
    return "|".join(filter(None, words))


def _default_note(default: Any) -> str:
    if default is None or default is False or default in ("", [], {}):
        return ""
    return f"(default: {default if isinstance(default, str) else json.dumps(default)})"


def _line(left: str, right: str) -> str:
    return f"  {left:34}  {' '.join(right.split())}".rstrip()

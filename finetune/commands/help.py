"""`--help`, read from a command's source: importing the command would load PyTorch, which takes seconds.

A command's docstring may end with `Args:`, of `name: meaning` lines, and then `Example:`.
"""

import ast
import json
import re
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from finetune.clashes import ROOT
from finetune.inference.options import MODEL_SETTINGS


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
    from finetune.args import TrainArgs
    from finetune.config_errors import setting_types

    rows = []
    for key, kind in setting_types().items():
        default: Any = TrainArgs()
        for name in key.split("."):
            default = getattr(default, name)
        rows.append((f"--{key} {_values_of(kind)}", _default_note(default)))
    return _table(rows)


def _values_of(kind: Any) -> str:
    from finetune.config import choices_of

    shown = {int: "N", float: "X", str: "TEXT", bool: "true|false", NoneType: "null", list: "[...]"}
    words: list[str] = []
    for choice in choices_of(kind):
        if get_origin(choice) is Literal:
            words += filter(None, get_args(choice))
        else:
            words.append(shown.get(get_origin(choice) or choice, "{...}"))
    return "|".join(words)

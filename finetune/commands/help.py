"""`--help`. Fire describes the command's own options, and simple-parsing the settings."""

import argparse
import inspect
import io
import json
import sys
from collections.abc import Callable
from dataclasses import field, fields, is_dataclass, make_dataclass
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import simple_parsing
from fire.core import Display
from fire.helptext import HelpText
from fire.trace import FireTrace
from simple_parsing.docstring import get_attribute_docstring

from finetune.args import TrainArgs
from finetune.config import choices_of


def show_help(command: Callable[..., Any], name: str) -> None:
    """A command that takes `**overrides` takes every setting."""
    parts = [HelpText(command, FireTrace(command, name))]
    if "overrides" in inspect.signature(command).parameters:
        parts.append(_settings_help())
    Display(parts, out=sys.stderr)


def _settings_help() -> str:
    parser = simple_parsing.ArgumentParser(
        usage=argparse.SUPPRESS,
        description="SETTINGS\n    Each is a YAML key and a flag. docs/settings.md explains them.",
        add_help=False,
        argument_generation_mode=simple_parsing.ArgumentGenerationMode.NESTED,
        nested_mode=simple_parsing.NestedMode.WITHOUT_ROOT,
    )
    parser.add_arguments(_as_text(TrainArgs()), "settings")
    text = io.StringIO()
    parser.print_help(text)
    return "\n" + text.getvalue().rstrip()


def _as_text(defaults: Any) -> type:
    """The same tree with text at every leaf. Given the real types, simple-parsing fails on a list of
    `int | str`, and offers spellings that we do not take, such as `--noshuffle`.
    """
    group = type(defaults)
    settings = []
    for setting in fields(group):
        default = getattr(defaults, setting.name)
        if is_dataclass(default):
            inner = _as_text(default)
            settings.append((setting.name, inner, field(default_factory=inner)))
        else:
            comment = get_attribute_docstring(group, setting.name).comment_inline
            note = comment.replace("%", "%%") + " (default: %(default)s)"
            leaf = simple_parsing.field(_spelt(default), help=note, metavar=_values_of(setting.type))
            settings.append((setting.name, str, leaf))
    # Without a docstring of its own, a dataclass has its signature as one, and that would be shown.
    return make_dataclass(group.__name__, settings, namespace={"__doc__": " "})


def _spelt(value: Any) -> str:
    """As a user would write it."""
    return value if value and isinstance(value, str) else json.dumps(value)


def _values_of(kind: Any) -> str:
    names = []
    for choice in choices_of(kind):
        if get_origin(choice) is Literal:
            names += [word for word in get_args(choice) if word]
        elif choice is bool:
            names += ["true", "false"]
        elif choice is NoneType:
            names.append("null")
        else:
            names.append(choice.__name__.upper())
    return "|".join(names)

"""Words for what is wrong in settings. config.py imports it only once it has found a mistake."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import yaml

from finetune.args import TrainArgs
from finetune.errors import SettingError, UserError

WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}
SEVERAL_NUMBERS = re.compile(r"[\d.e-]+(,(?!0\d)[\d.e-]+)+")


def setting_types(group: Any = TrainArgs, prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    types: dict[str, Any] = {}
    for field in fields(group):
        if is_dataclass(field.type):
            types |= setting_types(field.type, f"{prefix}{field.name}.")
        else:
            types[prefix + field.name] = field.type
    return types


def dotted_keys(group: Any = TrainArgs, prefix: str = "") -> Iterator[str]:
    return iter(setting_types(group, prefix))


def wrong_type(key: str, value: Any, choices: Sequence[Any]) -> SettingError:
    if is_dataclass(choices[0]):
        example = next(dotted_keys(choices[0], f"{key}."))
        return SettingError(key, f"is a group of settings, such as `{example}`")
    wanted: list[str] = []
    for choice in choices:
        origin = get_origin(choice) or choice
        if origin is Literal:
            wanted += filter(None, get_args(choice))  # "" stands for not set
        elif choice is not NoneType:
            wanted.append(WANTED.get(origin, "a group of keys"))
    mend = ". Put quotes around it" if str in choices and isinstance(value, dict) else ""
    if (int in choices or float in choices) and SEVERAL_NUMBERS.fullmatch(str(value)):
        mend = ". Only the flags of `finetune sweep` take several values"
    return SettingError(key, f"must be {' or '.join(wanted)}, not {_shown(key, value)}{mend}")


def _shown(key: str, value: Any) -> str:
    """A secret that has slipped under another key must not reach a log. Only a short word is repeated."""
    if isinstance(value, list | tuple | dict):
        return "a group of keys" if isinstance(value, dict) else "a list"
    is_short_word = re.fullmatch(r"[^:=\n]{0,16}", str(value))
    return repr(value) if is_short_word and not key.startswith(("wandb.", "mlflow.")) else "this text"


def badly_pasted(origin: str, found: re.Match[str]) -> UserError:
    line = found.string.count("\n", 0, found.start()) + 1
    cause = "a Markdown fence. Remove it" if "`" in found[0] else "a no-break space. Type a plain one"
    return UserError(f"{origin}, line {line}: this has {cause}")


def unreadable(origin: str, error: OSError | UnicodeDecodeError | yaml.YAMLError) -> UserError:
    if isinstance(error, OSError):
        return UserError(f"Cannot read the settings file {origin}: {error.strerror}")
    if isinstance(error, UnicodeDecodeError):
        line = error.object.count(b"\n", 0, error.start) + 1
        return UserError(f"{origin}, line {line}: this is not UTF-8. Save the file as UTF-8")
    if isinstance(error, yaml.MarkedYAMLError):
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"(alias|anchor|handle) '.*", r"\1", str(error.problem))  # the rest is the value
        return UserError(
            f"{origin}, line {line}: not valid YAML ({problem}). Indent with spaces, and put "
            "single quotes around a value that holds a backslash, a brace or a colon followed by a space"
        )
    return UserError(f"{origin} is not YAML text: {error}")

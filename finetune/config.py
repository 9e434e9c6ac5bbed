"""A YAML file and `--key value` overrides, read strictly into TrainArgs.

Values stay as they were typed until the setting's type is known. Left to guess, YAML reads `1e-4`
as text, `010` as eight and a folder called `no` as false.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from finetune.args import TrainArgs
from finetune.errors import SettingError, UserError, did_you_mean

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000
NULLS = ("", "~", "null", "Null", "NULL", "None")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


class Unquoted(str):
    """A scalar whose type the setting decides."""


def load_config(path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None = None) -> TrainArgs:
    """Without a `path`, the overrides apply to the defaults."""
    places: dict[str, str] = {}  # where each dotted key was given
    tree = {} if path is None else _parse(_read_text(Path(path)), str(path), "", places)
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold settings as `key: value` lines; see example/7B.yaml")
    overrides = overrides or {}
    for given, replaced in (("epochs", "max_steps"), ("max_steps", "epochs")):
        if given in overrides:
            tree.pop(replaced, None)
    for key, value in overrides.items():
        if isinstance(value, str):
            is_collection = value.startswith(("[", "{"))
            value = _parse(value, f"--{key}", f"{key}.", {}) if is_collection else Unquoted(value)
        places[key] = "command line"
        _put(tree, key, value, replace=True)
    try:
        return convert(tree, TrainArgs, "")
    except SettingError as error:
        raise UserError(f"{places.get(error.key, path or 'command line')}: {error}") from error


def checked_copy(args: TrainArgs) -> TrainArgs:
    """Puts settings that were built or changed in Python through the checks that a file gets."""
    return convert(asdict(args), TrainArgs, "")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise UserError(f"{path} is over the limit of 1 MiB for settings. Is it a data file?")
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the settings file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8") from error


def _parse(text: str, origin: str, prefix: str, places: dict[str, str]) -> Any:
    budget = iter(range(MAX_VALUES))  # aliases can make a small file expand without bound

    def plain(node: yaml.Node, prefix: str, depth: int) -> Any:
        if depth > MAX_DEPTH or next(budget, None) is None:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, prefix, depth + 1) for item in node.value]
        group: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, place = str(key_node.value), f"{origin}, line {key_node.start_mark.line + 1}"
            places[prefix + key] = place
            value = plain(value_node, f"{prefix}{key}.", depth + 1)
            try:
                if key == "<<" and isinstance(value, dict):
                    raise SettingError(key, "(a YAML merge) is not supported. Write the keys out")
                _put(group, key, value, replace=False)
            except SettingError as error:
                raise UserError(f"{place}: {error}") from error
        return group

    if pasted := re.search(r"^(```|( *[\w.]+:)? *\xa0)", text, re.MULTILINE):
        line = text.count("\n", 0, pasted.start()) + 1
        cause = "a Markdown fence. Remove it" if "`" in pasted[0] else "a no-break space. Type a plain one"
        raise UserError(f"{origin}, line {line}: this has {cause}")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return root and plain(root, prefix, 0)
    except RecursionError:
        raise UserError(f"{origin} is over the limit of {MAX_DEPTH} levels or {MAX_VALUES} values") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{origin}, line {line}: not valid YAML ({error.problem}). Indent with spaces, and put "
            "single quotes around a value that holds a backslash or a colon followed by a space"
        ) from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not YAML text: {error}") from error


def _put(tree: dict[str, Any], key: str, value: Any, replace: bool) -> None:
    """Sets a key that may be dotted, keeping its siblings."""
    name, _, rest = key.partition(".")
    if rest:
        value = {rest: value}
    if isinstance(value, dict):
        if name not in tree or _is_null(tree[name]):
            tree[name] = {}
        if not isinstance(tree[name], dict):
            raise SettingError(name, "is given both as a value and as a group")
        for inner_key, inner_value in value.items():
            _put(tree[name], inner_key, inner_value, replace)
    elif name in tree and not replace:
        raise SettingError(name, "is given twice. Keep one")
    else:
        tree[name] = value


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in NULLS)


def dotted_keys(group: Any = TrainArgs, prefix: str = "") -> Iterator[str]:
    for field in fields(group):
        if is_dataclass(field.type):
            yield from dotted_keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def convert(value: Any, kind: Any, key: str) -> Any:
    if is_dataclass(kind):
        return _convert_group(value, kind, key)
    choices = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    if NoneType in choices and (_is_null(value) or value == ""):
        return None
    wanted: list[str] = []
    for choice in choices:
        origin = get_origin(choice) or choice
        if origin is list and isinstance(value, list | tuple):
            return [convert(item, get_args(choice)[0], key) for item in value]
        if origin is list and isinstance(value, str) and str not in choices:  # `a,b` on the command line
            return [convert(type(value)(item.strip()), get_args(choice)[0], key) for item in value.split(",")]
        if origin is dict and isinstance(value, dict):
            return {name: convert(item, get_args(choice)[1], f"{key}.{name}") for name, item in value.items()}
        if origin is Literal and value in get_args(choice):
            return str(value)
        if choice is Any:
            return _guess(value)
        if (scalar := _scalar(value, choice, takes_text=str in choices)) is not None:
            return scalar
        if choice is not NoneType:
            wanted += get_args(choice) if origin is Literal else [WANTED.get(origin, "a group of keys")]
    raise SettingError(key, f"must be {' or '.join(wanted)}, not {value!r:.80}")


def _convert_group(value: Any, kind: Any, key: str) -> Any:
    if not isinstance(value, dict):
        raise SettingError(key, f"is a group of settings, such as `{next(dotted_keys(kind, key + '.'))}`")
    kinds, settings = {field.name: field.type for field in fields(kind)}, {}
    for name, item in value.items():
        dotted = f"{key}.{name}" if key else name
        if name not in kinds:
            elsewhere = [known for known in dotted_keys() if known.rpartition(".")[2] == name]
            hint = did_you_mean(elsewhere[0] if elsewhere else dotted, [*dotted_keys(), *kinds])
            raise SettingError(dotted, f"is not a setting.{hint or ' See docs/settings.md.'}")
        # An empty value asks for the default, except where null has a meaning of its own.
        if not (_is_null(item) or item == "") or NoneType in get_args(kinds[name]):
            settings[name] = convert(item, kinds[name], dotted)
    return kind(**settings)


def _scalar(value: Any, kind: Any, takes_text: bool) -> Any:
    """`value` as a `kind`, or None if it is not one."""
    if kind is str:
        return str(value) if isinstance(value, str | os.PathLike) else None
    if kind is bool:
        return value if isinstance(value, bool) else BOOLEANS.get(str(value).lower())
    if kind not in (int, float) or (takes_text and type(value) is str):  # quotes keep "7" as text
        return None
    if kind is int and re.fullmatch(r"[+-]?\d{1,18}", str(value)):
        return int(value)
    try:
        number = float(str(value))
    except ValueError:
        return None
    return kind(number) if math.isfinite(number) and kind(number) == number else None


def _guess(value: Any) -> Any:
    """For values that go to a chat template, which have no declared type."""
    if isinstance(value, dict):
        return {name: _guess(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if _is_null(value):
        return None
    guesses = (_scalar(value, kind, takes_text=True) for kind in (bool, int, float, str))
    return next(guess for guess in guesses if guess is not None)

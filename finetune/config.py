"""A YAML file and `--key value` overrides, read strictly into TrainArgs.

Values stay as they were typed until the setting's type is known. Left to guess, YAML reads `1e-4`
as text, `010` as eight and a folder called `no` as false.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from finetune.args import TrainArgs
from finetune.data_args import TEXT_SETTINGS
from finetune.errors import SettingError, UserError, key_alone

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000
NULLS = ("", "~", "null", "Null", "NULL", "None")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Unquoted(str):
    """A scalar whose type the setting decides."""


class Verbatim(str):
    """An override from Python, which is text whatever it looks like."""


def load_config(path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None = None) -> TrainArgs:
    """Without a `path`, the overrides apply to the defaults."""
    places: dict[str, str] = {}  # where each dotted key was given
    tree = {} if path is None else _parse(_read_text(Path(path)), str(path), "", places)
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold settings as `key: value` lines; see example/7B.yaml")
    overrides = overrides or {}
    if "epochs" in overrides:  # either length replaces the file's other one
        tree.pop("max_steps", None)
    if "max_steps" in overrides:
        tree.pop("epochs", None)
    for key, value in overrides.items():
        if isinstance(value, Verbatim):
            value = str(value)
        elif isinstance(value, str) and key not in TEXT_SETTINGS:
            is_collection = value.startswith(("[", "{"))
            value = _parse(value, f"--{key}", f"{key}.", {}) if is_collection else Unquoted(value)
        places[key] = "command line"
        _put(tree, key, value, may_replace=True)
    try:
        return replace(convert(tree, TrainArgs, ""), given=frozenset(_keys_in(tree)))
    except UserError as error:
        from finetune.config_mistakes import all_mistakes

        raise all_mistakes(error, tree, places, str(path or "command line"), convert) from error


def checked_copy(args: TrainArgs) -> TrainArgs:
    """Puts settings that were built or changed in Python through the checks that a file gets."""
    return replace(convert(asdict(args), TrainArgs, ""), given=args.given_keys)


def _keys_in(tree: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _keys_in(value, f"{prefix}{name}.")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise UserError(f"{path} is over the limit of 1 MiB for settings. Is it a data file?")
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        from finetune.config_errors import unreadable

        raise unreadable(str(path), error) from error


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
            key = str(key_node.value)
            place = f"{origin}, line {key_node.start_mark.line + 1}"
            places[prefix + key] = place
            value = plain(value_node, f"{prefix}{key}.", depth + 1)
            try:
                if key == "<<" and isinstance(value, dict):
                    raise SettingError(key, "(a YAML merge) is not supported. Write the keys out")
                _put(group, key, value, may_replace=False)
            except SettingError as error:
                raise UserError(f"{place}: {error}") from error
        return group

    pasted = re.search(r"^(```|( *[\w.]+:)? *\xa0)", text, re.MULTILINE)
    if pasted:
        from finetune.config_errors import badly_pasted

        raise badly_pasted(origin, pasted)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return None if root is None else plain(root, prefix, 0)
    except RecursionError:
        raise UserError(f"{origin} is over the limit of {MAX_DEPTH} levels or {MAX_VALUES} values") from None
    except yaml.YAMLError as error:
        from finetune.config_errors import unreadable

        raise unreadable(origin, error) from error


def _put(tree: dict[str, Any], key: str, value: Any, may_replace: bool) -> None:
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
            _put(tree[name], inner_key, inner_value, may_replace)
    elif name in tree and not may_replace:
        raise SettingError(key_alone(name), "is given twice. Keep one")
    else:
        tree[name] = value


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in NULLS)


def choices_of(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def convert(value: Any, kind: Any, key: str) -> Any:
    if is_dataclass(kind) and isinstance(value, dict):
        return _convert_group(value, kind, key)
    choices = choices_of(kind)
    if NoneType in choices and (_is_null(value) or value == ""):
        return None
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
        scalar = _scalar(value, choice, takes_text=str in choices)
        if scalar is not None:
            return scalar
    from finetune.config_errors import wrong_type

    raise wrong_type(key, value, choices)


def _convert_group(value: dict[str, Any], kind: Any, key: str) -> Any:
    kinds = {field.name: field.type for field in fields(kind)}
    settings = {}
    for name, item in value.items():
        dotted = f"{key}.{name}" if key else name
        if name not in kinds:
            raise SettingError(key_alone(dotted), "is not a setting")
        # An empty value asks for the default, except where null has a meaning of its own.
        is_empty = _is_null(item) or item == ""
        if not is_empty or NoneType in get_args(kinds[name]):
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
    try:
        number = float(str(value))
        exact = Decimal(str(value))  # a float would round a long whole number
    except (ValueError, ArithmeticError):
        return None
    if not math.isfinite(number):
        return None
    if kind is float:
        return number
    return int(exact) if exact == exact.to_integral_value() else None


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

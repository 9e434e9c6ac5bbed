"""Reads a YAML file and `--key value` overrides strictly into a tree of dataclasses.

Values stay as they were typed until the setting's type is known. Left to guess, YAML reads `1e-4`
as text, `010` as eight and a folder called `no` as false.
"""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import Field, field, fields, is_dataclass
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from finetune.errors import SettingError, UserError, did_you_mean, key_alone, require
from finetune.other_trainers import what_to_use

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000
MAX_MISTAKES_SHOWN = 200

NULLS = ("", "~", "null", "Null", "NULL", "None")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}

TEXT_SETTINGS = ("data.system", "data.prompt_template")  # on the command line, never read as YAML
# The settings that commands on a saved model take as options.
MODEL_SETTINGS = (
    *("param_dtype", "chat_template", "chat_template_kwargs", "backend", "model_revision"),
    *TEXT_SETTINGS,
)
READING_SETTINGS = ("data.columns", "data.encoding", "data.sheet")


class Unquoted(str):
    """A value written without quotes. The setting's type decides how it is parsed."""


class Verbatim(str):
    """An override that is text whatever it looks like, such as one from Python or from a stored run."""


class NotASetting(SettingError):
    """An unknown key, or a group's name with a single value. It may be another trainer's key."""


def verbatim(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: Verbatim(value) if isinstance(value, str) else value for key, value in settings.items()}


def require_known(settings: Mapping[str, str], allowed: Iterable[str], options: Iterable[str]) -> None:
    for key in settings:
        if not any(key == name or key.startswith(f"{name}.") for name in allowed):
            hint = did_you_mean(key, [*allowed, *options])
            raise UserError(f"--{key} is not an option of this command.{hint} See --help")


# --- From text to a tree of values.


class RawSettings:
    """The values of a file and its overrides, before they are converted to their types."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.origin = str(path or "command line")
        self.places: dict[str, str] = {}  # the file and line of each dotted key, in the order given
        self.tree = {} if path is None else _parse_yaml(_read_text(Path(path)), self.origin, self.places)
        if not isinstance(self.tree, dict):
            raise UserError(f"{path} must hold settings as `key: value` lines; see example/7B.yaml")

    def override(self, key: str, value: Any) -> None:
        if isinstance(value, Verbatim):
            value = str(value)
        elif isinstance(value, str) and key not in TEXT_SETTINGS:
            value = _parse_yaml(value, f"--{key}", {}) if value.startswith(("[", "{")) else Unquoted(value)
        self.places[key] = "command line"
        _put(self.tree, key, value, may_replace=True)

    def given_keys(self) -> frozenset[str]:
        return frozenset(key for leaf in _leaf_keys(self.tree, "") for key in _with_groups(leaf))

    def build(self, kind: Any) -> Any:
        """The dataclass `kind`, or else one error that lists every mistake with its line."""
        mistakes: list[SettingError] = []
        built = _build(kind, self.tree, "", mistakes)
        if not mistakes:
            return built

        order = {key: index for index, key in enumerate(self.places)}
        mistakes.sort(key=lambda error: order.get(self._given_as(error.key), len(order)))
        lines = [f"{len(mistakes)} settings need fixing:"] if len(mistakes) > 1 else []
        for error in mistakes[:MAX_MISTAKES_SHOWN]:
            problem = str(error)
            if isinstance(error, NotASetting):
                problem = (
                    f"`{key_alone(error.key)}` {error.problem}. {what_to_use(error.key, setting_types(kind))}"
                )
            lines.append(f"{self.places.get(self._given_as(error.key), self.origin)}: {problem}")
        raise UserError("\n  ".join(lines))

    def _given_as(self, key: str) -> str:
        """`key`, or its nearest enclosing group, whichever the user wrote. Empty if neither was written."""
        return next((each for each in _with_groups(key) if each in self.places), "")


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
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8") from error


def _parse_yaml(text: str, origin: str, places: dict[str, str]) -> Any:
    """Parses into nested dicts and lists of strings, and records each key's line in `places`."""
    budget = iter(range(MAX_VALUES))  # aliases can make a small file expand without bound

    def value_of(node: yaml.Node, prefix: str, depth: int) -> Any:
        if depth > MAX_DEPTH or next(budget, None) is None:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, prefix, depth + 1) for item in node.value]
        group: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = str(key_node.value)
            place = places[prefix + key] = f"{origin}, line {key_node.start_mark.line + 1}"
            value = value_of(value_node, f"{prefix}{key}.", depth + 1)
            try:
                require(key != "<<", key, "(a YAML merge) is not supported. Write the keys out")
                _put(group, key, value, may_replace=False)
            except SettingError as error:
                raise UserError(f"{place}: {error}") from error
        return group

    for number, line in enumerate(text.split("\n"), 1):
        if re.match(r"( *[\w.]+:)? *\xa0", line):  # YAML would take it for part of the key or the value
            raise UserError(f"{origin}, line {number}: this has a no-break space. Type a plain one")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return None if root is None else value_of(root, "", 0)
    except RecursionError:
        raise UserError(f"{origin} is over the limit of {MAX_DEPTH} levels or {MAX_VALUES} values") from None
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        # Drops the text that YAML quotes in these errors, since it may be a secret.
        problem = re.sub(r"(alias|anchor|handle) '.*", r"\1", str(error.problem))
        raise UserError(
            f"{origin}, line {number}: not valid YAML ({problem}). Indent with spaces, and put "
            "single quotes around a value that holds a backslash, a brace or a colon followed by a space"
        ) from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not YAML text: {error}") from error


def _put(tree: dict[str, Any], key: str, value: Any, may_replace: bool) -> None:
    """Sets a key that may be dotted, keeping its siblings."""
    name, _, rest = key.partition(".")
    if rest:
        value = {rest: value}
    if not isinstance(value, dict):
        require(may_replace or name not in tree, key_alone(name), "is given twice. Keep one")
        tree[name] = value
        return
    if _is_null(tree.get(name)):
        tree[name] = {}
    require(isinstance(tree[name], dict), name, "is given both as a value and as a group")
    for inner_key, inner_value in value.items():
        _put(tree[name], inner_key, inner_value, may_replace)


def _leaf_keys(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaf_keys(item, f"{key}.{name}" if key else name)
    else:
        yield key


def _with_groups(key: str) -> Iterator[str]:
    """For `a.b.c`, yields `a.b.c`, `a.b` and `a`."""
    while key:
        yield key
        key = key.rpartition(".")[0]


# --- From values to their types.


def bounded(default: Any, least: float, most: float = math.inf) -> Any:
    """A dataclass field for a number. The class calls `check_bounds` in its `__post_init__`."""
    return field(default=default, metadata={"bounds": (least, most)})


def check_bounds(group: Any, prefix: str = "") -> None:
    for each in fields(group):
        _check_bound(getattr(group, each.name), each, prefix + each.name)


def _check_bound(value: Any, setting: Field[Any], key: str) -> None:
    if "bounds" in setting.metadata and isinstance(value, int | float):
        least, most = setting.metadata["bounds"]
        require(value >= least, key, f"must be at least {least}, not {value}")
        require(value <= most, key, f"must be at most {most:,}")


def setting_types(group: Any, prefix: str = "") -> dict[str, Any]:
    """The type of each setting of a dataclass, by its dotted key."""
    types: dict[str, Any] = {}
    for each in fields(group):
        key = prefix + each.name
        types |= setting_types(each.type, f"{key}.") if is_dataclass(each.type) else {key: each.type}
    return types


def choices_of(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _build(kind: Any, given: dict[str, Any], prefix: str, mistakes: list[SettingError]) -> Any:
    """The dataclass `kind`, or None after adding to `mistakes`."""
    settings = {each.name: each for each in fields(kind)}
    earlier_mistakes = len(mistakes)
    values = {}
    for name, value in given.items():
        key = prefix + name
        setting = settings.get(name)
        if not setting:
            mistakes += [NotASetting(leaf, "is not a setting") for leaf in _leaf_keys(value, key)]
        elif _is_empty(value) and NoneType not in choices_of(setting.type):
            continue  # an empty value means the default
        elif is_dataclass(setting.type) and isinstance(value, dict):
            values[name] = _build(setting.type, value, f"{key}.", mistakes)
        elif is_dataclass(setting.type):
            mistakes.append(NotASetting(key, "is a group of settings"))
        else:
            try:
                values[name] = convert(value, setting.type, key)
                _check_bound(values[name], setting, key)
            except SettingError as error:
                mistakes.append(error)
    # Skip the checks across settings after a mistake: they might fail only because of that mistake.
    if len(mistakes) == earlier_mistakes:
        try:
            return kind(**values)
        except SettingError as error:
            mistakes.append(error)
    return None


def convert(value: Any, kind: Any, key: str) -> Any:
    """Converts `value` to the annotated type `kind`. `key` is the setting's name, for errors."""
    if is_dataclass(kind):
        mistakes: list[SettingError] = []
        built = _build(kind, value, key, mistakes)
        if mistakes:
            raise mistakes[0]
        return built

    choices = choices_of(kind)
    if NoneType in choices and _is_empty(value):
        return None
    wanted: list[str] = []
    for choice in choices:
        origin, inner = get_origin(choice) or choice, get_args(choice)
        if origin is list and isinstance(value, str) and str not in choices:  # a list may be typed `a,b`
            value = [type(value)(item.strip()) for item in value.split(",")]
        if origin is list and isinstance(value, list | tuple):
            return [convert(item, inner[0], key) for item in value]
        if origin is dict and isinstance(value, dict):
            return {name: convert(item, inner[1], f"{key}.{name}") for name, item in value.items()}
        if origin is Literal and value in inner:
            return str(value)
        if choice is Any:
            return _guess_type(value)
        scalar = _scalar(value, choice, takes_text=str in choices)
        if scalar is not None:
            return scalar
        if choice is not NoneType:
            wanted += (
                filter(None, inner) if origin is Literal else [TYPE_NAMES.get(origin, "a group of keys")]
            )
    raise SettingError(key, f"must be {' or '.join(wanted)}, not {_describe(value, key)}")


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in NULLS)


def _is_empty(value: Any) -> bool:
    return _is_null(value) or value == ""


def _scalar(value: Any, kind: Any, takes_text: bool) -> Any:
    """`value` as a `kind`, or None if it is not one."""
    if kind is str:
        return str(value) if isinstance(value, str | os.PathLike) else None
    if kind is bool:
        return BOOLEANS.get(str(value).lower())
    if kind not in (int, float) or (takes_text and type(value) is str):  # quotes keep "7" as text
        return None
    try:
        number = float(str(value))
        exact = Decimal(str(value))  # parsed as a float, a large integer would be rounded
    except (ValueError, ArithmeticError):
        return None
    if not math.isfinite(number):
        return None
    if kind is float:
        return number
    return int(exact) if exact == exact.to_integral_value() else None


def _guess_type(value: Any) -> Any:
    """Infers the types of unquoted values for a chat template, whose arguments have no declared type."""
    if isinstance(value, dict):
        return {name: _guess_type(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_guess_type(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if _is_null(value):
        return None
    guesses = (_scalar(value, kind, takes_text=True) for kind in (bool, int, float, str))
    return next(guess for guess in guesses if guess is not None)


def _describe(value: Any, key: str) -> str:
    """Describes a value for an error. Only a short one is quoted, so a misplaced secret is not logged."""
    if isinstance(value, list | tuple | dict):
        return "a group of keys (put quotes around text with braces)" if isinstance(value, dict) else "a list"
    is_short_word = re.fullmatch(r"[^:=\n]{0,16}", str(value))
    return repr(value) if is_short_word and not key.startswith(("wandb.", "mlflow.")) else "this text"

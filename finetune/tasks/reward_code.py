"""From a reward's name in the settings to its function. Only `load_functions` runs any of the user's code."""

import dis
import hashlib
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from finetune.args import BUILT_IN_REWARDS
from finetune.errors import SettingError, did_you_mean, in_brief, require
from finetune.ranks.group import from_all_ranks

KEY = "reinforcement.rewards"
IN_A_FILE_OR_MODULE = re.compile(r"(.+\.py|\w[\w.]*):(\w+)")
FILLERS = ("append", "extend", "add", "update", "setdefault")  # methods by which a function keeps a log

_given: dict[str, Callable[..., Any]] = {}  # the functions that were passed in Python, by their stored names


def require_findable(names: Sequence[str]) -> None:
    """Refuses a name that cannot be a reward. It imports nothing."""
    for name in names:
        if name in BUILT_IN_REWARDS or name in _given:
            continue
        is_given = re.fullmatch(r"\w+#[0-9a-f]{12}", name)
        require(not is_given, KEY, f"has `{name}`, a function that was passed to `fit`. Make that call again")
        found = IN_A_FILE_OR_MODULE.fullmatch(name)
        if not found:
            choices = f"{', '.join(BUILT_IN_REWARDS)}, FILE.py:NAME or MODULE:NAME"
            raise SettingError(
                KEY, f"has `{name:.200}`. Write {choices}.{did_you_mean(name, BUILT_IN_REWARDS)}"
            )
        is_missing = found[1].endswith(".py") and not Path(found[1]).expanduser().is_file()
        require(not is_missing, KEY, f"names {found[1]}, which is not a file in {Path.cwd()}")


def load_functions(names: Sequence[str]) -> tuple[dict[str, Callable[..., Any]], str]:
    """Imports the rewards that are not built in. Returns them by name, and a hash of their files."""
    require_findable(names)
    functions = {name: _given[name] for name in names if name in _given}
    modules: dict[str, ModuleType] = {}
    digest = hashlib.sha256()
    for name in names:
        place, _, attribute = name.rpartition(":")
        if not place:
            continue
        if place not in modules:
            modules[place] = _import(place)
        function = functions[name] = getattr(modules[place], attribute, None)  # type: ignore[assignment]
        require(callable(function), KEY, f"names `{attribute}`, and {place} has no such function")
        for owner in (modules[place], inspect.getmodule(function)):  # a package may re-export the function
            with suppress(AttributeError, TypeError, OSError):  # some modules have no file
                digest.update(Path(owner.__file__).read_bytes())  # type: ignore[union-attr, arg-type]
    return functions, digest.hexdigest()


def _import(place: str) -> ModuleType:
    try:
        if not place.endswith(".py"):
            return importlib.import_module(place)
        path = Path(place).expanduser().resolve()
        module = ModuleType(f"rewards_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module  # dataclasses and pickle look a module up there
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that the file can import its neighbours
        # Not by importlib, whose cached bytecode may be older than an edit.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return module
    except (Exception, SystemExit) as error:
        raise SettingError(KEY, f"names {place}, which cannot be imported ({in_brief(error)})") from error


# --- Functions that are passed in Python. The settings hold each as NAME#HASH, so a changed one is noticed.


@contextmanager
def naming(rewards: Any) -> Iterator[list[str]]:
    """Yields the rewards as names, which find the functions within the block. Enter it on every rank."""
    names = []
    earlier = dict(_given)
    for reward in rewards if isinstance(rewards, list | tuple) else [rewards]:
        require(isinstance(reward, str) or callable(reward), KEY, "must hold names and functions")
        if callable(reward):
            own = getattr(reward, "func", reward)  # a `partial` has no name
            label = re.sub(r"\W", "", getattr(own, "__name__", type(own).__name__))
            described = repr(_describe(reward, getattr(own, "__module__", ""), []))
            name = f"{label}#{hashlib.sha256(described.encode()).hexdigest()[:12]}"
            name = from_all_ranks(name)[0]  # a function may read a variable that differs between ranks
            _given[name] = reward
        names.append(name if callable(reward) else reward)
    try:
        yield names
    finally:
        for name in _given.keys() - earlier.keys():
            del _given[name]


def _describe(value: Any, module: str, enclosing: list[int]) -> Any:
    """What decides a function's result, in a form that is the same in every process.

    It follows the functions and objects of the reward's own `module`. Others count as they print.
    """
    if id(value) in enclosing:
        return "a cycle"
    describe = partial(_describe, module=module, enclosing=[*enclosing, id(value)])
    if isinstance(value, set | frozenset):
        return sorted(repr(describe(item)) for item in value)
    if isinstance(value, list | tuple | Mapping):
        return [describe(item) for item in (value.items() if isinstance(value, Mapping) else value)]
    if isinstance(value, CodeType):
        return describe([value.co_code, value.co_names, value.co_varnames, value.co_consts])
    if isinstance(value, partial):
        return describe([value.func, value.args, value.keywords])
    if isinstance(value, MethodType):
        return describe([value.__func__, value.__self__])
    if callable(value) and hasattr(value, "__wrapped__") and not isinstance(value, FunctionType):
        return describe(value.__wrapped__)  # such as a function with a cache
    if getattr(value, "__module__", None) != module:
        if callable(value) or isinstance(value, ModuleType):
            return getattr(value, "__name__", type(value).__name__)
        return re.sub(r" at 0x\w+", "", repr(value))
    if isinstance(value, FunctionType):
        return describe([value.__code__, value.__defaults__, value.__kwdefaults__, _variables_of(value)])
    members = {
        name: each for name, each in getattr(value, "__dict__", {}).items() if name != "__firstlineno__"
    }
    return describe([members, value.__bases__ if isinstance(value, type) else type(value)])


def _variables_of(function: FunctionType) -> dict[str, Any]:
    """The outer variables that a function reads. Those that it changes, such as counters, are left out."""
    known = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            known[name] = cell.cell_contents
    steps = list(_instructions(function.__code__))
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")}
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    filled = {step.argval for step, following in pairwise(steps) if following.argrepr in FILLERS}
    return {name: known[name] for name in sorted(read - assigned - filled) if name in known}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)

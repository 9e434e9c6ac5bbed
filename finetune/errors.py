"""Mistakes that the user can fix. Commands show these without a traceback."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType

# `name:password@` or `token@` in a URL. A password may hold a slash, and `Path` collapses `//` to `/`.
URL_LOGIN = re.compile(r"(?<=:/)(/?)(?:[^\s/]+|[^\s/:]+:(?!\d+/)\S*)@")
URL_QUERY = re.compile(r"(:/[^\s?]{1,2000}\?)[\w-]+=\S*")


def hide_secrets(text: str) -> str:
    return URL_QUERY.sub(r"\1***", URL_LOGIN.sub(r"\1***@", text))


def key_alone(key: str) -> str:
    """Masks the value that a typo such as `key:VALUE` leaves inside a key, since it may be a secret."""
    return re.sub(r"(?s)([\s:=]).+", r"\1***", key)


class UserError(ValueError):
    """A mistake that the user can fix. Its message names the cause and the fix."""

    def __str__(self) -> str:
        return hide_secrets(super().__str__())


class SharedError(UserError):
    """Raised on every rank at the same point, so only one of them prints it."""


class Halted(SharedError):
    """A task cannot go on, though its weights are sound, so the run saves them before it stops."""


class SettingError(UserError):
    """An error in one setting. It carries the key, so that the config loader can add the file and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return hide_secrets(f"`{self.key}` {self.problem}")


def require(holds: bool, key: str, problem: str) -> None:
    if not holds:
        raise SettingError(key, problem)


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to an error, or nothing when no known word is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def in_brief(error: BaseException) -> str:
    """Enough of another library's error to look it up. The compiler's errors run to pages."""
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:240]


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the `{extra}` extra ({error}). "
            f'In your clone of lean-finetune, run: pip install ".[{extra}]"'
        ) from error

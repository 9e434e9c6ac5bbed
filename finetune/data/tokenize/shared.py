"""What both tokenizers do alike: fingerprint themselves, remember texts, and notice control-token text."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from finetune.data.types import RowError

ALGORITHM_VERSION = 1  # raise it when the same inputs would give other tokens or masks
CONTROL_TEXT = "control-token text kept as ordinary text"  # what a user wrote must never become such a token


def fingerprint(*parts: Any) -> str:
    """What stands for a tokenizer in a run's record and in the token cache's key."""
    return hashlib.sha256(json.dumps([ALGORITHM_VERSION, *parts]).encode()).hexdigest()


def remembering(encode: Callable[[str], list[int] | np.ndarray]) -> Callable[[str], np.ndarray]:
    """System prompts and tool lists recur from row to row, and history recurs within a split row."""

    def to_array(text: str) -> np.ndarray:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError("The text holds half of a surrogate pair. Remove it.", str(error)) from None
        return np.asarray(encode(text), np.int32)

    cached = lru_cache(maxsize=256)(to_array)
    return lambda text: cached(text) if len(text) < 100_000 else to_array(text)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts. With no texts it matches nothing."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def holds_text(value: Any, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search("\0".join(strings_in(value))))


def strings_in(value: Any) -> list[str]:
    """Every string in nested lists and dicts, keys included."""
    strings = []
    items = [value]
    for item in items:  # grows as we go
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict):
            items += item
            items += item.values()
        elif isinstance(item, list):
            items += item
    return strings

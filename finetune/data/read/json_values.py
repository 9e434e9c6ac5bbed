"""JSON text to values, more carefully than `json.loads`: it minds depth, repeated keys and spellings."""

import json
import re
from typing import Any

from finetune.data.read.records import MAX_DEPTH, TOO_DEEP
from finetune.data.types import RowError

INVALID = "The row is not valid JSON. Mend or remove it."
# Joining files leaves byte-order marks in the middle, and Windows' `copy` ends with Ctrl-Z.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")


class Number(float):
    """Remembers its spelling, so that the answer 1.50 is not trained as 1.5."""

    text: str


def _number(text: str) -> Number:
    number = Number(text)
    number.text = text
    return number


def object_from_pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise RowError("An object has the same key twice. Remove one.", f"`{key}`")
    return result


# pandas writes NaN for a missing value.
_CAREFUL = json.JSONDecoder(
    parse_float=_number,
    parse_constant=lambda c: None if c == "NaN" else float(c),
    object_pairs_hook=object_from_pairs,
)


def gap_end(text: str, position: int) -> int:
    """Where the next value can start."""
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def parse_values(text: str, cause: str) -> list[Any]:
    """The JSON values that stand one after another in `text`."""
    values = []
    position = gap_end(text, 0)
    try:
        while position < len(text):
            value, end = _CAREFUL.raw_decode(text, position)
            values.append(value)
            position = gap_end(text, end)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        raise RowError(cause, f"{error}: {text[:60]!r}") from None
    if text.count("{") + text.count("[") > MAX_DEPTH:
        check_depth(values)
    return values


def parse_json(text: str, cause: str = INVALID) -> Any:
    values = parse_values(text, cause)
    if len(values) != 1:
        raise RowError(cause, repr(text[:60]))
    return values[0]


def check_depth(level: list[Any]) -> None:
    for _ in range(MAX_DEPTH + 1):
        nested = [value for value in level if isinstance(value, dict | list)]
        if not nested:
            return
        level = []
        for value in nested:
            level += value.values() if isinstance(value, dict) else value
    raise RowError(TOO_DEEP)

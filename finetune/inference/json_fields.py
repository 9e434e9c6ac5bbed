"""Scores for answers that are a JSON object or list."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from finetune.data.read.json_values import check_depth
from finetune.data.types import RowError
from finetune.monitoring.shares import share

FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
Place = tuple[str | int, ...]  # the keys and indices that lead to a value
Fields = dict[str, dict[Place, Any]]  # `items[].size` has a value for each item


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def fields_of(text: str, may_be_fenced: bool = True) -> Fields | None:
    """None unless the whole text is an object or a list."""
    fenced = FENCED.fullmatch(text) if may_be_fenced else None
    try:
        value = json.loads(fenced[1] if fenced else text, parse_constant=_refuse)
        check_depth([value])
    except (ValueError, RecursionError, RowError):
        return None
    if not isinstance(value, dict | list):
        return None
    fields: Fields = {}
    for name, place, leaf in _leaves(value, "", ()):
        fields.setdefault(name or "{}", {})[place] = (leaf, isinstance(leaf, bool))  # 1.0 is 1; true is not
    return fields


def _leaves(value: Any, name: str, place: Place) -> Iterator[tuple[str, Place, Any]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, f"{name}.{key}" if name else key, (*place, key))
    elif isinstance(value, list) and value:
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{name}[]", (*place, index))
    else:
        yield f"{name}[]" if value == [] else name, place, value


class JsonFields:
    def __init__(self, replies: list[str]) -> None:
        self.replies = replies
        self.wanted = [fields_of(reply) for reply in replies]
        self.names = list(dict.fromkeys(name for fields in self.wanted for name in fields or {}))

    def score(self, answers: list[str], are_whole: list[bool]) -> tuple[dict[str, Any], list[str]]:
        """Also gives each answer's mistake, or "". A field counts where the reply or the answer has it."""
        parses = []
        mistakes = []
        seen: Counter[str] = Counter()
        missed: Counter[str] = Counter()
        for reply, wanted, answer, whole in zip(self.replies, self.wanted, answers, are_whole, strict=True):
            if wanted is None:  # one of a few replies in words
                mistakes.append("" if whole and answer == reply else "differs")
                continue
            # A program that expects bare JSON would fail on a code fence.
            parsed = fields_of(answer, may_be_fenced=reply.startswith("```")) if whole else None
            parses.append(parsed is not None)
            given = parsed or {}
            names = list(wanted | given)
            wrong = [name for name in names if wanted.get(name) != given.get(name)]
            seen.update(names)
            missed.update(wrong)
            if parsed is None:
                mistakes.append("not JSON")
            else:
                mistakes.append(f"wrong {', '.join(wrong)}" if wrong else "")
        scores = {
            "accuracy": share(mistakes.count(""), len(answers)),
            "parses": share(sum(parses), len(parses)),
            "fields": {name: share(seen[name] - missed[name], seen[name]) for name in self.names},
        }
        return scores, mistakes

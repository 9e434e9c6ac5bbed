"""Graders, which judge one answer at a time: word for word, as tool calls, as a label or as JSON."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from finetune.data.read.json_rows import check_depth
from finetune.data.survey import MOST, commonest_spellings, could_be_label, label_key
from finetune.data.types import RowError
from finetune.errors import UserError
from finetune.tasks.replies import call_format, parse_calls, without_thoughts

FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
# Such as 72, -1,200.50, .5 or 3/4. A dash after a word or a number is no minus.
NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/\d+)?|(?<![\w.])\.\d+)")
NOT_JSON = "not JSON"
Kind = Literal["auto", "labels", "json", "text"]  # the kind of answer, which decides the grader
JsonPath = tuple[str | int, ...]  # the keys and indices that lead to a value
Fields = dict[str, dict[JsonPath, Any]]  # by field name; `items[].size` has one value for each list item


class Grade(NamedTuple):
    mistake: str  # empty if the answer is right
    label: str | None = None  # the label that the model answered with
    fields: dict[str, bool] | None = None  # whether each field of the expected or the given JSON is right


# A grader takes the decoded answer, expected reply and prompt. It ignores any reasoning in them.
Grader = Callable[[str, str, str], Grade]


def grade_text(answer: str, expected: str, prompt: str = "") -> Grade:
    return Grade("" if without_thoughts(answer) == without_thoughts(expected) else "differs")


def grade_calls(answer: str, expected: str, prompt: str = "") -> Grade:
    """Calls may differ in order, spacing and ids, but not in format. Other replies are graded as text."""
    wanted = parse_calls(expected, prompt)
    if not wanted:
        return grade_text(answer, expected)
    is_same_format = call_format(without_thoughts(answer)) is call_format(without_thoughts(expected))
    is_right = is_same_format and _canonical(parse_calls(answer, prompt)) == _canonical(wanted)
    return Grade("" if is_right else "differs")


def _canonical(calls: list[dict[str, Any]]) -> list[str]:
    """The calls as sorted JSON strings for comparison, in which 1.0 equals 1 but true does not."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    plain = json.loads(json.dumps(calls), parse_float=number)
    return sorted(json.dumps(call, sort_keys=True) for call in plain)


class Labels:
    """A grader for these labels. Case and spacing matter only among the spellings in `kept_apart`."""

    def __init__(self, labels: Counter[str], kept_apart: Iterable[str] = ()) -> None:
        spellings = Counter(map(label_key, set(kept_apart)))
        self._exact_keys = {key for key, count in spellings.items() if count > 1}
        self._usual = commonest_spellings(labels)
        self._written = set(labels)

    def find(self, text: str) -> str | None:
        """The label that the text stands for, if any."""
        key = label_key(text)
        if key in self._exact_keys:
            return text if text in self._written else None
        return self._usual.get(key)

    def __call__(self, answer: str, expected: str, prompt: str = "") -> Grade:
        label = self.find(without_thoughts(answer))
        if label is None:
            return Grade("no label")
        return Grade("" if label == self.find(without_thoughts(expected)) else "wrong label", label)


def grade_json(answer: str, expected: str, prompt: str = "") -> Grade:
    """Compares by value, field by field. A reply that is not JSON is graded as text."""
    answer, expected = without_thoughts(answer), without_thoughts(expected)
    wanted = fields_of(expected)
    if wanted is None:
        return grade_text(answer, expected)
    # A program that expects bare JSON would fail on a code fence.
    given = fields_of(answer, may_be_fenced=expected.startswith("```"))
    if given is None:
        return Grade(NOT_JSON, fields=dict.fromkeys(wanted, False))
    fields = {name: wanted.get(name) == given.get(name) for name in wanted | given}
    wrong = [name for name, is_right in fields.items() if not is_right]
    return Grade(f"wrong {', '.join(wrong)}" if wrong else "", fields=fields)


def fields_of(text: str, may_be_fenced: bool = True) -> Fields | None:
    """The leaf values of a JSON text, by field name. None unless the whole text is an object or a list."""
    fenced = FENCED.fullmatch(text) if may_be_fenced else None
    try:
        value = json.loads(fenced[1] if fenced else text, parse_constant=int)  # int() rejects NaN
        check_depth([value])
    except (ValueError, RecursionError, RowError):
        return None
    if not isinstance(value, dict | list):
        return None
    fields: Fields = {}
    for name, path, leaf in _leaves(value, "", ()):
        fields.setdefault(name or "{}", {})[path] = (leaf, isinstance(leaf, bool))  # so that True != 1
    return fields


def _leaves(value: Any, name: str, path: JsonPath) -> Iterator[tuple[str, JsonPath, Any]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, f"{name}.{key}" if name else key, (*path, key))
    elif isinstance(value, list) and value:
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{name}[]", (*path, index))
    else:
        yield f"{name}[]" if value == [] else name, path, value


def are_json(replies: list[str]) -> bool:
    return sum(fields_of(reply) is not None for reply in replies) >= MOST * len(replies)


def are_short(replies: list[str]) -> bool:
    return sum(map(could_be_label, replies)) >= MOST * len(replies)


# --- The built-in rewards. Each takes what a grader takes, and gives a number from 0 to 1.


def reward_label(answer: str, expected: str, prompt: str) -> float:
    return float(label_key(without_thoughts(answer)) == label_key(without_thoughts(expected)))


def reward_json(answer: str, expected: str, prompt: str) -> float:
    """The share of fields that are right. A field that should not be there counts as wrong."""
    grade = grade_json(answer, expected)
    return sum(grade.fields.values()) / len(grade.fields) if grade.fields else float(not grade.mistake)


def reward_tool_call(answer: str, expected: str, prompt: str) -> float:
    return float(not grade_calls(answer, expected, prompt).mistake)


def reward_match(answer: str, expected: str, prompt: str) -> float:
    """Whichever of the three above suits the expected reply."""
    if parse_calls(expected, prompt):
        return reward_tool_call(answer, expected, prompt)
    reward = reward_label if fields_of(without_thoughts(expected)) is None else reward_json
    return reward(answer, expected, prompt)


def reward_number(answer: str, expected: str, prompt: str) -> float:
    wanted = final_number(expected)
    if wanted is None:
        raise UserError("the expected reply has no number")
    return float(final_number(answer) == wanted)


def final_number(text: str) -> Fraction | None:
    """The last number in a reply, which in GSM8K follows `####`."""
    text = without_thoughts(text).replace("\N{MINUS SIGN}", "-")
    with suppress(IndexError, ValueError, ZeroDivisionError):
        return Fraction(re.sub("[,$]", "", NUMBER.findall(text)[-1]))
    return None


REWARDS = {
    "match": reward_match,
    "label": reward_label,
    "json": reward_json,
    "tool_call": reward_tool_call,
    "number": reward_number,
}
WHOLE_REPLY_REWARDS = REWARDS.keys() - {"number"}  # those that ask for the expected reply itself

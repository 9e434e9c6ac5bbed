"""A row with a better and a worse answer. Each side is read as a supervised row, in any of its forms."""

from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from finetune.data.forms.prompt_template import NO_TEMPLATE, read_worded
from finetune.data.forms.rows import read_row
from finetune.data.forms.values import as_flag, is_blank
from finetune.data.read.json_rows import parse_json
from finetune.data.read.records import AmbiguousRow, ReadOptions, Rejected
from finetune.data.types import Conversation, Message, RowError
from finetune.field_names import Columns, fold, list_names, mapping_note, meaning_of

SIDES = ("chosen", "rejected")  # the names of a preference pair's answers, in stored order
IDENTICAL = "The chosen and the rejected answer are identical, so there is nothing to prefer."
NO_PAIR = (
    "The row has no `chosen` with a `rejected`, and `preference.loss` trains on such pairs only. Name them "
    "in `data.columns`. For supervised data, remove `preference.loss`, or add `--preference.loss ''`."
)
NO_ANSWERS = (
    "The row's `chosen` and `rejected` hold no answers: they are empty, or say yes or no of "
    'another field. If they are answers, set `data.columns: {completion: ""}`.'
)


def is_pair(row: Any, columns: Columns) -> bool:
    """Whether the row has fields for a chosen and a rejected answer, which are not both empty."""
    row = _with_chosen_reply(row, columns)
    answers = [row[name] for side in SIDES if (name := _name_of(side, row, columns))]
    if len(answers) < 2 or all(map(is_blank, answers)):
        return False
    # If the row has another answer field, `chosen: true` only rates that answer.
    are_flags = all(as_flag(answer) is not None for answer in answers)
    has_answer = any(meaning_of(name, columns) == "completion" for name in row)
    return not are_flags or not (has_answer or any(isinstance(answer, bool) for answer in answers))


def read_sides(row: Any, options: ReadOptions, notes: set[str]) -> list[tuple[Conversation, Conversation]]:
    """`read_worded`'s result for chosen, then rejected. A blank side is skipped if no answer is needed."""
    columns = options.columns
    row = _with_chosen_reply(row, columns)
    names = {side: _name_of(side, row, columns) for side in SIDES}
    if not is_pair(row, columns):
        raise RowError(NO_ANSWERS) if all(names.values()) else AmbiguousRow(NO_PAIR, list_names(row))
    others = {}
    for name, value in row.items():
        meaning = meaning_of(name, columns)
        if meaning not in SIDES:
            if meaning != "messages" or not _repeats_chosen(value, row[names["chosen"]]):
                others[name] = value
        elif name not in names.values() and not is_blank(value) and not columns.get(meaning):
            raise RowError(f"Two fields could be the {meaning} answer. Name one in `data.columns`.", name)

    sides = []
    for side, name in names.items():
        if fold(name) == fold(columns.get(side, "")):
            notes.add(mapping_note(side, columns[side]))
        if not is_blank(row[name]):
            sides.append(_read_side(side, others | {"chosen": row[name]}, options, notes))
        elif options.needs_answer:
            raise RowError(f"The {side} answer is empty. Fill or remove the row.")
    if options.needs_answer:
        _mask_common_turns(sides[0][0].messages, sides[1][0].messages)
    return sides


def _name_of(meaning: str, row: dict[str, Any], columns: Columns) -> str:
    """The name of the row's field for `meaning`, or "". Prefers a mapped field, then a non-blank one."""
    names = [name for name in row if meaning_of(name, columns) == meaning]
    mapped = fold(columns.get(meaning, ""))
    return min(names, key=lambda name: (fold(name) != mapped, is_blank(row[name])), default="")


def _with_chosen_reply(row: Any, columns: Columns) -> dict[str, Any]:
    """If a row has messages and `rejected` but no `chosen`, moves the last message into `chosen`."""
    if not isinstance(row, dict):
        return {}
    name, chosen, rejected = (_name_of(meaning, row, columns) for meaning in ("messages", *SIDES))
    if chosen or not name or not rejected or as_flag(row[rejected]) is not None:
        return row
    messages = row[name]
    if isinstance(messages, str):  # a table stores the list as JSON text
        with suppress(RowError):
            messages = parse_json(messages)
    if not isinstance(messages, list) or len(messages) < 2:
        return row
    return row | {name: messages[:-1], "chosen": messages[-1:]}


def _repeats_chosen(messages: Any, chosen: Any) -> bool:
    """Whether `messages` only repeats `chosen`, as UltraFeedback's does for supervised training."""
    if isinstance(messages, list) and isinstance(chosen, list) and len(chosen) > 1:
        return messages[:-1] == chosen[:-1]
    return messages == chosen


def _read_side(
    side: str, row: dict[str, Any], options: ReadOptions, notes: set[str]
) -> tuple[Conversation, Conversation]:
    """Reads one side as a supervised row. `row["chosen"]` holds its answer, even for the rejected side."""
    columns = {ours: theirs for ours, theirs in options.columns.items() if ours not in SIDES}
    ignored = {"reasoning": "", "label": ""}  # in preference data, these may hold a judge's verdict
    options = replace(options, columns=ignored | columns | {"completion": "chosen"})
    own_opening = []  # stays empty unless the side is a whole conversation
    with suppress(RowError):
        own_opening = _opening(read_row({"chosen": row["chosen"]}, options, set()))
    if own_opening and options.wording.template:
        notes.add(NO_TEMPLATE)
        options = replace(options, wording=options.wording._replace(template=""))
    read = read_worded(row, options, notes)
    assert not isinstance(read, str)
    notes.discard(mapping_note("completion", "chosen"))
    opening = _opening(read[0])
    if len(opening) > 1 and own_opening not in ([], opening):
        raise RowError(
            f"The {side} answer is a whole conversation, which does not hold the row's prompt. "
            'Make the two agree, or leave the prompt out with `data.columns: {prompt: ""}`.'
        )
    return read


def _opening(read: Conversation | str) -> list[str]:
    """What the user says before the first reply."""
    assert isinstance(read, Conversation)
    unanswered = takewhile(lambda message: message["role"] != "assistant", read.messages)
    return [message["content"] for message in unanswered if message["role"] == "user"]


def _mask_common_turns(chosen: list[Message], rejected: list[Message]) -> None:
    common = common_turns(chosen, rejected)
    if common == len(chosen) == len(rejected):
        raise Rejected(IDENTICAL)
    if common in (len(chosen), len(rejected)):
        raise RowError(
            "One conversation only carries the other on, so it has no rival answer. Remove the row."
        )
    if not chosen[common]["role"] == rejected[common]["role"] == "assistant":
        cause = "The two conversations part before an answer. Give both the same prompt."
        raise RowError(cause, f"message {common + 1}")
    for message in chosen[:common] + rejected[:common]:
        if message["role"] == "assistant":
            message["weight"] = 0


def common_turns(first: list[Message], second: list[Message]) -> int:
    count = 0
    while count < min(len(first), len(second)) and _said(first[count]) == _said(second[count]):
        count += 1
    return count


def _said(message: Message) -> list[Any]:
    """The parts of a message to compare. Call ids are left out, as each side may have its own."""
    texts = [message.get(key, "").strip() for key in ("role", "name", "content", "reasoning_content")]
    return [texts, [call["function"] for call in message.get("tool_calls", ())], message.get("images")]

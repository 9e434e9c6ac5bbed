"""A row with a better and a worse answer. Each side is read as a supervised row, in any of its forms."""

from contextlib import suppress
from itertools import takewhile
from typing import Any

from finetune.data.forms.prompt_template import NO_TEMPLATE, read_worded
from finetune.data.forms.rows import normalise
from finetune.data.forms.values import as_flag, is_blank
from finetune.data.read.json_rows import parse_json
from finetune.data.read.records import AmbiguousRow, Rejected
from finetune.data.types import Conversation, Message, Preference, RowError
from finetune.field_names import PAIR_SIDE, Columns, Wording, fold, list_names, mapping_note, meaning_of

SIDES = ("chosen", "rejected")
IDENTICAL = "The chosen and the rejected answer are identical, so there is nothing to prefer."
NO_PAIR = (
    "The row has no `chosen` with a `rejected`, and `preference.loss` trains on such pairs only. Name them "
    "in `data.columns`. For supervised data, remove `preference.loss`, or add `--preference.loss ''`."
)
SETTING = "instruct_data"  # a side is never plain text


def is_pair(row: Any, columns: Columns) -> bool:
    """Whether it has fields for a chosen and a rejected answer, which are not both empty."""
    if not isinstance(row, dict):
        return False
    row = _with_chosen_reply(row, columns)
    names = [_name_of(side, row, columns) for side in SIDES]
    if None in names or all(is_blank(row[name]) for name in names):
        return False
    # Beside an answer of its own, `chosen: true` only rates that answer.
    are_flags = all(as_flag(row[name]) is not None for name in names)
    has_answer = any(meaning_of(name, columns) == "completion" for name in row)
    return not are_flags or not (has_answer or any(isinstance(row[name], bool) for name in names))


def read_pair(row: Any, columns: Columns, notes: set[str], wording: Wording) -> tuple[Preference, Preference]:
    """The pair as it is trained, and as it is hashed."""
    _require_pair(row, columns)
    row = _with_chosen_reply(row, columns)
    for side in SIDES:
        if fold(_name_of(side, row, columns)) == fold(columns.get(side, "")):
            notes.add(mapping_note(side, columns[side]))
    chosen, hashed_chosen = _read("chosen", row, columns, notes, wording)
    rejected, hashed_rejected = _read("rejected", row, columns, notes, wording)
    _leave_out_common_turns(chosen, rejected)
    return Preference(chosen, rejected), Preference(hashed_chosen, hashed_rejected)


def _leave_out_common_turns(chosen: Conversation, rejected: Conversation) -> None:
    """They stay as the prompt, and their replies get weight 0."""
    common = _common_turns(chosen.messages, rejected.messages)
    if common == len(chosen.messages) == len(rejected.messages):
        raise Rejected(IDENTICAL)
    if common in (len(chosen.messages), len(rejected.messages)):
        raise RowError(
            "One conversation only carries the other on, so it has no rival answer. Remove the row."
        )
    for messages in (chosen.messages, rejected.messages):
        if messages[common]["role"] != "assistant":
            raise RowError(
                "The two conversations part before an answer. Give both the same prompt.",
                f"message {common + 1}",
            )
        for message in messages[:common]:
            if message["role"] == "assistant":
                message["weight"] = 0


def prompt_of(row: dict[str, Any], columns: Columns, wording: Wording) -> Conversation:
    """The turns before a pair's answers. Those may be identical, and one may be empty."""
    row = _with_chosen_reply(row, columns)
    filled = [side for side in SIDES if not is_blank(row[_name_of(side, row, columns)])]
    first, _ = _read(filled[0], row, columns, set(), wording)
    last, _ = _read(filled[-1], row, columns, set(), wording)
    common = _common_turns(first.messages, last.messages)
    return Conversation(first.messages[:common] or first.messages, first.tools)


def _name_of(side: str, row: dict[str, Any], columns: Columns) -> Any:
    """The field with that meaning, or None. One that `data.columns` names goes first, then a filled one."""
    names = [name for name in row if meaning_of(name, columns) == side]
    mapped = fold(columns.get(side, ""))
    return min(names, key=lambda name: (fold(name) != mapped, is_blank(row[name])), default=None)


def _with_chosen_reply(row: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Where a rejected answer stands alone beside a conversation, its last reply is the chosen one."""
    name, chosen, rejected = (_name_of(meaning, row, columns) for meaning in ("messages", *SIDES))
    if chosen or not name or not rejected or as_flag(row[rejected]) is not None:
        return row
    messages = row[name]
    if isinstance(messages, str):  # a table's cell
        with suppress(RowError):
            messages = parse_json(messages)
    if not isinstance(messages, list) or len(messages) < 2:
        return row
    return row | {name: messages[:-1], "chosen": messages[-1:]}


def _require_pair(row: Any, columns: Columns) -> None:
    if is_pair(row, columns):
        return
    fields = row if isinstance(row, dict) else {}
    if all(_name_of(side, fields, columns) for side in SIDES):
        raise RowError(
            "The row's `chosen` and `rejected` hold no answers: they are empty, or say yes or no of "
            'another field. If they are answers, set `data.columns: {completion: ""}`.'
        )
    raise AmbiguousRow(NO_PAIR, list_names(fields))


def _read(
    side: str, row: dict[str, Any], columns: Columns, notes: set[str], wording: Wording
) -> tuple[Conversation, Conversation]:
    answers = {each: row[_name_of(each, row, columns)] for each in SIDES}
    if is_blank(answers[side]):
        raise RowError(f"The {side} answer is empty. Fill or remove the row.")
    taken = {_name_of(each, row, columns) for each in SIDES}
    rest = {}
    for name, value in row.items():
        meaning = meaning_of(name, columns)
        if meaning in SIDES and name not in taken and not is_blank(value) and not columns.get(meaning):
            raise RowError(f"Two fields could be the {meaning} answer. Name one in `data.columns`.", name)
        is_copy = meaning == "messages" and _is_a_side_again(value, answers["chosen"])
        if meaning not in SIDES and not is_copy:
            rest[name] = value
    if wording.template and _own_opening(answers[side], columns):
        notes.add(NO_TEMPLATE)
        wording = wording._replace(template="")
    trained, hashed = read_worded(rest | {PAIR_SIDE: answers[side]}, columns, SETTING, notes, wording)
    assert isinstance(trained, Conversation) and isinstance(hashed, Conversation)
    opening = _opening(trained)
    if len(opening) > 1 and _own_opening(answers[side], columns) not in ([], opening):
        raise RowError(
            f"The {side} answer is a whole conversation, which does not hold the row's prompt. "
            'Make the two agree, or leave the prompt out with `data.columns: {prompt: ""}`.'
        )
    return trained, hashed


def _opening(conversation: Conversation) -> list[str]:
    """What the user says before the first reply."""
    unanswered = takewhile(lambda message: message["role"] != "assistant", conversation.messages)
    return [message["content"] for message in unanswered if message["role"] == "user"]


def _own_opening(answer: Any, columns: Columns) -> list[str]:
    """Nothing, unless the answer is a whole conversation."""
    try:
        alone = normalise({PAIR_SIDE: answer}, columns, SETTING, set())
    except RowError:
        return []
    assert isinstance(alone, Conversation)
    return _opening(alone)


def _is_a_side_again(messages: Any, chosen: Any) -> bool:
    """UltraFeedback keeps a whole conversation in `messages` too, for supervised training."""
    if isinstance(messages, list) and isinstance(chosen, list) and len(chosen) > 1:
        return messages[:-1] == chosen[:-1]
    return messages == chosen


def _common_turns(first: list[Message], second: list[Message]) -> int:
    count = 0
    while count < min(len(first), len(second)) and _said(first[count]) == _said(second[count]):
        count += 1
    return count


def _said(message: Message) -> list[Any]:
    """Call ids are left out, as each side may have its own."""
    texts = [message.get(key, "").strip() for key in ("role", "name", "content", "reasoning_content")]
    return [texts, [call["function"] for call in message.get("tool_calls", ())]]

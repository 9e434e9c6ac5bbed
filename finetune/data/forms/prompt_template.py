"""`data.system`, `data.prompt_template` and the lists in `data.columns`, applied to a row.

The row is first read with a marked text in place of the built prompt or answer. So no cell is taken for
messages, a transcript or a call, and the row can be hashed apart from the words around its cells.
"""

import json
import re
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

from finetune.data.forms.providers import with_our_fields
from finetune.data.forms.rows import normalise
from finetune.data.forms.values import Fields, as_text, is_blank, is_message
from finetune.data.read.json_rows import Number
from finetune.data.read.records import MAX_ROW_CHARS, TOO_LARGE
from finetune.data.types import Conversation, RowError
from finetune.errors import did_you_mean
from finetune.field_names import (
    GETS_SYSTEM,
    GETS_TEMPLATE,
    TEMPLATE_PART,
    Wording,
    fold,
    list_names,
    mapping_note,
    meaning_of,
    unused_note,
)

NO_TEMPLATE = "is a conversation already, so it does not get the prompt template"


class Built(NamedTuple):
    trained: str
    hashed: str  # the cells alone, in the order of their columns' names

    @property
    def marked(self) -> str:
        return f"\uffff{self.hashed}\uffff"  # a noncharacter, which Unicode keeps for a program's own use


def read_worded(
    row: Any, columns: dict[str, str], setting: str, notes: set[str], wording: Wording
) -> tuple[Conversation | str, Conversation | str]:
    """The row as it is trained, and as it is hashed."""
    built: dict[str, Built] = {}  # by meaning
    if (wording.template or wording.answers) and not _is_ready_made(row, columns, setting, wording):
        if wording.template and not _asks_in_messages(row, columns, wording):
            built["prompt"] = build_prompt(row, wording)
            notes.add(GETS_TEMPLATE)
        if wording.answers:
            built["completion"] = _answer(row, wording.answers)
        row, columns = _with_marks(row, built, columns, notes, wording)
    read = normalise(row, columns, setting, notes)
    if isinstance(read, str):
        return read, read
    if wording.template and "prompt" not in built:
        notes.add(NO_TEMPLATE)
    if "\\n" in wording.system + wording.template:
        notes.add("gets a setting's \\n as two characters. For a line break in YAML, use double quotes")
    worded = _replaced(read, {each.marked: each.trained for each in built.values()})
    if wording.system and worded.messages[0]["role"] == "system":
        if worded.messages[0]["content"] != wording.system:
            notes.add("keeps its own system prompt, in place of `data.system`")
    elif wording.system:
        worded.messages.insert(0, {"role": "system", "content": wording.system})
        notes.add(GETS_SYSTEM)
    return worded, _replaced(read, {each.marked: each.hashed for each in built.values()})


def _is_ready_made(row: Any, columns: dict[str, str], setting: str, wording: Wording) -> bool:
    """Whether it is a whole conversation or plain text, as other sources beside a table may hold."""
    if not isinstance(row, dict):
        return True
    if any(_keys(row, name) for name in wording.answers):
        return False
    if _asks_in_messages(row, columns, wording):
        return True
    meanings = {meaning_of(name, columns) for name in row}
    return "text" in meanings and "completion" not in meanings and (setting == "data" or len(row) == 1)


def _asks_in_messages(row: dict[str, Any], columns: dict[str, str], wording: Wording) -> bool:
    """A column that the template names holds text, even if it is called `dialogue`."""
    named = {fold(name) for name in wording.cells}
    others = {name: value for name, value in row.items() if fold(name) not in named}
    fields = Fields(with_our_fields(others, columns, set()), columns, set())
    has_cells = len(others) < len(row)
    return fields.has("messages") and not (has_cells and "completion" in fields.names)


def _with_marks(
    row: dict[str, Any], built: dict[str, Built], columns: dict[str, str], notes: set[str], wording: Wording
) -> tuple[dict[str, Any], dict[str, str]]:
    """A row and its `columns`, in which the marked texts stand for the cells that they were built from."""
    used = {fold(name) for name in wording.answers}
    replaced = set(built)  # the meanings that no other column may have
    if "prompt" in built:
        used.update(map(fold, wording.cells))
        replaced.add("input")
    kept = {ours: theirs for ours, theirs in columns.items() if ours == "completion" or ours not in replaced}
    notes.update(mapping_note(ours, columns[ours]) for ours in columns.keys() - kept if columns[ours])
    used -= {fold(theirs) for theirs in kept.values()}  # these are read a second time
    result = {}
    for name, value in row.items():
        if fold(name) in used:
            continue
        if meaning_of(name, kept) not in replaced:
            result[name] = value
        elif not is_blank(value):
            notes.add(unused_note(name))
    for meaning, each in built.items():
        result[kept.get(meaning, meaning)] = each.marked
    return result, kept


def _replaced(read: Conversation, texts: dict[str, str]) -> Conversation:
    messages = [each | {"content": texts.get(each["content"], each["content"])} for each in read.messages]
    return replace(read, messages=messages)


def build_prompt(row: dict[str, Any], wording: Wording) -> Built:
    texts = {name: _text(_cell(row, name, "prompt"), name) for name in wording.cells}
    if all(map(is_blank, texts.values())):
        raise RowError("Every cell that the prompt is built from is empty. Fill or remove the row.")
    if sum(len(texts[name]) for name in wording.cells) > MAX_ROW_CHARS:
        raise RowError(TOO_LARGE)

    def fill(part: re.Match[str]) -> str:
        return texts[part["name"]] if part["name"] else part[0][0]  # or one of a doubled brace

    in_order = sorted({(fold(name), text) for name, text in texts.items()})
    return Built(TEMPLATE_PART.sub(fill, wording.template), "\n\n".join(text for _, text in in_order))


def _text(value: Any, name: str) -> str:
    if value is None or value != value:  # the last is NaN
        return ""
    if isinstance(value, list) and not any(map(is_message, value)):
        return _json(value, name)
    if isinstance(value, list):
        raise RowError(f"The prompt is built from `{name}`, which holds messages. Name columns of text.")
    return as_text(value, f"cell under `{name}`")


def _answer(row: dict[str, Any], names: tuple[str, ...]) -> Built:
    values = {name: _cell(row, name, "answer") for name in names}
    if all(map(is_blank, values.values())):
        raise RowError("The answer is empty. Fill or remove the row.")
    members = {name: f"{_json(name, name)}: {_json(value, name)}" for name, value in values.items()}
    in_order = [members[name] for name in sorted(members)]
    return Built("{" + ", ".join(members.values()) + "}", "{" + ", ".join(in_order) + "}")


def _json(value: Any, name: str) -> str:
    if value != value:
        return "null"
    what = f"cell under `{name}`"
    if isinstance(value, Number | Decimal):  # as it was spelt
        return as_text(value, what)
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=lambda odd: as_text(odd, what))
    except ValueError:
        raise RowError(f"The {what} holds NaN or infinity, which JSON lacks. Make it a string.") from None


def _keys(row: dict[str, Any], name: str) -> list[str]:
    return [name] if name in row else [key for key in row if fold(key) == fold(name)]


def _cell(row: dict[str, Any], name: str, part: str) -> Any:
    keys = _keys(row, name)
    if len(keys) == 1:
        return row[keys[0]]
    problem = "which fits two columns. Spell it as one of them."
    if not keys:
        hint = did_you_mean(name, row) or " Fix the name, or add the column."
        brace = " In a template, a brace is written {{ or }}." if part == "prompt" else ""
        problem = f"and the row has no such column.{hint}{brace}"
    raise RowError(f"The {part} is built from `{name}`, {problem}", list_names(row))

"""`data.system`, `data.prompt_template` and the lists in `data.columns`, applied to a row.

The row is first read with a placeholder for the built prompt or answer. So no cell is taken for messages,
a transcript or a call, and the row can be hashed without the template's words.
"""

import json
import re
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

from finetune.data.forms.providers import with_our_fields
from finetune.data.forms.rows import read_row
from finetune.data.forms.values import Fields, as_text, is_blank, is_message
from finetune.data.read.json_rows import Number
from finetune.data.read.records import MAX_ROW_CHARS, TOO_LARGE, ReadOptions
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
    hashed: str  # only the cells, sorted by column name, so that rewording the template keeps the hash

    @property
    def placeholder(self) -> str:
        return f"\uffff{self.hashed}\uffff"  # U+FFFF is a Unicode noncharacter, so real text lacks it


def read_worded(row: Any, options: ReadOptions, notes: set[str]) -> tuple[Conversation, Conversation] | str:
    """Reads a row as two conversations: one to train on, and one to hash. Plain text gives a string.

    Only the first has the text that `data.system` and `data.prompt_template` add.
    """
    wording = options.wording
    built: dict[str, Built] = {}  # keyed by "prompt" or "completion"
    if (wording.template or wording.answers) and isinstance(row, dict) and not _is_plain_text(row, options):
        if wording.template and not _asks_in_messages(row, options):
            built["prompt"] = build_prompt(row, wording)
            notes.add(GETS_TEMPLATE)
        has_answer = any(_keys(row, name) for name in wording.answers)
        if wording.answers and options.needs_answer and (has_answer or not _asks_in_messages(row, options)):
            built["completion"] = _build_answer(row, wording.answers)
        row, options = _with_placeholders(row, built, options, notes)
    read = read_row(row, options, notes)
    if isinstance(read, str):
        return read

    if wording.template and "prompt" not in built:
        notes.add(NO_TEMPLATE)
    if "\\n" in wording.system + wording.template:
        notes.add("gets a setting's \\n as two characters. For a line break in YAML, use double quotes")
    trained = _replaced(read, {each.placeholder: each.trained for each in built.values()})
    if wording.system and trained.messages[0]["role"] != "system":
        trained.messages.insert(0, {"role": "system", "content": wording.system})
        notes.add(GETS_SYSTEM)
    elif wording.system and trained.messages[0]["content"] != wording.system:
        notes.add("keeps its own system prompt, in place of `data.system`")
    return trained, _replaced(read, {each.placeholder: each.hashed for each in built.values()})


def _is_plain_text(row: dict[str, Any], options: ReadOptions) -> bool:
    """Whether the row is a plain document, as from another source in the run, and so gets no template."""
    wording = options.wording
    named = wording.answers if options.needs_answer else (*wording.answers, *wording.cells)
    meanings = {meaning_of(name, options.columns) for name in row}
    if "text" not in meanings or "completion" in meanings or any(_keys(row, name) for name in named):
        return False
    return options.setting == "data" or len(row) == 1


def _asks_in_messages(row: dict[str, Any], options: ReadOptions) -> bool:
    """Whether the row's prompt is already messages. Template columns, even `dialogue`, count as text."""
    named = set(map(fold, options.wording.cells))
    others = {name: value for name, value in row.items() if fold(name) not in named}
    fields = Fields(with_our_fields(others, options.columns, set()), options, set())
    has_cells = len(others) < len(row)
    return fields.has("messages") and not (has_cells and "completion" in fields.names)


def _with_placeholders(
    row: dict[str, Any], built: dict[str, Built], options: ReadOptions, notes: set[str]
) -> tuple[dict[str, Any], ReadOptions]:
    """The row and options, with placeholders instead of the cells that built the prompt and the answer."""
    columns = options.columns
    used = set(map(fold, options.wording.answers))
    replaced = set(built)  # other columns that would also be read as these fields are dropped
    if "prompt" in built:
        used.update(map(fold, options.wording.cells))
        replaced.add("input")
    kept = {ours: theirs for ours, theirs in columns.items() if ours == "completion" or ours not in replaced}
    notes.update(mapping_note(ours, columns[ours]) for ours in columns.keys() - kept if columns[ours])
    used -= set(map(fold, kept.values()))  # columns that `data.columns` also names stay in the row
    others = {name: value for name, value in row.items() if fold(name) not in used}
    for name in [name for name in others if meaning_of(name, kept) in replaced]:
        if not is_blank(others.pop(name)):
            notes.add(unused_note(name))
    placeholders = {kept.get(meaning, meaning): each.placeholder for meaning, each in built.items()}
    return others | placeholders, replace(options, columns=kept)


def _replaced(read: Conversation, texts: dict[str, str]) -> Conversation:
    messages = [each | {"content": texts.get(each["content"], each["content"])} for each in read.messages]
    return Conversation(messages, read.tools)


def build_prompt(row: dict[str, Any], wording: Wording) -> Built:
    texts = {name: _text(_cell(row, name, "prompt"), name) for name in wording.cells}
    if all(map(is_blank, texts.values())):
        raise RowError("Every cell that the prompt is built from is empty. Fill or remove the row.")
    if sum(len(texts[name]) for name in wording.cells) > MAX_ROW_CHARS:
        raise RowError(TOO_LARGE)

    def fill(part: re.Match[str]) -> str:
        return texts[part["name"]] if part["name"] else part[0][0]  # `{{` and `}}` give a single brace

    in_order = sorted({(fold(name), text) for name, text in texts.items()})
    return Built(TEMPLATE_PART.sub(fill, wording.template), "\n\n".join(text for _, text in in_order))


def _build_answer(row: dict[str, Any], names: tuple[str, ...]) -> Built:
    values = {name: _cell(row, name, "answer") for name in names}
    if all(map(is_blank, values.values())):
        raise RowError("The answer is empty. Fill or remove the row.")
    members = {name: f"{_json(name, name)}: {_json(value, name)}" for name, value in values.items()}
    in_order = [members[name] for name in sorted(members)]
    return Built("{" + ", ".join(members.values()) + "}", "{" + ", ".join(in_order) + "}")


def _text(value: Any, name: str) -> str:
    if value is None or value != value:  # only NaN differs from itself
        return ""
    if not isinstance(value, list):
        return as_text(value, f"cell under `{name}`")
    if any(map(is_message, value)):
        raise RowError(f"The prompt is built from `{name}`, which holds messages. Name columns of text.")
    return _json(value, name)


def _json(value: Any, name: str) -> str:
    if value != value:
        return "null"
    what = f"cell under `{name}`"
    if isinstance(value, Number | Decimal):  # keep the number as it was written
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

"""Advice is tried before it is given: a refusal suggests only a `data.columns` that reads the row."""

import json
import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from finetune.data.forms.unclear import Columns, Unclear
from finetune.data.read.records import Rejected
from finetune.data.types import RowError
from finetune.field_names import fold, mapping_note

Reader = Callable[[Columns, set[str]], Any]  # reads the row with these columns, and fills the notes
MAX_TRIES = 24
YAML_WORDS = {"true", "false", "yes", "no", "on", "off", "null", "y", "n"}


def with_advice(error: Unclear, row: Any, columns: Columns, read: Reader) -> RowError:
    listed = [name.strip() for name in columns.get("completion", "").split(",")]
    if len(listed) > 1 and isinstance(row, dict) and row.keys() >= set(listed):
        return RowError(f"Write `data.columns.completion` as a list: {listed}.", error.detail)
    respelt = _respelt(row, columns)
    setting = _search([columns | respelt], columns, read) if respelt else None
    if setting is not None:
        wrong = " and no ".join(f"`{columns[ours]}`" for ours in respelt)
        nearest = " and ".join(f"`{name}`" for name in respelt.values())
        advice = f"The row has no {wrong}. Did you mean {nearest}? Set {_as_yaml(setting)}."
        return RowError(advice, error.detail)
    setting = _search(_extended(columns, error), columns, read)
    if setting is None:
        return RowError(error.cause, error.detail)
    return RowError(f"{error.problem} {error.offer} {_as_yaml(setting)}.", error.detail)


def _search(pending: list[Columns], given: Columns, read: Reader) -> Columns | None:
    """Depth first, since mending one fault may show up the next."""
    tried = [given]
    while pending and len(tried) <= MAX_TRIES:
        setting = pending.pop(0)
        if setting in tried:
            continue
        tried.append(setting)
        notes: set[str] = set()
        try:
            read(setting, notes)
        except Unclear as error:
            pending = _extended(setting, error) + pending
            continue
        except Rejected:  # understood, and left out as its author wished
            return setting
        except RowError:
            continue
        added = [(ours, theirs) for ours, theirs in setting.items() if theirs and theirs != given.get(ours)]
        if all(mapping_note(ours, theirs) in notes for ours, theirs in added):
            return setting
    return None


def _extended(columns: Columns, error: Unclear) -> list[Columns]:
    return [columns | setting for setting in error.settings]


def _respelt(row: Any, columns: Columns) -> Columns:
    """For each entry that names nothing in the row, the nearest name that is there."""
    names = {fold(name): name for name in _names_in(row)}
    taken = {fold(theirs) for theirs in columns.values()}
    respelt = {}
    for ours, theirs in columns.items():
        if theirs and fold(theirs) not in names:
            nearest = get_close_matches(fold(theirs), names.keys() - taken, n=1)
            if nearest:
                respelt[ours] = names[nearest[0]]
    return respelt


def _names_in(row: Any) -> list[str]:
    """Of its fields, and of its first messages' keys and speakers."""
    fields = row if isinstance(row, dict) else {"messages": row}
    names = list(fields)
    for value in fields.values():
        for message in value[:4] if isinstance(value, list) else ():
            if isinstance(message, dict):
                names += message
                names += [text for text in message.values() if isinstance(text, str) and len(text) < 20]
    return names


def _as_yaml(columns: Columns) -> str:
    entries = []
    for ours, theirs in columns.items():
        is_plain = re.fullmatch(r"[^\W\d]\w*", theirs) and theirs.lower() not in YAML_WORDS
        is_list = theirs.startswith('["')  # as `DataArgs.column_names` spells one
        entries.append(f"{ours}: {theirs if is_plain or is_list else json.dumps(theirs, ensure_ascii=False)}")
    return "`data.columns: {" + ", ".join(entries) + "}`"

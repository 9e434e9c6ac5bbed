"""Conversations whose items are not messages: bare strings, pairs, or a list for each key."""

import re
from typing import Any

from finetune.data.forms.fields import NOT_JSON, Fields
from finetune.data.forms.values import as_text
from finetune.data.read.json_values import parse_json
from finetune.data.types import RowError
from finetune.field_names import ROLES, Columns, fold, mapping_note

SPEAKERS = ("user", "assistant")


def from_bare_items(items: list[Any]) -> list[Any]:
    """Strings by turns, `[prompt, answer]` pairs or `[role, content]` pairs. Anything else is left alone."""
    if all(isinstance(item, list) and len(item) == 2 for item in items):
        if all(isinstance(role, str) and fold(role) in ROLES for role, _ in items):
            return [{"role": role, "content": content} for role, content in items]
        return _by_turns([text for pair in items for text in pair])
    if not all(isinstance(item, str) for item in items):
        return items
    if all(re.match(r"""\s*\{\s*["']""", item) for item in items):
        return [parse_json(item, NOT_JSON) for item in items]
    labelled = [item.partition(": ") for item in items]
    if all(colon and len(role) < 20 and fold(role) in ROLES for role, colon, _ in labelled):
        return [{"role": role, "content": content} for role, _, content in labelled]
    if len(items) % 2:
        raise RowError(
            "The conversation is an odd number of strings, so it is unclear who speaks first. "
            "Make it end with a reply, or write each as {role, content}."
        )
    return _by_turns(items)


def _by_turns(texts: list[Any]) -> list[Any]:
    return [{"role": SPEAKERS[index % 2], "content": text} for index, text in enumerate(texts)]


def from_lists(lists: dict[str, Any]) -> list[Any] | None:
    """`{"role": [...], "content": [...]}`, as Arrow stores a sequence of objects."""
    if not all(isinstance(value, list) for value in lists.values()):
        return None
    if len({len(value) for value in lists.values()}) != 1:
        return None
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def from_turn(turn: dict[str, Any], columns: Columns, notes: set[str]) -> list[Any] | None:
    """A prompt and its answer in one object, named as a row's fields or as the speakers are."""
    names = {}
    for speaker, meaning in zip(SPEAKERS, ("prompt", "completion"), strict=True):
        for key in turn:
            if fold(key) == fold(columns.get(speaker, "")):
                notes.add(mapping_note(speaker, columns[speaker]))
                names[meaning] = key
            elif ROLES.get(fold(key)) == speaker and turn[key] is not None:
                names.setdefault(meaning, key)
    fields = Fields(turn, names, set())
    if not fields.names.keys() & {"system", "prompt", "input", "completion"}:
        return None
    system = fields.take("system")
    asked = [fields.take("prompt"), fields.take("input")]
    prompt = "\n\n".join(as_text(text, "prompt") for text in asked if text is not None)
    answer = fields.take("completion")
    messages = [] if system is None else [{"role": "system", "content": system}]
    if prompt:
        messages.append({"role": "user", "content": prompt})
    if answer is not None:
        messages.append({"role": "assistant", "content": answer})
    if not messages:
        raise RowError("A turn is empty. Fill or remove it.")
    messages[-1] |= {key: turn[key] for key in fields.unused}  # such as its weight
    return messages

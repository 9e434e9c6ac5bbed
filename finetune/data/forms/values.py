"""What a row's fields and their values mean."""

import json
import re
from datetime import date
from decimal import Decimal
from typing import Any

from finetune.data.read.json_rows import Number
from finetune.data.read.records import AmbiguousRow
from finetune.data.types import RowError
from finetune.field_names import PAIR_SIDE, ROLES, Columns, fold, list_names, mapping_note, meaning_of

# --- Whether a structure is a message, a call or a table. None of those is ever trained as its JSON text.

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {"name", "id", "call_id", "type", "index", *ARGUMENT_KEYS}
_CALL_HOLDERS = {"tool_calls", "function_call", "tool_use", "tool_result", "function_response"}
_SAYING = {"content", "value", "text", "parts", "message", "refusal", "tool_calls", "function_call"}


def filled(item: Any) -> dict[str, Any]:
    """An object by its folded keys, without the nulls that a table gives it. Anything else is empty."""
    if not isinstance(item, dict):
        return {}
    return {fold(str(key)): value for key, value in item.items() if value is not None}


def is_message(item: Any) -> bool:
    fields = filled(item)
    role = fields.get("role", fields.get("from"))
    if isinstance(role, list) and role:  # a list for each key
        role = role[0]
    return isinstance(role, str) and fold(role) in ROLES and not _SAYING.isdisjoint(fields)


def is_call(item: Any) -> bool:
    fields = filled(item)
    if isinstance(fields.get("function"), dict):
        return fields.get("type") == "function" or is_call(fields["function"])
    if not isinstance(fields.get("name"), str) or not fields.keys() <= _CALL_KEYS:
        return False
    return "arguments" in fields or any(isinstance(fields.get(key), dict) for key in ARGUMENT_KEYS)


def refuse_structure(value: dict[str, Any], what: str) -> None:
    kind = "a table" if _is_table(value, what) else _kind_within(value)
    if kind == "a table":
        mend = 'Write a row for each example (in pandas, with `orient="records"`).'
    else:
        mend = "Put messages in the row's `messages`, and calls in a reply's `tool_calls`."
    if kind:
        raise RowError(f"The {what} holds {kind}, which is never trained as JSON. {mend}", repr(value)[:60])


def _is_table(value: dict[str, Any], what: str) -> bool:
    if isinstance(value.get("data"), list) and ("columns" in value or "schema" in value):
        return True
    # One of pandas' columns, by row number. An answer may well be a numbered object.
    return what in ("prompt", "text") and bool(value) and all(str(key).isdecimal() for key in value)


def _kind_within(value: Any) -> str:
    if isinstance(value, list):
        return next(filter(None, map(_kind_within, value)), "")
    fields = filled(value)
    if not fields:
        return ""
    parts = fields.get("parts")
    has_text_parts = isinstance(parts, list) and any(filled(part).keys() == {"text"} for part in parts)
    if is_message(value) or has_text_parts or fields.keys() == {"content_type", "parts"}:
        return "a message"
    if is_call(value) or any(isinstance(fields.get(key), dict | list) for key in _CALL_HOLDERS):
        return "a call"
    return _kind_within(list(fields.values()))


# --- What a field's value means, whichever type the file gave it.

FLAGS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "chosen", "accepted"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad", "rejected"), False),
}
NO_MEDIA = (
    "The row holds an image, audio or video, and only text can be trained. Remove the row, or that part."
)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value == {} or value != value  # the last is NaN


def as_flag(value: Any) -> bool | None:
    return FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def may_be_marked_up(text: str) -> bool:
    """A quick look, which spares ordinary text the import of transcripts.py."""
    return text[:40].lstrip().startswith(("<", "[", "Human:"))


def as_text(value: Any, what: str) -> str:
    """A number is taken as it was written, and an object or a list of objects as its JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.text
    if isinstance(value, Decimal | date):
        return str(value)
    if isinstance(value, list | dict) and what != "tool result":
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                raise RowError(f"The {what} is a list, and it is unclear which item is meant. Make it text.")
            refuse_structure(item, what)
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise RowError(f"The {what} is not text. Make it a string.", str(error)) from None


# --- A row's fields by what they mean.

NOT_JSON = "The messages are text, but not JSON. Write them as a JSON list (in pandas, with json.dumps)."


class Fields:
    """It remembers which were never taken, to tell the user."""

    def __init__(self, row: dict[str, Any], columns: dict[str, str], notes: set[str]) -> None:
        self.row = row
        self.columns = columns
        self.notes = notes
        self.unused = {name for name, value in row.items() if not is_blank(value)}
        self.names: dict[str, list[str]] = {}  # a meaning: the row's names that have it
        for name in row:
            meaning = meaning_of(name, columns)
            if meaning:
                self.names.setdefault(meaning, []).append(name)
        self.mapped = set()  # the meanings whose field `data.columns` names
        for meaning, names in self.names.items():
            chosen = [name for name in names if fold(name) == fold(columns.get(meaning, ""))]
            if chosen:
                self.names[meaning] = chosen
                self.mapped.add(meaning)
        self.answer_is_named = "completion" in self.mapped or PAIR_SIDE in row
        if PAIR_SIDE in row:  # any other answer is a third one; reasoning and a label may be a judge's
            self.names["completion"] = [PAIR_SIDE]
            for meaning in {"reasoning", "label"} - self.mapped:
                self.names.pop(meaning, None)

    def has(self, meaning: str) -> bool:
        return any(not is_blank(self.row[name]) for name in self.names.get(meaning, ()))

    def take(self, meaning: str) -> Any:
        """None if the field is missing or blank."""
        if meaning in self.mapped:
            self.notes.add(mapping_note(meaning, self.columns[meaning]))
        names = [name for name in self.names.get(meaning, ()) if not is_blank(self.row[name])]
        if any(self.row[name] != self.row[names[0]] for name in names[1:]):
            raise AmbiguousRow(
                f"Both `{names[0]}` and `{names[-1]}` could be the {meaning}. Name one in `data.columns`."
            )
        self.unused.difference_update(names)
        return self.row[names[0]] if names else None

    @property
    def is_pair(self) -> bool:
        """Whether there are fields for a prompt and for its answer, filled or not."""
        return "completion" in self.names and ("prompt" in self.names or "input" in self.names)

    def unknown_form(self) -> RowError:
        seen = list_names(self.row)
        if any(fold(name) in ("input_ids", "token_ids", "tokens_ids") for name in self.row):
            cause = "The row holds token ids, which are not read. Give the text that they were made from."
            return RowError(cause, seen)
        lacks = "no `messages`, no `prompt` with a `completion`, and no `text`"
        if PAIR_SIDE in self.row:
            lacks = "no prompt, and its answers are not whole conversations"
        return AmbiguousRow(f"The row has {lacks}. Name its fields in `data.columns`.", seen)


# --- Fields that say what to train. One that is not obeyed is never passed over.

# On a reply, these are obeyed: a false weight, or a true `masked`, makes it context only.
WEIGHT_KEYS = (
    *("weight", "train", "training", "trainable", "label"),
    *("loss", "loss_mask", "loss_weight", "loss_scale"),
)
SKIP_KEYS = ("ignore", "ignored", "skip", "skipped", "exclude", "excluded")
MASKED_KEYS = ("masked", "rejected", *SKIP_KEYS)
_MASK_NAME = re.compile(
    r"(?!attention_)(\w+_)?(masks?|masked|masking)(_\w+)?"
    r"|((sample|example|turn|message|token|train|training|loss)_)?weights?"
    r"|(no|not|do|dont|is|should|skip|ignore|exclude|compute|calc|calculate|use|has|with|include)"
    r"(_\w+)?_(loss|train|training|trained|trainable|learn)"
    r"|train|training|trainable|trained|learn|supervised?|loss_\w+|\w+_to_train"
    r"|(train|training)_(on\w*|details?|spans?|ranges?|turns?|roles?|flags?)"
)
_NAMES_WHAT_TO_TRAIN = re.compile(r"mask|loss_(mask|scale|on)|train_on\w*|\w+_to_train")


def refuse_mask(name: str, value: Any, where: str, columns: Columns) -> None:
    """For a field that nothing has read."""
    if columns.get("mask") != "" and _is_mask(fold(name), value):
        raise RowError(
            f"{where} has `{name[:40]}`, a mask that cannot be obeyed: only whole replies can be left out. "
            'Remove it, and give each such reply `weight: 0`. To ignore it, set `data.columns: {mask: ""}`.'
        )


def _is_mask(name: str, value: Any) -> bool:
    if is_blank(value):
        return False
    if name == "labels":
        return isinstance(value, list) and -100 in value
    flag = as_flag(value)
    if name in SKIP_KEYS:
        return flag is True
    if name == "loss":  # a number that is no flag is some model's score
        return flag is False or isinstance(value, list)
    if not _MASK_NAME.fullmatch(name):
        return False
    if flag is None and isinstance(value, str) and value[0].isalpha():  # `masked_text` is only more text
        return bool(_NAMES_WHAT_TO_TRAIN.fullmatch(name))
    if name in WEIGHT_KEYS or name.endswith("_weight"):
        return not flag
    return not (name == "masked" and flag is False)

"""What a row's fields and their values mean, whichever type the file gave them."""

import json
import re
from datetime import date
from decimal import Decimal
from typing import Any

from finetune.data.read.json_rows import Number
from finetune.data.read.records import AmbiguousRow, ReadOptions
from finetune.data.types import RowError
from finetune.field_names import ROLES, Columns, fold, mapping_note, meaning_of

FLAGS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "chosen", "accepted"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad", "rejected"), False),
}
NO_MEDIA = "The row holds audio, video, or an image that is not in a user's content. Remove or move it."
NOT_JSON = "The messages are text, but not JSON. Write them as a JSON list (in pandas, with json.dumps)."

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
CALL_KEYS = {"name", "id", "call_id", "type", "index", *ARGUMENT_KEYS}
CALL_HOLDERS = {"tool_calls", "function_call", "tool_use", "tool_result", "function_response"}
CONTENT_KEYS = {"content", "value", "text", "parts", "message", "refusal", "tool_calls", "function_call"}

# Keys that mask a reply: with a false weight or a true `masked`, the reply is context and is not trained.
WEIGHT_KEYS = (
    *("weight", "train", "training", "trainable", "label"),
    *("loss", "loss_mask", "loss_weight", "loss_scale"),
)
SKIP_KEYS = ("ignore", "ignored", "skip", "skipped", "exclude", "excluded")
MASKED_KEYS = ("masked", "rejected", *SKIP_KEYS)
MASK_NAME = re.compile(
    r"(?!attention_)(\w+_)?(masks?|masked|masking)(_\w+)?"
    r"|((sample|example|turn|message|token|train|training|loss)_)?weights?"
    r"|(no|not|do|dont|is|should|skip|ignore|exclude|compute|calc|calculate|use|has|with|include)"
    r"(_\w+)?_(loss|train|training|trained|trainable|learn)"
    r"|train|training|trainable|trained|learn|supervised?|loss_\w+|\w+_to_train"
    r"|(train|training)_(on\w*|details?|spans?|ranges?|turns?|roles?|flags?)"
)
# Fields that count as loss masks even when their value is a word, as in `train_on: assistant`.
MASK_OF_WORDS = re.compile(r"mask|loss_(mask|scale|on)|train_on\w*|\w+_to_train")


class Fields:
    """Looks up a row's fields by meaning, and tracks the unused ones so that the user can be told."""

    def __init__(self, row: dict[str, Any], options: ReadOptions, notes: set[str]) -> None:
        self.row = row
        self.columns = options.columns
        self.needs_answer = options.needs_answer
        self.notes = notes
        self.unused = {name for name, value in row.items() if not is_blank(value)}
        self.names: dict[str, list[str]] = {}  # a meaning, such as `prompt` -> the row's fields that have it
        for name in row:
            if meaning := meaning_of(name, self.columns):
                self.names.setdefault(meaning, []).append(name)
        self.mapped = set()  # the meanings whose field `data.columns` names
        for meaning, names in self.names.items():
            if named := [name for name in names if fold(name) == fold(self.columns.get(meaning, ""))]:
                self.names[meaning] = named
                self.mapped.add(meaning)

    def has(self, meaning: str) -> bool:
        return any(not is_blank(self.row[name]) for name in self.names.get(meaning, ()))

    def take(self, meaning: str) -> Any:
        """The value of the field with this meaning, now marked as used. None if it is missing or blank."""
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
    def is_prompt_completion(self) -> bool:
        """Whether there are fields for a prompt and, if one is needed, for its answer. They may be blank."""
        has_prompt = "prompt" in self.names or "input" in self.names
        return has_prompt and ("completion" in self.names or not self.needs_answer)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value == {} or value != value  # only NaN differs from itself


def as_flag(value: Any) -> bool | None:
    return FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def filled(item: Any) -> dict[str, Any]:
    """A copy of a dict, with normalised keys and without None values. Anything else gives {}."""
    if not isinstance(item, dict):
        return {}
    return {fold(str(key)): value for key, value in item.items() if value is not None}


def is_message(item: Any) -> bool:
    fields = filled(item)
    role = fields.get("role", fields.get("from"))
    if isinstance(role, list) and role:  # Arrow may store messages as {"role": [...], "content": [...]}
        role = role[0]
    return isinstance(role, str) and fold(role) in ROLES and not CONTENT_KEYS.isdisjoint(fields)


def is_call(item: Any) -> bool:
    fields = filled(item)
    if isinstance(fields.get("function"), dict):
        return fields.get("type") == "function" or is_call(fields["function"])
    if not isinstance(fields.get("name"), str) or not fields.keys() <= CALL_KEYS:
        return False
    return "arguments" in fields or any(isinstance(fields.get(key), dict) for key in ARGUMENT_KEYS)


def as_text(value: Any, what: str) -> str:
    """`value` as text: a number as it was written, and an object or a list of objects as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.text
    if isinstance(value, Decimal | date):
        return str(value)
    if isinstance(value, list | dict) and what != "tool result":
        for item in as_list(value):
            _require_plain_object(item, what)
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise RowError(f"The {what} is not text. Make it a string.", str(error)) from None


def _require_plain_object(item: Any, what: str) -> None:
    if not isinstance(item, dict):
        raise RowError(f"The {what} is a list, and it is unclear which item is meant. Make it text.")
    # pandas writes a column as an object of row numbers. An answer may rightly be such an object.
    is_column = what in ("prompt", "text") and item and all(str(key).isdecimal() for key in item)
    if is_column or (isinstance(item.get("data"), list) and ("columns" in item or "schema" in item)):
        kind, fix = "a table", 'Write a row for each example (in pandas, with `orient="records"`).'
    else:
        kind, fix = _structure_in(item), "Put messages in `messages`, and calls in a reply's `tool_calls`."
    if kind:
        raise RowError(f"The {what} holds {kind}, which is never trained as JSON. {fix}", repr(item)[:60])


def _structure_in(value: Any) -> str:
    """Returns "a message" or "a call" for the first that `value` holds at any depth, or else ""."""
    if isinstance(value, list):
        return next(filter(None, map(_structure_in, value)), "")
    fields = filled(value)
    parts = fields.get("parts")
    has_text_parts = isinstance(parts, list) and any(filled(part).keys() == {"text"} for part in parts)
    if is_message(value) or has_text_parts or fields.keys() == {"content_type", "parts"}:
        return "a message"
    if is_call(value) or any(isinstance(fields.get(key), dict | list) for key in CALL_HOLDERS):
        return "a call"
    return _structure_in(list(fields.values()))


def refuse_mask(name: str, value: Any, where: str, columns: Columns) -> None:
    """Refuses an unused field that looks like a loss mask, since ignoring it would train the wrong text."""
    if columns.get("mask") != "" and not is_blank(value) and _is_mask(fold(name), value):
        raise RowError(
            f"{where} has `{name[:40]}`, a mask that cannot be obeyed: only whole replies can be left out. "
            'Remove it, and give each such reply `weight: 0`. To ignore it, set `data.columns: {mask: ""}`.'
        )


def _is_mask(name: str, value: Any) -> bool:
    if name == "labels":
        return isinstance(value, list) and -100 in value
    flag = as_flag(value)
    if name in SKIP_KEYS:
        return flag is True
    if name == "loss":  # a number other than 0 is some model's score, not a mask
        return flag is False or isinstance(value, list)
    if not MASK_NAME.fullmatch(name):
        return False
    if flag is None and isinstance(value, str) and value[0].isalpha():  # such as `masked_text`: not a mask
        return bool(MASK_OF_WORDS.fullmatch(name))
    if name in WEIGHT_KEYS or name.endswith("_weight"):
        return not flag
    return not (name == "masked" and flag is False)

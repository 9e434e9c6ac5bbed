"""What a field's value means, whichever type the file gave it."""

import json
from datetime import date
from decimal import Decimal
from typing import Any

from finetune.data.read.json_values import Number
from finetune.data.types import RowError

FLAGS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "chosen", "accepted"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad", "rejected"), False),
}
NO_MEDIA = "The row holds an image, audio or video, and only text can be trained. Remove it."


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
        from finetune.data.forms.shapes import refuse_structure

        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                raise RowError(f"The {what} is a list, and it is unclear which item is meant. Make it text.")
            refuse_structure(item, what)
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise RowError(f"The {what} is not text. Make it a string.", str(error)) from None

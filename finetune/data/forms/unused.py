"""The fields of a row that nothing has read. Most get a note; a mask, or a part of the prompt, is refused."""

import re
from typing import Any

from finetune.data.forms.fields import Fields
from finetune.data.forms.masks import refuse_mask
from finetune.data.types import Conversation, RowError
from finetune.field_names import unused_note

_TAG = re.compile(r"[\w.@-]{1,40}", re.ASCII)  # such as a user's id under `user`, or a topic under `context`


def account_for_unused(fields: Fields, result: Conversation | str) -> None:
    for name in sorted(fields.unused):
        refuse_mask(name, fields.row[name], "The row", fields.columns)
        fields.notes.add(unused_note(name))
    if isinstance(result, str):
        return
    for meaning in ("prompt", "input", "history", "reasoning", "messages"):
        for name in fields.names.get(meaning, ()):
            if name in fields.unused and not _is_repeated(fields.row[name], meaning, result):
                raise RowError(
                    f"The text of `{name[:40]}` is not in the conversation, and would be lost. "
                    f'Move it into a message, or set `data.columns: {{{meaning}: ""}}`.'
                )


def _is_repeated(value: Any, meaning: str, conversation: Conversation) -> bool:
    if meaning == "messages":  # beside a prompt and an answer, which may replace its last reply
        value = value[:-1] if isinstance(value, list) else []
    texts = [
        message.get(key, "") for message in conversation.messages for key in ("content", "reasoning_content")
    ]
    said = "".join("".join(texts).split())
    return all(_TAG.fullmatch(text) or "".join(text.split()) in said for text in _texts_in(value))


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _texts_in([value.get(key) for key in ("content", "value", "text")])
    if isinstance(value, list):
        return [text for item in value for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []

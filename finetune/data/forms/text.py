"""A row that is plain text."""

from finetune.data.forms.fields import Fields
from finetune.data.forms.values import as_text
from finetune.data.types import RowError
from finetune.field_names import fold


def document_text(fields: Fields, setting: str) -> str:
    if any(fold(name) == "role" for name in fields.row) and "text" not in fields.mapped:
        raise RowError("The row is a single message. Put a conversation's messages in one `messages` list.")
    if setting != "data" and "text" not in fields.mapped:
        if any(fields.has(meaning) for meaning in ("prompt", "input", "completion", "label")):
            raise RowError(
                "The row could be plain text, or a prompt and its answer. For plain text, list the file "
                "under `data.data`; otherwise set `data.columns: {prompt: NAME, completion: NAME}`.",
                fields.seen(),
            )
        fields.notes.add("plain text, so every token counts")
    text = fields.take("text")
    if text is None:
        raise RowError("The text is empty. Fill or remove the row.")
    return as_text(text, "text")

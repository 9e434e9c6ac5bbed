"""A row that is plain text."""

from finetune.data.forms.fields import Fields
from finetune.data.forms.values import as_text
from finetune.data.read.records import AmbiguousRow
from finetune.data.types import RowError
from finetune.field_names import fold, is_bookkeeping, list_names

TEXT_OR_ANSWER = (
    "The row could be plain text, or a prompt and its answer. "
    "List plain text under `data.data`, or name the fields in `data.columns`."
)


def document_text(fields: Fields, setting: str) -> str:
    if any(fold(name) == "role" for name in fields.row) and "text" not in fields.mapped:
        raise RowError("The row is a single message. Put a conversation's messages in one `messages` list.")
    if setting != "data" and "text" not in fields.mapped:
        if _may_have_an_answer(fields, setting):
            raise AmbiguousRow(TEXT_OR_ANSWER, list_names(fields.row))
        fields.notes.add("plain text, so every token counts")
    text = fields.take("text")
    if text is None:
        raise RowError("The text is empty. Fill or remove the row.")
    text = as_text(text, "text")
    if text.rstrip().endswith(">"):
        from finetune.data.forms.end_markers import without_end_marker

        return without_end_marker(text, [], fields.notes)
    return text


def _may_have_an_answer(fields: Fields, setting: str) -> bool:
    if any(fields.has(meaning) for meaning in ("prompt", "input", "completion", "label")):
        return True
    others = fields.unused.difference(fields.names["text"])
    return setting == "instruct_data" and not all(map(is_bookkeeping, others))

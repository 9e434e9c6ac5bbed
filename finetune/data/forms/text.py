"""A row that is plain text."""

from finetune.data.forms.fields import Fields
from finetune.data.forms.unclear import Unclear
from finetune.data.forms.values import as_text
from finetune.data.types import RowError
from finetune.field_names import BOOKKEEPING, fold


def document_text(fields: Fields, setting: str) -> str:
    if any(fold(name) == "role" for name in fields.row) and "text" not in fields.mapped:
        raise RowError("The row is a single message. Put a conversation's messages in one `messages` list.")
    if setting != "data" and "text" not in fields.mapped:
        if _may_have_an_answer(fields, setting):
            from finetune.data.forms.guesses import pairings

            problem = "The row could be plain text, or a prompt and its answer."
            as_plain = "For plain text, list the file under `data.data`"
            mend = f"{as_plain}; otherwise name the fields `prompt` and `completion`."
            raise Unclear(problem, mend, f"{as_plain}; otherwise set", pairings(fields), fields.seen())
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
    return setting == "instruct_data" and any(fold(name) not in BOOKKEEPING for name in others)

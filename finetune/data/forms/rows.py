"""From a row in any known form to a conversation, or to plain text."""

import re
from collections.abc import Callable
from typing import Any

from finetune.data.forms.messages import as_conversation, read_messages, without_end_marker
from finetune.data.forms.prompt_completion import is_dialogue, is_formatted, paired_messages, split_transcript
from finetune.data.forms.providers import from_lists, only_text, with_our_fields
from finetune.data.forms.tools import (
    is_glaive_chat,
    lists_tools,
    normalise_tools,
    split_glaive_chat,
    split_glaive_system,
)
from finetune.data.forms.values import (
    NOT_JSON,
    Fields,
    as_flag,
    as_text,
    is_blank,
    may_be_marked_up,
    refuse_mask,
)
from finetune.data.read.json_rows import parse_json
from finetune.data.read.records import AmbiguousRow, Rejected
from finetune.data.types import Conversation, Message, RowError, Tools
from finetune.field_names import (
    CHOSEN_NAMES,
    MEDIA,
    REJECTED_NAMES,
    fold,
    is_bookkeeping,
    list_names,
    unused_note,
)

# --- A row that is plain text.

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
        return without_end_marker(text, [], fields.notes)
    return text


def _may_have_an_answer(fields: Fields, setting: str) -> bool:
    if any(fields.has(meaning) for meaning in ("prompt", "input", "completion", "label")):
        return True
    others = fields.unused.difference(fields.names["text"])
    return setting == "instruct_data" and not all(map(is_bookkeeping, others))


# --- Rows that rate their answers. A rejected answer is never trained on.

REJECTED = "The answer is marked as rejected, so it is never trained on."


def refuse_preferences(filled: dict[str, Any], mapped: set[str]) -> None:
    """`filled` is a row's values that are not blank, `mapped` the names in `data.columns`; both folded."""
    refused = REJECTED_NAMES.intersection(filled, mapped)
    if refused:
        raise RowError(f"`data.columns` names `{min(refused)}`, and rejected answers are never trained on.")
    if mapped & CHOSEN_NAMES:
        return
    for name in sorted((CHOSEN_NAMES | REJECTED_NAMES).intersection(filled)):
        flag = as_flag(filled[name])
        if flag is None or filled.keys() >= {"chosen", "rejected"}:
            raise RowError(
                "The row is preference data (chosen and rejected answers). To learn from both, set "
                "`preference.loss`, such as to `dpo`. To train on the chosen answers alone, name them in "
                '`data.columns.completion`, or beside `messages` set `data.columns: {rejected: ""}`.',
                f"`{name}`",
            )
        is_rejected = flag if name in REJECTED_NAMES else not flag
        if is_rejected:
            raise Rejected(REJECTED)


def refuse_bad_label(label: Any) -> None:
    good = as_flag(label)
    if good is None:
        raise RowError(
            "The label is neither true nor false, so the answer may be a rejected one. "
            'If labels do not rate the answers, set `data.columns: {label: ""}`.',
            repr(label)[:60],
        )
    if not good:
        raise Rejected(REJECTED)


# --- The fields of a row that nothing has read. Most get a note; a mask, or a part of the prompt, is refused.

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


# --- From a row in any known form to a Conversation, or to the text of a document.
#
# A list of messages is the usual form. Each other one has a file, which is imported when a row needs it.


def normalise(row: Any, columns: dict[str, str], setting: str, notes: set[str]) -> Conversation | str:
    if isinstance(row, list) and all(isinstance(item, dict) for item in row):
        row = {"messages": row}
    elif isinstance(row, str) and setting == "data":
        row = {"text": row}
    elif not isinstance(row, dict):
        raise RowError('The row is not an object. Write it like {"messages": [...]}.', repr(row)[:60])
    if any(isinstance(value, dict) or fold(name) == "contents" for name, value in row.items()):
        row = with_our_fields(row, columns, notes)
    _refuse_other_kinds(row, columns)
    fields = Fields(row, columns, notes)
    result: Conversation | str
    result = document_text(fields, setting) if _is_document(fields, setting) else _conversation(fields)
    if fields.unused:
        account_for_unused(fields, result)
    return result


def _refuse_other_kinds(row: dict[str, Any], columns: dict[str, str]) -> None:
    mapped = {fold(name) for name in columns.values()}
    filled = {fold(name): value for name, value in row.items() if not is_blank(value)}
    media = MEDIA.intersection(filled) - mapped
    if media:
        raise RowError(
            f"Only text can be trained, and no image, audio or video. Remove the column `{min(media)}`."
        )
    ratings = CHOSEN_NAMES if columns.get("rejected") == "" else CHOSEN_NAMES | REJECTED_NAMES
    if filled.keys() & ratings:
        refuse_preferences(filled, mapped)


def _is_document(fields: Fields, setting: str) -> bool:
    if "text" not in fields.names or "messages" in fields.mapped or fields.answer_is_named:
        return False
    if _has_formatted_text(fields):
        return False
    if "text" in fields.mapped or (setting == "data" and fields.has("text")):
        return True
    return not fields.has("messages") and not fields.is_pair


def _has_formatted_text(fields: Fields) -> bool:
    text = fields.row[fields.names["text"][0]] if "text" in fields.names else None
    if not isinstance(text, str) or not may_be_marked_up(text):
        return False

    return is_formatted(text)


def _conversation(fields: Fields) -> Conversation:
    read = _reader(fields)
    label = fields.take("label")
    if label is not None:
        refuse_bad_label(label)
    tools = _tools(fields.take("tools"))
    messages = as_conversation(read(fields), fields.notes)
    system = fields.take("system")
    if system is not None:
        _add_system(messages, system, fields)
    first = messages[0]
    if first["role"] == "system" and first["content"].startswith("SYSTEM: "):
        first["content"], listed_tools = split_glaive_system(first["content"])
        if not tools:
            tools = _tools(listed_tools)
    if as_flag(fields.take("only_last")):
        for message in messages[:-1]:
            if message["role"] == "assistant":
                message["weight"] = 0
    offered = {tool["function"]["name"] for tool in tools}
    called = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    if called - offered:
        fields.notes.add("a reply calls a function that is not in the row's `tools`")
    has_tools_tag = first["role"] == "system" and "<tools>" in first["content"]
    if tools and has_tools_tag and lists_tools(first["content"], tools):
        fields.notes.add("the system prompt lists the tools, so they are not written a second time")
        tools = []
    return Conversation(messages, tools)


def _reader(fields: Fields) -> Callable[[Fields], list[Message]]:
    if not fields.answer_is_named and ("messages" in fields.mapped or fields.has("messages")):
        return _listed_messages
    if fields.is_pair or fields.answer_is_named:
        return paired_messages
    if _has_formatted_text(fields):
        return _formatted_messages
    if "messages" in fields.names:
        raise RowError("The conversation is empty. Fill or remove the row.")
    raise fields.unknown_form()


def _formatted_messages(fields: Fields) -> list[Message]:
    return read_messages(_split_text(fields.take("text"), fields.notes), fields.columns, fields.notes)


def _listed_messages(fields: Fields) -> list[Message]:
    written = fields.take("messages")
    if isinstance(written, str):
        written = _split_text(written, fields.notes)
    if isinstance(written, dict):
        written = from_lists(written)
    if not isinstance(written, list):
        raise RowError("The messages are not a list. Write a list of {role, content} objects.")
    messages = read_messages(written, fields.columns, fields.notes)
    has_other_answer = fields.has("completion") or not any(message.get("weight") for message in messages)
    if fields.unused and has_other_answer and messages and messages[-1]["role"] != "assistant":
        raise AmbiguousRow(
            "The messages end before the answer, which may be in another field. Add the reply to them, "
            "or name both in `data.columns.prompt` and `data.columns.completion`.",
            list_names(fields.row),
        )
    return messages


def _split_text(text: str, notes: set[str]) -> Any:

    if is_glaive_chat(text):
        return split_glaive_chat(text)
    if is_dialogue(text) or is_formatted(text):
        return split_transcript(text, notes)
    if not text.lstrip().startswith(("[", "{")):  # such as a `dialogue` that is to be summarised
        raise AmbiguousRow("The messages are plain text. Write a JSON list, or name a prompt and an answer.")
    return parse_json(text, NOT_JSON)


def _tools(written: Any) -> Tools:
    if not written:
        return []

    return normalise_tools(written)


def _add_system(messages: list[Message], system: Any, fields: Fields) -> None:
    if not isinstance(system, str):
        system = only_text(system, fields.columns, fields.notes)
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif messages[0]["content"] != system:
        raise RowError(
            "The row has a system message and a different system field. "
            'Remove one, or ignore the field with `data.columns: {system: ""}`.'
        )

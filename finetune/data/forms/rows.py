"""From a row in any known form to a Conversation, or to the text of a document.

A list of messages is the usual form. Each other one has a file, which is imported when a row needs it.
"""

from collections.abc import Callable
from typing import Any

from finetune.data.forms.fields import NOT_JSON, Fields
from finetune.data.forms.messages import as_conversation, read_messages
from finetune.data.forms.values import NO_MEDIA, as_flag, is_blank, may_be_marked_up
from finetune.data.read.json_values import parse_json
from finetune.data.read.records import AmbiguousRow
from finetune.data.types import Conversation, Message, RowError, Tools
from finetune.field_names import CHOSEN_NAMES, MEDIA, REJECTED_NAMES, fold, list_names


def normalise(row: Any, columns: dict[str, str], setting: str, notes: set[str]) -> Conversation | str:
    if isinstance(row, list) and all(isinstance(item, dict) for item in row):
        row = {"messages": row}
    elif isinstance(row, str) and setting == "data":
        row = {"text": row}
    elif not isinstance(row, dict):
        raise RowError('The row is not an object. Write it like {"messages": [...]}.', repr(row)[:60])
    if any(isinstance(value, dict) or fold(name) == "contents" for name, value in row.items()):
        from finetune.data.forms.requests import with_our_fields

        row = with_our_fields(row, columns, notes)
    _refuse_other_kinds(row, columns)
    fields = Fields(row, columns, notes)
    result: Conversation | str
    if _is_document(fields, setting):
        from finetune.data.forms.text import document_text

        result = document_text(fields, setting)
    else:
        result = _conversation(fields)
    if fields.unused:
        from finetune.data.forms.unused import account_for_unused

        account_for_unused(fields, result)
    return result


def _refuse_other_kinds(row: dict[str, Any], columns: dict[str, str]) -> None:
    mapped = {fold(name) for name in columns.values()}
    filled = {fold(name): value for name, value in row.items() if not is_blank(value)}
    media = MEDIA.intersection(filled) - mapped
    if media:
        raise RowError(NO_MEDIA, f"`{min(media)}`")
    ratings = CHOSEN_NAMES if columns.get("rejected") == "" else CHOSEN_NAMES | REJECTED_NAMES
    if filled.keys() & ratings:
        from finetune.data.forms.ratings import refuse_preferences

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
    from finetune.data.forms.transcripts import is_formatted

    return is_formatted(text)


def _conversation(fields: Fields) -> Conversation:
    read = _reader(fields)
    label = fields.take("label")
    if label is not None:
        from finetune.data.forms.ratings import refuse_bad_label

        refuse_bad_label(label)
    tools = _tools(fields.take("tools"))
    messages = as_conversation(read(fields), fields.notes)
    system = fields.take("system")
    if system is not None:
        _add_system(messages, system, fields)
    first = messages[0]
    if first["role"] == "system" and first["content"].startswith("SYSTEM: "):
        from finetune.data.forms.glaive import split_glaive_system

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
    if tools and first["role"] == "system" and "<tools>" in first["content"]:
        from finetune.data.forms.hermes import lists_tools

        if lists_tools(first["content"], tools):
            fields.notes.add("the system prompt lists the tools, so they are not written a second time")
            tools = []
    return Conversation(messages, tools)


def _reader(fields: Fields) -> Callable[[Fields], list[Message]]:
    if not fields.answer_is_named and ("messages" in fields.mapped or fields.has("messages")):
        return _listed_messages
    if fields.is_pair or fields.answer_is_named:
        from finetune.data.forms.pairs import paired_messages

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
        from finetune.data.forms.turns import from_lists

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
    from finetune.data.forms.glaive import is_glaive_chat, split_glaive_chat
    from finetune.data.forms.transcripts import is_dialogue, is_formatted, split_transcript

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
    from finetune.data.forms.tools import normalise_tools

    return normalise_tools(written)


def _add_system(messages: list[Message], system: Any, fields: Fields) -> None:
    if not isinstance(system, str):
        from finetune.data.forms.parts import only_text

        system = only_text(system, fields.columns, fields.notes)
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif messages[0]["content"] != system:
        raise RowError(
            "The row has a system message and a different system field. "
            'Remove one, or ignore the field with `data.columns: {system: ""}`.'
        )

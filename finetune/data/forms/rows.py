"""From a row in any known form to a Conversation, or to the text of a document.

A list of messages is the usual form. Each other one has a file, which is imported when a row needs it.
"""

from typing import Any

from finetune.data.forms.fields import NOT_JSON, Fields
from finetune.data.forms.messages import ROLES, normalise_messages
from finetune.data.forms.values import NO_MEDIA, as_flag, as_text, is_blank
from finetune.data.read.json_values import parse_json
from finetune.data.types import Conversation, Message, RowError, Tools
from finetune.field_names import CHOSEN_NAMES, MEDIA, REJECTED_NAMES, fold


def normalise(row: Any, columns: dict[str, str], setting: str, notes: set[str]) -> Conversation | str:
    if isinstance(row, list):
        row = {"messages": row}
    elif isinstance(row, str) and setting == "data":
        row = {"text": row}
    elif not isinstance(row, dict):
        raise RowError('The row is not an object. Write it like {"messages": [...]}.', repr(row)[:60])
    _refuse_other_kinds(row, columns)
    fields = Fields(row, columns, notes)
    result: Conversation | str
    if _is_document(fields, setting):
        from finetune.data.forms.text import document_text

        result = document_text(fields, setting)
    else:
        result = _conversation(fields)
    notes.update(f"the field `{name[:40]}` is not used" for name in fields.unused)
    return result


def _refuse_other_kinds(row: dict[str, Any], columns: dict[str, str]) -> None:
    mapped = {fold(name) for name in columns.values()}
    filled = {fold(name): value for name, value in row.items() if not is_blank(value)}
    media = MEDIA.intersection(filled) - mapped
    if media:
        raise RowError(NO_MEDIA, f"`{min(media)}`")
    if filled.keys() & (CHOSEN_NAMES | REJECTED_NAMES):
        from finetune.data.forms.ratings import refuse_preferences

        refuse_preferences(filled, mapped)


def _is_document(fields: Fields, setting: str) -> bool:
    if "text" not in fields.names or fields.mapped & {"messages", "completion"}:
        return False
    if "text" in fields.mapped or (setting == "data" and fields.has("text")):
        return True
    return not fields.has("messages") and not fields.is_pair


def _conversation(fields: Fields) -> Conversation:
    written = _written_messages(fields)
    label = fields.take("label")
    if label is not None:
        from finetune.data.forms.ratings import refuse_bad_label

        refuse_bad_label(label)
    tools = _tools(fields.take("tools"))
    messages = normalise_messages(written, fields.columns, fields.notes)
    system = fields.take("system")
    if system is not None:
        _add_system(messages, as_text(system, "system prompt"))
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
    return Conversation(messages, tools)


def _written_messages(fields: Fields) -> list[Any]:
    if "messages" in fields.mapped or (fields.has("messages") and "completion" not in fields.mapped):
        return _listed_messages(fields)
    if fields.is_pair:
        from finetune.data.forms.pairs import paired_messages

        return paired_messages(fields)
    if "messages" in fields.names:
        raise RowError("The conversation is empty. Fill or remove the row.")
    raise RowError(
        "The row has no `messages`, no `prompt` with a `completion`, and no `text`. "
        "Name your fields in `data.columns`, as in `{prompt: NAME, completion: NAME}`.",
        fields.seen(),
    )


def _listed_messages(fields: Fields) -> list[Any]:
    messages = fields.take("messages")
    if isinstance(messages, str):
        from finetune.data.forms.glaive import is_glaive_chat, split_glaive_chat

        if is_glaive_chat(messages):
            return split_glaive_chat(messages)
        messages = parse_json(messages, NOT_JSON)
    if not isinstance(messages, list):
        raise RowError("The messages are not a list. Write a list of {role, content} objects.")
    if fields.has("completion") and messages and _awaits_reply(messages[-1]):
        raise RowError(
            "The messages end before the answer, which seems to be in another field. "
            "Set `data.columns: {prompt: NAME OF THE MESSAGES, completion: NAME}`.",
            fields.seen(),
        )
    return messages


def _awaits_reply(last: Any) -> bool:
    role = last.get("role", last.get("from")) if isinstance(last, dict) else None
    return ROLES.get(fold(str(role))) in ("user", "tool")


def _tools(written: Any) -> Tools:
    if not written:
        return []
    from finetune.data.forms.tools import normalise_tools

    return normalise_tools(written)


def _add_system(messages: list[Message], system: str) -> None:
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif messages[0]["content"] != system:
        raise RowError(
            "The row has a system message and a different system field. "
            'Remove one, or ignore the field with `data.columns: {system: ""}`.'
        )

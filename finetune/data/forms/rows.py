"""From a row in any known form to a conversation, or to plain text."""

import re
from collections.abc import Callable
from typing import Any

from finetune.data.forms.messages import as_conversation, only_text, read_messages
from finetune.data.forms.prompt_completion import NOT_A_LIST, read_prompt_and_answer
from finetune.data.forms.providers import with_our_fields
from finetune.data.forms.tools import lists_tools, normalise_tools
from finetune.data.forms.transcripts import (
    GLAIVE_HEADER,
    is_dialogue,
    is_formatted,
    split_glaive_chat,
    split_glaive_system,
    split_transcript,
    without_end_marker,
)
from finetune.data.forms.values import NOT_JSON, Fields, as_flag, as_text, is_blank, refuse_mask
from finetune.data.read.json_rows import parse_json, rows_of_columns
from finetune.data.read.records import AmbiguousRow, ReadOptions, Rejected
from finetune.data.types import Conversation, Message, RowError
from finetune.field_names import (
    FIELDS,
    SOUND_AND_VIDEO,
    Columns,
    fold,
    is_bookkeeping,
    list_names,
    unused_note,
)

CHOSEN_NAMES = set(FIELDS["chosen"])
REJECTED_NAMES = set(FIELDS["rejected"])
REJECTED = "The answer is marked as rejected, so it is never trained on."
CONTINUED = "plain text, which the model continues without a chat template"
TEXT_OR_ANSWER = (
    "The row could be plain text, or a prompt and its answer. "
    "List plain text under `data.data`, or name the fields in `data.columns`."
)
# A short identifier, such as a user's id under `user` or a topic under `context`. Dropping it loses no text.
TAG = re.compile(r"[\w.@-]{1,40}", re.ASCII)


def read_row(written: Any, options: ReadOptions, notes: set[str]) -> Conversation | str:
    if isinstance(written, list) and all(isinstance(item, dict) for item in written):
        written = {"messages": written}
    elif isinstance(written, str) and options.setting == "data":
        written = {"text": written}
    elif not isinstance(written, dict):
        raise RowError('The row is not an object. Write it like {"messages": [...]}.', repr(written)[:60])
    row = Fields(with_our_fields(written, options.columns, notes), options, notes)
    _refuse_media_and_preferences(row.row, row.columns)
    read = _reader(row, options.setting)
    result = _conversation(row, read) if read else _plain_text(row, options.setting)
    for name in sorted(row.unused):
        refuse_mask(name, row.row[name], "The row", row.columns)
        notes.add(unused_note(name))
    if row.unused and isinstance(result, Conversation):
        _refuse_lost_text(row, result)
    return result


def _refuse_media_and_preferences(row: dict[str, Any], columns: Columns) -> None:
    mapped = set(map(fold, columns.values()))
    cells = {fold(name): value for name, value in row.items() if not is_blank(value)}
    if media := SOUND_AND_VIDEO.intersection(cells) - mapped:
        raise RowError(f"No audio or video can be trained. Remove the column `{min(media)}`.")
    ratings = (CHOSEN_NAMES | REJECTED_NAMES).intersection(cells)
    if columns.get("rejected") == "" and not ratings & CHOSEN_NAMES:
        return
    if named := ratings & REJECTED_NAMES & mapped:
        raise RowError(f"`data.columns` names `{min(named)}`, and rejected answers are never trained on.")
    if mapped & CHOSEN_NAMES:
        return
    for name in sorted(ratings):
        flag = as_flag(cells[name])
        if flag is None or ratings >= {"chosen", "rejected"}:
            raise RowError(
                "The row is preference data (chosen and rejected answers). To learn from both, set "
                "`preference.loss`, such as to `dpo`. To train on the chosen answers alone, name them in "
                '`data.columns.completion`, or beside `messages` set `data.columns: {rejected: ""}`.',
                f"`{name}`",
            )
        if flag == (name in REJECTED_NAMES):
            raise Rejected(REJECTED)


def _reader(row: Fields, setting: str) -> Callable[[Fields], list[Message]] | None:
    """The function that reads the row's messages, or None for plain text. `data.columns` takes priority."""
    if "completion" in row.mapped:
        return read_prompt_and_answer
    if "messages" in row.mapped:
        return _listed_messages
    text = row.row[row.names["text"][0]] if "text" in row.names else None
    is_transcript = isinstance(text, str) and is_formatted(text)
    if not is_transcript and ("text" in row.mapped or (setting == "data" and row.has("text"))):
        return None
    if row.has("messages"):
        return _listed_messages
    if row.is_prompt_completion:
        return read_prompt_and_answer
    if is_transcript:
        return lambda row: read_messages(_split_text(row.take("text"), row.notes), row)
    if "text" in row.names:
        return None

    if "messages" in row.names:
        raise RowError("The conversation is empty. Fill or remove the row.")
    if any(fold(name) in ("input_ids", "token_ids", "tokens_ids") for name in row.row):
        raise RowError("The row holds token ids, which are not read. Give the text that they were made from.")
    prompt = "`prompt` with a `completion`" if row.needs_answer else "`prompt`"
    cause = f"The row has no `messages`, no {prompt}, and no `text`. Name its fields in `data.columns`."
    raise AmbiguousRow(cause, list_names(row.row))


def _plain_text(row: Fields, setting: str) -> str:
    if "text" not in row.mapped and "role" in map(fold, row.row):
        raise RowError("The row is a single message. Put a conversation's messages in one `messages` list.")
    if "text" not in row.mapped and setting != "data":
        others = [name for name in row.unused if name not in row.names["text"] and not is_bookkeeping(name)]
        has_a_side = any(map(row.has, ("prompt", "input", "completion", "label")))
        if has_a_side or (others and setting == "instruct_data"):
            raise AmbiguousRow(TEXT_OR_ANSWER, list_names(row.row))
        row.notes.add("plain text, so every token counts" if row.needs_answer else CONTINUED)
    text = row.take("text")
    if text is None:
        raise RowError("The text is empty. Fill or remove the row.")
    return without_end_marker(as_text(text, "text"), [], row.notes)


def _conversation(row: Fields, read: Callable[[Fields], list[Message]]) -> Conversation:
    _refuse_bad_label(row.take("label"))
    tools = normalise_tools(row.take("tools"))
    messages = as_conversation(read(row), row)
    if not messages:
        raise RowError("The conversation is empty. Fill or remove the row.")
    _add_system(messages, row)
    first = messages[0]
    if first["role"] == "system" and first["content"].startswith("SYSTEM: "):
        first["content"], listed_tools = split_glaive_system(first["content"])
        tools = tools or normalise_tools(listed_tools)
    if as_flag(row.take("only_last")):
        for message in messages[:-1]:
            if message["role"] == "assistant":
                message["weight"] = 0
    offered = {tool["function"]["name"] for tool in tools}
    called = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    if called - offered:
        row.notes.add("a reply calls a function that is not in the row's `tools`")
    if tools and first["role"] == "system" and lists_tools(first["content"], tools):
        row.notes.add("the system prompt lists the tools, so they are not written a second time")
        tools = []
    return Conversation(messages, tools)


def _refuse_bad_label(label: Any) -> None:
    if as_flag(label) is False:
        raise Rejected(REJECTED)
    if label is not None and as_flag(label) is None:
        raise RowError(
            "The label is neither true nor false, so the answer may be a rejected one. "
            'If labels do not rate the answers, set `data.columns: {label: ""}`.',
            repr(label)[:60],
        )


def _add_system(messages: list[Message], row: Fields) -> None:
    written = row.take("system")
    if written is None:
        return
    system = only_text(written, row)
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif messages[0]["content"] != system:
        raise RowError(
            "The row has a system message and a different system field. "
            'Remove one, or ignore the field with `data.columns: {system: ""}`.'
        )


def _listed_messages(row: Fields) -> list[Message]:
    written = row.take("messages")
    if isinstance(written, str):
        written = _split_text(written, row.notes)
    if isinstance(written, dict):  # Arrow may store messages as {"role": [...], "content": [...]}
        written = rows_of_columns(written)
    if not isinstance(written, list):
        raise RowError(NOT_A_LIST)
    messages = read_messages(written, row)
    has_other_answer = row.has("completion") or not any(message.get("weight") for message in messages)
    ends_early = row.needs_answer and messages and messages[-1]["role"] != "assistant"
    if ends_early and row.unused and has_other_answer:
        raise AmbiguousRow(
            "The messages end before the answer, which may be in another field. Add the reply to them, "
            "or name both in `data.columns.prompt` and `data.columns.completion`.",
            list_names(row.row),
        )
    return messages


def _split_text(text: str, notes: set[str]) -> Any:
    if GLAIVE_HEADER.match(text.lstrip()):
        return split_glaive_chat(text)
    if is_dialogue(text) or is_formatted(text):
        return split_transcript(text, notes)
    if not text.lstrip().startswith(("[", "{")):  # such as a `dialogue` that is to be summarised
        raise AmbiguousRow("The messages are plain text. Write a JSON list, or name a prompt and an answer.")
    return parse_json(text, NOT_JSON)


def _refuse_lost_text(row: Fields, conversation: Conversation) -> None:
    """Refuses a row if an unused prompt, history or reasoning field has text that the conversation lacks."""
    for meaning in ("prompt", "input", "history", "reasoning", "messages"):
        for name in sorted(row.unused.intersection(row.names.get(meaning, ()))):
            value = row.row[name]
            if meaning == "messages":  # skip its last reply, which the row's answer may replace
                value = value[:-1] if isinstance(value, list) else []
            texts = [each["content"] + each.get("reasoning_content", "") for each in conversation.messages]
            said = "".join("".join(texts).split())
            if not all(TAG.fullmatch(text) or "".join(text.split()) in said for text in _texts_in(value)):
                raise RowError(
                    f"The text of `{name[:40]}` is not in the conversation, and would be lost. "
                    f'Move it into a message, or set `data.columns: {{{meaning}: ""}}`.'
                )


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _texts_in([value.get(key) for key in ("content", "value", "text")])
    if isinstance(value, list):
        return [text for item in value for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []

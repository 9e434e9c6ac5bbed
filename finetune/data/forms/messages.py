"""Converts OpenAI's and ShareGPT's messages, in all their variants, to a Conversation's messages."""

import re
from itertools import groupby
from typing import Any

from finetune.data.forms.images import IMAGE_TYPES, SOURCE_KEYS, source_in
from finetune.data.forms.providers import HIDDEN_REASONING, as_messages, from_bare_items, typed_parts
from finetune.data.forms.tools import link_results, normalise_calls, split_call_text, with_results_in_order
from finetune.data.forms.transcripts import without_end_marker
from finetune.data.forms.values import (
    MASKED_KEYS,
    NO_MEDIA,
    WEIGHT_KEYS,
    Fields,
    as_flag,
    as_list,
    as_text,
    filled,
    is_blank,
    is_call,
    refuse_mask,
)
from finetune.data.types import Message, RowError
from finetune.errors import did_you_mean
from finetune.field_names import (
    MEDIA,
    MESSAGE_COLUMNS,
    ROLES,
    fold,
    list_names,
    mapping_note,
    with_dotted_names,
)
from finetune.vision.pictures import IMAGE_MARK

MAX_MESSAGES = 2_000
LEFT_OFF = "the turns after the last trained reply are left off"
TEXT_KEYS = ("value", "text", "refusal")  # other names of `content`
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
# OpenRouter and LiteLLM store reasoning as lists. Read only as a fallback, as they may repeat the keys above.
REASONING_LISTS = ("reasoning_details", "thinking_blocks")
PART_KINDS = {  # a content part's `type` -> what the part holds
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_text", "summary_text"), "thought"),
    **dict.fromkeys(("tool_call", "tool_calls", "function_call"), "call"),
}

# --- Each message on its own.


def read_messages(items: list[Any], row: Fields) -> list[Message]:
    _check_length(items)
    if items and not isinstance(items[0], dict):
        items = from_bare_items(items, row.needs_answer)
    is_renamed = not row.columns.keys().isdisjoint(MESSAGE_COLUMNS)
    messages = []
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise RowError("A message is not an object. Write it as {role, content}.", repr(item)[:60])
        if not is_renamed and _is_plain(item):  # fast path for most messages
            message = {"role": item["role"], "content": item["content"]}
            messages.append(message | {"weight": 1} if item["role"] == "assistant" else message)
            continue
        try:
            for written in as_messages(with_dotted_names(item, row.columns), row.columns, row.notes):
                messages.append(_message(written, row))
        except RowError as error:
            error.detail = f"message {number}: {error.detail}".removesuffix(": ")
            raise
    return messages


def _check_length(messages: list[Any]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise RowError(f"The conversation has more than {MAX_MESSAGES:,} messages. Split it.")


def _is_plain(item: dict[str, Any]) -> bool:
    content = item.get("content")
    is_text = isinstance(content, str) and not is_blank(content) and not content.startswith("[{")
    return is_text and len(item) == 2 and item.get("role") in ("system", "user", "assistant")


def _message(item: dict[str, Any], row: Fields) -> Message:
    rest = filled(item)  # fields are popped as they are read, so that leftovers can be reported
    if isinstance(rest.get("additional_kwargs"), dict):  # where LangChain keeps calls and reasoning
        for key, value in rest.pop("additional_kwargs").items():
            if is_blank(rest.get(fold(key))):
                rest[fold(key)] = value
    role = _role(rest, row)
    content = _take(rest, row, "content", *TEXT_KEYS)
    if content is None and role not in ("assistant", "call"):
        cause = "A message has no `content`. Add it, or name its key in `data.columns.content`."
        raise RowError(cause, list_names(rest))
    text, thoughts, calls, images = _content(content, role, row)
    message: Message = {"role": "assistant" if role == "call" else role, "content": text}
    if images:
        message["images"] = images
    weights = [rest.pop(key) for key in WEIGHT_KEYS if key in rest]
    if message["role"] == "assistant":
        message["weight"] = _weight(weights, rest, row.notes)
        message |= _reasoning(thoughts, rest, row.notes) | _calls(calls, rest, row)
    elif any(map(as_flag, weights)):
        row.notes.add("a weight on a message that is not a reply has no effect")
    if role == "user" and is_blank(text):
        row.notes.add("a user message is empty")
    if role == "tool" and not is_blank(call_id := _take(rest, row, "tool_call_id", "call_id", "tool_use_id")):
        message["tool_call_id"] = as_text(call_id, "call id")
    if not is_blank(name := _take(rest, row, "name")):
        message["name"] = as_text(name, "name")
    for key, value in rest.items():
        if not is_blank(value):
            _account_for(key, value, message, row)
    return message


def _take(rest: dict[str, Any], row: Fields, ours: str, *other_keys: str) -> Any:
    """Pops the field that `data.columns` maps to `ours`, else the first non-blank usual key, else None."""
    theirs = row.columns.get(ours)
    if theirs and fold(theirs) in rest:
        row.notes.add(mapping_note(ours, theirs))
        return rest.pop(fold(theirs))
    present = [key for key in (ours, *other_keys) if key in rest]
    return rest.pop(min(present, key=lambda key: is_blank(rest[key]))) if present else None


def _role(rest: dict[str, Any], row: Fields) -> str:
    role = _take(rest, row, "role", "from")
    if not isinstance(role, str):
        cause = "A message has no `role`. Add it, or name its key in `data.columns.role`."
        raise RowError(cause, list_names(rest))
    for ours in ("user", "assistant"):
        if row.columns.get(ours) and fold(row.columns[ours]) == fold(role):
            row.notes.add(mapping_note(ours, row.columns[ours]))
            return ours
    if fold(role) not in ROLES:
        raise RowError(
            "A message has an unknown role. Use system, user, assistant or tool, "
            "or name the speakers in `data.columns.user` and `data.columns.assistant`.",
            f"`{role[:40]}`.{did_you_mean(fold(role[:40]), ROLES)}",
        )
    return ROLES[fold(role)]


def _weight(weights: list[Any], rest: dict[str, Any], notes: set[str]) -> int:
    masked = [as_flag(rest.pop(key)) for key in MASKED_KEYS if as_flag(rest.get(key)) is not None]
    flags = [False] if any(masked) else [as_flag(value) for value in weights if not is_blank(value)]
    if None in flags:
        raise RowError("A reply's weight is neither 0 nor 1. Use one of those.", repr(weights)[:60])
    if not all(flags):
        notes.add("has a reply that is marked as not to be trained")
    return int(all(flags))


def _reasoning(in_content: str, rest: dict[str, Any], notes: set[str]) -> Message:
    written = [*(rest.pop(key, None) for key in REASONING_KEYS), in_content]
    texts = [as_text(value, "reasoning") for value in written if value and not is_blank(value)]
    if not texts:
        texts = [text for key in REASONING_LISTS if (text := _listed_reasoning(rest.pop(key, []), notes))]
    if len({text.strip() for text in texts}) > 1:
        raise RowError("A reply has its reasoning in two places, which differ. Remove one.")
    return {"reasoning_content": texts[0]} if texts else {}


def _listed_reasoning(blocks: Any, notes: set[str]) -> str:
    texts = []
    for block in map(filled, as_list(blocks)):
        if text := block.get("thinking") or block.get("text") or block.get("summary"):
            texts.append(as_text(text, "reasoning"))
        elif "data" in block or "signature" in block:
            notes.add(HIDDEN_REASONING)
        else:
            raise RowError("A reply's reasoning is not text. Put its text in `reasoning_content`.")
    return "\n".join(texts)


def _calls(in_content: list[Any], rest: dict[str, Any], row: Fields) -> Message:
    calls = [call for item in in_content for call in normalise_calls(item, row.notes, row.columns)]
    listed = normalise_calls(_take(rest, row, "tool_calls", "function_call"), row.notes, row.columns)
    if calls and listed and [call["function"] for call in calls] != [call["function"] for call in listed]:
        raise RowError("A reply has calls in both its content and `tool_calls`, which differ. Remove one.")
    # `_join_pieces` reads and removes `calls_in_content`.
    return {"tool_calls": listed or calls, "calls_in_content": not listed} if calls or listed else {}


def _account_for(key: str, value: Any, message: Message, row: Fields) -> None:
    """Handles a message field that nothing has read: an error if ignoring it loses data, else a note."""
    if key in MEDIA:
        raise RowError(NO_MEDIA, f"`{key}`")
    if key in ("tool_calls", "function_call"):
        raise RowError("A message has calls that cannot be used. Put them in a reply's `tool_calls`.")
    is_text = key in TEXT_KEYS and isinstance(value, str) and "content" not in row.columns
    if is_text and value.strip() not in message["content"]:
        raise RowError(f"A message has a second text in `{key}`, which would be lost. Join the two.")
    if message["role"] == "assistant":
        refuse_mask(key, value, "A reply", row.columns)
    row.notes.add(f"the message field `{key[:40]}` is not used")


# --- A message's content.


def _content(content: Any, role: str, row: Fields) -> tuple[str, str, list[Any], list[Any]]:
    """Splits a message's content into its text, its reasoning, its unparsed tool calls and its images."""
    if role == "call":
        text, thoughts, calls = split_call_text(content) if isinstance(content, str) else ("", "", content)
        return text, thoughts, [calls], []
    if not isinstance(content, list | dict):
        return "" if content is None else as_text(content, "content"), "", [], []
    opened = [_open(part) for part in as_list(content)]
    kinds = {kind for kind, _, _ in opened}
    if "image" in kinds and role != "user":
        raise RowError(NO_MEDIA, f"an image in a message of the {role}")
    if role == "tool" and kinds != {"text"}:
        return as_text(content, "tool result"), "", [], []
    if isinstance(content, dict) and kinds == {""}:
        return as_text(content, "content"), "", [], []

    found: dict[str, list[Any]] = {"text": [], "thought": [], "call": [], "image": []}
    for kind, value, rest in opened:
        if not kind:
            cause = "A content part is not text, reasoning or a call, so it cannot be trained. Remove it."
            raise RowError(cause, repr(value)[:60])
        if kind in ("thought", "call") and role != "assistant":
            raise RowError("Reasoning or a call stands outside a reply. Move it into one.", repr(value)[:60])
        found[kind].append(value)
        for key, unused in rest.items():
            if role == "assistant":
                refuse_mask(key, unused, "A part of a reply", row.columns)
            if not is_blank(unused):
                row.notes.add(f"the part field `{key[:40]}` is not used")
    # Anthropic cuts a sentence into parts where a citation starts and ends.
    separator = "" if any(rest.get("citations") for _, _, rest in opened) else "\n"
    if len(found["text"]) > 1 and separator:
        row.notes.add("a message's text parts are joined by line breaks")
    text = ""
    shown = [(kind, value) for kind, value, _ in opened if kind in ("text", "image")]
    for kind, run in groupby(shown, key=lambda part: part[0]):
        pieces = [as_text(value, "content") if kind == "text" else IMAGE_MARK for _, value in run]
        text += (separator if kind == "text" else "").join(pieces)
    thoughts = "\n".join(only_text(value, row) for value in found["thought"])
    return text, thoughts, found["call"], found["image"]


def only_text(value: Any, row: Fields) -> str:
    """The text of reasoning or of a system prompt, either of which may be a list of content parts."""
    if isinstance(filled(value).get("parts"), list | dict):
        value = as_list(filled(value)["parts"])
    return _content(typed_parts(value, row.notes) if isinstance(value, list) else value, "system", row)[0]


def _open(part: Any) -> tuple[str, Any, dict[str, Any]]:
    """Splits a content part into its kind ("" if unknown), its value and its other fields."""
    rest = filled(part)
    written_kind = str(rest.pop("type", ""))
    if written_kind in IMAGE_TYPES:
        return "image", source_in(rest), {key: rest[key] for key in rest.keys() - SOURCE_KEYS}
    if written_kind in MEDIA:
        raise RowError(NO_MEDIA, f"a part of type `{written_kind}`")
    kind = PART_KINDS.get(written_kind, "")
    keys = [key for key in (written_kind, "text", "value", "content") if key in rest]
    if kind and keys:
        value = rest.pop(min(keys, key=lambda key: is_blank(rest[key])))
        if filled(value).keys() == {"value", "annotations"}:  # OpenAI's Assistants API nests the text
            rest["annotations"] = value.get("annotations")
            value = filled(value)["value"]
        return kind, value, rest
    if kind == "thought":
        return kind, "", rest
    return "call" if is_call(part) else "", part, {}


# --- The messages as a whole.


def as_conversation(messages: list[Message], row: Fields) -> list[Message]:
    """Joins each reply's pieces, cuts after the last trained reply, and links tool results to calls."""
    _check_length(messages)
    messages = _join_pieces(messages, row.notes)
    if row.needs_answer:
        _cut_after_last_trained(messages, row.notes)
    for number, message in enumerate(messages if row.needs_answer else without_last_replies(messages), 1):
        if not message.get("weight"):
            continue
        text = message["content"]
        # A marker at the end of a sentence ("It is </s>") is being talked about, so it stays.
        if ">" in text[-3:] and not re.search(r"[\w:] <[^<]*$", text[-100:]):
            prompts = [other["content"] for other in messages if other["role"] != "assistant"]
            message["content"] = without_end_marker(text, prompts, row.notes)
        if is_blank(message["content"]) and "tool_calls" not in message:
            raise RowError("A reply is empty. Fill it, or give it weight 0.", f"message {number}")
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        link_results(messages)
        return with_results_in_order(messages, row.notes)
    return messages


def without_last_replies(messages: list[Message]) -> list[Message]:
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]


def _cut_after_last_trained(messages: list[Message], notes: set[str]) -> None:
    if not any(message.get("weight") for message in messages):
        if any(message["role"] == "assistant" for message in messages):
            raise RowError("Every reply has weight 0, so nothing is trained. Give one weight 1.")
        raise RowError("The conversation has no assistant reply to train on. Add one, or remove the row.")
    while not messages[-1].get("weight"):
        notes.add(LEFT_OFF)
        messages.pop()


def _join_pieces(messages: list[Message], notes: set[str]) -> list[Message]:
    """Merges a reply's reasoning, text and calls into one message. Apart, each would train a stop token."""
    joined: list[Message] = []
    for message in messages:
        calls_in_content = message.pop("calls_in_content", False)
        if not joined or not _continues(joined[-1], message, calls_in_content, notes):
            joined.append(message)
            continue
        previous = joined[-1]
        if previous["weight"] != message["weight"] and not _only_thinks(previous):
            raise RowError("A reply and the calls that follow it differ in `weight`. Give them the same.")
        notes.add("calls or reasoning in messages of their own are joined to their reply")
        reply = joined[-1] = previous | message
        for key in reply.keys() & {"content", "reasoning_content"}:
            reply[key] = "\n".join(piece[key] for piece in (previous, message) if piece.get(key))
        if "tool_calls" in previous:
            reply["tool_calls"] = previous["tool_calls"] + message["tool_calls"]
    return joined


def _continues(previous: Message, message: Message, calls_in_content: bool, notes: set[str]) -> bool:
    are_replies = previous["role"] == message["role"] == "assistant"
    if not are_replies or previous.get("name") != message.get("name", previous.get("name")):
        return False
    if "tool_calls" in previous:
        return "tool_calls" in message
    if _only_thinks(previous) or calls_in_content:
        return previous["weight"] >= message["weight"]
    # OpenAI's form can hold text and calls in one message, so two messages may be deliberate.
    if "tool_calls" in message and previous["weight"]:
        notes.add(
            "a reply stands right before another that calls, so the model may learn to stop between them"
        )
    return False


def _only_thinks(reply: Message) -> bool:
    return "reasoning_content" in reply and not reply["content"].strip() and "tool_calls" not in reply

"""From OpenAI's and ShareGPT's messages, in all their spellings, to the one form in types.py."""

import json
from datetime import date
from decimal import Decimal
from typing import Any

from finetune.data.forms.tools import link_results, normalise_calls
from finetune.data.read.json_rows import Number
from finetune.data.read.records import MAX_MESSAGES
from finetune.data.types import Message, RowError
from finetune.errors import did_you_mean
from finetune.field_names import MEDIA, fold, mapping_note

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask", "label")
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


def as_text(value: Any, what: str) -> str:
    """A number is taken as it was written, and an object as its JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.text
    if isinstance(value, Decimal | date):
        return str(value)
    if isinstance(value, list) and what != "tool result":
        raise RowError(f"The {what} is a list, and it is unclear which item is meant. Make it a string.")
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise RowError(f"The {what} is not text. Make it a string.", str(error)) from None


def normalise_messages(raw: list[Any], columns: dict[str, str], notes: set[str]) -> list[Message]:
    if len(raw) > MAX_MESSAGES:
        raise RowError(f"The conversation has more than {MAX_MESSAGES:,} messages. Split it.")
    messages = []
    for number, item in enumerate(raw, 1):
        try:
            messages.append(_message(item, columns, notes))
        except RowError as error:
            raise RowError(error.cause, f"message {number}: {error.detail}".removesuffix(": ")) from None
    trained = [index for index, message in enumerate(messages) if message.get("weight")]
    if not trained:
        if any(message["role"] == "assistant" for message in messages):
            raise RowError("Every reply has weight 0, so nothing is trained. Give one weight 1.")
        raise RowError("The conversation has no assistant reply to train on. Add one, or remove the row.")
    if trained[-1] < len(messages) - 1:
        notes.add("the turns after the last trained reply are left off")
        del messages[trained[-1] + 1 :]
    link_results(messages)
    return messages


def _message(item: Any, columns: dict[str, str], notes: set[str]) -> Message:
    if not isinstance(item, dict):
        raise RowError("A message is not an object. Write it as {role, content}.", repr(item)[:60])
    rest = {fold(key): value for key, value in item.items() if value is not None}

    def take(*keys: str) -> Any:
        if (theirs := columns.get(keys[0])) and fold(theirs) in rest:
            notes.add(mapping_note(keys[0], theirs))
            return rest.pop(fold(theirs))
        present = [key for key in keys if key in rest]
        filled = [key for key in present if not is_blank(rest[key])]
        return rest.pop((filled or present)[0]) if present else None

    role = _role(take("role", "from"), columns, notes)
    content = take("content", "value", "text", "refusal")
    if role == "call":
        role, rest["tool_calls"], content = "assistant", content, None
    if content is None and role != "assistant":
        raise RowError(
            "A message has no `content`. Add it, or name yours with `data.columns: {content: NAME}`."
        )
    text, thoughts = _content(content, role, notes)
    message: Message = {"role": role, "content": text}
    if not is_blank(name := take("name")):
        message["name"] = as_text(name, "name")
    weights = [rest.pop(key) for key in WEIGHT_KEYS if key in rest]
    if role == "assistant":
        if not is_blank(reasoning := take("reasoning_content", "reasoning", "thinking") or thoughts):
            message["reasoning_content"] = as_text(reasoning, "reasoning")
        if calls := normalise_calls(take("tool_calls", "function_call"), notes):
            message["tool_calls"] = calls
        message["weight"] = 0 if as_flag(take("rejected")) else _weight(weights)
        if message["weight"] and is_blank(text) and not calls:
            raise RowError("A reply is empty. Fill it, or give it weight 0.")
        if not message["weight"]:
            notes.add("has a reply that is marked as not to be trained")
    elif role == "tool" and not is_blank(call_id := take("tool_call_id")):
        message["tool_call_id"] = as_text(call_id, "call id")
    elif role == "user" and is_blank(text):
        notes.add("a user message is empty")
    if role != "assistant" and any(map(as_flag, weights)):
        notes.add("a weight on a message that is not a reply has no effect")
    for key in rest:
        if not is_blank(rest[key]):
            if key in MEDIA:
                raise RowError(NO_MEDIA, f"`{key}`")
            if key in ("tool_calls", "function_call"):
                raise RowError("A message has calls that cannot be used. Put them in a reply's `tool_calls`.")
            notes.add(f"the message field `{key[:40]}` is not used")
    return message


def _role(role: Any, columns: dict[str, str], notes: set[str]) -> str:
    if not isinstance(role, str):
        raise RowError("A message has no `role`. Add it, or name yours with `data.columns: {role: NAME}`.")
    for ours in ("user", "assistant"):
        if columns.get(ours) and fold(columns[ours]) == fold(role):
            notes.add(mapping_note(ours, columns[ours]))
            return ours
    if fold(role) not in ROLES:
        raise RowError(
            "A message has an unknown role. Use system, user, assistant or tool, "
            "or name yours with `data.columns: {user: NAME, assistant: NAME}`.",
            f"`{role[:40]}`.{did_you_mean(fold(role[:40]), ROLES)}",
        )
    return ROLES[fold(role)]


def _weight(values: list[Any]) -> int:
    flags = [as_flag(value) for value in values if not is_blank(value)]
    if None in flags:
        raise RowError("A reply's weight is neither 0 nor 1. Use one of those.", repr(values)[:60])
    return int(all(flags))


def _content(content: Any, role: str, notes: set[str]) -> tuple[str, str]:
    """The text and the reasoning."""
    if not isinstance(content, list | dict):
        return ("" if content is None else as_text(content, "content")), ""
    parts = content if isinstance(content, list) else [content]
    kinds = [_part_kind(part) for part in parts]
    if MEDIA.intersection(kinds):
        raise RowError(NO_MEDIA, f"a part of type `{min(MEDIA.intersection(kinds))}`")
    if (role == "tool" or isinstance(content, dict)) and set(kinds) != {"text"}:
        return as_text(content, "tool result" if role == "tool" else "content"), ""
    texts, thoughts = [], []
    for kind, part in zip(kinds, parts, strict=True):
        if kind == "text":
            texts.append(as_text(part["text"], "content"))
        elif kind in ("thinking", "reasoning") and role == "assistant":
            thoughts.append(_content(part.get(kind) or part.get("text"), "user", notes)[0])
        else:
            cause = 'A content part is not text. Write it as {"type": "text", "text": ...}.'
            raise RowError(cause, repr(part)[:60])
    if len(texts) > 1:
        notes.add("a message's text parts are joined by line breaks")
    return "\n".join(texts), "\n".join(thoughts)


def _part_kind(part: Any) -> str:
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    if kind in ("text", "input_text", "output_text"):
        return "" if part.get("text") is None else "text"
    return kind

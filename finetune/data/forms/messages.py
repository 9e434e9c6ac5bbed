"""From OpenAI's and ShareGPT's messages, in all their spellings, to the one form in types.py."""

from typing import Any

from finetune.data.forms.values import NO_MEDIA, as_flag, as_text, is_blank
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
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        from finetune.data.forms.tools import link_results

        link_results(messages)
    return messages


class _MessageFields:
    """A message's values by their folded keys. What is never taken stays in `rest`."""

    def __init__(self, item: dict[str, Any], columns: dict[str, str], notes: set[str]) -> None:
        self.rest = {fold(key): value for key, value in item.items() if value is not None}
        self.columns = columns
        self.notes = notes

    def take(self, ours: str, *other_keys: str) -> Any:
        """The field that `data.columns` names, or else the first that is filled. None if there is none."""
        theirs = self.columns.get(ours)
        if theirs and fold(theirs) in self.rest:
            self.notes.add(mapping_note(ours, theirs))
            return self.rest.pop(fold(theirs))
        present = [key for key in (ours, *other_keys) if key in self.rest]
        for key in present:
            if not is_blank(self.rest[key]):
                return self.rest.pop(key)
        return self.rest.pop(present[0]) if present else None


def _message(item: Any, columns: dict[str, str], notes: set[str]) -> Message:
    if not isinstance(item, dict):
        raise RowError("A message is not an object. Write it as {role, content}.", repr(item)[:60])
    fields = _MessageFields(item, columns, notes)
    role = _role(fields.take("role", "from"), columns, notes)
    content = fields.take("content", "value", "text", "refusal")
    if role == "call":  # ShareGPT's spelling of a reply that holds only calls
        role = "assistant"
        fields.rest["tool_calls"] = content
        content = None
    text, thoughts = _content(content, role, notes)
    message: Message = {"role": role, "content": text}
    name = fields.take("name")
    if not is_blank(name):
        message["name"] = as_text(name, "name")
    weights = [fields.rest.pop(key) for key in WEIGHT_KEYS if key in fields.rest]
    if role == "assistant":
        _complete_reply(message, fields, thoughts, weights, notes)
    elif role == "tool":
        call_id = fields.take("tool_call_id")
        if not is_blank(call_id):
            message["tool_call_id"] = as_text(call_id, "call id")
    elif role == "user" and is_blank(text):
        notes.add("a user message is empty")
    if role != "assistant" and any(map(as_flag, weights)):
        notes.add("a weight on a message that is not a reply has no effect")
    _check_unused(fields.rest, notes)
    return message


def _complete_reply(
    reply: Message, fields: _MessageFields, thoughts: str, weights: list[Any], notes: set[str]
) -> None:
    """Adds its reasoning, its calls and its weight."""
    reasoning = fields.take("reasoning_content", "reasoning", "thinking") or thoughts
    if not is_blank(reasoning):
        reply["reasoning_content"] = as_text(reasoning, "reasoning")
    written_calls = fields.take("tool_calls", "function_call")
    if written_calls:
        from finetune.data.forms.tools import normalise_calls

        calls = normalise_calls(written_calls, notes)
        if calls:
            reply["tool_calls"] = calls
    reply["weight"] = 0 if as_flag(fields.take("rejected")) else _weight(weights)
    if not reply["weight"]:
        notes.add("has a reply that is marked as not to be trained")
    elif is_blank(reply["content"]) and "tool_calls" not in reply:
        raise RowError("A reply is empty. Fill it, or give it weight 0.")


def _check_unused(rest: dict[str, Any], notes: set[str]) -> None:
    for key, value in rest.items():
        if is_blank(value):
            continue
        if key in MEDIA:
            raise RowError(NO_MEDIA, f"`{key}`")
        if key in ("tool_calls", "function_call"):
            raise RowError("A message has calls that cannot be used. Put them in a reply's `tool_calls`.")
        notes.add(f"the message field `{key[:40]}` is not used")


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
    if isinstance(content, list | dict):
        from finetune.data.forms.parts import join_parts

        return join_parts(content, role, notes)
    if content is not None:
        return as_text(content, "content"), ""
    if role == "assistant":
        return "", ""
    raise RowError("A message has no `content`. Add it, or name yours with `data.columns: {content: NAME}`.")

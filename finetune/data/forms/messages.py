"""From OpenAI's and ShareGPT's messages, in all their spellings, to a conversation."""

import re
from typing import Any

from finetune.data.forms.providers import (
    as_messages,
    blocks_or_text,
    from_bare_items,
    join_parts,
    listed_reasoning,
)
from finetune.data.forms.tools import link_results, normalise_calls, order_results, split_call_text
from finetune.data.forms.values import (
    MASKED_KEYS,
    NO_MEDIA,
    WEIGHT_KEYS,
    as_flag,
    as_text,
    is_blank,
    refuse_mask,
)
from finetune.data.read.records import MAX_MESSAGES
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

# --- An end-of-text marker that was typed after an answer, as older trainers demanded. We add the real one.

END_MARKER = re.compile(
    r"<\|(?:endoftext|end_of_text|im_end|eot_id|end|return)\|>|</s>|<eos>|<end_of_turn>|<｜end▁of▁sentence｜>"
)


def without_end_marker(text: str, prompts: list[str], notes: set[str]) -> str:
    """A marker that the row also has elsewhere is its subject, and stays."""
    kept = text.rstrip()
    for marker in reversed(END_MARKER.findall(text[-100:])):
        if not kept.endswith(marker):
            break
        kept = kept.removesuffix(marker).rstrip()
    removed = END_MARKER.findall(text[len(kept) :])
    closes_a_tag = "</s>" in removed and "<s>" in kept[1:]  # HTML's strikethrough
    if not removed or closes_a_tag or any(marker in said for marker in removed for said in (kept, *prompts)):
        return text
    notes.add("an end marker after the text is replaced by the model's own")
    return kept


def trim_reply(reply: Message, messages: list[Message], notes: set[str]) -> None:
    """In a conversation, a marker that ends a sentence ("It is </s>") is one of its words."""
    text = reply["content"]
    if not re.search(r"[\w:] <[^<]*$", text[-100:]):
        prompts = [message["content"] for message in messages if message["role"] != "assistant"]
        reply["content"] = without_end_marker(text, prompts, notes)


# --- One reply that is written as several messages: its reasoning, its text, and each of its calls.


def join_pieces(messages: list[Message], notes: set[str]) -> list[Message]:
    """Left apart, each piece would train a stop token, so the model would stop before its calls."""
    joined: list[Message] = []
    for message in messages:
        is_piece = message.pop("is_piece", False)
        previous = joined[-1] if joined else {"role": ""}
        if not _continues(previous, message, is_piece, notes):
            joined.append(message)
            continue
        if previous["weight"] != message["weight"] and not _only_thinks(previous):
            raise RowError("A reply and the calls that follow it differ in `weight`. Give them the same.")
        notes.add("calls or reasoning in messages of their own are joined to their reply")
        reply = previous | message
        for key in ("content", "reasoning_content"):
            if key in reply:
                reply[key] = "\n".join(piece[key] for piece in (previous, message) if piece.get(key))
        if "tool_calls" in previous:
            reply["tool_calls"] = previous["tool_calls"] + message["tool_calls"]
        joined[-1] = reply
    return joined


def _continues(previous: Message, message: Message, is_piece: bool, notes: set[str]) -> bool:
    """`is_piece` says that the message's calls stood in its content, and not in `tool_calls`."""
    if not previous["role"] == message["role"] == "assistant":
        return False
    if previous.get("name") != message.get("name", previous.get("name")):
        return False
    if _only_thinks(previous):
        return previous["weight"] >= message["weight"]
    if "tool_calls" not in message:
        return False
    if "tool_calls" in previous:
        return True
    if is_piece:
        return previous["weight"] >= message["weight"]
    if previous["weight"]:  # OpenAI's form could have held both in one message, so two may be meant
        notes.add(
            "a reply stands right before another that calls, so the model may learn to stop between them"
        )
    return False


def _only_thinks(reply: Message) -> bool:
    return "reasoning_content" in reply and not reply["content"].strip() and "tool_calls" not in reply


# --- From OpenAI's and ShareGPT's messages, in all their spellings, to the one form in types.py.

TEXT_KEYS = ("value", "text", "refusal")  # other names of `content`
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
REASONING_LISTS = ("reasoning_details", "thinking_blocks")  # OpenRouter's and LiteLLM's, often beside a copy


def read_messages(raw: list[Any], columns: dict[str, str], notes: set[str]) -> list[Message]:
    """Each item on its own. One may give several messages."""
    _check_length(raw)
    if raw and not isinstance(raw[0], dict):
        raw = from_bare_items(raw)
    is_renamed = not columns.keys().isdisjoint(MESSAGE_COLUMNS)
    messages = []
    for number, item in enumerate(raw, 1):
        if not is_renamed and _is_ours(item):  # as most are
            message = {"role": item["role"], "content": item["content"]}
            if item["role"] == "assistant":
                message["weight"] = 1
            messages.append(message)
            continue
        try:
            for written in _in_openai_form(with_dotted_names(item, columns), columns, notes):
                messages.append(_message(written, columns, notes))
        except RowError as error:
            error.detail = f"message {number}: {error.detail}".removesuffix(": ")
            raise
    return messages


def as_conversation(messages: list[Message], notes: set[str]) -> list[Message]:
    """Joins the pieces of a reply, ends at the last trained one, and links results to their calls."""
    _check_length(messages)
    uses_tools = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
    if uses_tools or any("reasoning_content" in message for message in messages):
        messages = join_pieces(messages, notes)
    trained = [index for index, message in enumerate(messages) if message.get("weight")]
    if not trained:
        if any(message["role"] == "assistant" for message in messages):
            raise RowError("Every reply has weight 0, so nothing is trained. Give one weight 1.")
        raise RowError("The conversation has no assistant reply to train on. Add one, or remove the row.")
    if trained[-1] < len(messages) - 1:
        notes.add("the turns after the last trained reply are left off")
        del messages[trained[-1] + 1 :]
    for index in trained:
        reply = messages[index]
        if ">" in reply["content"][-3:]:
            trim_reply(reply, messages, notes)
        if is_blank(reply["content"]) and "tool_calls" not in reply:
            raise RowError("A reply is empty. Fill it, or give it weight 0.", f"message {index + 1}")
    if uses_tools:
        link_results(messages)
        order_results(messages, notes)
    return messages


def _check_length(messages: list[Any]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise RowError(f"The conversation has more than {MAX_MESSAGES:,} messages. Split it.")


def _is_ours(item: Any) -> bool:
    """Whether it is one of our roles and a text, with nothing to interpret or to note."""
    if (
        not isinstance(item, dict)
        or len(item) != 2
        or item.get("role") not in ("system", "user", "assistant")
    ):
        return False
    content = item.get("content")
    return isinstance(content, str) and not is_blank(content) and not content.startswith("[{")


def _in_openai_form(item: Any, columns: dict[str, str], notes: set[str]) -> list[Any]:
    if not isinstance(item, dict):
        raise RowError("A message is not an object. Write it as {role, content}.", repr(item)[:60])
    may_spell_blocks = isinstance(item.get("content"), str) and item["content"].startswith("[{")
    if may_spell_blocks and item.get("role") in ("user", "assistant"):
        item = item | {"content": blocks_or_text(item["content"], notes)}
    if item.get("role") and item.get("content") and isinstance(item["content"], str):
        return [item]
    if item.get("from") and isinstance(item.get("value"), str):
        return [item]

    return as_messages(item, columns, notes)


class _MessageFields:
    """A message's values by their folded keys. What is never taken stays in `rest`."""

    def __init__(self, item: dict[str, Any], columns: dict[str, str], notes: set[str]) -> None:
        self.rest = {fold(key): value for key, value in item.items() if value is not None}
        if isinstance(self.rest.get("additional_kwargs"), dict):  # where LangChain keeps calls and reasoning
            for key, value in self.rest.pop("additional_kwargs").items():
                if is_blank(self.rest.get(fold(key))):
                    self.rest[fold(key)] = value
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


def _message(item: dict[str, Any], columns: dict[str, str], notes: set[str]) -> Message:
    fields = _MessageFields(item, columns, notes)
    role = _role(fields)
    content = fields.take("content", *TEXT_KEYS)
    if role in ("assistant", "call"):
        message = _reply(role, content, fields)
    else:
        message = _other_message(role, content, fields)
    if fields.rest:
        _take_the_rest(message, fields)
    return message


def _other_message(role: str, content: Any, fields: _MessageFields) -> Message:
    if content is None:
        cause = "A message has no `content`. Add it, or name its key in `data.columns.content`."
        raise RowError(cause, list_names(fields.rest))
    text, _, _ = _content(content, role, fields)
    if role == "user" and is_blank(text):
        fields.notes.add("a user message is empty")
    message: Message = {"role": role, "content": text}
    if role == "tool":
        call_id = fields.take("tool_call_id", "call_id", "tool_use_id")
        if not is_blank(call_id):
            message["tool_call_id"] = as_text(call_id, "call id")
    return message


def _reply(role: str, content: Any, fields: _MessageFields) -> Message:
    if role == "assistant":
        text, thoughts, calls = _content(content, role, fields)
    elif isinstance(content, str):  # ShareGPT's spelling of a reply that calls
        thoughts, text, written = split_call_text(content)
        calls = [written]
    else:
        thoughts, text, calls = "", "", [content]
    reply: Message = {"role": "assistant", "content": text, "weight": 1}
    if fields.rest or thoughts or calls:
        _add_reasoning(reply, thoughts, fields)
        _add_calls(reply, calls, fields)
    return reply


def _add_reasoning(reply: Message, thoughts: str, fields: _MessageFields) -> None:
    written = [fields.rest.pop(key, None) for key in REASONING_KEYS]
    texts = [as_text(value, "reasoning") for value in (*written, thoughts) if value and not is_blank(value)]
    if not texts and any(key in fields.rest for key in REASONING_LISTS):
        texts = listed_reasoning([fields.rest.pop(key, []) for key in REASONING_LISTS], fields.notes)
    if len({text.strip() for text in texts}) > 1:
        raise RowError("A reply has its reasoning in two places, which differ. Remove one.")
    if texts:
        reply["reasoning_content"] = texts[0]


def _add_calls(reply: Message, in_content: list[Any], fields: _MessageFields) -> None:
    in_field = fields.take("tool_calls", "function_call")
    if not in_field and not in_content:
        return

    calls = [call for item in in_content for call in normalise_calls(item, fields.notes, fields.columns)]
    listed = normalise_calls(in_field, fields.notes, fields.columns)
    if calls and listed and [call["function"] for call in calls] != [call["function"] for call in listed]:
        raise RowError("A reply has calls in both its content and `tool_calls`, which differ. Remove one.")
    if calls or listed:
        reply["tool_calls"] = listed or calls
        reply["is_piece"] = not listed  # replies.py takes this out again


def _take_the_rest(message: Message, fields: _MessageFields) -> None:
    """A name and a weight. What is left then is refused or noted."""
    name = fields.take("name")
    if not is_blank(name):
        message["name"] = as_text(name, "name")
    weights = [fields.rest.pop(key) for key in WEIGHT_KEYS if key in fields.rest]
    is_reply = message["role"] == "assistant"
    if is_reply:
        masked = [fields.rest.pop(key) for key in MASKED_KEYS if as_flag(fields.rest.get(key)) is not None]
        message["weight"] = 0 if any(map(as_flag, masked)) else _weight(weights)
        if not message["weight"]:
            fields.notes.add("has a reply that is marked as not to be trained")
    elif any(map(as_flag, weights)):
        fields.notes.add("a weight on a message that is not a reply has no effect")
    for key, value in fields.rest.items():
        if is_blank(value):
            continue
        if key in MEDIA:
            raise RowError(NO_MEDIA, f"`{key}`")
        if key in ("tool_calls", "function_call"):
            raise RowError("A message has calls that cannot be used. Put them in a reply's `tool_calls`.")
        is_text = key in TEXT_KEYS and isinstance(value, str) and "content" not in fields.columns
        if is_text and value.strip() not in message["content"]:
            raise RowError(f"A message has a second text in `{key}`, which would be lost. Join the two.")
        if is_reply:
            refuse_mask(key, value, "A reply", fields.columns)
        fields.notes.add(f"the message field `{key[:40]}` is not used")


def _role(fields: _MessageFields) -> str:
    role = fields.take("role", "from")
    if not isinstance(role, str):
        cause = "A message has no `role`. Add it, or name its key in `data.columns.role`."
        raise RowError(cause, list_names(fields.rest))
    columns = fields.columns
    for ours in ("user", "assistant"):
        if columns.get(ours) and fold(columns[ours]) == fold(role):
            fields.notes.add(mapping_note(ours, columns[ours]))
            return ours
    if fold(role) not in ROLES:
        raise RowError(
            "A message has an unknown role. Use system, user, assistant or tool, "
            "or name the speakers in `data.columns.user` and `data.columns.assistant`.",
            f"`{role[:40]}`.{did_you_mean(fold(role[:40]), ROLES)}",
        )
    return ROLES[fold(role)]


def _weight(values: list[Any]) -> int:
    flags = [as_flag(value) for value in values if not is_blank(value)]
    if None in flags:
        raise RowError("A reply's weight is neither 0 nor 1. Use one of those.", repr(values)[:60])
    return int(all(flags))


def _content(content: Any, role: str, fields: _MessageFields) -> tuple[str, str, list[Any]]:
    """The text, the reasoning, and the calls as they are written."""
    if isinstance(content, list | dict):
        return join_parts(content, role, fields.columns, fields.notes)
    return "" if content is None else as_text(content, "content"), "", []

"""Replies in a row, for formats that write them as one."""

from finetune.data.types import Message, RowError, is_trained

JOINED = "replies in a row joined into one, as the chat format demands"


def join_replies(messages: list[Message], separator: str, notes: set[str]) -> list[Message]:
    """The format would join them too, but forget the weights."""
    joined: list[Message] = []
    for message in messages:
        previous = joined[-1] if joined else {}
        if previous.get("role") == message["role"] == "assistant" and not previous.get("tool_calls"):
            if is_trained(previous) != is_trained(message):
                raise RowError(
                    "The chat format joins replies in a row, and these differ in `weight`. "
                    "Give them the same weight, or put a user message between them."
                )
            notes.add(JOINED)
            texts = {
                key: separator.join(m[key] for m in (previous, message) if m.get(key))
                for key in ("content", "reasoning_content")
                if key in previous or key in message
            }
            message = joined.pop() | message | texts
        joined.append(message)
    return joined

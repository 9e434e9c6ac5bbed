"""One reply that is written as several messages: its reasoning, its text, and each of its calls."""

from finetune.data.types import Message, RowError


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

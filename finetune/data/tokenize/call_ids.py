"""Mistral's formats, and the templates that copy them, accept only one kind of call id."""

import re

from finetune.data.types import Message, RowError

RENUMBERED = "call ids replaced by the nine letters and digits that the format demands"


def with_mistral_call_ids(messages: list[Message]) -> list[Message]:
    """The same list if its call ids are distinct and of nine letters or digits, else a renumbered copy."""
    ids = [call["id"] for message in messages for call in message.get("tool_calls") or []]
    if len(set(ids)) == len(ids) and all(re.fullmatch("[a-zA-Z0-9]{9}", old) for old in ids):
        return messages
    renumbered = []
    count = 0
    unanswered: dict[str, list[str]] = {}  # old id -> new ids; parallel calls may share an old one
    for message in messages:
        if message.get("tool_calls"):
            calls = []
            unanswered = {}
            for call in message["tool_calls"]:
                count += 1
                new_id = f"call{count:05}"
                calls.append(call | {"id": new_id})
                unanswered.setdefault(call["id"], []).append(new_id)
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            if not unanswered.get(message["tool_call_id"]):
                raise RowError(
                    "A tool result answers no open call. Correct its `tool_call_id`.", message["tool_call_id"]
                )
            message = message | {"tool_call_id": unanswered[message["tool_call_id"]].pop(0)}
        renumbered.append(message)
    return renumbered

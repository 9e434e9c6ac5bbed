"""What Mistral's early formats lose of calls and their results."""

import json
from contextlib import suppress
from typing import Any

from finetune.data.types import Message, RowError, is_trained

EARLIER_CALLS = "calls or results before a later user message are left out, as Mistral's v2 format does"


def has_unseen_calls(messages: list[Message]) -> bool:
    """v2 writes only those since the last user message, so they need a trained reply before the next one."""
    unseen = False
    for message in messages:
        if is_trained(message):
            unseen = False
        elif message["role"] == "tool" or message.get("tool_calls"):
            unseen = True
        elif message["role"] == "user" and unseen:
            return True
    return False


def refuse_repeated_keys(result: str) -> None:
    """v2 and v3 parse a result that is JSON and write it anew, which keeps one value for each key."""
    with suppress(ValueError, RecursionError):
        json.loads(result, object_pairs_hook=_check_keys)


def _check_keys(pairs: list[tuple[str, Any]]) -> None:
    seen = set()
    for key, _ in pairs:
        if key in seen:
            raise RowError(
                "A tool result repeats a JSON key, and Mistral's chat format keeps only its last value. "
                "Rename one of them.",
                key,
            )
        seen.add(key)

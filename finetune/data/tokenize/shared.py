"""What template tokenizers and Mistral's tokenizers have in common."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from finetune.data.types import Message, RowError, Sample
from finetune.errors import UserError

ALGORITHM_VERSION = 1  # raise it when the same inputs would give other tokens or masks

# Splitting repeats the history for each reply, so its cost grows with the square of the length.
MAX_SPLIT_REPLIES = 500
MAX_SPLIT_SIZE = 100_000_000  # characters of a template's text, or tokens of Mistral's

CONTROL_TEXT = "control-token text kept as ordinary text"
SPLIT = "split into several samples, so that each reply follows its serving prompt"
LAST_PART_ONLY = "earlier replies not trained, as `data.instruct.dynamic_chunk_fn_call` is false"
JOINED = "replies in a row joined into one, as the chat format demands"
RENUMBERED = "call ids replaced by the nine letters and digits that the format demands"


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([ALGORITHM_VERSION, *parts]).encode()).hexdigest()


def as_user_error(error: RowError) -> UserError:
    return UserError(f"{error.cause} ({error.detail})" if error.detail else error.cause)


def remembering(encode: Callable[[str], list[int] | np.ndarray]) -> Callable[[str], np.ndarray]:
    """System prompts and tool lists recur from row to row, and history recurs within a split row."""

    def to_array(text: str) -> np.ndarray:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError("The text holds half of a surrogate pair. Remove it.", str(error)) from None
        return np.asarray(encode(text), np.int32)

    cached = lru_cache(maxsize=256)(to_array)
    return lambda text: cached(text) if len(text) < 100_000 else to_array(text)


def strings_in(value: Any) -> Iterator[str]:
    """Every string in nested lists and dicts, keys included."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            pending += item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


def make_sample(tokens: np.ndarray, spans: list[tuple[int, int]]) -> Sample:
    """Trains each `start:end` span, and ends with the last of them."""
    tokens = tokens[: spans[-1][1]]
    trained = np.zeros(len(tokens), bool)
    for start, end in spans:
        trained[max(start, 1) : end] = True
    return Sample(tokens, trained)


def check_split_size(replies: int, size: int) -> None:
    if replies > MAX_SPLIT_REPLIES or size > MAX_SPLIT_SIZE:
        raise RowError(
            "The conversation is too long for a chat format that repeats the history for each reply "
            f"(the limits are {MAX_SPLIT_REPLIES} replies and {MAX_SPLIT_SIZE:,} characters or tokens "
            "over all its samples). Divide it into shorter conversations.",
            f"{replies} replies",
        )


def keep_parts(samples: list[Sample], last_only: bool, notes: set[str]) -> list[Sample]:
    if len(samples) > 1:
        notes.add(LAST_PART_ONLY if last_only else SPLIT)
    return samples[-1:] if last_only else samples


def join_replies(messages: list[Message], separator: str, notes: set[str]) -> list[Message]:
    """For formats that write replies in a row as one. They would join them too, but forget the weights."""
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
            calls, unanswered = [], {}
            for call in message["tool_calls"]:
                count += 1
                calls.append(call | {"id": f"call{count:05}"})
                unanswered.setdefault(call["id"], []).append(calls[-1]["id"])
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            if not unanswered.get(message["tool_call_id"]):
                raise RowError(
                    "A tool result answers no open call. Correct its `tool_call_id`.", message["tool_call_id"]
                )
            message = message | {"tool_call_id": unanswered[message["tool_call_id"]].pop(0)}
        renumbered.append(message)
    return renumbered

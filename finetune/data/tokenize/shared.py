"""Helpers shared by the Jinja-template tokenizer and Mistral's."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import Any, Protocol

import numpy as np

from finetune.data.types import Message, RowError, Sample, is_trained
from finetune.vision.markers import FIRST_IMAGE_ID, Vision
from finetune.vision.pictures import IMAGE_MARK, ImageError, Picture

ALGORITHM_VERSION = 1  # raise it when the same inputs would give other tokens or masks
# Splitting a conversation repeats the history for each reply, so its cost grows with the length squared.
MAX_SPLIT_REPLIES = 500
MAX_SPLIT_SIZE = 100_000_000  # characters of a template's text, or tokens of Mistral's

CONTROL_TEXT = "control-token text kept as ordinary text"
SPLIT = "split into several samples, so that each reply follows its serving prompt"
LAST_PART_ONLY = "earlier replies not trained, as `data.instruct.dynamic_chunk_fn_call` is false"
JOINED = "replies in a row joined into one, as the chat format demands"
RENUMBERED = "call ids replaced by the nine letters and digits that the format demands"


class Seeing(Protocol):
    """The part of a tokenizer that images need."""

    vision: Vision

    def token_id(self, text: str) -> int | None: ...


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([ALGORITHM_VERSION, *parts]).encode()).hexdigest()


def cached_encoder(encode: Callable[[str], list[int] | np.ndarray]) -> Callable[[str], np.ndarray]:
    """Caches `encode`: system prompts and tool lists recur across rows, and history within a split row."""

    def to_array(text: str) -> np.ndarray:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError("The text holds half of a surrogate pair. Remove it.", str(error)) from None
        return np.asarray(encode(text), np.int32)

    cached = lru_cache(maxsize=256)(to_array)
    return lambda text: cached(text) if len(text) < 100_000 else to_array(text)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A regex for any of the texts, preferring the longest. With no texts it matches nothing."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def strings_in(value: Any) -> list[str]:
    """Every string in nested lists and dicts, keys included."""
    strings = []
    items = [value]
    for item in items:  # the list grows during the loop
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict):
            items += [*item, *item.values()]
        elif isinstance(item, list):
            items += item
    return strings


def note_control_text(value: Any, control_text: re.Pattern[str], notes: set[str]) -> bool:
    """Whether any string in nested data contains a control token's text. If so, adds a note."""
    found = control_text.search("\0".join(strings_in(value)))
    if found:
        notes.add(CONTROL_TEXT)
    return bool(found)


def check_split_size(replies: int, size: int) -> None:
    if replies > MAX_SPLIT_REPLIES or size > MAX_SPLIT_SIZE:
        raise RowError(
            "The conversation is too long for a chat format that repeats the history for each reply "
            f"(the limits are {MAX_SPLIT_REPLIES} replies and {MAX_SPLIT_SIZE:,} characters or tokens "
            "over all its samples). Divide it into shorter conversations.",
            f"{replies} replies",
        )


def pictures_of(messages: list[Message]) -> list[Picture]:
    return [picture for message in messages for picture in message.get("images", ())]


def parts_of(message: Message) -> list[dict[str, str]]:
    """A message's content as the text and image parts that transformers gives a template."""
    texts = message["content"].split(IMAGE_MARK)
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
    return [part for part in parts[1:] if part.get("text") != ""]


@contextmanager
def image_refusals() -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise RowError(error.cause, error.detail) from None


def with_image_ids(tokens: np.ndarray, messages: list[Message], tokenizer: Seeing) -> np.ndarray:
    """Gives the placeholders in `tokens` the ids of the messages' images."""
    if pictures := pictures_of(messages):
        with image_refusals():
            return tokenizer.vision.with_image_ids(tokens, _placeholder_id(tokenizer), pictures)
    return tokens


def with_placeholders(ids: Sequence[int], tokenizer: Seeing) -> list[int]:
    """The reverse of `with_image_ids`."""
    return [int(i) if i < FIRST_IMAGE_ID else _placeholder_id(tokenizer) for i in ids]


def _placeholder_id(tokenizer: Seeing) -> int:
    placeholder = tokenizer.vision.sizing.placeholder
    index = tokenizer.token_id(placeholder)
    if index is None:
        raise RowError(f"The vocabulary has no {placeholder} for images. Use the model's own tokenizer.")
    return index


def samples_to_keep(samples: list[Sample], last_only: bool, notes: set[str]) -> list[Sample]:
    if len(samples) > 1:
        notes.add(LAST_PART_ONLY if last_only else SPLIT)
    return samples[-1:] if last_only else samples


def join_replies(messages: list[Message], separator: str, notes: set[str]) -> list[Message]:
    """Merges consecutive replies, for a format that would merge them itself and so lose their weights."""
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


def with_mistral_call_ids(messages: list[Message], notes: set[str]) -> list[Message]:
    """Renumbers the calls, unless their ids are distinct and of nine letters or digits."""
    ids = [call["id"] for message in messages for call in message.get("tool_calls") or []]
    if len(set(ids)) == len(ids) and all(re.fullmatch("[a-zA-Z0-9]{9}", old) for old in ids):
        return messages
    notes.add(RENUMBERED)
    renumbered = []
    new_ids = (f"call{number:05}" for number in count(1))
    unanswered: dict[str, list[str]] = {}  # old id -> new ids; parallel calls may share an old id
    for message in messages:
        if message.get("tool_calls"):
            calls = [call | {"id": next(new_ids)} for call in message["tool_calls"]]
            unanswered = {}
            for old, new in zip(message["tool_calls"], calls, strict=True):
                unanswered.setdefault(old["id"], []).append(new["id"])
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            old_id = message["tool_call_id"]
            if not unanswered.get(old_id):
                raise RowError("A tool result answers no open call. Correct its `tool_call_id`.", old_id)
            message = message | {"tool_call_id": unanswered[old_id].pop(0)}
        renumbered.append(message)
    return renumbered

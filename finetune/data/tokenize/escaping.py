"""Hides control-token text from a tokenizer.json, so that it is encoded as ordinary text."""

from typing import Any

from finetune.data.tokenize.vocabulary import BREAKER, Vocabulary
from finetune.data.types import RowError


def escape(value: Any, vocabulary: Vocabulary) -> Any:
    """A copy of nested data in which `vocabulary.encode` will find no control token."""
    if isinstance(value, dict):
        return {escape(key, vocabulary): escape(item, vocabulary) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item, vocabulary) for item in value]
    if not isinstance(value, str) or not vocabulary.control_text.search(value):
        return value
    escaped = vocabulary.control_text.sub(lambda found: _broken(found[0]), value)
    # Some tokenizers look for control tokens after normalising, or can build one from its letters.
    ids = set(vocabulary.encode(escaped).tolist())
    for text in vocabulary.controls:
        if text in value and vocabulary.added_ids.get(text) in ids:
            raise RowError("This tokenizer cannot write a control token as ordinary text. Remove it.", text)
    return escaped


def _broken(text: str) -> str:
    return text[0] + BREAKER + text[1:]

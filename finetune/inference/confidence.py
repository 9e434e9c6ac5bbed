"""How sure a model is: of an answer that it wrote, of each field in JSON, and of each of its labels."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
from tqdm import tqdm

from finetune.data.batches import batch_with_entries
from finetune.data.types import Sample, tree_size
from finetune.engine.base import Engine, in_groups
from finetune.engine.sampler import NOT_FINITE, Answer
from finetune.errors import SharedError
from finetune.ranks.group import get_rank, get_world_size
from finetune.tasks.graders import fields_of
from finetune.tasks.replies import split_thoughts

FIELD = "confidence."  # the prefix of a JSON field's confidence, in an answer's record
PASS_TOKENS = 1024  # `classify` fills a pass to about this many tokens
# In valid JSON: a key with its colon, or a value that holds no other.
JSON_PART = re.compile(
    r'"(?:[^"\\]|\\.)*+"(?P<colon>\s*:)?|-?\d[\d.eE+-]*|true|false|null|\{\s*\}|(?P<list>\[\s*\])'
)


def confidence_of(answer: Answer, text: str, decode: Callable[[Sequence[int]], str]) -> dict[str, Any]:
    """The answer's `confidence`, and `confidence.NAME` for each field of JSON. None if it was cut off.

    `text` is the decoded answer, which may end early, at a stop text. Reasoning counts as given.
    """
    if answer.finish != "stop":
        return {"confidence": None}

    def token_at(place: int) -> int:
        """The index of the first token that spells any of `text[place]`."""

        def chars_begun(count: int) -> int:
            start = decode(answer.tokens[:count])  # it may end in part of a character
            return min(len(start), len(commonprefix([start, text])) + 1)

        return bisect_right(range(1, len(answer.tokens) + 1), place, key=chars_begun)

    reasoning, said = split_thoughts(text)
    offset = text.rfind(said)
    start = token_at(offset) if reasoning.strip() else 0
    # A field's tokens run from the previous field's to the mark after its value: "12" might have been "123".
    ends = _value_ends(said)
    sums: dict[str, float] = {}
    for index, (place, name) in enumerate(ends, 1):
        end = token_at(offset + place) + 1 if index < len(ends) else len(answer.log_probs)
        sums[FIELD + name] = sums.get(FIELD + name, 0.0) + sum(answer.log_probs[start:end])
        start = end
    lowest = min(sums.values()) if sums else sum(answer.log_probs[start:])
    return {key: float(f"{math.exp(total):.6g}") for key, total in ({"confidence": lowest} | sums).items()}


def _value_ends(text: str) -> list[tuple[int, str]]:
    """Where each value of a JSON text ends, in order, with its field's name as in `eval`. Else empty."""

    def as_place(part: re.Match[str]) -> str:
        if part["colon"]:
            return part[0]
        return f"[{part.end()}]" if part["list"] else str(part.end())

    if fields_of(text) is None:
        return []
    fields = fields_of(JSON_PART.sub(as_place, text)) or {}
    return sorted((place, name) for name, values in fields.items() for place, _ in values.values())


def label_log_probs(engine: Engine, prompts: list[list[int]], labels: list[np.ndarray]) -> np.ndarray:
    """[prompts, labels]: each label's log-probability after each prompt. Call it on every rank."""

    def samples_of(prompt: list[int]) -> Iterator[Sample]:
        ids = np.array(prompt, np.int64)
        for label in labels:
            yield Sample(np.concatenate([ids, label]), np.arange(len(ids) + len(label)) >= len(ids))

    # In a prefix tree a prompt is computed once for all its labels, and so is a start that labels share.
    longest = list(samples_of(max(prompts, key=len)))
    if engine.shares_prefixes:
        per_pass = len(labels) * max(PASS_TOKENS // tree_size(longest), 1)
    else:
        per_pass = max(PASS_TOKENS // max(len(sample.tokens) for sample in longest), 1)
    passes = in_groups((sample for prompt in prompts for sample in samples_of(prompt)), per_pass)

    sums: list[float] = []
    total = len(prompts) * len(labels)
    with tqdm(total=total, unit="label", leave=False, disable=True if get_rank() else None) as bar:
        for group in in_groups(passes, 4 * get_world_size()):
            batches, entries = zip(
                *(batch_with_entries(samples, engine.shares_prefixes) for samples in group), strict=True
            )
            for own, log_probs in zip(entries, map(np.array, engine.score_tokens(batches)), strict=True):
                sums += [log_probs[indices].sum() for indices in own]
                bar.update(len(own))
    if np.isnan(sums).any():
        raise SharedError(NOT_FINITE)
    return np.reshape(sums, (len(prompts), len(labels)))

"""What the stages hand to each other: rows become conversations, and those become samples."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from finetune.errors import UserError

Message = dict[str, Any]
Tools = list[dict[str, Any]]


@dataclass
class Conversation:
    """OpenAI's form, with nothing left to interpret. The last message is a trained reply.

    Every message has `role` (system, user, assistant or tool) and `content` (a string, maybe empty).
    A reply has `weight` (0 or 1) and may have `reasoning_content` and `tool_calls`, each
    `{"id": str, "type": "function", "function": {"name": str, "arguments": dict}}`.
    A tool result has `tool_call_id`. Any message may have `name`.
    A tool is `{"type": "function", "function": {"name": ..., ...}}`.
    """

    messages: list[Message]
    tools: Tools = field(default_factory=list)


class Preference(NamedTuple):
    """Two conversations with a common start, in which no reply is trained."""

    chosen: Conversation
    rejected: Conversation


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


class Sample(NamedTuple):
    """One sequence. The model reads all but the last token, so it takes `len(tokens) - 1` of a pack."""

    tokens: np.ndarray  # integers
    trained: np.ndarray  # booleans: whether each token is a target; never the first


def make_sample(tokens: np.ndarray, spans: list[tuple[int, int]]) -> Sample:
    """Trains each `start:end` span, and ends with the last of them."""
    tokens = tokens[: spans[-1][1]]
    trained = np.zeros(len(tokens), bool)
    for start, end in spans:
        trained[max(start, 1) : end] = True
    return Sample(tokens, trained)


class RowError(Exception):
    """A row that cannot be trained on. Rows are grouped by `cause`, which ends with the mend."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail


def as_user_error(error: RowError) -> UserError:
    return UserError(f"{error.cause} ({error.detail})" if error.detail else error.cause)


# --- How much samples have in common. A sample's last token is only a target, and takes no place in a tree.


def shared_length(first: Sample, second: Sample) -> int:
    length = min(len(first.tokens), len(second.tokens)) - 1
    differences = np.flatnonzero(first.tokens[:length] != second.tokens[:length])
    return int(differences[0]) if differences.size else length


def place_in_tree(sample: Sample) -> bytes:
    """Sorted by this, samples are in depth-first order: relatives lie together."""
    return sample.tokens[:-1].astype(np.int32).tobytes()


def unshared_size(samples: Sequence[Sample]) -> int:
    return sum(len(sample.tokens) - 1 for sample in samples)


def tree_size(samples: Sequence[Sample]) -> int:
    neighbours = pairwise(sorted(samples, key=place_in_tree))
    return unshared_size(samples) - sum(shared_length(first, second) for first, second in neighbours)


# --- A pair in tokens: the samples of its chosen side, and those of its rejected side.


class Pair(NamedTuple):
    """A side is one sample, unless its chat format splits it. Only the answers are trained."""

    chosen: list[Sample]
    rejected: list[Sample]

    @property
    def samples(self) -> list[Sample]:
        return self.chosen + self.rejected

    @property
    def size(self) -> int:
        """What it takes of a pack: the start that its sides share counts once."""
        return tree_size(self.samples)

    @property
    def id(self) -> int:
        """A signed 64-bit hash of its tokens and masks."""
        digest = hashlib.sha256(b"".join(_hash_of(side) for side in self))
        return int.from_bytes(digest.digest()[:8], signed=True)

    @property
    def is_tied(self) -> bool:
        return _hash_of(self.chosen) == _hash_of(self.rejected)

    def cut_to_fit(self, size: int) -> "Pair":
        """Ends all samples at one place, so a short answer stays whole. A side may be left with nothing."""
        longest = max(len(sample.tokens) for sample in self.samples)
        lengths = range(1, longest + 1)
        length = bisect_right(lengths, size, key=lambda length: self._cut_at(length).size)
        sides = self._cut_at(length)
        return Pair(*([sample for sample in side if sample.trained.any()] for side in sides))

    def _cut_at(self, length: int) -> "Pair":
        return Pair(*([Sample(tokens[:length], mask[:length]) for tokens, mask in side] for side in self))


def _hash_of(side: list[Sample]) -> bytes:
    return hashlib.sha256(b"".join(tokens.tobytes() + mask.tobytes() for tokens, mask in side)).digest()

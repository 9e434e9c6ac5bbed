"""What the stages hand to each other: rows become conversations, and those become samples."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from finetune.errors import UserError

Message = dict[str, Any]
Tools = list[dict[str, Any]]
Code = Literal["", "needs_other_template", "unasked_reasoning"]


class Coded(str):
    """A message about a row, with a `code` for the program to test, so that the text can be reworded."""

    code: Code

    def __new__(cls, text: str, code: Code = "") -> Self:
        coded = super().__new__(cls, text)
        coded.code = code
        return coded


class RowError(Exception):
    """A row that cannot be trained on. Rows are grouped by `cause`, which ends with the fix."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail


def as_user_error(error: RowError) -> UserError:
    return UserError(f"{error.cause} ({error.detail})" if error.detail else error.cause)


@dataclass
class Conversation:
    """A conversation in OpenAI's format, fully normalised. The last message is a trained reply.

    Every message has `role` (system, user, assistant or tool) and `content` (a string, maybe empty).
    A reply has `weight` (0 or 1) and may have `reasoning_content` and `tool_calls`, each
    `{"id": str, "type": "function", "function": {"name": str, "arguments": dict}}`.
    A tool result has `tool_call_id`. Any message may have `name`.
    A user's message may have `images`, with one IMAGE_MARK in its content for each; see forms/images.py.
    A tool is `{"type": "function", "function": {"name": ..., ...}}`.
    """

    messages: list[Message]
    tools: Tools = field(default_factory=list)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


class Sample(NamedTuple):
    """One sequence. Its last token is only a target, so its size in a pack is `len(tokens) - 1`."""

    tokens: np.ndarray  # integers
    trained: np.ndarray  # booleans: whether each token is a target; never the first


class PromptRow(NamedTuple):
    """A row whose prompt the model answers itself, for a reward or a teacher to judge."""

    tokens: list[int]  # the prompt, as a server would send it
    messages: list[Message]
    is_text: bool  # whether the row gave its prompt as a text, and not as messages
    expected: str | None  # the row's own reply in the chat format, without its stop token
    columns: dict[str, Any]  # all the row's fields, as its file holds them
    tools: Tools


def make_sample(tokens: np.ndarray, spans: list[tuple[int, int]]) -> Sample:
    """A sample that trains each `start:end` span, cut off after the last span."""
    tokens = tokens[: spans[-1][1]]
    trained = np.zeros(len(tokens), bool)
    for start, end in spans:
        trained[max(start, 1) : end] = True
    return Sample(tokens, trained)


def hash_samples(samples: Sequence[Sample]) -> bytes:
    """A hash of the samples' tokens and masks. Checkpoints store parts of it, so it must not change."""
    digest = hashlib.sha256()
    for tokens, mask in samples:
        is_needlessly_wide = tokens.itemsize > 4 and tokens.max() < 2**31  # only images' ids need 64 bits
        digest.update((tokens.astype("<i4") if is_needlessly_wide else tokens).tobytes() + mask.tobytes())
    return digest.digest()


def shared_length(first: Sample, second: Sample) -> int:
    """The length of the common prefix of the two samples' inputs."""
    length = min(len(first.tokens), len(second.tokens)) - 1
    differences = np.flatnonzero(first.tokens[:length] != second.tokens[:length])
    return int(differences[0]) if differences.size else length


def tree_order(sample: Sample) -> bytes:
    """The sort key that puts samples with a common prefix together: depth first in their prefix tree."""
    return sample.tokens[:-1].astype(np.int64).tobytes()


def unshared_size(samples: Sequence[Sample]) -> int:
    return sum(len(sample.tokens) - 1 for sample in samples)


def tree_size(samples: Sequence[Sample]) -> int:
    """The tokens to compute if each common prefix is computed once."""
    neighbours = pairwise(sorted(samples, key=tree_order))
    return unshared_size(samples) - sum(shared_length(first, second) for first, second in neighbours)


@dataclass
class Group:
    """Samples that one loss needs together, so they stay in one pack and one micro-batch.

    Supervised training has one sample in a group. A preference pair has the chosen answer, then the rejected.
    """

    # For each answer, one sample of prompt and answer, or several if the chat template needs it split.
    answers: list[list[Sample]]

    @property
    def samples(self) -> list[Sample]:
        return [sample for answer in self.answers for sample in answer]

    @property
    def id(self) -> int:
        """A signed 64-bit hash of the tokens and masks: the key of stored reference log-probabilities."""
        digest = hashlib.sha256(b"".join(map(hash_samples, self.answers)))
        return int.from_bytes(digest.digest()[:8], signed=True)

    @property
    def has_identical_answers(self) -> bool:
        return len(self.answers) > 1 and len(set(map(hash_samples, self.answers))) == 1

    def truncated(self, size: int) -> "Group":
        """Cuts all samples at one length, so that their tree fits `size`. An answer may be left empty."""

        def cut(samples: list[Sample], length: int) -> list[Sample]:
            return [Sample(tokens[:length], mask[:length]) for tokens, mask in samples]

        lengths = range(1, max(len(sample.tokens) for sample in self.samples) + 1)
        length = bisect_right(lengths, size, key=lambda length: tree_size(cut(self.samples, length)))
        answers = (cut(answer, length) for answer in self.answers)
        return Group([[sample for sample in answer if sample.trained.any()] for answer in answers])

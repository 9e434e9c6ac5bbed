"""What the stages hand to each other: rows become conversations, and those become samples."""

from dataclasses import dataclass, field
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

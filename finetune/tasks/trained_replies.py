"""What a run's training replies are like. Its record and its exports store this, for use in inference."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from finetune.config import convert
from finetune.data.source import LAST_PROMPT, Source
from finetune.data.survey import MAX_LABELS, MOST, are_few, commonest_spellings, could_be_label
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, RowError, as_user_error
from finetune.errors import SettingError, UserError
from finetune.tasks.graders import are_json, are_short
from finetune.tasks.replies import LLAMA, call_format, split_thoughts, without_empty_thoughts

FIRST_REPLIES = 2000  # so many replies of each source decide the kind of answer


@dataclass
class TrainedReplies:
    max_tokens: int = 0  # a limit on an answer's length that suits these replies; 0 if there were none
    is_single_turn: bool = False
    is_json: bool = False
    has_reasoning: bool = False
    labels: dict[str, int] = field(default_factory=dict)  # counts, commonest first; empty for other answers
    # The usual spelling of any other label: in a field of JSON, or in one source of a mixture.
    spellings: list[str] = field(default_factory=list)


def read_trained_replies(stored: Any, place: object) -> TrainedReplies | None:
    """None if nothing was stored, as by earlier releases. Keys from later releases are ignored."""
    if not stored:
        return None
    try:
        known = {each.name: stored[each.name] for each in fields(TrainedReplies) if each.name in stored}
        return convert(known, TrainedReplies, "")
    except (SettingError, TypeError) as error:
        raise UserError(f"{place} has a damaged record of its replies. Copy it again") from error


def describe_replies(sources: Sequence[Source], tokenizer: Tokenizer) -> TrainedReplies:
    stop_ids = tokenizer.stop_ids
    first = [
        each.tokens for source in sources for each in islice(replies_of([source], stop_ids), FIRST_REPLIES)
    ]
    if not first:
        return TrainedReplies()
    thoughts, answers = zip(*(split_thoughts(tokenizer.decode(tokens)) for tokens in first), strict=True)
    found = TrainedReplies(is_single_turn=True, has_reasoning=any(map(str.strip, thoughts)))
    longest = max(map(len, first))
    for source in sources:
        is_chat = ~source.rows["is_text"]
        has_one_reply = source.rows["openings"][:, 0] == source.rows["openings"][:, LAST_PROMPT]
        found.is_single_turn &= bool(has_one_reply[is_chat].all())
        if not source.is_grouped:  # a lone reply's length is known without reading it
            lengths = source.targets[source.per_group(is_chat & has_one_reply)] - 1
            longest = max(longest, int(lengths.max(initial=0)))
    found.max_tokens = room_for_replies(longest)

    if all(call_format(answer) is LLAMA for answer in answers):  # no reply has a tool call's tags
        found.is_json = are_json(list(answers))
        if are_short(list(answers)) and not found.is_json:
            labels = count_short_replies(sources, tokenizer)
            found.labels = dict(labels.most_common()) if are_few(labels) else {}
    found.spellings = [label for label in _usual_spellings(sources) if label not in found.labels]
    return found


def room_for_replies(longest: int) -> int:
    """The most tokens to allow an answer, if the longest known reply has so many."""
    return 2 * longest + 32


def reply_tokens(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """A reply as training writes it after a prompt, with its stop token."""
    reply = {"role": "assistant", "content": text, "weight": 1}
    try:
        sample = tokenizer.encode_conversation(
            Conversation([{"role": "user", "content": "Hi"}, reply]), set()
        )[-1]
    except RowError as error:
        raise as_user_error(error) from None
    return sample.tokens[sample.trained]


def leading_space(tokenizer: Tokenizer) -> str:
    """The white space that the chat template itself writes before every reply, as SmolVLM's does."""
    with suppress(UserError):
        text = tokenizer.decode(reply_tokens(tokenizer, "Yes")[:-1].tolist())
        return text.removesuffix(text.lstrip()) if text.strip() == "Yes" else ""
    return ""


def count_short_replies(sources: Sequence[Source], tokenizer: Tokenizer) -> Counter[str]:
    """Counts the replies that could be labels, without their reasoning. Empty if they are far too varied."""
    lead = leading_space(tokenizer)

    @lru_cache(maxsize=4 * MAX_LABELS)
    def label_of(tokens: tuple[int, ...]) -> str:
        text = tokenizer.decode(tokens).removeprefix(lead)
        reasoning, answer = split_thoughts(text)
        if not could_be_label(answer):
            return ""
        # Spaces that the data has around a label stay, as they decide its tokens.
        return answer if reasoning.strip() else without_empty_thoughts(text)

    counts: Counter[str] = Counter()
    for reply in replies_of(sources, tokenizer.stop_ids):
        if label := label_of(tuple(reply.tokens)):
            counts[label] += 1
        if len(counts) > 100 * MAX_LABELS:
            return Counter()
    return counts


def _usual_spellings(sources: Sequence[Source]) -> list[str]:
    labels: Counter[str] = Counter()
    for source in sources:
        for values in source.cached.survey.answers.values():
            short = Counter({text: count for text, count in values.items() if could_be_label(text.strip())})
            if short.total() >= MOST * values.total() and are_few(values):
                labels += short
    return list(commonest_spellings(labels).values())


class Reply(NamedTuple):
    """A trained reply, without its stop token."""

    source: Source
    sample: int
    prompt: np.ndarray
    tokens: list[int]


def replies_of(
    sources: Sequence[Source], stop_ids: Sequence[int], every_prompt: bool = False
) -> Iterator[Reply]:
    """With `every_prompt`, a prompt that the data does not answer gives an empty reply."""
    for source in sources:
        for index in np.flatnonzero(source.per_group(source.rows["has_reply"] | every_prompt)).tolist():
            for tokens, trained in source.group(index).answers[0]:  # for a pair, the chosen answer
                edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
                for start, end in edges.reshape(-1, 2):
                    if tokens[end - 1] in stop_ids:  # skips a reply that `data.too_long` truncated
                        yield Reply(source, index, tokens[:start], tokens[start : end - 1].tolist())

"""Held-out replies, and whether an answer matches one: word for word, or as tool calls."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from finetune.data.forms.tools import normalise_calls
from finetune.data.source import Source
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import RowError
from finetune.errors import UserError

TAGGED, MISTRAL = "<tool_call>", "[TOOL_CALLS]"


class Question(NamedTuple):
    source: str
    line: int
    prompt: list[int]
    reply: list[int]  # without its stop token


def questions_of(sources: Sequence[Source], stop_ids: Sequence[int]) -> Iterator[Question]:
    """Each trained reply, after exactly the tokens that training would put before it."""
    for source in sources:
        is_text = np.repeat(source.rows["is_text"], np.diff(source.row_starts))
        for index in np.flatnonzero(~is_text).tolist():
            tokens, trained = source.sample(index)
            for start, end in np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2):
                if tokens[end - 1] in stop_ids:  # else `data.too_long` cut it short
                    reply = tokens[start : end - 1].tolist()
                    yield Question(*source.place(index), tokens[:start].tolist(), reply)


def last_user_turn(prompt: list[int], tokenizer: Tokenizer) -> str:
    """For display. A probe shows what the chat format writes on either side of a user's words."""
    text = tokenizer.decode(prompt)
    with suppress(UserError):
        probe = tokenizer.decode(tokenizer.encode_prompt([{"role": "user", "content": "PROBE"}]))
        before, _, after = probe.partition("PROBE")
        if header := re.search(r"[<\[][^<\[]*$", before):
            return text.removesuffix(after).rpartition(header[0])[2]
    return text


def without_thoughts(text: str) -> str:
    return re.split(r"</think>|\[/THINK\]", text)[-1].strip()


def call_marker(text: str) -> str:
    """Empty for Llama's calls, which are bare JSON."""
    return next((marker for marker in (TAGGED, MISTRAL) if marker in text), "")


def parse_calls(text: str) -> list[dict[str, Any]]:
    """Each call's `name` and `arguments`. There are none if any of them is malformed."""
    text = without_thoughts(text)
    marker = call_marker(text)
    items: list[Any] = []
    if marker == TAGGED:
        blocks = [block.partition("</tool_call>") for block in text.split(TAGGED)[1:]]
        items = [body for body, _, _ in blocks] if all(closed for _, closed, _ in blocks) else []
    elif marker == MISTRAL:
        for block in text.split(MISTRAL)[1:]:  # a JSON list up to v7; then name[CALL_ID]id[ARGS]{...}
            name, found, arguments = block.partition("[ARGS]")
            name = name.partition("[CALL_ID]")[0].strip()
            items.append({"name": name, "arguments": arguments} if found else block)
    elif re.search(r'"(arguments|parameters)"\s*:', text):
        items = [text.removeprefix("<|python_tag|>")]
    try:
        return [call["function"] for item in items for call in normalise_calls(item, set())]
    except RowError:
        return []


def is_right(answer: str, reply: str) -> bool:
    """Calls may differ in order, spacing and ids, but must be in the format that a server looks for."""
    answer, reply = without_thoughts(answer), without_thoughts(reply)
    if not (wanted := parse_calls(reply)):
        return answer == reply
    return call_marker(answer) == call_marker(reply) and _spelt(parse_calls(answer)) == _spelt(wanted)


def _spelt(calls: list[dict[str, Any]]) -> list[str]:
    """As text, where 1.0 is 1 but true is not."""
    plain = json.loads(json.dumps(calls), parse_float=lambda n: int(f) if (f := float(n)).is_integer() else f)
    return sorted(json.dumps(call, sort_keys=True) for call in plain)

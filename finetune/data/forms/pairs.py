"""Alpaca, prompt/completion and question/answer: rows with a field for each side."""

import re
from typing import Any

from finetune.data.forms.fields import NOT_JSON, Fields
from finetune.data.forms.values import as_text
from finetune.data.read.json_values import parse_json
from finetune.data.types import RowError


def paired_messages(fields: Fields) -> list[Any]:
    """Either side may be a list of messages."""
    prompt = fields.take("prompt")
    completion = fields.take("completion")
    if completion is None:
        raise RowError("The answer is empty. Fill or remove the row.")
    if _spells_messages(prompt):  # a table's cell
        prompt = parse_json(prompt, NOT_JSON)
        if _spells_messages(completion):
            completion = parse_json(completion, NOT_JSON)
    messages = _history(fields.take("history"))
    if _is_message_list(prompt):
        # Replies inside a prompt are context.
        messages += [{**message, "weight": 0} for message in prompt]
    else:
        parts = [as_text(part, "prompt") for part in (prompt, fields.take("input")) if part is not None]
        if not parts:
            raise RowError("The prompt is empty. Fill or remove the row.")
        messages.append({"role": "user", "content": "\n\n".join(parts)})
    if not _is_message_list(completion):
        reply = {"content": as_text(completion, "answer"), "reasoning_content": fields.take("reasoning")}
        return [*messages, {"role": "assistant", **reply}]
    repeats_prompt = any(message.get("content") == messages[-1].get("content") for message in completion[:-1])
    return completion if repeats_prompt else messages + completion


def _spells_messages(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"(?s)\[\s*\{\s*.(role|content).:.*\}\s*\]", value))


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _history(pairs: Any) -> list[Any]:
    cause = (
        'The history is not a list of [prompt, answer] pairs. Mend it, or set `data.columns: {history: ""}`.'
    )
    if isinstance(pairs, str):
        pairs = parse_json(pairs, cause)
    elif not pairs:
        return []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RowError(cause)
    messages = []
    for prompt, answer in pairs:
        messages.append({"role": "user", "content": prompt})
        messages.append({"role": "assistant", "content": answer})
    return messages

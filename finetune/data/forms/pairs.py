"""Alpaca, prompt/completion and question/answer: rows with a field for each side."""

import re
from typing import Any

from finetune.data.forms.fields import NOT_JSON, Fields
from finetune.data.forms.messages import read_messages
from finetune.data.forms.parts import KINDS
from finetune.data.forms.shapes import filled, is_call, is_message
from finetune.data.forms.values import as_text, may_be_marked_up
from finetune.data.read.json_values import parse_json
from finetune.data.types import Message, RowError
from finetune.field_names import MESSAGE_COLUMNS, ROLES, Columns, fold, meaning_of

_SPELT_ROLE = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](\w+)["']""")
_SPELT_CONTENT = re.compile(r"""["'](?:content|value|text|parts|tool_calls)["']\s*:""")


def paired_messages(fields: Fields) -> list[Message]:
    """Either side may be a list of messages, and the answer may be the whole conversation."""
    answer = fields.take("completion")
    if answer is None and _is_empty_json_list(fields):
        answer = "[]"
    if answer is None:
        raise RowError("The answer is empty. Fill or remove the row.")
    history = _history(fields)
    prompt = _prompt(fields)
    if isinstance(prompt, str) and _is_transcript(prompt, answer):
        return history + _from_transcript(prompt, answer, fields)
    if isinstance(prompt, list):
        # Replies inside a prompt are context.
        asked = _read([{**message, "weight": 0} for message in prompt], fields)
    else:
        asked = _read([{"role": "user", "content": prompt}] if prompt else [], fields)
    answered = _read(_as_messages(answer, fields.columns) or [_reply(answer, asked, fields)], fields)
    if not asked and not any(message["role"] == "user" for message in answered):
        if fields.is_pair:
            raise RowError("The prompt is empty. Fill or remove the row.")
        raise fields.unknown_form()
    if len(answered) <= 1:
        if fields.has("messages") and not fields.is_pair and asked and asked[-1]["role"] == "assistant":
            raise RowError("The messages end with a reply, and the row has another answer. Remove one.")
        return history + asked + answered
    from finetune.data.forms.overlap import join_sides

    messages = join_sides(history + asked, answered)
    is_unrelated = answered[0]["role"] != "assistant" and len(messages) == len(history + asked + answered)
    if isinstance(answer, str) and isinstance(prompt, str) and prompt and is_unrelated:
        raise RowError(
            "The answer spells a conversation that does not hold the prompt. "
            "Write the row as `messages`, in which a string is always text."
        )
    return messages


def _is_empty_json_list(fields: Fields) -> bool:
    """As for a text without entities. Under SQuAD's and xLAM's `answers`, it means that none is known."""
    name = fields.names["completion"][0]
    return "completion" in fields.mapped and fields.row[name] == [] and fold(name) != "answers"


def _read(written: list[Any], fields: Fields) -> list[Message]:
    return read_messages(written, fields.columns, fields.notes)


def _prompt(fields: Fields) -> str | list[Any]:
    """A text, which may be empty, or a list of messages."""
    if "messages" in fields.mapped or not (fields.has("prompt") or fields.has("input")):
        written = fields.take("messages")
        listed = _as_messages(written, fields.columns, is_prompt=True)
        if written is not None and listed is None:
            raise RowError("The messages are not a list. Write a list of {role, content} objects.")
        return listed or ""
    texts: list[str] = []
    for meaning in ("prompt", "input"):
        value = fields.take(meaning)
        listed = _as_messages(value, fields.columns, is_prompt=True)
        if listed is not None and not texts:
            return listed
        if listed is not None and meaning not in fields.mapped:
            raise RowError(
                "The row has both a prompt and, as its input, a list of messages. "
                "Put the prompt among them, or name it in `data.columns.system`."
            )
        if value is not None:
            texts.append(as_text(value, "prompt"))
    return "\n\n".join(texts)


def _as_messages(value: Any, columns: Columns, is_prompt: bool = False) -> list[Any] | None:
    """None for text, and for objects that are not messages."""
    if _spells_messages(value):  # a table's cell
        value = parse_json(value, NOT_JSON)
    if isinstance(value, dict):
        return [value] if is_message(value) else None
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return None
    if all(is_call(item) or "answer_start" in filled(item) for item in value):
        return None
    has_earlier_turns = is_prompt and any(meaning_of(key, {}) in ("prompt", "input") for key in value[0])
    return value if has_earlier_turns or any(_has_speaker(item, columns) for item in value) else None


def _has_speaker(item: dict[str, Any], columns: Columns) -> bool:
    """Whether it is meant as a message, a part of one or a turn, even if it is a faulty one."""
    fields = filled(item)
    renamed = {fold(columns[ours]).partition(".")[0] for ours in MESSAGE_COLUMNS if columns.get(ours)}
    if is_message(item) or "parts" in fields or {"role", "content"} <= fields.keys():
        return True
    if str(fields.get("type")) in KINDS or "call_id" in fields or renamed & fields.keys():
        return True
    return {"user", "assistant"} <= {ROLES.get(key) for key in fields}


def _spells_messages(value: Any) -> bool:
    if not isinstance(value, str) or not re.match(r"""\s*(\[\s*)?\{\s*["']""", value):
        return False
    if not value.rstrip().endswith(("]", "}")) or not _SPELT_CONTENT.search(value):
        return False
    role = _SPELT_ROLE.search(value)
    # Only the outermost objects count: text may well hold a request to a service.
    return role is not None and fold(role[1]) in ROLES and _depth_at(value, role.start()) == 1


def _depth_at(text: str, position: int) -> int:
    unquoted = re.sub(r'"(?:[^"\\]|\\.)*+"', "", text[:position])
    return unquoted.count("{") - unquoted.count("}")


def _reply(answer: Any, asked: list[Message], fields: Fields) -> dict[str, Any]:
    reply = None
    if isinstance(answer, dict | list) or (isinstance(answer, str) and answer.lstrip()[0] in "[{"):
        from finetune.data.forms.answers import structured_reply

        reply = structured_reply(answer, fields.has("tools"), fields.notes)
    if reply is None:
        text = as_text(answer, "answer")
        if text.rstrip().endswith(">"):
            from finetune.data.forms.end_markers import without_end_marker

            text = without_end_marker(text, [message["content"] for message in asked], fields.notes)
        reply = {"content": text}
    reasoning = fields.take("reasoning")
    if isinstance(reasoning, dict) and reasoning.keys() <= {"effort", "summary", "type", "budget_tokens"}:
        fields.unused.update(fields.names["reasoning"])  # a request's settings
    elif reasoning is not None:
        reply = reply | {"reasoning_content": reasoning}
    return {"role": "assistant"} | reply


def _is_transcript(prompt: str, answer: Any) -> bool:
    if not isinstance(answer, str) or not may_be_marked_up(prompt or answer):
        return False
    from finetune.data.forms.transcripts import is_dialogue, is_formatted

    if is_formatted(prompt + answer):
        return True
    if not prompt or answer.startswith(prompt):
        return is_dialogue(answer)
    return is_dialogue(prompt) and prompt.rstrip().endswith("\n\nAssistant:")


def _from_transcript(prompt: str, answer: str, fields: Fields) -> list[Message]:
    from finetune.data.forms.transcripts import split_transcript

    written = split_transcript(prompt + answer.removeprefix(prompt), fields.notes)
    if prompt:  # its replies are context
        for message in written[:-1]:
            message["weight"] = 0
    return _read(written, fields)


def _history(fields: Fields) -> list[Message]:
    turns = fields.take("history")
    if not turns:
        return []
    error = RowError(
        "The history is not a list of [prompt, answer] pairs, or of messages. "
        'Fix it, or leave it out with `data.columns: {history: ""}`.'
    )
    if isinstance(turns, str):
        try:
            turns = parse_json(turns)
        except RowError:
            raise error from None
    if not isinstance(turns, list):
        raise error
    if not all(isinstance(turn, dict) or (isinstance(turn, list) and len(turn) == 2) for turn in turns):
        raise error
    return _read(turns, fields)

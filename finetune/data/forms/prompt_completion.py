"""Rows with one field for the prompt and one for the answer, such as Alpaca's."""

import re
from typing import Any

from finetune.data.forms.messages import END_MARKER, read_messages, without_end_marker
from finetune.data.forms.providers import KINDS
from finetune.data.forms.values import (
    NOT_JSON,
    Fields,
    as_text,
    filled,
    is_call,
    is_message,
    may_be_marked_up,
)
from finetune.data.read.json_rows import parse_json, parse_values
from finetune.data.types import Message, RowError
from finetune.field_names import MESSAGE_COLUMNS, ROLES, Columns, fold, meaning_of

# --- A conversation that is already one text: in a model's chat format, or as `Human:` and `Assistant:`.

_BEGIN = (
    r"\s*(?:(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<\|endoftext\|>|<｜begin▁of▁sentence｜>)\s*)*"
)
_HEADERS = (
    re.compile(r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>)"),
    re.compile(r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n"),
    re.compile(r"<start_of_turn>(\w+)\n"),
    re.compile(r"<\|(system|user|assistant)\|>\n?"),
)
_OPENERS = (
    r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|(?:system|user|assistant)\|>|<\|start\|>"
    r"|<\|turn>|<\|START_OF_TURN_TOKEN\|>|<｜(?:User|Assistant)｜>|\[/?INST\]|\[SYSTEM_PROMPT\]|\[gMASK\]"
)
_HUMAN_HEADER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
# What a template wrote itself, which ours would then write again or in another way.
_TEMPLATES_OWN = re.compile(rf"{_OPENERS}|<\|\w+\|>|^Cutting Knowledge Date:")
FORMATTED = (
    "The text is already in a model's chat format, and cannot be taken apart safely. "
    "Give the conversation as `messages`; the chat template is applied for you."
)


def is_formatted(text: str) -> bool:
    """Text that only mentions a marker stays text."""
    starts = re.match(rf"{_BEGIN}(?:{_OPENERS})", text) or re.match(r"<｜begin▁of▁sentence｜>", text)
    return bool(starts) and len(re.findall(_OPENERS, text)) > 1


def is_dialogue(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def split_transcript(text: str, notes: set[str]) -> list[dict[str, Any]]:
    if is_dialogue(text):
        notes.add("`Human:` and `Assistant:` text is read as a conversation")
        _, *pieces = _HUMAN_HEADER.split(text)
        return _messages(pieces)
    for header in _HEADERS:
        before, *pieces = header.split(text)
        if pieces and re.fullmatch(_BEGIN, before):
            break
    else:
        raise RowError(FORMATTED, repr(text[:60]))
    messages = _messages(pieces)
    for index, message in enumerate(messages):
        message["content"] = _before_end_markers(message["content"])
        starts_another = index > 0 and message["role"] == "system"
        if starts_another or _TEMPLATES_OWN.search(message["content"]):
            raise RowError(FORMATTED, repr(message["content"][:60]))
    notes.add("text that is already in a chat format is read as a conversation")
    return messages


def _messages(pieces: list[str]) -> list[dict[str, Any]]:
    return [{"role": role, "content": body} for role, body in zip(pieces[::2], pieces[1::2], strict=True)]


def _before_end_markers(body: str) -> str:
    content, *after = END_MARKER.split(body)
    if "".join(after).strip():
        raise RowError(FORMATTED, repr(body[:60]))
    return content


# --- A prompt and an answer that are both lists of messages. The answer may repeat some or all of the prompt.


def join_sides(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Each message of either side is in the result, and a repeated one only once."""
    system, prompt = _split_system(prompt)
    own_system, answer = _split_system(answer)
    if system and own_system and _said(system) != _said(own_system):
        raise RowError("The prompt and the answer have different system messages. Remove one.")
    system = own_system or system
    if not prompt or not answer or answer[0]["role"] != "user":
        return system + prompt + answer
    asked = _said(prompt)
    answered = _said(answer[:-1])
    for start in range(len(answered) - len(asked) + 1):
        if answered[start : start + len(asked)] == asked:
            end = start + len(asked)
            return system + answer[:start] + _merged(prompt, answer[start:end]) + answer[end:]
    for count in range(min(len(asked), len(answered)), 0, -1):
        if asked[-count:] == answered[:count]:
            return system + prompt[:-count] + _merged(prompt[-count:], answer[:count]) + answer[count:]
    return system + prompt + answer


def _split_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    count = 0
    while count < len(messages) and messages[count]["role"] == "system":
        count += 1
    return messages[:count], messages[count:]


def _said(messages: list[Message]) -> list[Any]:
    return [
        (
            message["role"],
            message["content"].strip(),
            [call["function"] for call in message.get("tool_calls", ())],
        )
        for message in messages
    ]


def _merged(prompt: list[Message], repeated: list[Message]) -> list[Message]:
    """The answer's copy, with what only the prompt's has. A reply that either leaves out is not trained."""
    merged = []
    for first, second in zip(prompt, repeated, strict=True):
        weight = {"weight": min(first["weight"], second["weight"])} if "weight" in first else {}
        merged.append(first | second | weight)
    return merged


# --- An answer that is more than text: calls, as in xLAM, or spans of the context, as in SQuAD.


def structured_reply(answer: Any, has_tools: bool, notes: set[str]) -> dict[str, Any] | None:
    """None for any other answer. Text that spells a call is one only where the row offers tools."""
    items = _items(answer)
    if items and all(map(is_call, items)) and (has_tools or not isinstance(answer, str)):
        return {"tool_calls": items}
    if items and all({"text", "answer_start"} <= filled(item).keys() for item in items):
        return {"content": _first_span(items, notes)}
    if len(items) == 1 and _is_a_response(items[0]):
        raise RowError(
            "The answer is a service's whole response. Give only the reply in it, "
            "or to train on this very JSON, write the row as `messages`."
        )
    if filled(answer).get("tool_calls") or filled(answer).get("function_call"):
        return answer  # a reply that lacks only its role
    return None


def _is_a_response(item: Any) -> bool:
    """OpenAI's `choices`, or Gemini's `candidates`. A quiz's choices have none of their keys."""
    listed = filled(item).get("choices") or filled(item).get("candidates")
    first = filled(listed[0]) if isinstance(listed, list) and listed else {}
    return "finish_reason" in first or any(is_message(first.get(key)) for key in ("message", "content"))


def _items(answer: Any) -> list[Any]:
    if isinstance(answer, str):  # a table's cell
        try:
            values = parse_values(answer, "")
        except RowError:
            if answer.startswith("{'text': ") and "'answer_start': " in answer:
                raise RowError(
                    "The answer is Python's text of an object. Write it with json.dumps."
                ) from None
            return []
        answer = values[0] if len(values) == 1 else values
    return answer if isinstance(answer, list) else [answer]


def _first_span(spans: list[Any], notes: set[str]) -> str:
    texts = []
    for span in spans:
        text = filled(span)["text"]
        texts += text if isinstance(text, list) else [text]
    if not texts:
        raise RowError("The question has no answer. Write the reply that it should get, or remove the row.")
    if any(text != texts[0] for text in texts):
        notes.add("of several accepted answers, the first is trained")
    return as_text(texts[0], "answer")


# --- Alpaca, prompt/completion and question/answer: rows with a field for each side.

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
        reply = structured_reply(answer, fields.has("tools"), fields.notes)
    if reply is None:
        text = as_text(answer, "answer")
        if text.rstrip().endswith(">"):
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

    if is_formatted(prompt + answer):
        return True
    if not prompt or answer.startswith(prompt):
        return is_dialogue(answer)
    return is_dialogue(prompt) and prompt.rstrip().endswith("\n\nAssistant:")


def _from_transcript(prompt: str, answer: str, fields: Fields) -> list[Message]:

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

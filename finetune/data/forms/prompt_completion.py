"""Rows with one field for the prompt and one for the answer, such as Alpaca's."""

import re
from typing import Any

from finetune.data.forms.messages import PART_KINDS, read_messages
from finetune.data.forms.transcripts import is_dialogue, is_formatted, split_transcript, without_end_marker
from finetune.data.forms.values import NOT_JSON, Fields, as_list, as_text, filled, is_call, is_message
from finetune.data.read.json_rows import parse_json, parse_values
from finetune.data.read.records import AmbiguousRow
from finetune.data.types import Message, RowError
from finetune.field_names import MESSAGE_COLUMNS, ROLES, Columns, fold, list_names, meaning_of
from finetune.vision.pictures import IMAGE_MARK

NOT_A_LIST = "The messages are not a list. Write a list of {role, content} objects."
BAD_HISTORY = (
    "The history is not a list of [prompt, answer] pairs, or of messages. "
    'Fix it, or leave it out with `data.columns: {history: ""}`.'
)
# These match a message's keys in JSON text, or in the repr of a Python dict.
ROLE_MEMBER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](\w+)["']""")
CONTENT_MEMBER = re.compile(r"""["'](?:content|value|text|parts|tool_calls)["']\s*:""")


def read_prompt_and_answer(row: Fields) -> list[Message]:
    """The row's messages. Prompt and answer may each be messages, and the answer may repeat the prompt."""
    answer = _answer(row)
    history = _history(row)
    prompt = _prompt(row)
    if isinstance(prompt, str) and isinstance(answer, str) and _is_transcript(prompt, answer):
        written = split_transcript(prompt + answer.removeprefix(prompt), row.notes)
        return history + read_messages(_as_context(written[:-1]) + written[-1:] if prompt else written, row)

    if isinstance(prompt, list):
        asked = read_messages(_as_context(prompt), row)
    else:
        asked = read_messages([{"role": "user", "content": prompt}] if prompt else [], row)
    answered = read_messages(_as_messages(answer, row.columns) or _reply(answer, asked, row), row)
    if not asked and not any(message["role"] == "user" for message in answered):
        if row.is_prompt_completion:
            raise RowError("The prompt is empty. Fill or remove the row.")
        cause = "The row has no prompt, and its answer is no whole conversation. Name one in `data.columns`."
        raise AmbiguousRow(cause, list_names(row.row))
    if len(answered) <= 1:
        if answered and asked[-1:] and asked[-1]["role"] == "assistant" and not row.is_prompt_completion:
            raise RowError("The messages end with a reply, and the row has another answer. Remove one.")
        return history + asked + answered

    messages = _join_sides(history + asked, answered)
    is_unrelated = answered[0]["role"] != "assistant" and len(messages) == len(history + asked + answered)
    if isinstance(answer, str) and isinstance(prompt, str) and prompt and is_unrelated:
        raise RowError(
            "The answer spells a conversation that does not hold the prompt. "
            "Write the row as `messages`, in which a string is always text."
        )
    return messages


def _answer(row: Fields) -> Any:
    """The row's answer. A missing one is an error, or "" if only the prompt is needed."""
    answer = row.take("completion")
    if answer is not None:
        return answer
    if not row.needs_answer:
        return ""
    # `[]` can be a real answer (no entities found), but in SQuAD and xLAM `answers: []` means a missing one.
    name = row.names["completion"][0]
    if "completion" in row.mapped and row.row[name] == [] and fold(name) != "answers":
        return "[]"
    raise RowError("The answer is empty. Fill or remove the row.")


def _history(row: Fields) -> list[Message]:
    turns = row.take("history") or []
    if isinstance(turns, str):
        turns = parse_json(turns, BAD_HISTORY)
    if not isinstance(turns, list):
        raise RowError(BAD_HISTORY)
    if not all(isinstance(turn, dict) or (isinstance(turn, list) and len(turn) == 2) for turn in turns):
        raise RowError(BAD_HISTORY)
    return read_messages(turns, row)


def _prompt(row: Fields) -> str | list[Any]:
    """The row's prompt: a text, which may be empty, or a list of messages."""
    if "messages" in row.mapped or not (row.has("prompt") or row.has("input")):
        written = row.take("messages")
        listed = _as_messages(written, row.columns, is_prompt=True)
        if written is not None and listed is None:
            raise RowError(NOT_A_LIST)
        return listed or ""
    texts: list[str] = []
    for meaning in ("prompt", "input"):
        value = row.take(meaning)
        listed = _as_messages(value, row.columns, is_prompt=True)
        if listed is not None and not texts:
            return listed
        if listed is not None and meaning not in row.mapped:
            raise RowError(
                "The row has both a prompt and, as its input, a list of messages. "
                "Put the prompt among them, or name it in `data.columns.system`."
            )
        if value is not None:
            texts.append(as_text(value, "prompt"))
    return "\n\n".join(texts)


def _as_context(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]


def _is_transcript(prompt: str, answer: str) -> bool:
    if is_formatted(prompt + answer):
        return True
    if answer.startswith(prompt):
        return is_dialogue(answer)
    return is_dialogue(prompt) and prompt.rstrip().endswith("\n\nAssistant:")


# --- Deciding whether a prompt or an answer is a list of messages.


def _as_messages(value: Any, columns: Columns, is_prompt: bool = False) -> list[Any] | None:
    """`value` as a list of messages, or None if it is plain text or other objects."""
    if isinstance(value, str) and _spells_messages(value):  # a table stores messages as JSON text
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
    """Whether `item` is meant as a message, a content part or a user-assistant turn, even a faulty one."""
    fields = filled(item)
    renamed = {fold(columns[ours]).partition(".")[0] for ours in MESSAGE_COLUMNS if columns.get(ours)}
    if is_message(item) or {"role", "content"} <= fields.keys() or str(fields.get("type")) in PART_KINDS:
        return True
    is_turn = {"user", "assistant"} <= set(map(ROLES.get, fields))
    return is_turn or not fields.keys().isdisjoint({"parts", "call_id", *renamed})


def _spells_messages(text: str) -> bool:
    if not re.match(r"""\s*(\[\s*)?\{\s*["']""", text) or not text.rstrip().endswith(("]", "}")):
        return False
    role = ROLE_MEMBER.search(text)
    if not role or fold(role[1]) not in ROLES or not CONTENT_MEMBER.search(text):
        return False
    # Only the outermost objects count: a text may well hold a request to a service.
    unquoted = re.sub(r'"(?:[^"\\]|\\.)*+"', "", text[: role.start()])
    return unquoted.count("{") - unquoted.count("}") == 1


# --- An answer that is not messages: text, calls as in xLAM, or spans of the context as in SQuAD.


def _reply(answer: Any, asked: list[Message], row: Fields) -> list[Message]:
    """The answer as a list of one assistant message, or an empty list if the answer is empty."""
    items = _json_items(answer)
    reply: Message
    if items and all(map(is_call, items)) and (row.has("tools") or not isinstance(answer, str)):
        reply = {"tool_calls": items}
    elif items and all({"text", "answer_start"} <= filled(item).keys() for item in items):
        reply = {"content": _first_span(items, row.notes)}
    elif len(items) == 1 and _is_a_response(filled(items[0])):
        raise RowError(
            "The answer is a service's whole response. Give only the reply in it, "
            "or to train on this very JSON, write the row as `messages`."
        )
    elif filled(answer).get("tool_calls") or filled(answer).get("function_call"):
        reply = answer  # already a message; only its role is missing
    else:
        prompts = [message["content"] for message in asked]
        reply = {"content": without_end_marker(as_text(answer, "answer"), prompts, row.notes)}
    reasoning = row.take("reasoning")
    if isinstance(reasoning, dict) and reasoning.keys() <= {"effort", "summary", "type", "budget_tokens"}:
        row.unused.update(row.names["reasoning"])  # an API request's settings, not reasoning text
    elif reasoning is not None:
        reply = reply | {"reasoning_content": reasoning}
    return [] if answer == "" else [{"role": "assistant"} | reply]


def _json_items(answer: Any) -> list[Any]:
    if not isinstance(answer, str):
        return as_list(answer)
    if answer.startswith("{'text': ") and "'answer_start': " in answer:
        raise RowError("The answer is Python's text of an object. Write it with json.dumps.")
    try:
        values = parse_values(answer, "") if answer.lstrip().startswith(("[", "{")) else []
    except RowError:
        return []
    return as_list(values[0]) if len(values) == 1 else values


def _is_a_response(item: dict[str, Any]) -> bool:
    """Whether `item` is a whole OpenAI or Gemini API response, rather than a quiz that has `choices`."""
    listed = item.get("choices") or item.get("candidates")
    first = filled(listed[0]) if isinstance(listed, list) and listed else {}
    return "finish_reason" in first or any(is_message(first.get(key)) for key in ("message", "content"))


def _first_span(spans: list[Any], notes: set[str]) -> str:
    texts = [text for span in spans for text in as_list(filled(span)["text"])]
    if not texts:
        raise RowError("The question has no answer. Write the reply that it should get, or remove the row.")
    if any(text != texts[0] for text in texts):
        notes.add("of several accepted answers, the first is trained")
    return as_text(texts[0], "answer")


# --- An answer of several messages, which may repeat some or all of the prompt.


def _join_sides(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Joins the prompt's and the answer's messages, keeping those that the answer repeats only once."""
    system, prompt = _split_system(prompt)
    own_system, answer = _split_system(answer)
    if system and own_system and _said(system) != _said(own_system):
        raise RowError("The prompt and the answer have different system messages. Remove one.")
    system = own_system or system
    if not prompt or not answer or answer[0]["role"] != "user":
        return system + prompt + answer
    asked = _said(prompt)
    answered = _said(answer[:-1])
    for start in range(len(answered) - len(asked) + 1):  # the answer holds the whole prompt
        end = start + len(asked)
        if answered[start:end] == asked:
            return system + answer[:start] + _merged(prompt, answer[start:end]) + answer[end:]
    for count in range(min(len(asked), len(answered)), 0, -1):  # the answer starts with the prompt's end
        if asked[-count:] == answered[:count]:
            return system + prompt[:-count] + _merged(prompt[-count:], answer[:count]) + answer[count:]
    return system + prompt + answer


def _split_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    count = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
    return messages[:count], messages[count:]


def _said(messages: list[Message]) -> list[Any]:
    """What to compare of each message. A prompt that is a text lacks the image parts of its copy."""
    said = []
    for each in messages:
        calls = [call["function"] for call in each.get("tool_calls", ())]
        said.append((each["role"], each["content"].replace(IMAGE_MARK, "").strip(), calls))
    return said


def _merged(prompt: list[Message], repeated: list[Message]) -> list[Message]:
    """Merges two copies of the same messages; `repeated` wins, but weight 0 in either copy masks a reply."""
    return [
        first | second | ({"weight": 0} if first.get("weight") == 0 else {})
        for first, second in zip(prompt, repeated, strict=True)
    ]

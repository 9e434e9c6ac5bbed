"""From a row in any known form to a Conversation, or to the text of a document."""

import re
from typing import Any

from finetune.data.forms.glaive import is_glaive_chat, split_glaive_chat, split_glaive_system
from finetune.data.forms.messages import NO_MEDIA, ROLES, as_flag, as_text, is_blank, normalise_messages
from finetune.data.forms.tools import normalise_tools
from finetune.data.read.json_rows import parse_json
from finetune.data.read.records import Rejected
from finetune.data.types import Conversation, RowError
from finetune.field_names import CHOSEN_NAMES, MEDIA, REJECTED_NAMES, fold, mapping_note, meaning_of

REJECTED = "The answer is marked as rejected, so it is never trained on."
NOT_JSON = "The messages are text, but not JSON. Write them as a JSON list (in pandas, with json.dumps)."


def normalise(row: Any, columns: dict[str, str], setting: str, notes: set[str]) -> Conversation | str:
    if isinstance(row, list):
        row = {"messages": row}
    elif isinstance(row, str) and setting == "data":
        row = {"text": row}
    elif not isinstance(row, dict):
        raise RowError('The row is not an object. Write it like {"messages": [...]}.', repr(row)[:60])
    _refuse_other_kinds(row, columns)
    fields = _Fields(row, columns, notes)
    result = _document(fields, setting) if _is_document(fields, setting) else _conversation(fields)
    notes.update(f"the field `{name[:40]}` is not used" for name in fields.unused)
    return result


class _Fields:
    """A row's values by meaning. It remembers which were never taken, to tell the user."""

    def __init__(self, row: dict[str, Any], columns: dict[str, str], notes: set[str]) -> None:
        self.row, self.columns, self.notes = row, columns, notes
        self.unused = {name for name, value in row.items() if not is_blank(value)}
        self.names: dict[str, list[str]] = {}
        for name in row:
            if meaning := meaning_of(name, columns):
                self.names.setdefault(meaning, []).append(name)
        self.mapped = set()
        for meaning, names in self.names.items():
            if chosen := [name for name in names if fold(name) == fold(columns.get(meaning, ""))]:
                self.names[meaning] = chosen
                self.mapped.add(meaning)

    def has(self, meaning: str) -> bool:
        return any(not is_blank(self.row[name]) for name in self.names.get(meaning, ()))

    def take(self, meaning: str) -> Any:
        """None if the field is missing or blank."""
        if meaning in self.mapped:
            self.notes.add(mapping_note(meaning, self.columns[meaning]))
        names = [name for name in self.names.get(meaning, ()) if not is_blank(self.row[name])]
        if any(self.row[name] != self.row[names[0]] for name in names[1:]):
            raise RowError(
                f"Both `{names[0]}` and `{names[-1]}` could be the {meaning}. "
                f"Choose with `data.columns: {{{meaning}: {names[0]}}}`."
            )
        self.unused.difference_update(names)
        return self.row[names[0]] if names else None

    def seen(self) -> str:
        return "it has " + (", ".join(f"`{name[:40]}`" for name in list(self.row)[:12]) or "no fields")


def _refuse_other_kinds(row: dict[str, Any], columns: dict[str, str]) -> None:
    mapped = {fold(name) for name in columns.values()}
    filled = {fold(name): value for name, value in row.items() if not is_blank(value)}
    if media := MEDIA.intersection(filled) - mapped:
        raise RowError(NO_MEDIA, f"`{min(media)}`")
    if refused := REJECTED_NAMES.intersection(filled, mapped):
        raise RowError(f"`data.columns` names `{min(refused)}`, and rejected answers are never trained on.")
    if mapped & CHOSEN_NAMES:
        return
    for name in sorted((CHOSEN_NAMES | REJECTED_NAMES).intersection(filled)):
        if (flag := as_flag(filled[name])) is None or filled.keys() >= {"chosen", "rejected"}:
            raise RowError(
                "The row is preference data (chosen and rejected answers), which is not supported. "
                "To train on the chosen answers alone, set `data.columns: {completion: chosen}`.",
                f"`{name}`",
            )
        if flag == (name in REJECTED_NAMES):
            raise Rejected(REJECTED)


def _is_document(fields: _Fields, setting: str) -> bool:
    if "text" not in fields.names or fields.mapped & {"messages", "completion"}:
        return False
    if "text" in fields.mapped or (setting == "data" and fields.has("text")):
        return True
    return not fields.has("messages") and not ("completion" in fields.names and _has_prompt(fields))


def _has_prompt(fields: _Fields) -> bool:
    return "prompt" in fields.names or "input" in fields.names


def _document(fields: _Fields, setting: str) -> str:
    if any(fold(name) == "role" for name in fields.row) and "text" not in fields.mapped:
        raise RowError("The row is a single message. Put a conversation's messages in one `messages` list.")
    if setting != "data" and "text" not in fields.mapped:
        if any(fields.has(meaning) for meaning in ("prompt", "input", "completion", "label")):
            raise RowError(
                "The row could be plain text, or a prompt and its answer. For plain text, list the file "
                "under `data.data`; otherwise set `data.columns: {prompt: NAME, completion: NAME}`.",
                fields.seen(),
            )
        fields.notes.add("plain text, so every token counts")
    text = fields.take("text")
    if text is None:
        raise RowError("The text is empty. Fill or remove the row.")
    return as_text(text, "text")


def _conversation(fields: _Fields) -> Conversation:
    if "messages" in fields.mapped or (fields.has("messages") and "completion" not in fields.mapped):
        messages = _listed_messages(fields)
    elif "completion" in fields.names and _has_prompt(fields):
        messages = _paired_messages(fields)
    elif "messages" in fields.names:
        raise RowError("The conversation is empty. Fill or remove the row.")
    else:
        raise RowError(
            "The row has no `messages`, no `prompt` with a `completion`, and no `text`. "
            "Name your fields in `data.columns`, as in `{prompt: NAME, completion: NAME}`.",
            fields.seen(),
        )
    _refuse_rejected(fields)
    tools = normalise_tools(fields.take("tools"))
    messages = normalise_messages(messages, fields.columns, fields.notes)
    if (system := fields.take("system")) is not None:
        system = as_text(system, "system prompt")
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            raise RowError(
                "The row has a system message and a different system field. "
                'Remove one, or ignore the field with `data.columns: {system: ""}`.'
            )
    if messages[0]["role"] == "system":
        messages[0]["content"], listed = split_glaive_system(messages[0]["content"])
        tools = tools or normalise_tools(listed)
    if as_flag(fields.take("only_last")):
        for message in messages[:-1]:
            if message["role"] == "assistant":
                message["weight"] = 0
    offered = {tool["function"]["name"] for tool in tools}
    if any(call["function"]["name"] not in offered for m in messages for call in m.get("tool_calls", ())):
        fields.notes.add("a reply calls a function that is not in the row's `tools`")
    return Conversation(messages, tools)


def _refuse_rejected(fields: _Fields) -> None:
    if (label := fields.take("label")) is None:
        return
    if (good := as_flag(label)) is None:
        raise RowError(
            "The label is neither true nor false, so the answer may be a rejected one. "
            'If labels do not rate the answers, set `data.columns: {label: ""}`.',
            repr(label)[:60],
        )
    if not good:
        raise Rejected(REJECTED)


def _listed_messages(fields: _Fields) -> list[Any]:
    messages = fields.take("messages")
    if isinstance(messages, str) and is_glaive_chat(messages):
        return split_glaive_chat(messages)
    if isinstance(messages, str):
        messages = parse_json(messages, NOT_JSON)
    if not isinstance(messages, list):
        raise RowError("The messages are not a list. Write a list of {role, content} objects.")
    if fields.has("completion") and messages and _awaits_reply(messages[-1]):
        raise RowError(
            "The messages end before the answer, which seems to be in another field. "
            "Set `data.columns: {prompt: NAME OF THE MESSAGES, completion: NAME}`.",
            fields.seen(),
        )
    return messages


def _awaits_reply(last: Any) -> bool:
    role = last.get("role", last.get("from")) if isinstance(last, dict) else None
    return ROLES.get(fold(str(role))) in ("user", "tool")


def _paired_messages(fields: _Fields) -> list[Any]:
    """Alpaca, prompt/completion and question/answer. Either side may be a list of messages."""
    prompt, completion = fields.take("prompt"), fields.take("completion")
    if completion is None:
        raise RowError("The answer is empty. Fill or remove the row.")
    if _spells_messages(prompt):  # a table's cell
        prompt = parse_json(prompt, NOT_JSON)
        completion = parse_json(completion, NOT_JSON) if _spells_messages(completion) else completion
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
    pairs = parse_json(pairs, cause) if isinstance(pairs, str) else pairs or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RowError(cause)
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]

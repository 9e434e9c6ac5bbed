"""Converts the conversation formats of API providers and data sets to OpenAI's chat format."""

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

from finetune.data.forms.images import IMAGE_TYPES
from finetune.data.forms.values import NO_MEDIA, NOT_JSON, Fields, as_list, as_text, filled, is_blank
from finetune.data.read.json_rows import parse_json
from finetune.data.read.records import ReadOptions
from finetune.data.types import RowError
from finetune.field_names import MEDIA, ROLES, Columns, fold, mapping_note, meaning_of

SPEAKERS = ("user", "assistant")
HIDDEN_REASONING = "reasoning that the service has encrypted is left out"
# Each type of Anthropic's blocks, with a key that it must have.
BLOCK_KEYS = {"text": "text", "tool_use": "name", "tool_result": "tool_use_id", "thinking": "thinking"}

Part = dict[str, Any]  # one part of a message's content. Keys are normalised: `toolUse` is `tool_use`

# --- Content parts. Each becomes a part with a `type`, or a `tool` message if it is a tool result.


def _anthropic_call(part: Part) -> Part:
    call = {key: part.pop(key, None) for key in ("id", "name", "input")}
    return part | {"type": "tool_call", "value": call}


def _anthropic_result(part: Part) -> Part:
    del part["type"]
    return _result(part, "tool_use_id", "content")


def _bedrock_call(part: Part) -> Part:
    call = filled(part.pop("tool_use"))
    call["id"] = call.pop("tool_use_id", None)
    return part | {"type": "tool_call", "value": call}


def _bedrock_result(part: Part) -> Part:
    result = _result(filled(part["tool_result"]), "tool_use_id", "content")
    if isinstance(result["content"], list):
        _refuse_media(result["content"])
        values = [filled(each).get("text", filled(each).get("json", each)) for each in result["content"]]
        result["content"] = "\n".join(as_text(value, "tool result") for value in values)
    return result


def _bedrock_reasoning(part: Part) -> Part:
    thought = filled(part.pop("reasoning_content"))["reasoning_text"]
    return part | {"type": "reasoning", "text": thought.get("text") if isinstance(thought, dict) else thought}


def _gemini_result(part: Part) -> Part:
    return _result(filled(part["function_response"]), "id", "response")


def _untyped_text(part: Part) -> Part:
    kind = "reasoning" if part.pop("thought", False) else "text"  # Gemini flags reasoning as `thought`
    return part | {"type": kind}


def _result(fields: Part, id_key: str, content_key: str) -> Part:
    call_id = fields.pop(id_key, None)
    content = fields.pop(content_key, "")
    return fields | {"role": "tool", "tool_call_id": call_id, "content": content}


def _of_type(name: str) -> Callable[[Part], bool]:
    return lambda part: part.get("type") == name


def _with_key(key: str) -> Callable[[Part], bool]:
    return lambda part: key in part and "type" not in part


# How to detect each form of part, and how to convert it. The first that fits is taken.
PART_FORMS: list[tuple[Callable[[Part], bool], Callable[[Part], Part]]] = [
    # Anthropic
    (_of_type("tool_use"), _anthropic_call),
    (_of_type("tool_result"), _anthropic_result),
    # Gemini and Vertex AI
    (_with_key("function_call"), lambda part: part | {"type": "function_call"}),
    (_with_key("function_response"), _gemini_result),
    (_with_key("text"), _untyped_text),
    # Bedrock Converse
    (_with_key("tool_use"), _bedrock_call),
    (_with_key("tool_result"), _bedrock_result),
    (lambda part: "reasoning_text" in filled(part.get("reasoning_content")), _bedrock_reasoning),
]


def typed_parts(parts: list[Any], notes: set[str]) -> list[Any]:
    """Converts each content part by PART_FORMS. Parts of an unknown form stay as they are."""
    converted = []
    for written in parts:
        part = filled(written)
        if part.get("type") in IMAGE_TYPES or part.keys() in ({"image"}, {"inline_data"}):
            converted.append(part | {"type": "image"})  # Qwen's, Bedrock's and Gemini's parts have no type
            continue
        _refuse_media([part])
        reasoning = filled(part.get("reasoning_content"))
        if part.get("type") == "redacted_thinking" or "redacted_content" in reasoning:
            notes.add(HIDDEN_REASONING)
        elif part.keys() != {"cache_point"}:
            converted.append(next((convert(part) for detect, convert in PART_FORMS if detect(part)), written))
    return converted


def _refuse_media(parts: list[Any]) -> None:
    for part in map(filled, parts):
        for key in part.keys() & (MEDIA | {"inline_data", "file_data"}):
            if not is_blank(part[key]):
                raise RowError(NO_MEDIA, f"`{key}`")


# --- The items of a conversation.


def as_messages(item: dict[str, Any], columns: Columns, notes: set[str]) -> list[Any]:
    """Converts an item to OpenAI-style messages: several, if there are tool results among its parts."""
    message = filled(item)
    role = message.get(fold(columns.get("role", "role")), message.get("role", message.get("from")))
    content = message.get("content")
    if role in SPEAKERS and isinstance(content, str) and content.startswith("[{"):
        content = _json_encoded_blocks(content, notes)
    if "parts" in message and not content:  # Gemini, which may leave the role out
        if fold(columns.get("content", "")) == "parts":
            notes.add(mapping_note("content", columns["content"]))
        content = [
            {"text": part} if isinstance(part, str) else part for part in as_list(message.pop("parts"))
        ]
        message = {"role": "user"} | message
    elif role is None:
        kind = str(message.get("type"))
        if kind == "reasoning" or kind.endswith(("_call", "_call_output")):
            return _from_responses(message, notes)
        return _from_turn(item, columns, notes)
    elif not isinstance(content, list) or ROLES.get(fold(str(role))) in ("tool", "call"):
        return [item]  # a result or a call may be any JSON, even a list that looks like parts

    messages: list[Any] = []
    parts = typed_parts(content, notes)
    for are_results, group in groupby(parts, lambda part: filled(part).get("role") == "tool"):
        run = list(group)
        messages += run if are_results else [message | {"content": run}]
    return messages or [message | {"content": ""}]


def _json_encoded_blocks(content: str, notes: set[str]) -> list[Any] | str:
    """Parses Anthropic blocks stored as JSON text. Text-only blocks stay JSON, which may be the answer."""
    try:
        blocks = [filled(block) for block in parse_json(content)]
    except RowError:
        return content
    if not all(BLOCK_KEYS.get(str(block.get("type"))) in block for block in blocks):
        return content
    if all(block["type"] == "text" for block in blocks):
        notes.add("a message spells a list of text parts, and is kept as that JSON text")
        return content
    notes.add("a message's JSON text is read as the blocks that it spells")
    return blocks


def _from_responses(item: dict[str, Any], notes: set[str]) -> list[Any]:
    """Converts an item of OpenAI's Responses API: reasoning, a call or a result, which has no role."""
    kind = item.pop("type")
    item_id = item.pop("id", None)
    item.pop("status", None)
    if kind == "function_call":
        call = {key: item.pop(key, None) for key in ("name", "arguments")}
        call["id"] = item.pop("call_id", item_id)
        return [item | {"role": "function_call", "content": call}]
    if kind == "function_call_output":
        return [_result(item, "call_id", "output")]
    if kind != "reasoning":
        raise RowError("An item is of a tool that is not a function, and cannot be trained. Remove it.", kind)
    thoughts = item.pop("content", None) or item.pop("summary", None)
    if not thoughts:
        notes.add(HIDDEN_REASONING)
        return []
    parts = thoughts if isinstance(thoughts, list) else [{"type": "reasoning", "text": thoughts}]
    return [item | {"role": "assistant", "content": parts}]


def _from_turn(turn: dict[str, Any], columns: Columns, notes: set[str]) -> list[Any]:
    """Splits one object such as {prompt, answer} or {user, assistant} into messages."""
    names = {}
    for speaker, meaning in zip(SPEAKERS, ("prompt", "completion"), strict=True):
        for key in turn:
            if fold(key) == fold(columns.get(speaker, "")):
                notes.add(mapping_note(speaker, columns[speaker]))
                names[meaning] = key
            elif ROLES.get(fold(key)) == speaker and turn[key] is not None:
                names.setdefault(meaning, key)
    fields = Fields(turn, ReadOptions(columns=names), set())
    if not fields.names.keys() & {"system", "prompt", "input", "completion"}:
        return [turn]
    asked = [as_text(text, "prompt") for text in map(fields.take, ("prompt", "input")) if text is not None]
    said = {
        "system": fields.take("system"),
        "user": "\n\n".join(asked),
        "assistant": fields.take("completion"),
    }
    messages = [{"role": role, "content": content} for role, content in said.items() if not is_blank(content)]
    if not messages:
        raise RowError("A turn is empty. Fill or remove it.")
    messages[-1] |= {key: turn[key] for key in fields.unused}  # keep other keys, such as `weight`
    return messages


def from_bare_items(items: list[Any], needs_answer: bool) -> list[Any]:
    """Messages from alternating strings, or `[prompt, answer]` or `[role, content]` pairs; else `items`."""
    if all(isinstance(item, list) and len(item) == 2 for item in items):
        pairs = items
        texts = [text for pair in items for text in pair]
    elif not all(isinstance(item, str) for item in items):
        return items
    elif all(re.match(r"""\s*\{\s*["']""", item) for item in items):
        return [parse_json(item, NOT_JSON) for item in items]
    else:
        pairs = [item.split(": ", 1) for item in items]  # such as `User: Hello`
        texts = items
    if all(len(pair) == 2 and fold(str(pair[0])[:20]) in ROLES for pair in pairs):
        return [{"role": role, "content": content} for role, content in pairs]
    if len(texts) % 2 and needs_answer:
        raise RowError(
            "The conversation is an odd number of strings, so it is unclear who speaks first. "
            "Make it end with a reply, or write each as {role, content}."
        )
    return [{"role": SPEAKERS[index % 2], "content": text} for index, text in enumerate(texts)]


# --- The fields of a row.


def with_our_fields(row: dict[str, Any], columns: Columns, notes: set[str]) -> dict[str, Any]:
    """Renames and unnests the fields of a row that is laid out as an OpenAI, Bedrock or Gemini request."""
    mapped = set(map(fold, columns.values()))
    result: dict[str, Any] = {}
    for name, value in row.items():
        inner = filled(value)
        found = {name: value}
        meaning = meaning_of(name, columns) if inner else None
        if meaning in ("input", "prompt") and isinstance(inner.get("messages"), list):
            found = {"prompt": inner.pop("messages")} | inner  # OpenAI's preference form
            if fold(name) in mapped:
                notes.add(mapping_note(meaning, columns[meaning]))
        elif fold(name) == "tool_config" and "tools" in inner:  # Bedrock
            found = inner
        elif fold(name) == "contents" and "contents" not in mapped and _has_parts(value):  # Gemini
            found = {"messages": value}
        for key, item in found.items():
            if is_blank(result.get(key)):
                result[key] = item
            elif not is_blank(item) and item != result[key]:
                raise RowError(f"The row gives its `{key[:40]}` in two places, which differ. Remove one.")
    return result


def _has_parts(contents: Any) -> bool:
    if isinstance(contents, str):  # a table stores the list as JSON text
        return contents.startswith("[") and '"parts"' in contents
    return isinstance(contents, list) and any("parts" in filled(item) for item in contents)

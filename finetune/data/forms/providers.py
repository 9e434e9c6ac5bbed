"""The forms in which services and data sets write a conversation, turned into OpenAI's messages."""

import re
from itertools import groupby
from typing import Any

from finetune.data.forms.values import (
    NO_MEDIA,
    NOT_JSON,
    Fields,
    as_text,
    filled,
    is_blank,
    is_call,
    refuse_mask,
)
from finetune.data.read.json_rows import parse_json
from finetune.data.types import RowError
from finetune.field_names import MEDIA, ROLES, Columns, fold, mapping_note, meaning_of

# --- A message's content that is a list of typed parts, or an object.

KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_text", "summary_text"), "thought"),
    **dict.fromkeys(("tool_call", "tool_calls", "function_call"), "call"),
}
HIDDEN_REASONING = "reasoning that the service has encrypted is left out"


def join_parts(content: Any, role: str, columns: Columns, notes: set[str]) -> tuple[str, str, list[Any]]:
    """The text, the reasoning, and the calls as they are written."""
    parts = content if isinstance(content, list) else [content]
    media = MEDIA.intersection(str(filled(part).get("type")) for part in parts)
    if media:
        raise RowError(NO_MEDIA, f"a part of type `{min(media)}`")
    opened = [_open(part) for part in parts]
    kinds = {kind for kind, _, _ in opened}
    if role == "tool" and kinds != {"text"}:
        return as_text(content, "tool result"), "", []
    if isinstance(content, dict) and kinds == {""}:
        return as_text(content, "content"), "", []
    found: dict[str, list[Any]] = {"text": [], "thought": [], "call": []}
    for part, (kind, value, rest) in zip(parts, opened, strict=True):
        if not kind:
            cause = "A content part is not text, reasoning or a call, so it cannot be trained. Remove it."
            raise RowError(cause, repr(part)[:60])
        if kind != "text" and role != "assistant":
            raise RowError("Reasoning or a call stands outside a reply. Move it into one.", repr(part)[:60])
        found[kind].append(value)
        for key, unused in rest.items():
            if role == "assistant":
                refuse_mask(key, unused, "A part of a reply", columns)
            if not is_blank(unused):
                notes.add(f"the part field `{key[:40]}` is not used")
    # Anthropic cuts a sentence into parts where a citation starts and ends.
    separator = "" if any(rest.get("citations") for _, _, rest in opened) else "\n"
    if len(found["text"]) > 1 and separator:
        notes.add("a message's text parts are joined by line breaks")
    text = separator.join(as_text(value, "content") for value in found["text"])
    thoughts = "\n".join(only_text(value, columns, notes) for value in found["thought"])
    return text, thoughts, found["call"]


def only_text(value: Any, columns: Columns, notes: set[str]) -> str:
    """For reasoning and system prompts. Bedrock and Gemini give their text parts no `type`."""
    if isinstance(filled(value).get("parts"), list | dict):
        value = filled(value)["parts"]
        value = value if isinstance(value, list) else [value]
    if isinstance(value, list):
        value = [part for part in value if filled(part).keys() != {"cache_point"}]
        value = [{"type": "text", **filled(part)} if "text" in filled(part) else part for part in value]
    if not isinstance(value, list | dict):
        return as_text(value, "content")
    text, _, _ = join_parts(value, "user", columns, notes)  # as a user's, since it can hold only text
    return text


def listed_reasoning(lists: list[Any], notes: set[str]) -> list[str]:
    """The text of each list of reasoning blocks that has any."""
    texts = []
    for blocks in lists:
        pieces = []
        for block in map(filled, blocks if isinstance(blocks, list) else [blocks]):
            piece = block.get("thinking") or block.get("text") or block.get("summary")
            if piece:
                pieces.append(as_text(piece, "reasoning"))
            elif "data" in block or "signature" in block:
                notes.add(HIDDEN_REASONING)
            else:
                raise RowError("A reply's reasoning is not text. Put its text in `reasoning_content`.")
        if pieces:
            texts.append("\n".join(pieces))
    return texts


def _open(part: Any) -> tuple[str, Any, dict[str, Any]]:
    """A part's kind ("" if it is unknown), what it holds, and its other fields."""
    rest = filled(part)
    written_kind = str(rest.pop("type", ""))
    kind = KINDS.get(written_kind, "")
    keys = [key for key in (written_kind, "text", "value", "content") if key in rest]
    if kind and keys:
        key = next((key for key in keys if not is_blank(rest[key])), keys[0])
        value = rest.pop(key)
        if filled(value).keys() == {"value", "annotations"}:  # OpenAI's Assistants
            rest["annotations"] = value.get("annotations")
            value = filled(value)["value"]
        return kind, value, rest
    if kind == "thought":
        return kind, "", rest
    if is_call(part):
        return "call", part, {}
    return "", None, {}


def split_off_results(message: dict[str, Any], parts: list[Any]) -> list[dict[str, Any]]:
    """The services put tool results among a message's parts. In `parts`, each is already a `tool` message."""
    messages: list[dict[str, Any]] = []
    for are_results, run in groupby(parts, lambda part: filled(part).get("role") == "tool"):
        if are_results:
            messages += run
        else:
            messages.append(message | {"content": list(run)})
    return messages or [message | {"content": ""}]


# --- A message's list of typed blocks that a table or an export has turned into JSON text.

# Each block that only a service writes, with a key that it must have.
SERVICE_BLOCKS = {"tool_use": "name", "tool_result": "tool_use_id", "thinking": "thinking"}


def blocks_or_text(content: str, notes: set[str]) -> list[Any] | str:
    """Text blocks alone stay text, as a model may well be taught to write them."""
    try:
        blocks = parse_json(content)
    except RowError:
        return content
    known = SERVICE_BLOCKS | {"text": "text"}
    kinds = [str(filled(block).get("type")) for block in blocks]
    if not all(known.get(kind) in filled(block) for kind, block in zip(kinds, blocks, strict=True)):
        return content
    if SERVICE_BLOCKS.keys().isdisjoint(kinds):
        notes.add("a message spells a list of text parts, and is kept as that JSON text")
        return content
    notes.add("a message's JSON text is read as the blocks that it spells")
    return blocks


# --- Anthropic's Messages form, whose calls and results are blocks of a message's content.


def from_anthropic(message: dict[str, Any], notes: set[str]) -> list[dict[str, Any]]:
    parts = []
    for written in message["content"]:
        block = filled(written)
        kind = block.pop("type", None)
        if kind == "tool_use":
            call = {key: block.pop(key, None) for key in ("id", "name", "input")}
            parts.append(block | {"type": "tool_call", "value": call})
        elif kind == "tool_result":
            call_id = block.pop("tool_use_id", None)
            parts.append({"content": ""} | block | {"role": "tool", "tool_call_id": call_id})
        elif kind == "redacted_thinking":
            notes.add(HIDDEN_REASONING)
        else:
            parts.append(written)
    return split_off_results(message, parts)


# --- Amazon Bedrock's Converse form, in which a block's key says what it is.


def from_bedrock(message: dict[str, Any], notes: set[str]) -> list[dict[str, Any]]:
    parts = []
    for written in message["content"]:
        block = _without_media(written)
        if "text" in block:
            parts.append({"type": "text"} | block)
        elif "tool_use" in block:
            call = filled(block.pop("tool_use"))
            call["id"] = call.pop("tool_use_id", None)
            parts.append(block | {"type": "tool_call", "value": call})
        elif "tool_result" in block:
            parts.append(_result(filled(block["tool_result"])))
        elif "reasoning_text" in filled(block.get("reasoning_content")):
            thought = filled(block.pop("reasoning_content"))["reasoning_text"]
            text = thought.get("text") if isinstance(thought, dict) else thought
            parts.append(block | {"type": "reasoning", "text": text})
        elif "redacted_content" in filled(block.get("reasoning_content")):
            notes.add(HIDDEN_REASONING)
        elif block.keys() != {"cache_point"}:
            parts.append(written)
    return split_off_results(message, parts)


def _result(result: dict[str, Any]) -> dict[str, Any]:
    content = result.pop("content", "")
    if isinstance(content, list):
        texts = []
        for written in content:
            block = _without_media(written)
            texts.append(as_text(block.get("text", block.get("json", written)), "tool result"))
        content = "\n".join(texts)
    call_id = result.pop("tool_use_id", None)
    return result | {"role": "tool", "tool_call_id": call_id, "content": content}


def _without_media(written: Any) -> dict[str, Any]:
    block = filled(written)
    media = MEDIA.intersection(block)
    if media:
        raise RowError(NO_MEDIA, f"`{min(media)}`")
    return block


# --- Gemini's and Vertex AI's form: `contents`, each with `parts`. Keys may be in camel or snake case.


def from_gemini(content: dict[str, Any]) -> list[dict[str, Any]]:
    message = {"role": "user"} | filled(content)  # the role may be left out
    written = message.pop("parts")
    parts = written if isinstance(written, list) else [written]
    return split_off_results(message, [_part(part) for part in parts])


def _part(written: Any) -> Any:
    part = {"text": written} if isinstance(written, str) else filled(written)
    if "inline_data" in part or "file_data" in part:
        raise RowError(NO_MEDIA, "a part with `inlineData` or `fileData`")
    if "function_call" in part:
        return part | {"type": "function_call"}
    if "function_response" in part:
        result = filled(part["function_response"])
        said = {"tool_call_id": result.pop("id", None), "content": result.pop("response", "")}
        return result | said | {"role": "tool"}
    if "text" in part:
        kind = "reasoning" if part.pop("thought", False) else "text"
        return {"type": kind} | part
    return written


def declared_functions(declarations: Any) -> list[Any]:
    functions = declarations if isinstance(declarations, list) else [declarations]
    return [_with_json_types(function) for function in functions]


def _with_json_types(schema: Any) -> Any:
    """Gemini writes a schema's types in capitals."""
    if isinstance(schema, list):
        return [_with_json_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            result[key] = value.lower()
        else:
            result[key] = value if key in ("default", "example") else _with_json_types(value)
    return result


# --- OpenAI's Responses form, in which reasoning, each call and each result is an item with no role.


def from_responses(written: dict[str, Any], notes: set[str]) -> list[dict[str, Any]]:
    """replies.py joins the items of one reply."""
    item = filled(written)
    kind = item.pop("type")
    item_id = item.pop("id", None)
    item.pop("status", None)
    if kind == "function_call":
        call = {key: item.pop(key, None) for key in ("name", "arguments")}
        call["id"] = item.pop("call_id", item_id)
        return [item | {"role": "function_call", "content": call}]
    if kind == "function_call_output":
        said = {"tool_call_id": item.pop("call_id", None), "content": item.pop("output", "")}
        return [item | said | {"role": "tool"}]
    if kind == "reasoning":
        thoughts = item.pop("content", None) or item.pop("summary", None)
        if not thoughts:
            notes.add(HIDDEN_REASONING)
            return []
        parts = thoughts if isinstance(thoughts, list) else [{"type": "reasoning", "text": thoughts}]
        return [item | {"role": "assistant", "content": parts}]
    raise RowError(
        "An item belongs to a tool that is not a function, so it cannot be trained. Remove it.", kind
    )


# --- Conversations whose items are not messages: bare strings, pairs, or a list for each key.

SPEAKERS = ("user", "assistant")


def from_bare_items(items: list[Any]) -> list[Any]:
    """Strings by turns, `[prompt, answer]` pairs or `[role, content]` pairs. Anything else is left alone."""
    if all(isinstance(item, list) and len(item) == 2 for item in items):
        if all(isinstance(role, str) and fold(role) in ROLES for role, _ in items):
            return [{"role": role, "content": content} for role, content in items]
        return _by_turns([text for pair in items for text in pair])
    if not all(isinstance(item, str) for item in items):
        return items
    if all(re.match(r"""\s*\{\s*["']""", item) for item in items):
        return [parse_json(item, NOT_JSON) for item in items]
    labelled = [item.partition(": ") for item in items]
    if all(colon and len(role) < 20 and fold(role) in ROLES for role, colon, _ in labelled):
        return [{"role": role, "content": content} for role, _, content in labelled]
    if len(items) % 2:
        raise RowError(
            "The conversation is an odd number of strings, so it is unclear who speaks first. "
            "Make it end with a reply, or write each as {role, content}."
        )
    return _by_turns(items)


def _by_turns(texts: list[Any]) -> list[Any]:
    return [{"role": SPEAKERS[index % 2], "content": text} for index, text in enumerate(texts)]


def from_lists(lists: dict[str, Any]) -> list[Any] | None:
    """`{"role": [...], "content": [...]}`, as Arrow stores a sequence of objects."""
    if not all(isinstance(value, list) for value in lists.values()):
        return None
    if len({len(value) for value in lists.values()}) != 1:
        return None
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def from_turn(turn: dict[str, Any], columns: Columns, notes: set[str]) -> list[Any] | None:
    """A prompt and its answer in one object, named as a row's fields or as the speakers are."""
    names = {}
    for speaker, meaning in zip(SPEAKERS, ("prompt", "completion"), strict=True):
        for key in turn:
            if fold(key) == fold(columns.get(speaker, "")):
                notes.add(mapping_note(speaker, columns[speaker]))
                names[meaning] = key
            elif ROLES.get(fold(key)) == speaker and turn[key] is not None:
                names.setdefault(meaning, key)
    fields = Fields(turn, names, set())
    if not fields.names.keys() & {"system", "prompt", "input", "completion"}:
        return None
    system = fields.take("system")
    asked = [fields.take("prompt"), fields.take("input")]
    prompt = "\n\n".join(as_text(text, "prompt") for text in asked if text is not None)
    answer = fields.take("completion")
    messages = [] if system is None else [{"role": "system", "content": system}]
    if prompt:
        messages.append({"role": "user", "content": prompt})
    if answer is not None:
        messages.append({"role": "assistant", "content": answer})
    if not messages:
        raise RowError("A turn is empty. Fill or remove it.")
    messages[-1] |= {key: turn[key] for key in fields.unused}  # such as its weight
    return messages


# --- Tells which form an item of a conversation is in, and hands it to that form's file.

ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")


def as_messages(item: dict[str, Any], columns: Columns, notes: set[str]) -> list[Any]:
    """In OpenAI's chat form, or in a spelling of it."""
    fields = filled(item)
    role = fields.get(fold(columns.get("role", "role")), fields.get("role", fields.get("from")))
    content = fields.get("content")
    if "parts" in fields and not content:
        if fold(columns.get("content", "")) == "parts":
            notes.add(mapping_note("content", columns["content"]))
        return from_gemini(item)
    if role is None:
        kind = str(fields.get("type"))
        if kind == "reasoning" or kind.endswith(("_call", "_call_output")):
            return from_responses(item, notes)

        return from_turn(item, columns, notes) or [item]
    # A result or a call may be any JSON, which only looks like blocks.
    if not isinstance(content, list) or ROLES.get(fold(str(role))) in ("tool", "call"):
        return [item]
    kinds = [filled(part).get("type") for part in content]
    if any(kind in ANTHROPIC_BLOCKS for kind in kinds):
        return from_anthropic(fields, notes)
    if None in kinds:
        return from_bedrock(fields, notes)
    return [item]


# --- A row that is laid out as a request to a service: its fields get our names.


def with_our_fields(row: dict[str, Any], columns: Columns, notes: set[str]) -> dict[str, Any]:
    mapped = {fold(theirs) for theirs in columns.values()}
    result: dict[str, Any] = {}
    for name, value in row.items():
        meaning = meaning_of(name, columns)
        inner = filled(value)
        found = {name: value}
        if meaning in ("input", "prompt") and isinstance(inner.get("messages"), list):
            # OpenAI's preference form: `input` has the messages and the tools.
            found = {"prompt": inner.pop("messages")} | inner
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
    if isinstance(contents, str):  # a table's cell
        return contents.startswith("[") and '"parts"' in contents
    return isinstance(contents, list) and any("parts" in filled(item) for item in contents)

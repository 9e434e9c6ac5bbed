"""Reads the reasoning and the tool calls in a model's text."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from finetune.data.forms.tools import normalise_calls, normalise_tools
from finetune.data.read.json_rows import check_depth, object_from_pairs
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, Message, RowError, Tools

THOUGHT_START = re.compile(r"\A\s*(<think>|\[THINK\]|<\|channel>thought)")
THOUGHT_END = re.compile(r"</think>|\[/THINK\]|<channel\|>")
BODY = "<|message|>"  # the token that ends a message's header in Harmony, gpt-oss's chat format
# Qwen3.5's template writes these values in tool calls as Python does. This maps them to JSON.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
UNREAD_CALLS = "Tool calls in this model's format cannot be read"


def split_thoughts(text: str) -> tuple[str, str]:
    """Splits a reply into (reasoning, answer). The opening tag may be missing, if the prompt wrote it."""
    if "<|channel|>" not in text or BODY not in text:
        *thoughts, answer = THOUGHT_END.split(text)
        return "\n".join(THOUGHT_START.sub("", thought).strip() for thought in thoughts), answer.strip()

    # In Harmony, all messages but the last count as reasoning, since the template writes them in one place.
    *earlier, last = text.removesuffix("<|end|>").split("<|end|>")
    thoughts = [message.partition(BODY)[2] for message in earlier]
    header, _, body = last.partition(BODY)
    if "to=" in header:  # a tool call keeps its header, which names the function
        return "\n".join(thoughts), last.strip()
    if "<|channel|>analysis" in header:  # the model stopped while still reasoning
        return "\n".join([*thoughts, body]), ""
    return "\n".join(thoughts), body.strip()


def without_thoughts(text: str) -> str:
    return split_thoughts(text)[1]


def without_empty_thoughts(text: str) -> str:
    """Strips an empty reasoning block, which some templates put before every answer, even a bare label."""
    reasoning, answer = split_thoughts(text)
    has_tags = answer != text.strip()
    return answer if has_tags and not reasoning.strip() else text


# --- Tool calls. Each reader takes a block of text and the prompt, and gives calls or their JSON texts.


def _read_json(block: str, prompt: str) -> list[Any]:
    return [block]


def _read_llama(block: str, prompt: str) -> list[Any]:
    has_arguments = re.search(r'"(arguments|parameters)"\s*:', block)
    return [block.removeprefix("<|python_tag|>")] if has_arguments else []


def _read_mistral(block: str, prompt: str) -> list[Any]:
    """A JSON list up to v7; then name[CALL_ID]id[ARGS]{...}, and from v13 name[ARGS]{...}."""
    calls: list[Any] = []
    for call in block.split("[TOOL_CALLS]"):
        head, has_name, arguments = call.partition("[ARGS]")
        name = head.partition("[CALL_ID]")[0].strip()
        calls.append({"name": name, "arguments": arguments} if has_name else call)
    return calls


def _read_harmony(block: str, prompt: str) -> list[Any]:
    header, _, body = block.partition(BODY)
    name = re.search(r"to=functions\.([^\s<]+)", header)
    if not name or "<|channel|>commentary" not in header:
        raise RowError("A call is not sent to a function on the commentary channel.")
    return [{"name": name[1], "arguments": body}]


def _read_gemma(block: str, prompt: str) -> list[Any]:
    """`call:NAME{key:value}`. That is JSON with bare keys, and `<|"|>` around raw strings."""
    call = re.fullmatch(r"call:([^{]+)(\{.*)", block.strip(), re.DOTALL)
    if not call or block.count('<|"|>') % 2:
        raise RowError("A call is malformed.")
    arguments = ""
    for index, piece in enumerate(call[2].split('<|"|>')):
        if index % 2:
            arguments += json.dumps(piece)
        else:
            piece = re.sub(r"(?<=[:\[,])None(?=[,\]}])", "null", piece)  # older templates write None
            arguments += re.sub(r"(?<=[{,])[^{}\[\],:]+(?=:)", lambda key: json.dumps(key[0].strip()), piece)
    return [{"name": call[1].strip(), "arguments": arguments}]


def _read_xml(block: str, prompt: str) -> list[Any]:
    """`<function=NAME>` around `<parameter=KEY>` blocks. Values have no quotes, so schemas give types."""
    parameter = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
    function = re.fullmatch(r"<function=([^>\n]+)>(.*)</function>", block.strip(), re.DOTALL)
    if not function or parameter.sub("", function[2]).strip():
        raise RowError("A call is malformed.")
    name, body = function.groups()
    schemas = _parameter_schemas(name, prompt)
    pairs = [(key, _typed(text, _types_in(schemas.get(key)))) for key, text in parameter.findall(body)]
    return [{"name": name, "arguments": object_from_pairs(pairs)}]


def _parameter_schemas(name: str, prompt: str) -> dict[str, Any]:
    for line in re.findall(r'(?m)^\{"type": "function".*$', prompt):
        with suppress(RowError, KeyError, TypeError, ValueError):  # a user's schema may be malformed
            function = normalise_tools(line)[0]["function"]
            if function["name"] == name:
                return dict(function["parameters"]["properties"])
    return {}


def _types_in(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    choices = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(choices, list):
        return [kind for choice in choices for kind in _types_in(choice)]
    types = schema.get("type") or []
    return types if isinstance(types, list) else [types]


def _typed(text: str, types: list[Any]) -> Any:
    as_json = PYTHON_WORDS.get(text, text)
    if "string" in types or "str" in types:
        return None if as_json == "null" and "null" in types else text
    try:
        value = json.loads(as_json)
    except (ValueError, RecursionError):
        return text
    check_depth([value])
    if not types and isinstance(value, float) and repr(value) != text:
        return text  # a template would write the number 1.10 as 1.1, so this is text, such as a version
    return value


class CallFormat(NamedTuple):
    sign: str  # a regular expression that matches where the calls start
    read: Callable[[str, str], list[Any]]
    opener: str = ""
    closer: str = ""  # the tag that ends a call. If empty, all text after the first opener is one block


LLAMA = CallFormat(r"\A", _read_llama)  # bare JSON: the fallback if no other format matches
GEMMA = CallFormat(r"<\|tool_call>", _read_gemma, "<|tool_call>", "<tool_call|>")
CALL_FORMATS = (
    CallFormat(r"(?s)\A(?=.*<\|channel\|>)(?=.*<\|message\|>).*to=functions\.", _read_harmony),  # gpt-oss
    CallFormat(r"<tool_call>\s*<function=", _read_xml, "<tool_call>", "</tool_call>"),  # Qwen3.5
    CallFormat(r"<tool_call>", _read_json, "<tool_call>", "</tool_call>"),  # ChatML
    CallFormat(r"\[TOOL_CALLS\]", _read_mistral, "[TOOL_CALLS]"),
    CallFormat(r"<\|tool_call\|>", _read_json, "<|tool_call|>", "<|/tool_call|>"),  # Phi-4-mini
    CallFormat(r"functools\[", lambda block, _: ["[" + block], "functools["),  # Phi-4-mini too
    GEMMA,
)


def call_format(text: str) -> CallFormat:
    """The format of the first call in `text`. A server parses one format, and treats others as text."""
    starts = {each: found.start() for each in CALL_FORMATS if (found := re.search(each.sign, text))}
    return min(starts, key=starts.__getitem__, default=LLAMA)


def parse_calls(text: str, prompt: str = "") -> list[dict[str, Any]]:
    """The `name` and `arguments` of each tool call in `text`. Empty if any call is malformed."""
    text = without_thoughts(text)
    _, read, opener, closer = call_format(text)
    blocks = [text.partition(opener)[2] if opener else text]
    if closer:
        blocks = blocks[0].split(opener)
        if not all(closer in block for block in blocks):
            return []
        blocks = [block.partition(closer)[0] for block in blocks]
    try:
        items = [item for block in blocks for item in read(block, prompt)]
        return [call["function"] for item in items for call in normalise_calls(item, set())]
    except RowError:
        return []


def text_beside_calls(text: str) -> str:
    """The prose around the tool calls in `text`, which must hold calls and no reasoning."""
    found = call_format(text)
    before = text.partition(found.opener)[0] if found.opener else ""
    after = text.rpartition(found.closer)[2] if found is GEMMA else ""
    return (before + after).strip()


# --- Probes for a chat template that writes calls or reasoning in a format that cannot be read.


def sign_of_unread_calls(tokenizer: Tokenizer) -> str:
    """A substring that marks this template's tool calls, if we cannot parse them. Otherwise empty."""
    name = "probe_function"
    schema = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}}
    tool = {"type": "function", "function": {"name": name, "description": "F", "parameters": schema}}
    function = {"name": name, "arguments": {"x": "y"}}
    call = {"id": "call00001", "type": "function", "function": function}
    written = _as_trained(tokenizer, {"content": "", "tool_calls": [call]}, [tool])
    if not written or parse_calls(written) == [function]:
        return ""
    plain = _as_trained(tokenizer, {"content": "Yes"}, [tool])
    own_tags = [tag for tag in re.findall(r"<[^<>\n]+>|\[[A-Z_]+\]", written) if tag not in plain]
    before, _, after = without_thoughts(written).partition(name)
    return own_tags[0] if own_tags else before.strip() or after[:1]


def has_unread_reasoning(tokenizer: Tokenizer) -> bool:
    written = _as_trained(tokenizer, {"content": "Yes", "reasoning_content": "Probing."}, [])
    return "Probing." in without_thoughts(written)


def _as_trained(tokenizer: Tokenizer, fields: Message, tools: Tools) -> str:
    """The trained text of a reply with these `fields`, less its stop token. Empty if it is refused."""
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "weight": 1, **fields}]
    try:
        (sample,) = tokenizer.encode_conversation(Conversation(messages, tools), set())
    except RowError:
        return ""
    return tokenizer.decode(sample.tokens[sample.trained][:-1].tolist())

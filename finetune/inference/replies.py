"""Reads the reasoning and the tool calls in a model's text."""

import json
import re
from contextlib import suppress
from typing import Any

from finetune.data.forms.tools import normalise_calls, normalise_tools
from finetune.data.read.json_rows import check_depth, object_from_pairs
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, Message, RowError, Tools

# --- Gemma 4's calls: `call:NAME{key:value}`. That is JSON with bare keys, and `<|"|>` around raw strings.

QUOTE = '<|"|>'
BARE_KEY = re.compile(r"(?<=[{,])[^{}\[\],:]+(?=:)")
NONE = re.compile(r"(?<=[:\[,])None(?=[,\]}])")  # the templates' earlier revisions write null so


def read_gemma_call(block: str) -> dict[str, Any]:
    call = re.fullmatch(r"call:([^{]+)(\{.*)", block.strip(), re.DOTALL)
    if not call or block.count(QUOTE) % 2:
        raise RowError("A call is malformed.")
    arguments = ""
    for index, piece in enumerate(call[2].split(QUOTE)):
        is_string = index % 2 == 1
        if is_string:
            arguments += json.dumps(piece)
        else:
            arguments += BARE_KEY.sub(lambda key: json.dumps(key[0].strip()), NONE.sub("null", piece))
    return {"name": call[1].strip(), "arguments": arguments}


# --- gpt-oss's answers: messages with `<|end|>` between them, each a header, `<|message|>` and a body.

HARMONY = "to=functions."  # in the header of a call, before or after its channel
BODY = "<|message|>"


def is_harmony(text: str) -> bool:
    return "<|channel|>" in text and BODY in text


def split_harmony(text: str) -> tuple[str, str]:
    """The reasoning, and then the answer's text or a call with its header.

    Remarks before a call count as reasoning, since the chat template writes both in one place.
    """
    *earlier, last = text.removesuffix("<|end|>").split("<|end|>")
    thoughts = [message.partition(BODY)[2] for message in earlier]
    header, _, body = last.partition(BODY)
    if "to=" in header:
        answer = last
    elif "<|channel|>analysis" in header:  # it never came to an answer
        thoughts.append(body)
        answer = ""
    else:
        answer = body
    return "\n".join(thoughts), answer.strip()


def read_harmony_call(message: str) -> dict[str, Any]:
    header, _, body = message.partition(BODY)
    name = re.search(r"to=functions\.([^\s<]+)", header)
    if not name or "<|channel|>commentary" not in header:
        raise RowError("A call is not sent to a function on the commentary channel.")
    return {"name": name[1], "arguments": body}


# --- Qwen3.5's calls: `<function=NAME>` around `<parameter=KEY>` blocks, in which strings have no quotes.

XML = "<function="
FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
LISTED_TOOL = re.compile(r'^\{"type": "function".*$', re.MULTILINE)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them


def read_xml_call(block: str, prompt: str) -> dict[str, Any]:
    function = FUNCTION.fullmatch(block.strip())
    if not function or PARAMETER.sub("", function[2]).strip():
        raise RowError("A call is malformed.")
    name, body = function.groups()
    schemas = _schemas_of_parameters(name, prompt)
    pairs = [(key, _value(text, _types_of(schemas.get(key)))) for key, text in PARAMETER.findall(body)]
    return {"name": name, "arguments": object_from_pairs(pairs)}


def _schemas_of_parameters(name: str, prompt: str) -> dict[str, Any]:
    for line in LISTED_TOOL.findall(prompt):
        with suppress(RowError, KeyError, TypeError, ValueError):  # a schema is whatever its author wrote
            function = normalise_tools(line)[0]["function"]
            if function["name"] == name:
                return dict(function["parameters"]["properties"])
    return {}


def _types_of(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    choices = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(choices, list):
        return [kind for choice in choices for kind in _types_of(choice)]
    types = schema.get("type") or []
    return types if isinstance(types, list) else [types]


def _value(text: str, types: list[Any]) -> Any:
    as_json = PYTHON_WORDS.get(text, text)
    if "string" in types or "str" in types:
        return None if as_json == "null" and "null" in types else text
    try:
        value = json.loads(as_json)
    except (ValueError, RecursionError):
        return text
    check_depth([value])
    if not types and isinstance(value, float) and repr(value) != text:
        return text  # a template would not write a number so: 1.10 may be a version
    return value


# --- The reasoning and the tool calls in a model's text, in each format that a server looks for.

TAGGED = "<tool_call>"  # around JSON, or around Qwen3.5's XML
MISTRAL = "[TOOL_CALLS]"
GEMMA = "<|tool_call>"
PHI = "<|tool_call|>"
FUNCTOOLS = "functools["  # Phi-4-mini's other spelling
MARKERS = (TAGGED, MISTRAL, GEMMA, PHI, FUNCTOOLS)
CLOSERS = {TAGGED: "</tool_call>", GEMMA: "<tool_call|>", PHI: "<|/tool_call|>"}

THOUGHT_START = re.compile(r"\A\s*(<think>|\[THINK\]|<\|channel>thought)")
THOUGHT_END = re.compile(r"</think>|\[/THINK\]|<channel\|>")


def split_thoughts(text: str) -> tuple[str, str]:
    """The reasoning, and what follows it. The prompt may have opened the reasoning."""
    if is_harmony(text):
        return split_harmony(text)
    *thoughts, answer = THOUGHT_END.split(text)
    reasoning = "\n".join(THOUGHT_START.sub("", thought).strip() for thought in thoughts)
    return reasoning, answer.strip()


def without_thoughts(text: str) -> str:
    _, answer = split_thoughts(text)
    return answer


def without_empty_thoughts(text: str) -> str:
    """Some templates put the marks of reasoning around every answer, even a bare label."""
    reasoning, answer = split_thoughts(text)
    has_marks = answer != text.strip()
    return answer if has_marks and not reasoning.strip() else text


def call_marker(text: str) -> str:
    """What opens the first call. Empty for Llama's calls, which are bare JSON."""
    if is_harmony(text) and HARMONY in text:
        return HARMONY
    return min((marker for marker in MARKERS if marker in text), key=text.index, default="")


def call_format(text: str) -> str:
    """A name for the format. A server reads one, and takes calls in any other for plain text."""
    marker = call_marker(text)
    if marker == TAGGED and text.partition(TAGGED)[2].lstrip().startswith(XML):
        return XML
    return marker


def text_beside_calls(text: str) -> str:
    """Of a text that holds calls and no reasoning."""
    marker = call_marker(text)
    if marker in ("", HARMONY):
        return ""
    before = text.partition(marker)[0]
    after = text.rpartition(CLOSERS[GEMMA])[2] if marker == GEMMA else ""
    return (before + after).strip()


def parse_calls(text: str, prompt: str = "") -> list[dict[str, Any]]:
    """Each call's `name` and `arguments`. There are none if any of them is malformed.

    XML does not tell 1 from "1", so its types come from the tools that `prompt` lists.
    """
    try:
        items = _written_calls(without_thoughts(text), prompt)
        return [call["function"] for item in items for call in normalise_calls(item, set())]
    except RowError:
        return []


def _written_calls(text: str, prompt: str) -> list[Any]:
    """Each item is a call, or the JSON text of one or several."""
    kind = call_format(text)
    if kind == XML:
        return [read_xml_call(block, prompt) for block in _blocks(text, TAGGED)]
    if kind == GEMMA:
        return [read_gemma_call(block) for block in _blocks(text, GEMMA)]
    if kind in (TAGGED, PHI):
        return _blocks(text, kind)
    if kind == HARMONY:
        return [read_harmony_call(text)]
    if kind == MISTRAL:
        return [_read_mistral_call(block) for block in text.split(MISTRAL)[1:]]
    if kind == FUNCTOOLS:
        return ["[" + text.partition(FUNCTOOLS)[2]]
    if re.search(r'"(arguments|parameters)"\s*:', text):
        return [text.removeprefix("<|python_tag|>")]
    return []


def _blocks(text: str, marker: str) -> list[str]:
    """What stands between each marker and its closer."""
    blocks = [block.partition(CLOSERS[marker]) for block in text.split(marker)[1:]]
    if not all(closer for _, closer, _ in blocks):
        raise RowError("A call is not closed.")
    return [body for body, _, _ in blocks]


def _read_mistral_call(block: str) -> Any:
    """A JSON list up to v7; then name[CALL_ID]id[ARGS]{...}, and from v13 name[ARGS]{...}."""
    name, found, arguments = block.partition("[ARGS]")
    if not found:
        return block
    return {"name": name.partition("[CALL_ID]")[0].strip(), "arguments": arguments}


# --- Finds out whether a chat format writes calls or reasoning in a way that tool_calls.py cannot read.

UNREAD_CALLS = "Tool calls in this model's format cannot be read"
NAME = "probe_function"
THOUGHT = "Probing."
TAG = re.compile(r"<[^<>\n]+>|\[[A-Z_]+\]")


def sign_of_unread_calls(tokenizer: Tokenizer) -> str:
    """A text that stands in each of the format's calls. Empty if they can be read, or it has none."""
    schema = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}}
    tool = {"type": "function", "function": {"name": NAME, "description": "F", "parameters": schema}}
    function = {"name": NAME, "arguments": {"x": "y"}}
    call = {"id": "call00001", "type": "function", "function": function}
    written = _as_written(tokenizer, {"content": "", "tool_calls": [call]}, [tool])
    if not written or parse_calls(written) == [function]:
        return ""
    plain = _as_written(tokenizer, {"content": "Yes"}, [tool])
    own_tags = [tag for tag in TAG.findall(written) if tag not in plain]
    if own_tags:
        return own_tags[0]
    before, _, after = without_thoughts(written).partition(NAME)
    return before.strip() or after[:1]


def has_unread_reasoning(tokenizer: Tokenizer) -> bool:
    written = _as_written(tokenizer, {"content": "Yes", "reasoning_content": THOUGHT}, [])
    return THOUGHT in without_thoughts(written)


def _as_written(tokenizer: Tokenizer, fields: Message, tools: Tools) -> str:
    """A reply as it is trained, without its stop token. Empty if the format cannot hold it."""
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "weight": 1, **fields}]
    try:
        (sample,) = tokenizer.encode_conversation(Conversation(messages, tools), set())
    except RowError:
        return ""
    return tokenizer.decode(sample.tokens[sample.trained][:-1].tolist())

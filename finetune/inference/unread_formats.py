"""Finds out whether a chat format writes calls or reasoning in a way that tool_calls.py cannot read."""

import re

from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, Message, RowError, Tools
from finetune.inference.tool_calls import parse_calls, without_thoughts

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

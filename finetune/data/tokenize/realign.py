"""Finds a reply whose template does not write the serving prompt before it."""

import re
from os.path import commonprefix
from typing import Any

from finetune.data.tokenize.jinja import MARK, USE_CHATML, ChatTemplate, opens_thought
from finetune.data.types import Message, RowError, Tools

GEMMA_OPENS = "<|channel>thought\n"
GEMMA_CLOSES = "<channel|>"


def realigned_reply(template: ChatTemplate, messages: list[Message], tools: Tools) -> str:
    """For a reply that changes the text before it: compare only what follows the previous message."""
    *history, reply = messages
    previous = history[-1]
    history = _with_marked_end(history)
    _, in_prompt, header = template.render(history, tools, prompt=True).rpartition(MARK)
    _, in_whole, rest = template.render([*history, reply], tools).rpartition(MARK)
    if not (in_prompt and in_whole):
        raise RowError(
            f"The chat template drops the message before a reply. To keep it, {USE_CHATML}.",
            f"a {previous['role']} message",
        )
    # Compare whole tags and words: `<think>` and `</think>` share nothing.
    words: list[Any] = [re.findall(r"<[^<>\s]+>|\w+|.", text, re.DOTALL) for text in (header, rest)]
    shared = len("".join(commonprefix(words)))
    only_in_prompt = header[shared:]
    rest = rest[shared:]
    if opens_thought(header):
        closing = "\n</think>\n\n" if header.endswith("\n") else "</think>"
        return rest if "</think>" in rest else closing + rest
    if header.endswith(GEMMA_OPENS):  # after a tool's result, with thinking on
        return rest.removeprefix(GEMMA_OPENS) if GEMMA_CLOSES in rest else GEMMA_CLOSES + rest
    has_reasoning = reply.get("reasoning_content") or "</think>" in reply["content"]
    if only_in_prompt.strip() and has_reasoning:
        raise RowError(
            "The reply has reasoning, but the chat template's prompt rules it out. "
            f"Switch reasoning on in `chat_template_kwargs`, remove it from the row, or {USE_CHATML}.",
            f"the prompt ends with {header[-60:]!r}",
        )
    return rest


def _with_marked_end(history: list[Message]) -> list[Message]:
    """Marks the last message, and the text beside the calls that it answers: Gemma 4 writes that later."""
    marked = list(history)
    last = len(history) - 1
    for index in range(last, -1, -1):
        message = history[index]
        if index == last or (message.get("tool_calls") and message["content"].strip()):
            marked[index] = message | {"content": message["content"] + MARK}
        if message["role"] != "tool":
            break
    return marked

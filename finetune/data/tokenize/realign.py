"""Finds a reply whose template does not write the serving prompt before it."""

import re
from os.path import commonprefix

from finetune.data.tokenize.jinja import MARK, USE_CHATML, ChatTemplate, opens_thought
from finetune.data.tokenize.shared import any_of
from finetune.data.types import Message, RowError, Tools

GEMMA_OPENS = "<|channel>thought\n"
GEMMA_CLOSES = "<channel|>"
COHERE_EMPTY = "<|START_THINKING|><|END_THINKING|>"
THOUGHT_TAGS = any_of(["<think>", "</think>", GEMMA_OPENS, GEMMA_CLOSES, COHERE_EMPTY])
WORD = re.compile(r"<[^<>\s]+>|\w+|\S")  # whole tags, since `<think>` and `</think>` share nothing


def realigned_reply(template: ChatTemplate, messages: list[Message], tools: Tools, unwanted: str) -> str:
    """For a reply that changes the text before it: compare only what follows the previous message.

    `unwanted` is a header that may stand before the reply, though its prompt has none.
    """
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
    only_in_prompt, rest = _after_shared_words(header, rest)
    if THOUGHT_TAGS.sub("", only_in_prompt).strip():
        plain = {"role": "assistant", "content": MARK}
        plain_header = template.render([*history, plain], tools).rpartition(MARK)[0].rpartition(MARK)[2]
        rest = _without_own_header(rest, header, plain_header)
    rest = rest.removeprefix(unwanted)
    if opens_thought(header):
        closing = "\n</think>\n\n" if header.endswith("\n") else "</think>"
        return rest if "</think>" in rest else closing + rest
    if header.endswith(GEMMA_OPENS):  # after a tool's result, with thinking on
        return rest.removeprefix(GEMMA_OPENS) if GEMMA_CLOSES in rest else GEMMA_CLOSES + rest
    has_reasoning = reply.get("reasoning_content") or "</think>" in reply["content"]
    if only_in_prompt.strip() and has_reasoning:
        from finetune.data.tokenize.reasoning_switch import advice_on_reasoning

        raise RowError(
            "The reply has reasoning, but the chat template's prompt rules it out. "
            f"{advice_on_reasoning(template)}, remove it from the row, or {USE_CHATML}.",
            f"the prompt ends with {header[-60:]!r}",
        )
    return rest


def _after_shared_words(header: str, text: str) -> tuple[str, str]:
    """What is left of each after their common start. The white space between its words may differ."""
    ends = 0, 0
    for ours, theirs in zip(WORD.finditer(header), WORD.finditer(text), strict=False):
        if ours[0] != theirs[0]:
            break
        ends = ours.end(), theirs.end()
    header = header[ends[0] :]
    text = text[ends[1] :]
    shared = len(commonprefix([_leading_space(header), _leading_space(text)]))
    return header[shared:], text[shared:]


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _without_own_header(rest: str, header: str, plain_header: str) -> str:
    """The prompt has words that the reply's header lacks. That header must still end as the prompt does."""
    _, own = _after_shared_words(header, plain_header)
    own = THOUGHT_TAGS.split(own)[0]
    words = WORD.findall(own)
    if not words:
        return rest
    ends_alike = WORD.findall(THOUGHT_TAGS.sub("", header))[-1] == words[-1]
    if not (ends_alike and rest.startswith(own.rstrip())):
        raise RowError(
            "The chat template writes one header in its prompt and another before a reply, so the reply's "
            f"start is unclear. Make them the same, or {USE_CHATML}.",
            f"{header[-60:]!r} and {plain_header[-60:]!r}",
        )
    return _after_shared_words(own, rest)[1]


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

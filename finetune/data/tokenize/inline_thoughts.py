"""Replies that open with `<think>...</think>`, for templates that would take it for a part of the answer."""

import re

from finetune.data.tokenize.jinja import MARK, ChatTemplate, for_template
from finetune.data.types import Message, RowError

MOVED = "reasoning in `<think>` tags moved to where the chat template wants it"
INLINE = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def wants_thoughts_apart(template: ChatTemplate) -> bool:
    """Whether it has a place for reasoning, which it does not fill from a reply's `<think>` tags."""
    user = {"role": "user", "content": "Hi"}
    apart = for_template({"role": "assistant", "content": "Yes", "reasoning_content": MARK})
    inline = {"role": "assistant", "content": f"<think>\n{MARK}\n</think>\n\nYes"}
    try:
        written_apart = template.render([user, apart], [])
        written_inline = template.render([user, inline], [])
    except RowError:
        return False
    return MARK in written_apart and written_inline.count("</think>") > written_apart.count("</think>")


def move_thoughts(messages: list[Message], notes: set[str]) -> list[Message]:
    moved = []
    for message in messages:
        inline = INLINE.match(message["content"])
        if inline and message["role"] == "assistant":
            notes.add(MOVED)
            thoughts = [message.get("reasoning_content"), inline[1].strip()]
            message = message | {"content": message["content"][inline.end() :]}
            if any(thoughts):
                message["reasoning_content"] = "\n".join(filter(None, thoughts))
        moved.append(message)
    return moved

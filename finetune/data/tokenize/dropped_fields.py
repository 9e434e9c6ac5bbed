"""Templates ignore what they do not know. Mark every field of a row, render it, and look for the marks."""

import re
from collections.abc import Hashable

from finetune.data.tokenize.jinja import USE_CHATML
from finetune.data.tokenize.replies import ReplyFinder
from finetune.data.types import Message, RowError, Tools, is_trained

MARKS = re.compile(r"QZ\d+XJ")
CONTENT = {
    "system": "a `system` message",
    "user": "a `user` message",
    "assistant": "a reply's `content`",
    "tool": "a `tool` result",
}


def shape_of(messages: list[Message], tools: Tools) -> Hashable:
    """Rows of one shape lose the same fields, so one check serves them all."""
    return len(tools), *(
        (
            message["role"],
            is_trained(message),
            bool(message["content"]),
            "</think>" in message["content"],
            bool(message.get("reasoning_content")),
            bool(message.get("name")),
            len(message.get("tool_calls") or []),
        )
        for message in messages
    )


def check_nothing_dropped(finder: ReplyFinder, messages: list[Message], tools: Tools) -> None:
    expected: dict[str, tuple[str, bool]] = {}  # mark -> its field, and whether it must be trained

    def mark(field: str, trained: bool = False) -> str:
        text = f"QZ{len(expected)}XJ"
        expected[text] = (field, trained)
        return text

    marked_tools = [
        tool | {"function": tool["function"] | {"name": tool["function"]["name"] + mark("`tools`")}}
        for tool in tools
    ]
    marked = []
    for message in messages:
        message = dict(message)
        trained = is_trained(message)
        calls = message.get("tool_calls") or []
        if message["content"]:
            field = "the text beside `tool_calls`" if calls else CONTENT[message["role"]]
            message["content"] += mark(field, trained)
        # Leaving reasoning out of the history is deliberate, so only a trained reply needs it.
        if trained and "</think>" in message["content"]:
            ending = mark("the reasoning before `</think>`", True) + "</think>"
            message["content"] = message["content"].replace("</think>", ending, 1)
        if trained and message.get("reasoning_content"):
            message["reasoning_content"] += mark("`reasoning_content`", True)
        if message.get("name") and message["role"] != "tool":  # a result's name only repeats its call's
            message["name"] += mark("a message's `name`")
        if calls:
            message["tool_calls"] = []
        for call in calls:
            name = call["function"]["name"] + mark("`tool_calls`", trained)
            arguments = call["function"]["arguments"] | {"mark": mark("a call's `arguments`", trained)}
            message["tool_calls"].append(call | {"function": {"name": name, "arguments": arguments}})
        marked.append(message)

    anywhere: set[str] = set()
    in_replies: set[str] = set()
    for text, replies in finder.parts(marked, marked_tools):
        anywhere.update(MARKS.findall(text))
        for start, end in replies:
            in_replies.update(MARKS.findall(text, start, end))
    for text, (field, trained) in expected.items():
        found = in_replies if trained else anywhere
        if text not in found:
            raise RowError(f"The chat template drops {field}. Remove that from the row, or {USE_CHATML}.")

"""Templates ignore what they do not know. Mark every field of a row, render it, and look for the marks."""

import re
from collections.abc import Hashable

from finetune.data.tokenize.jinja import USE_CHATML, ChatTemplate, for_template
from finetune.data.tokenize.replies import ReplyFinder
from finetune.data.types import Message, RowError, Tools, is_trained

MARKS = re.compile(r"QZ\d+XJ")
CONTENT = {
    "system": "a `system` message",
    "user": "a `user` message",
    "assistant": "a reply's `content`",
    "tool": "a `tool` result",
}
LATER_CALLS = "all but the first of a reply's `tool_calls`"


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
    marked, marked_tools, expected = _marked(messages, tools)
    anywhere: set[str] = set()
    in_replies: set[str] = set()
    for text, replies, _ in finder.parts(marked, marked_tools):
        anywhere.update(MARKS.findall(text))
        for start, end in replies:
            in_replies.update(MARKS.findall(text, start, end))
    for text, (field, trained) in expected.items():
        found = in_replies if trained else anywhere
        if text not in found:
            mend = "Remove that from the row"
            if field == LATER_CALLS:
                mend = "Give each call a reply of its own"
            elif "reasoning" in field and finder.header.rstrip().endswith("</think>"):
                from finetune.data.tokenize.reasoning_switch import advice_on_reasoning

                mend = f"{advice_on_reasoning(finder.template)}, remove it from the row"
            raise RowError(f"The chat template drops {field}. {mend}, or {USE_CHATML}.")


def dropped_from_prompt(template: ChatTemplate, messages: list[Message], tools: Tools) -> list[str]:
    marked, marked_tools, expected = _marked([message | {"weight": 0} for message in messages], tools)
    prompt = template.render([for_template(message) for message in marked], marked_tools, prompt=True)
    return [field for text, (field, _) in expected.items() if text not in prompt]


def _marked(
    messages: list[Message], tools: Tools
) -> tuple[list[Message], Tools, dict[str, tuple[str, bool]]]:
    """Copies with a mark in every field, and what each mark stands for."""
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
        for index, call in enumerate(calls):
            name = call["function"]["name"] + mark(LATER_CALLS if index else "`tool_calls`", trained)
            field = LATER_CALLS if index else "a call's `arguments`"
            arguments = call["function"]["arguments"] | {"mark": mark(field, trained)}
            message["tool_calls"].append(call | {"function": {"name": name, "arguments": arguments}})
        marked.append(message)
    return marked, marked_tools, expected

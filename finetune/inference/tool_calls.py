"""The tool calls in a model's text, in each format that a server looks for."""

import re
from typing import Any

from finetune.data.forms.tools import normalise_calls
from finetune.data.types import RowError

TAGGED = "<tool_call>"
MISTRAL = "[TOOL_CALLS]"


def without_thoughts(text: str) -> str:
    return re.split(r"</think>|\[/THINK\]", text)[-1].strip()


def call_marker(text: str) -> str:
    """Empty for Llama's calls, which are bare JSON."""
    return next((marker for marker in (TAGGED, MISTRAL) if marker in text), "")


def parse_calls(text: str) -> list[dict[str, Any]]:
    """Each call's `name` and `arguments`. There are none if any of them is malformed."""
    text = without_thoughts(text)
    marker = call_marker(text)
    items: list[Any] = []
    if marker == TAGGED:
        blocks = [block.partition("</tool_call>") for block in text.split(TAGGED)[1:]]
        items = [body for body, _, _ in blocks] if all(closed for _, closed, _ in blocks) else []
    elif marker == MISTRAL:
        for block in text.split(MISTRAL)[1:]:  # a JSON list up to v7; then name[CALL_ID]id[ARGS]{...}
            name, found, arguments = block.partition("[ARGS]")
            name = name.partition("[CALL_ID]")[0].strip()
            items.append({"name": name, "arguments": arguments} if found else block)
    elif re.search(r'"(arguments|parameters)"\s*:', text):
        items = [text.removeprefix("<|python_tag|>")]
    try:
        return [call["function"] for item in items for call in normalise_calls(item, set())]
    except RowError:
        return []

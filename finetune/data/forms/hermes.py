"""Hermes' function-calling data, whose messages hold the tags that a chat template would write."""

import re

from finetune.data.types import Message, Tools


def lists_tools(system: str, tools: Tools) -> bool:
    listed = system.partition("<tools>")[2].rpartition("</tools>")[0]
    return all(re.search(f"[\"']{re.escape(tool['function']['name'])}[\"']", listed) for tool in tools)


def without_result_tags(message: Message, notes: set[str]) -> Message:
    """For a template that writes them itself. The tags between several results stay, as it has them too."""
    text = message["content"].strip()
    if message["role"] != "tool" or not re.fullmatch(r"(?s)<tool_response>.*</tool_response>", text):
        return message
    notes.add("a tool result's own <tool_response> tags are left to the chat template")
    return message | {
        "content": text.removeprefix("<tool_response>").removesuffix("</tool_response>").strip("\n")
    }

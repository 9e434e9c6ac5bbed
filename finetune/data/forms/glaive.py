"""Glaive's function-calling data, which holds a whole conversation, and its tools, as marked-up text."""

import re
from typing import Any

ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_SPEAKER = re.compile(r"(?:^|(?<=\n)|(?<=<\|endoftext\|>) *)(USER|ASSISTANT|FUNCTION RESPONSE):")
_QUOTED_CALL = re.compile(r"""(\s*\{\s*"name":\s*"[^"]*",\s*"arguments":\s*)'(.*)'\s*\}\s*""", re.DOTALL)


def is_glaive_chat(text: str) -> bool:
    return bool(_SPEAKER.match(text.lstrip()))


def split_glaive_chat(text: str) -> list[dict[str, Any]]:
    pieces = _SPEAKER.split(text.lstrip())
    messages = []
    for speaker, body in zip(pieces[1::2], pieces[2::2], strict=True):
        body = body.strip().removesuffix("<|endoftext|>").strip()
        message = {"role": ROLES[speaker], "content": body}
        if speaker == "ASSISTANT" and "<functioncall>" in body:
            before, _, message["tool_calls"] = body.partition("<functioncall>")
            message["content"] = before.strip()
        messages.append(message)
    return messages


def split_glaive_system(text: str) -> tuple[str, str]:
    """The system prompt, and the tools that Glaive's lists. The chat template will list them its own way."""
    if not text.startswith("SYSTEM: "):
        return text, ""
    prompt, _, tools = text.removeprefix("SYSTEM: ").partition("Use them if required -")
    if not tools.strip():
        return prompt.strip(), ""
    return prompt + "Use them if required.", tools


def unquote_glaive_call(text: str) -> str:
    """Glaive puts a call's arguments between single quotes, which is not JSON."""
    call = _QUOTED_CALL.fullmatch(text)
    if not call:
        return text
    opening, arguments = call.groups()
    return opening + arguments.replace("\\'", "'") + "}"

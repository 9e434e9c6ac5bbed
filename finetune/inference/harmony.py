"""gpt-oss's answers: messages with `<|end|>` between them, each a header, `<|message|>` and a body."""

import re
from typing import Any

from finetune.data.types import RowError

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

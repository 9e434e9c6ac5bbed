"""Splits a conversation stored as one text, in a model's chat format or Anthropic's or Glaive's."""

import re

from finetune.data.types import Message, RowError

END_MARKER = re.compile(
    r"<\|(?:endoftext|end_of_text|im_end|eot_id|end|return)\|>|</s>|<eos>|<end_of_turn>|<｜end▁of▁sentence｜>"
)
BEGIN = r"\s*(?:(?:<s>|<bos>|<\|(?:begin_of_text|startoftext|endoftext)\|>|<｜begin▁of▁sentence｜>)\s*)*"
HEADERS = (  # the start of a turn, with its role, in the formats that we can split
    re.compile(r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>)"),
    re.compile(r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n"),
    re.compile(r"<start_of_turn>(\w+)\n"),
    re.compile(r"<\|(system|user|assistant)\|>\n?"),
)
OPENERS = (  # the start of a turn in any known format
    r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|(?:system|user|assistant)\|>|<\|start\|>"
    r"|<\|turn>|<\|START_OF_TURN_TOKEN\|>|<｜(?:User|Assistant)｜>|\[/?INST\]|\[SYSTEM_PROMPT\]|\[gMASK\]"
)
FORMAT_START = re.compile(rf"{BEGIN}(?:{OPENERS})|<｜begin▁of▁sentence｜>")
# Text that a chat template writes. Left inside a message, it would be written twice.
TEMPLATE_TEXT = re.compile(rf"{OPENERS}|<\|\w+\|>|^Cutting Knowledge Date:")
FORMATTED = (
    "The text is already in a model's chat format, and cannot be taken apart safely. "
    "Give the conversation as `messages`; the chat template is applied for you."
)
DIALOGUE_HEADER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
GLAIVE_HEADER = re.compile(r"(?:^|(?<=\n)|(?<=<\|endoftext\|>) *)(USER|ASSISTANT|FUNCTION RESPONSE):")


def without_end_marker(text: str, prompts: list[str], notes: set[str]) -> str:
    """Strips a trailing marker like `</s>`, which older trainers needed, unless the row uses it as text."""
    kept = text.rstrip()
    for marker in reversed(END_MARKER.findall(text[-100:])):
        if not kept.endswith(marker):
            break
        kept = kept.removesuffix(marker).rstrip()
    removed = END_MARKER.findall(text[len(kept) :])
    closes_a_tag = "</s>" in removed and "<s>" in kept[1:]  # HTML's strikethrough
    if not removed or closes_a_tag or any(marker in said for marker in removed for said in (kept, *prompts)):
        return text
    notes.add("an end marker after the text is replaced by the model's own")
    return kept


def is_formatted(text: str) -> bool:
    """Whether `text` is already in a model's chat format. Text that only mentions a marker is not."""
    return bool(FORMAT_START.match(text)) and len(re.findall(OPENERS, text)) > 1


def is_dialogue(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def split_transcript(text: str, notes: set[str]) -> list[Message]:
    """Splits a text for which `is_dialogue` or `is_formatted` is true into messages."""
    if is_dialogue(text):
        notes.add("`Human:` and `Assistant:` text is read as a conversation")
        return _split(text, DIALOGUE_HEADER)
    fitting = [
        each for each in HEADERS if (at := each.search(text)) and re.fullmatch(BEGIN, text[: at.start()])
    ]
    if not fitting:
        raise RowError(FORMATTED, repr(text[:60]))
    messages = _split(text, fitting[0])
    for index, message in enumerate(messages):
        content, *after = END_MARKER.split(message["content"])
        starts_another = index > 0 and message["role"] == "system"
        if starts_another or "".join(after).strip() or TEMPLATE_TEXT.search(content):
            raise RowError(FORMATTED, repr(message["content"][:60]))
        message["content"] = content
    notes.add("text that is already in a chat format is read as a conversation")
    return messages


def _split(text: str, header: re.Pattern[str]) -> list[Message]:
    _, *pieces = header.split(text)
    return [{"role": role, "content": body} for role, body in zip(pieces[::2], pieces[1::2], strict=True)]


def split_glaive_chat(text: str) -> list[Message]:
    messages = _split(text.lstrip(), GLAIVE_HEADER)
    for message in messages:
        body = message["content"].strip().removesuffix("<|endoftext|>")
        if message["role"] == "ASSISTANT" and "<functioncall>" in body:
            body, _, message["tool_calls"] = body.rstrip().partition("<functioncall>")
        message["content"] = body.strip()
    return messages


def split_glaive_system(text: str) -> tuple[str, str]:
    """The system prompt, and the tools that it lists. The chat template will list them in its own way."""
    prompt, _, tools = text.removeprefix("SYSTEM: ").partition("Use them if required -")
    return (prompt + "Use them if required.", tools) if tools.strip() else (prompt.strip(), "")

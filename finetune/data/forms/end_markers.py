"""An end-of-text marker that was typed after an answer, as older trainers demanded. We add the real one."""

import re

from finetune.data.types import Message

END_MARKER = re.compile(
    r"<\|(?:endoftext|end_of_text|im_end|eot_id|end|return)\|>|</s>|<eos>|<end_of_turn>|<｜end▁of▁sentence｜>"
)


def without_end_marker(text: str, prompts: list[str], notes: set[str]) -> str:
    """A marker that the row also has elsewhere is its subject, and stays."""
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


def trim_reply(reply: Message, messages: list[Message], notes: set[str]) -> None:
    """In a conversation, a marker that ends a sentence ("It is </s>") is one of its words."""
    text = reply["content"]
    if not re.search(r"[\w:] <[^<]*$", text[-100:]):
        prompts = [message["content"] for message in messages if message["role"] != "assistant"]
        reply["content"] = without_end_marker(text, prompts, notes)

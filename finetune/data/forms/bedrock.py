"""Amazon Bedrock's Converse form, in which a block's key says what it is."""

from typing import Any

from finetune.data.forms.parts import HIDDEN_REASONING, split_off_results
from finetune.data.forms.shapes import filled
from finetune.data.forms.values import NO_MEDIA, as_text
from finetune.data.types import RowError
from finetune.field_names import MEDIA


def from_bedrock(message: dict[str, Any], notes: set[str]) -> list[dict[str, Any]]:
    parts = []
    for written in message["content"]:
        block = _without_media(written)
        if "text" in block:
            parts.append({"type": "text"} | block)
        elif "tool_use" in block:
            call = filled(block.pop("tool_use"))
            call["id"] = call.pop("tool_use_id", None)
            parts.append(block | {"type": "tool_call", "value": call})
        elif "tool_result" in block:
            parts.append(_result(filled(block["tool_result"])))
        elif "reasoning_text" in filled(block.get("reasoning_content")):
            thought = filled(block.pop("reasoning_content"))["reasoning_text"]
            text = thought.get("text") if isinstance(thought, dict) else thought
            parts.append(block | {"type": "reasoning", "text": text})
        elif "redacted_content" in filled(block.get("reasoning_content")):
            notes.add(HIDDEN_REASONING)
        elif block.keys() != {"cache_point"}:
            parts.append(written)
    return split_off_results(message, parts)


def _result(result: dict[str, Any]) -> dict[str, Any]:
    content = result.pop("content", "")
    if isinstance(content, list):
        texts = []
        for written in content:
            block = _without_media(written)
            texts.append(as_text(block.get("text", block.get("json", written)), "tool result"))
        content = "\n".join(texts)
    call_id = result.pop("tool_use_id", None)
    return result | {"role": "tool", "tool_call_id": call_id, "content": content}


def _without_media(written: Any) -> dict[str, Any]:
    block = filled(written)
    media = MEDIA.intersection(block)
    if media:
        raise RowError(NO_MEDIA, f"`{min(media)}`")
    return block

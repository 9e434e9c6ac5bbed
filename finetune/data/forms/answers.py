"""An answer that is more than text: calls, as in xLAM, or spans of the context, as in SQuAD."""

from typing import Any

from finetune.data.forms.shapes import filled, is_call, is_message
from finetune.data.forms.values import as_text
from finetune.data.read.json_values import parse_values
from finetune.data.types import RowError


def structured_reply(answer: Any, has_tools: bool, notes: set[str]) -> dict[str, Any] | None:
    """None for any other answer. Text that spells a call is one only where the row offers tools."""
    items = _items(answer)
    if items and all(map(is_call, items)) and (has_tools or not isinstance(answer, str)):
        return {"tool_calls": items}
    if items and all({"text", "answer_start"} <= filled(item).keys() for item in items):
        return {"content": _first_span(items, notes)}
    if len(items) == 1 and _is_a_response(items[0]):
        raise RowError(
            "The answer is a service's whole response. Give only the reply in it, "
            "or to train on this very JSON, write the row as `messages`."
        )
    if filled(answer).get("tool_calls") or filled(answer).get("function_call"):
        return answer  # a reply that lacks only its role
    return None


def _is_a_response(item: Any) -> bool:
    """OpenAI's `choices`, or Gemini's `candidates`. A quiz's choices have none of their keys."""
    listed = filled(item).get("choices") or filled(item).get("candidates")
    first = filled(listed[0]) if isinstance(listed, list) and listed else {}
    return "finish_reason" in first or any(is_message(first.get(key)) for key in ("message", "content"))


def _items(answer: Any) -> list[Any]:
    if isinstance(answer, str):  # a table's cell
        try:
            values = parse_values(answer, "")
        except RowError:
            if answer.startswith("{'text': ") and "'answer_start': " in answer:
                raise RowError(
                    "The answer is Python's text of an object. Write it with json.dumps."
                ) from None
            return []
        answer = values[0] if len(values) == 1 else values
    return answer if isinstance(answer, list) else [answer]


def _first_span(spans: list[Any], notes: set[str]) -> str:
    texts = []
    for span in spans:
        text = filled(span)["text"]
        texts += text if isinstance(text, list) else [text]
    if not texts:
        raise RowError("The question has no answer. Write the reply that it should get, or remove the row.")
    if any(text != texts[0] for text in texts):
        notes.add("of several accepted answers, the first is trained")
    return as_text(texts[0], "answer")

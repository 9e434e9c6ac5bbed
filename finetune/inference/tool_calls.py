"""The reasoning and the tool calls in a model's text, in each format that a server looks for."""

import re
from typing import Any

from finetune.data.forms.tools import normalise_calls
from finetune.data.types import RowError
from finetune.inference.gemma_calls import read_gemma_call
from finetune.inference.harmony import HARMONY, is_harmony, read_harmony_call, split_harmony
from finetune.inference.xml_calls import XML, read_xml_call

TAGGED = "<tool_call>"  # around JSON, or around Qwen3.5's XML
MISTRAL = "[TOOL_CALLS]"
GEMMA = "<|tool_call>"
PHI = "<|tool_call|>"
FUNCTOOLS = "functools["  # Phi-4-mini's other spelling
MARKERS = (TAGGED, MISTRAL, GEMMA, PHI, FUNCTOOLS)
CLOSERS = {TAGGED: "</tool_call>", GEMMA: "<tool_call|>", PHI: "<|/tool_call|>"}

THOUGHT_START = re.compile(r"\A\s*(<think>|\[THINK\]|<\|channel>thought)")
THOUGHT_END = re.compile(r"</think>|\[/THINK\]|<channel\|>")


def split_thoughts(text: str) -> tuple[str, str]:
    """The reasoning, and what follows it. The prompt may have opened the reasoning."""
    if is_harmony(text):
        return split_harmony(text)
    *thoughts, answer = THOUGHT_END.split(text)
    reasoning = "\n".join(THOUGHT_START.sub("", thought).strip() for thought in thoughts)
    return reasoning, answer.strip()


def without_thoughts(text: str) -> str:
    _, answer = split_thoughts(text)
    return answer


def without_empty_thoughts(text: str) -> str:
    """Some templates put the marks of reasoning around every answer, even a bare label."""
    reasoning, answer = split_thoughts(text)
    has_marks = answer != text.strip()
    return answer if has_marks and not reasoning.strip() else text


def call_marker(text: str) -> str:
    """What opens the first call. Empty for Llama's calls, which are bare JSON."""
    if is_harmony(text) and HARMONY in text:
        return HARMONY
    return min((marker for marker in MARKERS if marker in text), key=text.index, default="")


def call_format(text: str) -> str:
    """A name for the format. A server reads one, and takes calls in any other for plain text."""
    marker = call_marker(text)
    if marker == TAGGED and text.partition(TAGGED)[2].lstrip().startswith(XML):
        return XML
    return marker


def text_beside_calls(text: str) -> str:
    """Of a text that holds calls and no reasoning."""
    marker = call_marker(text)
    if marker in ("", HARMONY):
        return ""
    before = text.partition(marker)[0]
    after = text.rpartition(CLOSERS[GEMMA])[2] if marker == GEMMA else ""
    return (before + after).strip()


def parse_calls(text: str, prompt: str = "") -> list[dict[str, Any]]:
    """Each call's `name` and `arguments`. There are none if any of them is malformed.

    XML does not tell 1 from "1", so its types come from the tools that `prompt` lists.
    """
    try:
        items = _written_calls(without_thoughts(text), prompt)
        return [call["function"] for item in items for call in normalise_calls(item, set())]
    except RowError:
        return []


def _written_calls(text: str, prompt: str) -> list[Any]:
    """Each item is a call, or the JSON text of one or several."""
    kind = call_format(text)
    if kind == XML:
        return [read_xml_call(block, prompt) for block in _blocks(text, TAGGED)]
    if kind == GEMMA:
        return [read_gemma_call(block) for block in _blocks(text, GEMMA)]
    if kind in (TAGGED, PHI):
        return _blocks(text, kind)
    if kind == HARMONY:
        return [read_harmony_call(text)]
    if kind == MISTRAL:
        return [_read_mistral_call(block) for block in text.split(MISTRAL)[1:]]
    if kind == FUNCTOOLS:
        return ["[" + text.partition(FUNCTOOLS)[2]]
    if re.search(r'"(arguments|parameters)"\s*:', text):
        return [text.removeprefix("<|python_tag|>")]
    return []


def _blocks(text: str, marker: str) -> list[str]:
    """What stands between each marker and its closer."""
    blocks = [block.partition(CLOSERS[marker]) for block in text.split(marker)[1:]]
    if not all(closer for _, closer, _ in blocks):
        raise RowError("A call is not closed.")
    return [body for body, _, _ in blocks]


def _read_mistral_call(block: str) -> Any:
    """A JSON list up to v7; then name[CALL_ID]id[ARGS]{...}, and from v13 name[ARGS]{...}."""
    name, found, arguments = block.partition("[ARGS]")
    if not found:
        return block
    return {"name": name.partition("[CALL_ID]")[0].strip(), "arguments": arguments}

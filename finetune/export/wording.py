"""Puts the run's system prompt and prompt template into an export's chat template, which servers run."""

from pathlib import Path
from typing import Any

from finetune.data.forms.wording import build_prompt
from finetune.data.tokenize.jinja import MARK
from finetune.data.tokenize.template_source import END_OF_WORDING, TEMPLATE_FILE
from finetune.field_names import Wording, fold

DEFAULT_SYSTEM = """{%- if not messages or messages[0]['role'] not in ['system', 'developer'] %}
    {%- set messages = [{'role': 'system', 'content': LITERAL}] + messages %}
{%- endif %}
"""
FILLED_PROMPTS = """{%- set worded = namespace(parts=LITERAL, messages=[]) %}
{%- for turn in messages %}
    {%- set text = turn['content'] if turn['role'] == 'user' else none %}
    {%- if text and text is not string and text | length == 1 %}{%- set text = text[0]['text'] %}{%- endif %}
    {%- if text is string and not (text.startswith(worded.parts[0]) and text.endswith(worded.parts[-1])) %}
        {%- set filled = {'role': 'user', 'content': worded.parts | join(text)} %}
        {%- set worded.messages = worded.messages + [filled] %}
    {%- else %}
        {%- set worded.messages = worded.messages + [turn] %}
    {%- endif %}
{%- endfor %}
{%- set messages = worded.messages %}
"""


def parts_around_text(wording: Wording) -> list[str]:
    """What a prompt template of one column puts around that column. Empty for any other template."""
    if len({fold(name) for name in wording.cells}) != 1:
        return []
    parts = build_prompt({wording.cells[0]: MARK}, wording).trained.split(MARK)
    return parts if any(parts) else []


def filled(text: str, parts: list[str]) -> str:
    """A user's message as the export words it. It stays if it starts and ends as the template does."""
    is_worded = not parts or (text.startswith(parts[0]) and text.endswith(parts[-1]))
    return text if is_worded else text.join(parts)


def with_wording(source: str, wording: Wording) -> str:
    parts = parts_around_text(wording)
    opening = FILLED_PROMPTS.replace("LITERAL", literal(parts)) if parts else ""
    if wording.system:
        opening += DEFAULT_SYSTEM.replace("LITERAL", literal(wording.system))
    return opening + END_OF_WORDING + source if opening else source


def add_wording(folder: Path, wording: Wording) -> None:
    file = folder / TEMPLATE_FILE
    if file.is_file():
        file.write_text(with_wording(file.read_text(encoding="utf-8"), wording), encoding="utf-8")


def literal(value: Any) -> str:
    """A JSON value in Jinja. llama.cpp reads no exponents, no numeric escapes and only 64-bit integers."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, str):
        return "'" + value.translate(str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"})) + "'"
    if value is None or (isinstance(value, int) and abs(value) < 2**63):
        return str(value).lower()
    return f"('{value}' | float)"

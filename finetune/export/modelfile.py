"""Ollama's Modelfile: the trained template in Ollama's language, the stop tokens and the system prompt.

Its template is for plain chats. For tools and reasoning, Ollama 0.30 and later takes the GGUF file's own.
"""

import json
import logging
import re
from pathlib import Path

import jinja2

from finetune.data.tokenize.template import TemplateTokenizer
from finetune.export.joints import SYSTEM, Joints, chat_of
from finetune.export.wording import parts_around_text
from finetune.field_names import Wording

logger = logging.getLogger(__name__)

# Go's templates cannot raise an error, but one that fails shows what it was evaluating.
REFUSAL = '{{ index "The trained chat template has no place for this message" 99 }}'
CHATS = {
    "one question": [chat_of(letters, "Text {}") for letters in ("U", "SU")],
    "several turns": [chat_of(letters, "Text {}") for letters in ("UAUAUAU", "SUAUAUAU")],
    "spaces around a message": [chat_of("SUAU", " Text {} ")],
    "a system message after the first": [chat_of("UASU", "Text {}")],
}


def modelfile(
    gguf_name: str,
    tokenizer: TemplateTokenizer,
    added_begin: str,
    wording: Wording,
    context: int,
    has_template: bool = True,
) -> str:
    """`added_begin` is the token that Ollama itself puts before a prompt, if there is one."""
    system = wording.system
    # A Modelfile has no escapes, and drops what is not printable. A Go string holds any text.
    is_plain = '"""' not in system and re.sub("[\n\r\t]", "", system).isprintable()
    template = "{{ .Prompt }}"
    if tokenizer.template.source and has_template:
        joints = Joints(tokenizer.template)
        other = [name for name, chats in CHATS.items() if not all(map(joints.gives_the_same, chats))]
        if other:
            logger.warning(f"The Modelfile's template differs from the trained one for: {'; '.join(other)}.")
        template = _go_template(joints, added_begin, "" if is_plain else system, parts_around_text(wording))
    lines = [
        f"FROM ./{gguf_name}",
        "# As `finetune generate`. Ollama's own defaults sample, and penalise every repeated token.",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        "# Ollama drops the start of a longer chat.",
        f"PARAMETER num_ctx {context}",
        *(f'PARAMETER stop """{stop}"""' for stop in tokenizer.stops),
    ]
    if system and is_plain:
        lines.append(f'SYSTEM """{system}"""')
    elif system and not has_template:
        logger.warning("A Modelfile cannot hold this system prompt. Send system.txt with each request.")
    return "\n".join([*lines, f'TEMPLATE """{template}"""', ""])


def _go_template(joints: Joints, added_begin: str, system: str, parts: list[str]) -> str:
    def code_of(step: str, has_system: bool) -> str:
        text = joints.texts.get((step, has_system))
        if text is None:
            return REFUSAL
        if step.startswith("start>"):
            text = text.removeprefix(added_begin)
        pieces = filter(None, re.split(f"({SYSTEM})", text))
        return "".join(
            "{{ " + ("$system" if piece == SYSTEM else _go_string(piece)) + " }}" for piece in pieces
        )

    middle: dict[str, list[str]] = {}  # the steps that share each code
    ends: dict[str, list[str]] = {}
    for step in sorted({step for step, _ in joints.texts}):
        table = ends if step.endswith(">end") else middle
        code, without = code_of(step, True), code_of(step, False)
        if code != without:
            code = "{{ if $has_system }}" + code + "{{ else }}" + without + "{{ end }}"
        table.setdefault(code, []).append(step)

    environment = jinja2.Environment("<%", "%>", "<<", ">>", "<#", "#>", "%", trim_blocks=True)
    environment.filters["go"] = _go_string
    return environment.from_string(Path(__file__).with_name("ollama.jinja").read_text()).render(
        system=system, parts=parts, trims=joints.trims, middle=middle, ends=ends, refusal=REFUSAL
    )


def _go_string(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)

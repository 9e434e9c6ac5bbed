"""Ollama's Modelfile."""

import json
import logging
import re
from contextlib import suppress
from itertools import product
from pathlib import Path

import jinja2

from finetune.data.tokenize.jinja import MARK, ChatTemplate
from finetune.data.tokenize.template import TemplateTokenizer
from finetune.data.types import Message, RowError
from finetune.export.tokenizer import parts_around_text
from finetune.field_names import Wording

logger = logging.getLogger(__name__)

# --- A chat template as plain text: what it writes between one kind of message and the next.
#
# A Modelfile cannot hold Jinja, but it can look such joints up. They are found by rendering marked chats.

SYSTEM = f"{MARK}S"  # in a joint, it stands for the system prompt
ROLES = {"U": "user", "A": "assistant", "S": "system"}
SEPARATOR_CHATS = ["U", "UAUAU", "UA", "AU", "UASU", "UAUS", "USAU", "UASUAU"]


def chat_of(letters: str, text: str = MARK + "{}.") -> list[Message]:
    """A message for each letter. It holds `text`, with its number filled in."""
    return [{"role": ROLES[letter], "content": text.format(number)} for number, letter in enumerate(letters)]


class TemplateSeparators:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        padded = chat_of("SUAU", "\n" + MARK + "{}.\n")
        text = self.render(padded) or self.render(padded[1:])
        self.trims = sorted({message["role"] for message in padded if message["content"] not in text})

        # By step, such as "user>assistant", and by whether the chat has a system prompt.
        self.texts: dict[tuple[str, bool], str] = {}
        for letters, has_system in product(SEPARATOR_CHATS, (False, True)):
            self._learn(chat_of(letters), has_system)

    def render(self, messages: list[Message]) -> str:
        """Empty if the template refuses. Ollama goes on with a last reply, so that gets no new header."""
        with suppress(RowError):
            return self.template.render(messages, [], prompt=messages[-1]["role"] != "assistant")
        return ""

    def _parts(self, messages: list[Message]) -> list[tuple[str, str]]:
        """Each message's step and text, and the step to the end. ollama.jinja does the same in Ollama."""
        last_user = max(number for number, message in enumerate(messages) if message["role"] == "user")
        parts = []
        before = "start"
        for number, message in enumerate(messages):
            role = message["role"]
            text = message["content"].strip() if role in self.trims else message["content"]
            parts.append((f"{before}>{role}" + ("!" if number >= last_user else ""), text))
            before = role
        return parts if before == "assistant" else [*parts, (f"{before}>end", "")]

    def _learn(self, messages: list[Message], has_system: bool) -> None:
        opening = [{"role": "system", "content": SYSTEM}] if has_system else []
        rest = self.render(opening + messages)
        found = {}
        for step, text in self._parts(messages):
            if text not in rest:
                return
            joint, _, rest = rest.partition(text) if text else (rest, "", "")
            found[step, has_system] = joint
        if not any(re.search(f"{MARK}[^S]", joint) for joint in found.values()):  # or a text stands twice
            self.texts = found | self.texts

    def gives_the_same(self, messages: list[Message]) -> bool:
        """Whether the joints make this chat's prompt as the template does, if the template takes it."""
        wanted = self.render(messages)
        has_system = messages[0]["role"] == "system"
        system = messages[0]["content"].strip() if "system" in self.trims else messages[0]["content"]
        made = ""
        for step, text in self._parts(messages[1:] if has_system else messages):
            made += self.texts.get((step, has_system), MARK).replace(SYSTEM, system) + text
        return not wanted or made == wanted


# --- Ollama's Modelfile: the trained template in Ollama's language, the stop tokens and the system prompt.
#
# Its template is for plain chats. For tools and reasoning, Ollama 0.30 and later takes the GGUF file's own.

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
        joints = TemplateSeparators(tokenizer.template)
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


def _go_template(joints: TemplateSeparators, added_begin: str, system: str, parts: list[str]) -> str:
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

"""Ollama's Modelfile, and how Ollama changes a request's tools.

A Modelfile cannot hold Jinja. So we probe the chat template for its separators, the texts that it writes
between one kind of message and the next, and write a Go template that looks those up. That serves plain
chats. For tools and reasoning, Ollama 0.30 and later runs the GGUF file's own template.
"""

import json
import logging
import re
from itertools import product
from pathlib import Path
from typing import Any

import jinja2

from finetune.data.tokenize.jinja import MARK, ChatTemplate
from finetune.data.tokenize.template import TemplateTokenizer
from finetune.data.types import Message
from finetune.export.tokenizer import parts_around_text, string_literal
from finetune.field_names import Wording

logger = logging.getLogger(__name__)

SYSTEM = f"{MARK}S"  # a placeholder for the system prompt inside a separator
ROLES = {"U": "user", "A": "assistant", "S": "system"}
# Probe chats, with one letter of ROLES per message: "UA" is a user message and then a reply.
SEPARATOR_CHATS = ["U", "UAUAU", "UA", "AU", "UASU", "UAUS", "USAU", "UASUAU"]
CHECKED_CHATS = {  # kinds of chat to test the Go template on. The export warns of each that fails
    "one question": (["U", "SU"], "Text {}"),
    "several turns": (["UAUAUAU", "SUAUAUAU"], "Text {}"),
    "spaces around a message": (["SUAU"], " Text {} "),
    "a system message after the first": (["UASU"], "Text {}"),
}
# Go templates cannot raise, so index out of range: the resulting error quotes this message.
REFUSAL = '{{ index "The trained chat template has no place for this message" 99 }}'
PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")


def chat_of(letters: str, text: str = MARK + "{}.") -> list[Message]:
    """A chat with one message per role letter. Each holds `text`, formatted with the message's index."""
    return [{"role": ROLES[letter], "content": text.format(number)} for number, letter in enumerate(letters)]


class TemplateSeparators:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        padded = chat_of("SUAU", "\n" + MARK + "{}.\n")
        text = self.render(padded) or self.render(padded[1:])
        self.trims = sorted({message["role"] for message in padded if message["content"] not in text})

        # The separators, keyed by (step, has a system prompt). A step is a change of role, such as
        # "user>assistant". Steps into the last user message and any later message end with "!".
        self.texts: dict[tuple[str, bool], str] = {}
        for letters, has_system in product(SEPARATOR_CHATS, (False, True)):
            self._learn(chat_of(letters), has_system)

    def render(self, messages: list[Message]) -> str:
        """The chat as text, or "" if refused. A final reply gets no generation prompt: Ollama extends it."""
        return self.template.try_render(messages, [], prompt=messages[-1]["role"] != "assistant")

    def _parts(self, messages: list[Message]) -> list[tuple[str, str]]:
        """Each message's (step, text), then the closing step. ollama.jinja mirrors this inside Ollama."""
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
            separator, _, rest = rest.partition(text) if text else (rest, "", "")
            found[step, has_system] = separator
        repeats_a_message = any(re.search(f"{MARK}[^S]", separator) for separator in found.values())
        if not repeats_a_message:
            self.texts = found | self.texts

    def reproduces(self, messages: list[Message]) -> bool:
        """Whether the separators rebuild the template's prompt for this chat. True if it refuses the chat."""
        wanted = self.render(messages)
        has_system = messages[0]["role"] == "system"
        system = messages[0]["content"].strip() if "system" in self.trims else messages[0]["content"]
        made = ""
        for step, text in self._parts(messages[1:] if has_system else messages):
            made += self.texts.get((step, has_system), MARK).replace(SYSTEM, system) + text
        return not wanted or made == wanted


def modelfile(
    gguf_name: str,
    tokenizer: TemplateTokenizer,
    added_begin: str,
    wording: Wording,
    context: int,
    has_template: bool = True,
) -> str:
    """The Modelfile's text. `added_begin` is the BOS token that Ollama itself prepends, if any."""
    system = wording.system
    # A Modelfile's SYSTEM has no escapes and drops unprintable characters, so a system prompt that it
    # cannot hold goes into the Go template, as a string literal.
    is_plain = '"""' not in system and re.sub("[\n\r\t]", "", system).isprintable()
    template = "{{ .Prompt }}"
    if tokenizer.can_chat and has_template:
        separators = TemplateSeparators(tokenizer.template)
        other = [
            name
            for name, (chats, text) in CHECKED_CHATS.items()
            if not all(separators.reproduces(chat_of(letters, text)) for letters in chats)
        ]
        if other:
            logger.warning(f"The Modelfile's template differs from the trained one for: {'; '.join(other)}.")
        default_system = "" if is_plain else system
        template = _go_template(separators, added_begin, default_system, parts_around_text(wording))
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


def _go_template(separators: TemplateSeparators, added_begin: str, system: str, parts: list[str]) -> str:
    def code_of(step: str, has_system: bool) -> str:
        text = separators.texts.get((step, has_system))
        if text is None:
            return REFUSAL
        if step.startswith("start>"):
            text = text.removeprefix(added_begin)
        pieces = ["{{ " + string_literal(piece) + " }}" if piece else "" for piece in text.split(SYSTEM)]
        return "{{ $system }}".join(pieces)

    middle: dict[str, list[str]] = {}  # from a piece of Go template to the steps that use it
    ends: dict[str, list[str]] = {}
    for step in sorted({step for step, _ in separators.texts}):
        table = ends if step.endswith(">end") else middle
        code, without = code_of(step, True), code_of(step, False)
        if code != without:
            code = "{{ if $has_system }}" + code + "{{ else }}" + without + "{{ end }}"
        table.setdefault(code, []).append(step)

    environment = jinja2.Environment("<%", "%>", "<<", ">>", "<#", "#>", "%", trim_blocks=True)
    environment.filters["go"] = string_literal
    return environment.from_string(Path(__file__).with_name("ollama.jinja").read_text()).render(
        system=system, parts=parts, trims=separators.trims, middle=middle, ends=ends, refusal=REFUSAL
    )


# --- Ollama reorders a tool's keys and drops some, so the GGUF file's template restores the trained tools


def as_ollama_sends(function: dict[str, Any]) -> str:
    """A tool's function as JSON, after it has been through the structs in Ollama's api/types.go."""
    schema = _as_dict(function.get("parameters"))
    parameters = {"type": schema.get("type", "")}
    parameters |= {key: _sorted(schema[key]) for key in ("$defs", "items", "required") if schema.get(key)}
    parameters["properties"] = _properties(schema) if "properties" in schema else None
    sent = {"name": function["name"], "description": function.get("description", "")}
    return json.dumps(sent | {"parameters": parameters}, ensure_ascii=False)


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    return {name: _property(value) for name, value in _as_dict(schema["properties"]).items()}


def _property(schema: Any) -> dict[str, Any]:
    kept = {key: schema[key] for key in PROPERTY_KEYS if _as_dict(schema).get(key)}
    if isinstance(kept.get("anyOf"), list):
        kept["anyOf"] = [_property(choice) for choice in kept["anyOf"]]
    if "items" in kept:
        kept["items"] = _sorted(kept["items"])
    if "properties" in kept:
        kept["properties"] = _properties(kept)
    return kept


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _sorted(value: Any) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))

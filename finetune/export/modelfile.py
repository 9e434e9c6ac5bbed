"""Ollama's Modelfile: the trained template in Ollama's language, the stop tokens and the system prompt."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import jinja2

from finetune.data.tokenize.jinja import PROBE_TOOL
from finetune.data.tokenize.template import TemplateTokenizer
from finetune.data.types import Message, Tools
from finetune.export.joints import SYSTEM, TOOLS, Joints, chat_of

logger = logging.getLogger(__name__)

# Go's templates cannot raise an error, but one that fails shows what it was evaluating.
REFUSAL = '{{ index "The trained chat template has no place for this message" 99 }}'
PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")


def modelfile(
    gguf_name: str,
    tokenizer: TemplateTokenizer,
    added_begin: str,
    system: str,
    tools: Tools,
    context: int,
    has_template: bool = True,
) -> str:
    """`added_begin` is the token that Ollama itself puts before a prompt, if there is one."""
    # A Modelfile has no escapes, and drops what is not printable. A Go string holds any text.
    is_plain = '"""' not in system and re.sub("[\n\r\t]", "", system).isprintable()
    template = "{{ .Prompt }}"
    if tokenizer.template.source and has_template:
        joints = Joints(tokenizer.template)
        _warn_of_differences(joints, tools)
        template = _go_template(joints, added_begin, "" if is_plain else system, tools)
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
    elif system and has_template:
        logger.info("A Modelfile's SYSTEM cannot hold this system prompt, so it is inside TEMPLATE.")
    elif system:
        logger.warning("A Modelfile cannot hold this system prompt. Send system.txt with each request.")
    return "\n".join([*lines, f'TEMPLATE """{template}"""', ""])


def _warn_of_differences(joints: Joints, tools: Tools) -> None:
    tools = tools or [PROBE_TOOL]
    thinking = chat_of("UAU", "Text {}")
    thinking[1]["content"] = "<think>\nHmm\n</think>\n\nAnswer"
    cases: dict[str, list[tuple[list[Message], Tools]]] = {
        "one question": [(chat_of(letters, "Text {}"), []) for letters in ("U", "SU")],
        "several turns": [(chat_of(letters, "Text {}"), []) for letters in ("UAUAUAU", "SUAUAUAU")],
        "spaces around a message": [(chat_of("SUAU", " Text {} "), [])],
        "a system message after the first": [(chat_of("UASU", "Text {}"), [])],
        "reasoning in earlier replies": [(thinking, [])],
        "tools": [(chat_of(letters, "Text {}"), tools) for letters in ("U", "SUAU")],
    }
    if joints.calls:
        rounds = ("SUCT", "UPTTAUCT", "URTCT")
        cases["earlier calls and their results"] = [
            (chat_of(letters, 'A "text" {}', name="f", ids="other000"), tools) for letters in rounds
        ]
    other = [name for name, chats in cases.items() if not all(joints.gives_the_same(*chat) for chat in chats)]
    if "tools" in other and not joints.calls:
        other.remove("tools")
        logger.warning("A Modelfile cannot hold this template's tools, so Ollama will refuse them.")
    if other:
        logger.warning(f"Ollama's prompt will differ from the trained one for: {'; '.join(other)}.")
    if joints.calls:
        logger.info("Ollama reorders the keys of earlier calls, and of tools that the run did not train on.")


def _go_template(joints: Joints, added_begin: str, system: str, tools: Tools) -> str:
    def code_of(step: str, has_system: bool, has_tools: bool) -> str:
        text = joints.texts.get((step, has_system, has_tools and bool(joints.calls)))
        if text is None:
            return REFUSAL
        if step.startswith("start>"):
            text = text.removeprefix(added_begin)
        filled = {SYSTEM: "{{ $system }}", TOOLS: '{{ template "listed" $.Tools }}'}
        pieces = filter(None, re.split(f"({SYSTEM}|{TOOLS})", text))
        return "".join(filled.get(piece) or f"{{{{ {_go_string(piece)} }}}}" for piece in pieces)

    middle: dict[str, list[str]] = {}  # the steps that share each code
    ends: dict[str, list[str]] = {}
    for step in sorted({step for step, _, _ in joints.texts}):
        with_tools = _either("$has_system", code_of(step, True, True), code_of(step, False, True))
        without = _either("$has_system", code_of(step, True, False), code_of(step, False, False))
        table = ends if step.endswith(">end") else middle
        table.setdefault(_either("$.Tools", with_tools, without), []).append(step)

    environment = jinja2.Environment("<%", "%>", "<<", ">>", "<#", "#>", "%", trim_blocks=True)
    environment.filters["go"] = _go_string
    calls = joints.calls
    return environment.from_string(Path(__file__).with_name("ollama.jinja").read_text()).render(
        calls=calls,
        tools=[(_as_ollama_writes(tool), calls.listed([tool])) for tool in tools] if calls else [],
        system=system,
        trims=joints.trims,
        drops_thoughts=joints.drops_thoughts,
        middle=middle,
        ends=ends,
        refusal=REFUSAL,
    )


def _either(condition: str, yes: str, no: str) -> str:
    return yes if yes == no else f"{{{{ if {condition} }}}}{yes}{{{{ else }}}}{no}{{{{ end }}}}"


def _go_string(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)


def _as_ollama_writes(tool: dict[str, Any]) -> str:
    """By this text the template knows a trained tool. One that differs in any way is listed as it came."""
    function = tool["function"]
    schema = _as_dict(function.get("parameters"))
    parameters = {"type": schema.get("type", "")}
    parameters |= {key: _sorted(schema[key]) for key in ("$defs", "items", "required") if schema.get(key)}
    properties = {
        name: _property(value) for name, value in sorted(_as_dict(schema.get("properties")).items())
    }
    parameters["properties"] = properties if "properties" in schema else None
    known = {
        "name": function["name"],
        "description": function.get("description", ""),
        "parameters": parameters,
    }
    text = json.dumps({"type": "function", "function": known}, ensure_ascii=False, separators=(",", ":"))
    return re.sub("[<>&\u2028\u2029]", lambda char: f"\\u{ord(char[0]):04x}", text)


def _property(schema: Any) -> dict[str, Any]:
    kept = {key: schema[key] for key in PROPERTY_KEYS if _as_dict(schema).get(key)}
    if isinstance(kept.get("anyOf"), list):
        kept["anyOf"] = [_property(choice) for choice in kept["anyOf"]]
    if "items" in kept:
        kept["items"] = _sorted(kept["items"])
    if "properties" in kept:
        kept["properties"] = {name: _property(value) for name, value in _as_dict(kept["properties"]).items()}
    return kept


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _sorted(value: Any) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))

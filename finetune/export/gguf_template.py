"""The chat template inside a GGUF file: the trained one, with what servers would change built in.

llama.cpp runs it. So does Ollama 0.30 and later, in place of the Modelfile's, if it has tools or <think>.
"""

import json
import re
from typing import Any

from finetune.data.tokenize.jinja import HELLO, ChatTemplate, render_probe
from finetune.data.types import Tools
from finetune.export.wording import literal, with_wording
from finetune.field_names import Wording

TRAINED_TOOLS = """{%- if tools %}
    {%- set trained_tools = LITERAL %}
    {%- set restored = namespace(tools=[]) %}
    {%- for tool in tools %}
        {%- set restored.tools = restored.tools + [trained_tools.get(tool['function'] | tojson, tool)] %}
    {%- endfor %}
    {%- set tools = restored.tools %}
{%- endif %}
"""
TODAY = r"""strftime_now\(\s*(['"])(?P<format>.*?)\1\s*\)"""
PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")


def gguf_template(template: ChatTemplate, wording: Wording, tools: Tools) -> str:
    source = re.sub(TODAY, lambda call: literal(template.now.strftime(call["format"])), template.source)
    # Servers set these variables unasked. Under other names, they keep their trained values.
    source = source.replace("date_string", "trained_date")
    if is_trained_without_reasoning(template):
        source = source.replace("enable_thinking", "trained_thinking")
    if tools and "tools" in source:
        by_spelling = {_as_ollama_sends(tool["function"]): tool for tool in tools}
        source = TRAINED_TOOLS.replace("LITERAL", literal(by_spelling)) + source
    return with_wording(source, wording)


def is_trained_without_reasoning(template: ChatTemplate) -> bool:
    """Whether a server that switches reasoning on would write another prompt."""
    source = "{% set enable_thinking = true %}" + template.source
    thinking = ChatTemplate(source, template.named_tokens, template.now)
    return render_probe(thinking, [HELLO], prompt=True) != render_probe(template, [HELLO], prompt=True)


def _as_ollama_sends(function: dict[str, Any]) -> str:
    """Ollama reorders a tool's keys and drops some. By the result, the template knows a trained tool."""
    schema = _as_dict(function.get("parameters"))
    parameters = {"type": schema.get("type", "")}
    parameters |= {key: _sorted(schema[key]) for key in ("$defs", "items", "required") if schema.get(key)}
    parameters["properties"] = _properties(schema) if "properties" in schema else None
    sent = {
        "name": function["name"],
        "description": function.get("description", ""),
        "parameters": parameters,
    }
    return json.dumps(sent, ensure_ascii=False)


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

"""Whether a template's prompt asks for no reasoning, and the setting that changes that."""

import json
from functools import lru_cache
from typing import Any

from finetune.data.tokenize.jinja import HELLO, ChatTemplate, render_probe

# Each template variable, with its values for on and off.
SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "thinking_mode": ("thinking", "chat"),
    "reasoning_effort": ("high", "none"),
}


@lru_cache(maxsize=4)  # it compiles the template again, and each row with reasoning asks
def how_to_switch_on(template: ChatTemplate) -> str:
    """Nothing if reasoning is on already, or the template has no switch that is known."""

    def prompt_after(opening: str) -> str:
        changed = ChatTemplate(opening + template.source, template.named_tokens, template.now)
        return render_probe(changed, [HELLO], prompt=True)

    prompt = render_probe(template, [HELLO], prompt=True)
    for name, values in SWITCHES.items():
        if name not in template.source:
            continue
        when_on, when_off = (prompt_after(f"{{% set {name} = {value!r} %}}\n") for value in values)
        if when_on and prompt == when_off != when_on:
            return f"Switch reasoning on with `chat_template_kwargs: {{{name}: {json.dumps(values[0])}}}`"
    return ""


def advice_on_reasoning(template: ChatTemplate) -> str:
    return how_to_switch_on(template) or "Switch reasoning on in `chat_template_kwargs`"

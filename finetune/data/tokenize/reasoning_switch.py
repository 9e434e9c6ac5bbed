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


ASKS_FOR_NONE = "reasoning is trained after a prompt which asks for none"


def _switch(template: ChatTemplate, is_on: bool) -> tuple[str, Any] | None:
    """The variable and the value that would turn reasoning on, or off. None if it is so already."""

    def prompt_after(opening: str) -> str:
        changed = ChatTemplate(opening + template.source, template.named_tokens, template.now)
        return render_probe(changed, [HELLO], prompt=True)

    prompt = render_probe(template, [HELLO], prompt=True)
    for name, (on, off) in SWITCHES.items():
        if name not in template.source:
            continue
        wanted, other = (on, off) if is_on else (off, on)
        when_wanted, when_other = (
            prompt_after(f"{{% set {name} = {each!r} %}}\n") for each in (wanted, other)
        )
        if when_wanted and prompt == when_other != when_wanted:
            return name, wanted
    return None


def switch_off(template: ChatTemplate) -> tuple[str, Any] | None:
    return _switch(template, is_on=False)


@lru_cache(maxsize=4)  # it compiles the template again, and each row with reasoning asks
def how_to_switch_on(template: ChatTemplate) -> str:
    """Nothing if reasoning is on already, or the template has no switch that is known."""
    switch = _switch(template, is_on=True)
    if not switch:
        return ""
    name, value = switch
    return f"Switch reasoning on with `chat_template_kwargs: {{{name}: {json.dumps(value)}}}`"


def advice_on_reasoning(template: ChatTemplate) -> str:
    return how_to_switch_on(template) or "Switch reasoning on in `chat_template_kwargs`"

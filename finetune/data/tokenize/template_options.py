"""`chat_template_kwargs`, written into a template so that they still hold when it is served."""

import json
from typing import Any

from finetune.errors import UserError, did_you_mean


def set_options(source: str, kwargs: dict[str, Any], options: list[str]) -> str:
    """`options` are the variables that the template reads and that nothing else supplies."""
    for name, value in kwargs.items():
        if name not in options:
            raise UserError(
                f"`chat_template_kwargs.{name}` is not an option of the chat template. "
                f"Remove it.{did_you_mean(str(name), options)}"
            )
        try:
            literal = repr(json.loads(json.dumps(value, allow_nan=False)))
        except (TypeError, ValueError):
            raise UserError(f"`chat_template_kwargs.{name}` is not a JSON value. Put it in quotes.") from None
        # Servers always pass the named tokens, so a default would never apply to those.
        if not name.endswith("_token"):
            literal = f"{name} if {name} is defined and {name} is not none else {literal}"
        source = f"{{% set {name} = {literal} %}}\n{source}"
    return source

"""Where a chat template's text comes from, and whether it can be used."""

from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta

from finetune.data.tokenize.jinja import ENVIRONMENT, USE_CHATML
from finetune.errors import UserError
from finetune.json_file import read_json

TEMPLATE_FILE = "chat_template.jinja"
END_OF_WORDING = "{#- The model's own template follows. #}\n"  # in an export's
SUPPLIED = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}


def read_source(choice: str, folder: Path, config: dict[str, Any]) -> str:
    """The template that the `chat_template` setting names, or "" if the model has none of its own."""
    if choice == "chatml":
        return _read(Path(__file__).with_name("chatml.jinja"))
    if choice:
        return _read(Path(choice).expanduser())
    own = config.get("chat_template") or ""
    if (folder / TEMPLATE_FILE).is_file():
        named = {"default": _read(folder / TEMPLATE_FILE)}
        with_tools = folder / "additional_chat_templates/tool_use.jinja"
        if with_tools.is_file():
            named["tool_use"] = _read(with_tools)
    elif isinstance(own, list):
        named = {entry["name"]: entry["template"] for entry in own}
    else:
        named = {"default": own or _of_processor(folder)}
    if "tool_use" not in named:
        return named.get("default", "")
    # Jinja drops a template's last newline, and the first one after a tag.
    tool_use = named["tool_use"].removesuffix("\n")
    default = named.get("default", "").removesuffix("\n")
    return "{% if tools %}\n" + tool_use + "{{ '' }}{% else %}\n" + default + "{{ '' }}{% endif %}"


def _of_processor(folder: Path) -> str:
    """A model that also takes images may keep its template in its processor's file alone."""
    path = folder / "chat_template.json"
    source = read_json(path).get("chat_template", "")
    if not isinstance(source, str):
        raise UserError(f"`chat_template` in {path} is not a text. To fix it, {USE_CHATML}.")
    return source


def with_phi_tools(source: str) -> str:
    """Lets Phi-4-mini's template take `tools` and `tool_calls` as others do, here and when it is served."""
    if "'<|tool|>' + message['tools']" in source and "tool_calls" not in source:
        return _read(Path(__file__).with_name("phi_tools.jinja")) + source
    return source


def _read(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the chat template ({error}). To fix it, {USE_CHATML}.") from None
    if not source.strip():
        raise UserError(f"The chat template {path} is empty. To fix it, {USE_CHATML}.")
    if path.with_name("finetune.json").is_file():  # an export: we take its wording from there, as settings
        return source.rpartition(END_OF_WORDING)[2]
    return source


def with_defaults(source: str, kwargs: dict[str, Any], origin: str) -> str:
    """Checks a template, and writes `kwargs` into it so that they still hold when it is served."""
    try:
        read = jinja2.meta.find_undeclared_variables(ENVIRONMENT.parse(source))
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"The chat template of {origin} is not valid Jinja, at line {error.lineno}: {error.message} "
            f"Correct it, or {USE_CHATML}."
        ) from None
    if source and "messages" not in read:
        raise UserError(f"The chat template of {origin} never reads `messages`. To fix it, {USE_CHATML}.")
    if not kwargs:
        return source
    from finetune.data.tokenize.template_options import set_options

    return set_options(source, kwargs, sorted(read - SUPPLIED))

"""Chat templates: where they come from, and rendering them as transformers does."""

import json
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from finetune.data.types import Message, RowError
from finetune.errors import UserError, did_you_mean

Tools = list[dict[str, Any]]
USE_CHATML = "set `chat_template` to `chatml` or to a template file"
SUPPLIED = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}


class GenerationTag(jinja2.ext.Extension):
    """Some templates mark replies with `{% generation %}`. We find them without it."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


# A template comes with a downloaded model, so it runs in a sandbox.
ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
)
ENVIRONMENT.filters["tojson"] = _tojson
ENVIRONMENT.globals["raise_exception"] = _raise_exception


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str], now: datetime) -> None:
        self.source = source
        self.named_tokens = named_tokens
        self.now = now

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatTemplate, (self.source, self.named_tokens, self.now)

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return ENVIRONMENT.from_string(self.source)

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        try:
            return self._compiled.render(
                self.named_tokens,
                messages=messages,
                tools=tools or None,
                documents=None,
                add_generation_prompt=prompt,
                strftime_now=self.now.strftime,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(
                f"The chat template refuses the conversation. Change the row, or {USE_CHATML}.",
                str(error)[:300],
            ) from None


def for_template(message: Message) -> Message:
    """A message as a server hands it over: without `weight`, and with both names for reasoning."""
    message = {key: value for key, value in message.items() if key != "weight" and value is not None}
    if "reasoning_content" in message:
        message["thinking"] = message["reasoning_content"]
    return message


def read_source(choice: str, folder: Path, config: dict[str, Any]) -> str:
    """The template that the `chat_template` setting names, or "" if the model has none of its own."""
    if choice == "chatml":
        return _read(Path(__file__).with_name("chatml.jinja"))
    if choice:
        return _read(Path(choice).expanduser())
    own = config.get("chat_template") or ""
    if (folder / "chat_template.jinja").is_file():
        named = {"default": _read(folder / "chat_template.jinja")}
        if (with_tools := folder / "additional_chat_templates/tool_use.jinja").is_file():
            named["tool_use"] = _read(with_tools)
    elif isinstance(own, list):
        named = {entry["name"]: entry["template"] for entry in own}
    else:
        named = {"default": own}
    if "tool_use" not in named:
        return named.get("default", "")
    # Jinja drops a template's last newline, and the first one after a tag.
    tool_use, default = (named.get(name, "").removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools %}\n" + tool_use + "{{ '' }}{% else %}\n" + default + "{{ '' }}{% endif %}"


def _read(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the chat template ({error}). To mend it, {USE_CHATML}.") from None
    if not source.strip():
        raise UserError(f"The chat template {path} is empty. To mend it, {USE_CHATML}.")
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
        raise UserError(f"The chat template of {origin} never reads `messages`. To mend it, {USE_CHATML}.")
    options = sorted(read - SUPPLIED)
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

"""Finds a chat template, and renders it as transformers does."""

import json
import sys
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta

from finetune.data.tokenize.sandbox import METER, LimitedEnvironment, LimitError
from finetune.data.types import Message, RowError, Tools
from finetune.errors import UserError, did_you_mean
from finetune.files import read_json

# --- Renders a chat template as transformers does, and finds what it writes around a message.

USE_CHATML = "set `chat_template` to `chatml` or to a template file"
MARK = "QZ7MARK4XJ"  # rendered in place of a message's text, it shows what a template writes around one
HELLO = {"role": "user", "content": "Hi"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}, "required": ["x"]}
PROBE_TOOL = {"type": "function", "function": {"name": "f", "description": "F", "parameters": _SCHEMA}}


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


ENVIRONMENT = LimitedEnvironment(
    {"tojson": _tojson},
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=[GenerationTag, jinja2.ext.loopcontrols],
)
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
        return ENVIRONMENT.limited_template(self.source)

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        try:
            compiled = self._compiled
            METER.reset()
            return compiled.render(
                self.named_tokens,
                messages=messages,
                tools=tools or None,
                documents=None,
                add_generation_prompt=prompt,
                strftime_now=self.now.strftime,
            )
        except LimitError as error:
            raise _runaway(str(error), messages) from None
        except RecursionError:
            raise _runaway(
                f"nests more than the limit of {sys.getrecursionlimit():,} calls", messages
            ) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(
                f"The chat template refuses the conversation. Change the row, or {USE_CHATML}.",
                str(error)[:300],
            ) from None


def _runaway(fault: str, messages: list[Message]) -> UserError:
    """Not a RowError: to try each further row would take as long again."""
    ending = str(messages[-1].get("content", "")).replace(MARK, "")[-60:] if messages else ""
    chat = f", on a conversation that ends with {ending!r}" if ending else ""
    return UserError(f"The chat template {fault}{chat}. Correct the template, or {USE_CHATML}.")


def for_template(message: Message) -> Message:
    """A message as a server hands it over: without `weight`, and with both names for reasoning."""
    message = {key: value for key, value in message.items() if key != "weight" and value is not None}
    if "reasoning_content" in message:
        message["thinking"] = message["reasoning_content"]
    return message


def render_probe(
    template: ChatTemplate, turn: list[Message], prompt: bool = False, with_tools: bool = False
) -> str:
    """Adds a system message or a tool if the template demands one. "" if it still refuses."""
    for tools in [[PROBE_TOOL]] if with_tools else [[], [PROBE_TOOL]]:
        for opening in ([], [{"role": "system", "content": "Help."}]):
            with suppress(RowError):
                return template.render(opening + turn, tools, prompt)
    return ""


def text_after(template: ChatTemplate, role: str, with_tools: bool = False) -> str:
    """What the template writes after the last reply, or between a user's text and the reply."""
    marked = {"role": role, "content": MARK}
    turn = [marked] if role == "user" else [HELLO, marked]
    return render_probe(template, turn, role == "user", with_tools).partition(MARK)[2]


def text_after_call(template: ChatTemplate) -> str:
    """What the template writes after the arguments of a last reply's call."""
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": MARK}}}
    turn: list[Message] = [HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        return template.render(turn, []).partition(MARK)[2]
    except RowError:
        return ""


def reply_separator(template: ChatTemplate) -> str | None:
    """What the template puts between two replies in a row, if it writes them as one."""
    reply = {"role": "assistant", "content": MARK}
    try:
        pieces = template.render([HELLO, reply, reply], []).split(MARK)
    except RowError:
        return None
    return pieces[1] if len(pieces) == 3 and not pieces[1].strip() else None


def opens_thought(header: str) -> bool:
    return header.rstrip().endswith("<think>")


# --- `chat_template_kwargs`, written into a template so that they still hold when it is served.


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


# --- Where a chat template's text comes from, and whether it can be used.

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

    return set_options(source, kwargs, sorted(read - SUPPLIED))


# --- Whether a template's prompt asks for no reasoning, and the setting that changes that.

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

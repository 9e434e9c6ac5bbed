"""Renders a chat template as transformers does, and finds what it writes around a message."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from finetune.data.types import Message, RowError, Tools

USE_CHATML = "set `chat_template` to `chatml` or to a template file"
MARK = "QZ7MARK4XJ"  # rendered in place of a message's text, it shows what a template writes around one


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


def text_after(template: ChatTemplate, role: str) -> str:
    """What the template writes after the last reply, or between a user's text and the reply."""
    marked = {"role": role, "content": MARK}
    turn = [marked] if role == "user" else [{"role": "user", "content": "Hi"}, marked]
    for opening in ([], [{"role": "system", "content": "Help."}]):
        try:
            return template.render(opening + turn, [], prompt=role == "user").partition(MARK)[2]
        except RowError:
            continue
    return ""


def text_after_call(template: ChatTemplate) -> str:
    """What the template writes after the arguments of a last reply's call."""
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": MARK}}}
    turn: list[Message] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    try:
        return template.render(turn, []).partition(MARK)[2]
    except RowError:
        return ""


def reply_separator(template: ChatTemplate) -> str | None:
    """What the template puts between two replies in a row, if it writes them as one."""
    reply = {"role": "assistant", "content": MARK}
    try:
        pieces = template.render([{"role": "user", "content": "Hi"}, reply, reply], []).split(MARK)
    except RowError:
        return None
    return pieces[1] if len(pieces) == 3 and not pieces[1].strip() else None


def opens_thought(header: str) -> bool:
    return header.rstrip().endswith("<think>")

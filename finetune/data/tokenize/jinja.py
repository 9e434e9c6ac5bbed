"""Renders a chat template as transformers does, and finds what it writes around a message."""

import json
import sys
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext

from finetune.data.tokenize.sandbox import METER, LimitedEnvironment, LimitError
from finetune.data.types import Message, RowError, Tools
from finetune.errors import UserError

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

"""Chat templates: reading one, rendering it as transformers does, and probing what it writes."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta

from finetune.data.tokenize.sandbox import LimitedEnvironment, LimitError, render_limited
from finetune.data.tokenize.shared import parts_of, pictures_of
from finetune.data.types import Coded, Message, RowError, Tools
from finetune.errors import UserError, did_you_mean
from finetune.files import read_json
from finetune.vision.markers import Vision

TEMPLATE_FILE = "chat_template.jinja"
# Ends the Jinja code that an export prepends to apply `data.system` and `data.prompt_template`.
END_OF_WORDING = "{#- The model's own template follows. #}\n"
USE_CHATML = "set `chat_template` to `chatml` or to a template file"
SUPPLIED_VARIABLES = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
REASONING_SWITCHES: dict[str, tuple[Any, Any]] = {  # a template's variable -> its values for on and off
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "thinking_mode": ("thinking", "chat"),
    "reasoning_effort": ("high", "none"),
}

# A probe is a made-up chat. With MARK as a message's text, it shows what the template writes around that.
MARK = "QZ7MARK4XJ"
HELLO = {"role": "user", "content": "Hi"}
MARKED_REPLY = {"role": "assistant", "content": MARK}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}, "required": ["x"]}
PROBE_TOOL = {"type": "function", "function": {"name": "f", "description": "F", "parameters": _SCHEMA}}


class GenerationTag(jinja2.ext.Extension):
    """Accepts and ignores `{% generation %}`, with which some templates mark their replies."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: Any = False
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
_compile = lru_cache(maxsize=16)(ENVIRONMENT.limited_template)


@dataclass(frozen=True)
class ChatTemplate:
    source: str  # empty if the model has no template
    named_tokens: dict[str, str]  # such as `eos_token`
    now: datetime
    vision: Vision = field(default_factory=Vision)

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        """The conversation as text. With `prompt`, the text ends with the header of the next reply."""
        text = self._run([as_served(message) for message in messages], tools, prompt)
        pictures = pictures_of(messages)
        if not pictures:
            return text
        marker = self.vision.sizing.marker
        pieces = text.split(marker)
        if len(pieces) != len(pictures) + 1:
            raise RowError(
                f"The chat template does not write one {marker} for each image. "
                "Use the model's own template, and put images in user messages.",
                f"{len(pieces) - 1} for {len(pictures)}",
            )
        return self.vision.expanded(pieces, pictures)

    def taking_text(self) -> "ChatTemplate":
        """Prepends code to a vision model's template that drops any content but a list of parts."""
        if self.vision.can_see and self.source and MARK not in self.probe([HELLO | {"content": MARK}]):
            return replace(self, source=_read(_bundled("parts")) + self.source)
        return self

    def _run(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        try:
            return render_limited(
                _compile(self.source),
                self.named_tokens,
                messages=messages,
                tools=tools or None,
                documents=None,
                add_generation_prompt=prompt,
                strftime_now=self.now.strftime,
            )
        except LimitError as error:  # stops the command, since each further row could take as long again
            ending = str(messages[-1].get("content", "")).replace(MARK, "")[-60:] if messages else ""
            chat = f", on a conversation that ends with {ending!r}" if ending else ""
            raise UserError(f"The chat template {error}{chat}. Correct it, or {USE_CHATML}.") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise template_error("refuses the conversation", "Change the row", str(error)[:300]) from None

    def try_render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        """As `render`, but returns "" if the template refuses the conversation."""
        try:
            return self.render(messages, tools, prompt)
        except RowError:
            return ""

    def probe(self, messages: list[Message], prompt: bool = False, with_tools: bool = False) -> str:
        """As `try_render`, but adds a system message or a tool if the template demands one."""
        attempts = (
            self.try_render(opening + messages, tools, prompt)
            for tools in ([[PROBE_TOOL]] if with_tools else [[], [PROBE_TOOL]])
            for opening in ([], [{"role": "system", "content": "Help."}])
        )
        return next(filter(None, attempts), "")

    def first_prompt(self, **variables: Any) -> str:
        """The prompt for a greeting, with these variables set."""
        opening = "".join(f"{{% set {name} = {value!r} %}}\n" for name, value in variables.items())
        return replace(self, source=opening + self.source).probe([HELLO], prompt=True)

    @cached_property
    def header(self) -> str:
        """The text that the template writes between a user's message and the reply."""
        return self.probe([HELLO | {"content": MARK}], prompt=True).partition(MARK)[2]

    def footer(self, with_tools: bool = False) -> str:
        """The text that the template writes after the last reply."""
        return self.probe([HELLO, MARKED_REPLY], with_tools=with_tools).partition(MARK)[2]

    @cached_property
    def reply_separator(self) -> str | None:
        """The white space between consecutive replies, if the template merges them. Otherwise None."""
        pieces = self.try_render([HELLO, MARKED_REPLY, MARKED_REPLY], []).split(MARK)
        return pieces[1] if len(pieces) == 3 and not pieces[1].strip() else None

    @cached_property
    def needs_mistral_ids(self) -> bool:
        valid, other = (self.try_render(tool_chat(call_id), [PROBE_TOOL]) for call_id in ("call00001", "1"))
        return bool(valid) and not other

    def reasoning_switch(self, turn_on: bool) -> tuple[str, Any] | None:
        """The (variable, value) that turns reasoning on or off. None if it is so already, or unknown."""
        for name, (on, off) in REASONING_SWITCHES.items():
            if name in self.source:
                wanted, other = (on, off) if turn_on else (off, on)
                switched = self.first_prompt(**{name: wanted})
                if switched and self.first_prompt() == self.first_prompt(**{name: other}) != switched:
                    return name, wanted
        return None

    @cached_property
    def how_to_reason(self) -> str:
        """Advice on switching reasoning on, for errors. Empty if it is on already, or no switch is known."""
        switch = self.reasoning_switch(turn_on=True)
        if not switch:
            return ""
        return f"Switch reasoning on with `chat_template_kwargs: {{{switch[0]}: {json.dumps(switch[1])}}}`"


def template_error(problem: str, fix: str, detail: str = "") -> RowError:
    """The error for a row that this chat template cannot handle, but another might."""
    cause = f"The chat template {problem}. {fix}, or {USE_CHATML}."
    return RowError(Coded(cause, "needs_other_template"), detail)


def as_served(message: Message) -> Message:
    """A message as a server hands it to a template: without `weight`, and with both names for reasoning."""
    message = {key: value for key, value in message.items() if key != "weight" and value is not None}
    if "reasoning_content" in message:
        message["thinking"] = message["reasoning_content"]
    if message.get("images"):
        message["content"] = parts_of(message)
        message.pop("images", None)
    return message


def tool_chat(call_id: str = "call00001", argument: str = "1") -> list[Message]:
    """A probe: a question, a call to PROBE_TOOL, its result and a reply."""
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {"x": argument}}}
    return [
        {"role": "user", "content": "Ask"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Result", "tool_call_id": call_id},
        {"role": "assistant", "content": "Answer"},
    ]


# --- Reading a template


def read_template(choice: str, folder: Path, config: dict[str, Any], kwargs: dict[str, Any]) -> str:
    """The Jinja source that `choice` (`chat_template`) names, else the model's own, else "".

    `kwargs` are written into the source as defaults, so that they still apply when the model is served.
    """
    if choice:
        source = _read(_bundled("chatml") if choice == "chatml" else Path(choice).expanduser())
    else:
        source = _models_own(folder, config)
    # Phi-4-mini's template ignores the usual `tools` and `tool_calls`, so prepend code that converts them.
    if "'<|tool|>' + message['tools']" in source and "tool_calls" not in source:
        source = _read(_bundled("phi_tools")) + source

    origin = f"The chat template of {choice or folder}"
    try:
        variables = jinja2.meta.find_undeclared_variables(ENVIRONMENT.parse(source))
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"{origin} is not valid Jinja, at line {error.lineno}: {error.message} "
            f"Correct it, or {USE_CHATML}."
        ) from None
    if source and "messages" not in variables:
        raise UserError(f"{origin} never reads `messages`. To fix it, {USE_CHATML}.")

    options = sorted(variables - SUPPLIED_VARIABLES)
    for name, value in kwargs.items():
        key = f"`chat_template_kwargs.{name}`"
        if name not in options:
            hint = did_you_mean(str(name), options)
            raise UserError(f"{key} is not an option of the chat template. Remove it.{hint}")
        try:
            literal = repr(json.loads(json.dumps(value, allow_nan=False)))
        except (TypeError, ValueError):
            raise UserError(f"{key} is not a JSON value. Put it in quotes.") from None
        if not name.endswith("_token"):  # servers always pass `*_token`, so a default would never apply
            literal = f"{name} if {name} is defined and {name} is not none else {literal}"
        source = f"{{% set {name} = {literal} %}}\n{source}"
    return source


def _models_own(folder: Path, config: dict[str, Any]) -> str:
    own = config.get("chat_template")
    if (folder / TEMPLATE_FILE).is_file():
        files = {"default": TEMPLATE_FILE, "tool_use": "additional_chat_templates/tool_use.jinja"}
        named = {name: _read(folder / file) for name, file in files.items() if (folder / file).is_file()}
    elif own and isinstance(own, list):
        named = {entry["name"]: entry["template"] for entry in own}
    else:
        processor = folder / "chat_template.json"  # a vision model may keep its template only there
        named = {"default": own or read_json(processor).get("chat_template", "")}
        if not (own or isinstance(named["default"], str)):
            raise UserError(f"`chat_template` in {processor} is not a text. To fix it, {USE_CHATML}.")
    if "tool_use" not in named:
        return named.get("default", "")
    # Jinja drops a template's last newline, and the first one after a tag.
    tool_use, default = (named.get(name, "").removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools %}\n" + tool_use + "{{ '' }}{% else %}\n" + default + "{{ '' }}{% endif %}"


def _bundled(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.jinja")


def _read(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the chat template ({error}). To fix it, {USE_CHATML}.") from None
    if not source.strip():
        raise UserError(f"The chat template {path} is empty. To fix it, {USE_CHATML}.")
    is_export = path.with_name("finetune.json").is_file()  # if so, strip the code that our export prepended
    return source.rpartition(END_OF_WORDING)[2] if is_export else source

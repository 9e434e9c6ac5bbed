"""`finetune chat`: a conversation in the terminal."""

import logging
import os
import sys
from dataclasses import replace

from finetune.data.types import Conversation, Message
from finetune.errors import UserError
from finetune.inference.prompts import PromptEncoder, read_tools, remind_of_context
from finetune.inference.sampling import Sampling
from finetune.inference.scoring import call_marker, parse_calls
from finetune.inference.session import MODEL_SETTINGS, Session, require_known, say

logger = logging.getLogger(__name__)


def chat(
    path: str,
    *,
    system: str = "",
    tools: str = "",
    compare: bool = False,
    base: str = "",
    base_dtype: str = "",
    max_tokens: int = 1024,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    **settings: str,
) -> None:
    """Talk with a model, a line for each message. docs/inference.md explains every option.

    PATH is a run folder, a checkpoint, a model folder or a Hub id.
    """
    require_known(settings, MODEL_SETTINGS, chat.__annotations__)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`chat` reads the terminal, so it runs in one process. Start it without torchrun")
    sampling = Sampling(max_tokens, temperature, top_p, seed)
    session = Session(path, base, compare, 1, base_dtype, settings, is_chat=True)
    encoder = PromptEncoder(session.tokenizer, system, read_tools(tools))
    remind_of_context(session.saved.settings.data, system, tools)
    encoder.of_text("Hello")  # a missing template is refused before the weights load
    runners = {name: session.load(name) for name in session.names}
    logger.info("/reset starts again; /exit or Ctrl-D ends.")

    messages: list[Message] = []
    waiting: list[Message] = []  # calls whose results the user has yet to type
    while (line := _read(f"Result of {waiting[0]['function']['name']}" if waiting else "You")) != "/exit":
        if line == "/reset":
            messages, waiting = [], []
        elif line.strip():
            turn = {"role": "tool", "tool_call_id": waiting.pop(0)["id"]} if waiting else {"role": "user"}
            messages.append(turn | {"content": line})
            if waiting:
                continue
            prompt = encoder.encode(Conversation(messages)).tokens
            for name, runner in runners.items():  # the tuned model is last, and its answer is kept
                say(f"{name.capitalize()}: " if compare else "", end="")
                turn_sampling = replace(sampling, seed=seed + len(messages) - 1)
                (answer,) = session.answer(runner, [prompt], turn_sampling, stream=True)
            messages.append(_as_message(session.tokenizer.decode(answer.tokens), len(messages), bool(tools)))
            waiting = list(messages[-1].get("tool_calls", []))


def _read(label: str) -> str:
    try:
        return input(f"{label}: " if sys.stdin.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        return "/exit"


def _as_message(text: str, number: int, has_tools: bool) -> Message:
    if not has_tools or not (functions := parse_calls(text)):
        return {"role": "assistant", "content": text}
    calls = [
        {"id": f"c{number:05}{index:03}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
    before = text.partition(marker)[0].strip() if (marker := call_marker(text)) else ""
    return {"role": "assistant", "content": before, "tool_calls": calls}

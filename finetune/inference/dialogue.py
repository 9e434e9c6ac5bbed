"""The loop of `finetune chat`: read a line, answer it, and ask for the results of any tool calls."""

import logging
import sys
from dataclasses import replace

from finetune.data.types import Conversation, Message
from finetune.inference.prompts import PromptEncoder
from finetune.inference.sampling import Sampling
from finetune.inference.session import Session
from finetune.inference.terminal import say
from finetune.inference.tool_calls import call_marker, parse_calls

logger = logging.getLogger(__name__)


def converse(session: Session, encoder: PromptEncoder, sampling: Sampling, takes_calls: bool) -> None:
    runners = {name: session.load(name) for name in session.names}
    logger.info("/reset starts again; /exit or Ctrl-D ends.")

    messages: list[Message] = []
    waiting: list[Message] = []  # calls whose results the user has yet to type
    while True:
        line = _read(f"Result of {waiting[0]['function']['name']}" if waiting else "You")
        if line == "/exit":
            return
        if line == "/reset":
            messages.clear()
            waiting.clear()
            continue
        if not line.strip():
            continue

        if waiting:
            call = waiting.pop(0)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": line})
        else:
            messages.append({"role": "user", "content": line})
        if waiting:
            continue

        prompt = encoder.encode(Conversation(messages)).tokens
        turn_sampling = replace(sampling, seed=sampling.seed + len(messages) - 1)
        for name, runner in runners.items():  # the tuned model is last, and its answer is kept
            if len(runners) > 1:
                say(f"{name.capitalize()}: ", end="")
            (answer,) = session.answer(runner, [prompt], turn_sampling, stream=True)
        reply = _as_message(session.tokenizer.decode(answer.tokens), len(messages), takes_calls)
        messages.append(reply)
        waiting = list(reply.get("tool_calls", []))


def _read(label: str) -> str:
    try:
        return input(f"{label}: " if sys.stdin.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        return "/exit"


def _as_message(text: str, number: int, takes_calls: bool) -> Message:
    functions = parse_calls(text) if takes_calls else []
    if not functions:
        return {"role": "assistant", "content": text}
    calls = [
        {"id": f"c{number:05}{index:03}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
    marker = call_marker(text)
    before = text.partition(marker)[0].strip() if marker else ""
    return {"role": "assistant", "content": before, "tool_calls": calls}

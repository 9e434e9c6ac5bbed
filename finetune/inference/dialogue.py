"""The loop of `finetune chat`: read a line, answer it, and ask for the results of any tool calls."""

import logging
import signal
import sys
from dataclasses import replace
from typing import Any

from finetune.data.types import Conversation, Message
from finetune.inference.prompts import PromptEncoder
from finetune.inference.sampling import Sampling
from finetune.inference.session import Session
from finetune.inference.terminal import say
from finetune.inference.tool_calls import parse_calls, split_thoughts, text_beside_calls
from finetune.inference.unread_formats import UNREAD_CALLS, sign_of_unread_calls
from finetune.interrupts import handling, raise_stopped

logger = logging.getLogger(__name__)


def converse(session: Session, encoder: PromptEncoder, sampling: Sampling, takes_calls: bool) -> None:
    if takes_calls and sign_of_unread_calls(session.tokenizer):
        logger.warning(f"{UNREAD_CALLS}, so you will not be asked for their results.")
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
            messages.append({"role": "user", "content": encoder.user_message(line)})
        if waiting:
            continue

        prompt = encoder.encode(Conversation(messages)).tokens
        turn_sampling = replace(sampling, seed=sampling.seed + len(messages) - 1)
        for name, runner in runners.items():  # the tuned model is last, and its answer is kept
            if len(runners) > 1:
                say(f"{name.capitalize()}: ", end="")
            (answer,) = session.answer(runner, [prompt], turn_sampling, stream=True)
        text = session.tokenizer.decode(answer.tokens)
        functions = parse_calls(text, session.tokenizer.decode(prompt)) if takes_calls else []
        reply = _as_message(text, functions, len(messages))
        messages.append(reply)
        waiting = list(reply.get("tool_calls", []))


def _read(label: str) -> str:
    try:
        with handling([signal.SIGINT], raise_stopped):  # so that the terminal is left in order
            return input(f"{label}: " if sys.stdin.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        return "/exit"


def _as_message(text: str, functions: list[dict[str, Any]], number: int) -> Message:
    """The reply as the history holds it. `functions` are the calls in its text."""
    reasoning, answer = split_thoughts(text)
    if "</think>" in text:  # it stays in place, as in training data; the tokenizer moves it if need be
        reasoning = ""
        answer = text if "<think>" in text else "<think>\n" + text
    reply: Message = {"role": "assistant", "content": answer}
    if reasoning:
        reply["reasoning_content"] = reasoning
    if functions:
        reply["content"] = text_beside_calls(answer)
        reply["tool_calls"] = [
            {"id": f"c{number:05}{index:03}", "type": "function", "function": function}
            for index, function in enumerate(functions)
        ]
    return reply

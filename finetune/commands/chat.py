"""`finetune chat`: a conversation in the terminal."""

import logging
import os
import signal
import sys
from dataclasses import replace
from typing import Any

from finetune.config import MODEL_SETTINGS, require_known
from finetune.console import console_logging, printable, say
from finetune.data.types import Conversation, Message
from finetune.engine.sampler import Sampling
from finetune.errors import UserError
from finetune.evaluate.held_out import recall_replies
from finetune.inference.prompts import PromptEncoder, read_tools
from finetune.inference.session import IMAGE_SETTINGS, Session, Trim
from finetune.interrupts import handling, raise_stopped
from finetune.tasks.replies import (
    UNREAD_CALLS,
    parse_calls,
    sign_of_unread_calls,
    split_thoughts,
    text_beside_calls,
)
from finetune.vision.pictures import Picture, read_picture

logger = logging.getLogger(__name__)

MAX_TOKENS = 1024


@console_logging(to_stderr=True)
def chat(
    path: str,
    *,
    system: str = "",
    tools: str = "",
    compare: bool = False,
    base: str = "",
    base_dtype: str = "",
    history: bool | None = None,
    max_tokens: int | None = None,
    stop: str | list[str] | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    **settings: str,
) -> None:
    """Talk with a model, a line for each message. docs/inference.md explains every option.

    PATH is a run folder, a checkpoint, a model folder or a Hub id.

    Args:
        system: a system prompt, in place of the run's.
        tools: a JSON list of tools, or data whose first row has some.
        compare: run the base model too.
        base: the base model, if it has moved.
        base_dtype: float8 or nf4, to fit a smaller card.
        history: send the earlier turns too; by default, unless the model was tuned only on single turns.
        max_tokens: the longest answer; by default 1024, or more if the run's own replies need it.
        stop: a text that ends the answer, and is left out. It may be given several times.
        temperature: 0 takes the likeliest token.
        top_p: sample among the likeliest tokens that add up to this share.
        seed: repeats a sampling; by default, a new one.

    Example:
        finetune chat runs/tickets --compare
    """
    require_known(settings, MODEL_SETTINGS + IMAGE_SETTINGS, chat.__annotations__)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`chat` reads the terminal, so it runs in one process. Start it without torchrun")
    session = Session(path, base, compare, 1, base_dtype, settings, is_chat=True)
    recall_replies(session)
    sampling = session.sampling(max_tokens, seed, temperature=temperature, top_p=top_p)
    if max_tokens is None:
        sampling.max_tokens = max(sampling.max_tokens, MAX_TOKENS)
    encoder = PromptEncoder(session.tokenizer, system, read_tools(tools), data=session.saved.settings.data)
    encoder.remind_of_context()
    # A missing chat template is refused before the weights load.
    encoder.encode(Conversation([{"role": "user", "content": "Hello"}]))
    if history is None:
        history = not (session.saved.replies and session.saved.replies.is_single_turn)
        if not history:
            logger.info(
                "It was tuned on single turns, so each line is answered alone. --history changes that."
            )
    _converse(session, encoder, sampling, session.trim(stop), history, takes_calls=bool(tools))


def _converse(
    session: Session,
    encoder: PromptEncoder,
    sampling: Sampling,
    trim: Trim,
    history: bool,
    takes_calls: bool,
) -> None:
    """Reads a line, answers it, and asks for the results of any tool calls."""
    if takes_calls and sign_of_unread_calls(session.tokenizer):
        logger.warning(f"{UNREAD_CALLS}, so you will not be asked for their results.")
    engines = {name: session.load(name) for name in session.names}
    if session.tokenizer.vision.can_see:
        logger.info("/image FILE adds an image to your next line, which may be empty.")
    logger.info("/reset starts again; /exit or Ctrl-D ends.")

    messages: list[Message] = []
    waiting: list[Message] = []  # calls whose results the user has yet to type
    pictures: list[Picture] = []  # for the user's next message
    while True:
        line = _read(f"Result of {waiting[0]['function']['name']}" if waiting else "You")
        if line == "/exit":
            return
        if line == "/reset":
            messages, waiting, pictures = [], [], []
            continue
        if line.startswith("/image "):
            pictures += _picture(line.removeprefix("/image "), session)
            continue
        if not line.strip() and (waiting or not pictures):
            continue
        if waiting:
            messages.append({"role": "tool", "tool_call_id": waiting.pop(0)["id"], "content": line})
        else:
            messages = messages if history else []
            messages.append(encoder.user_message(line, pictures))
            pictures = []
        if waiting:
            continue

        prompt = encoder.encode(Conversation(messages)).tokens
        for name, engine in engines.items():  # the tuned model is last, so its answer joins the chat
            if len(engines) > 1:
                say(f"{name.capitalize()}: ", end="")
            (answer,) = session.answer(engine, [prompt], sampling, stream=True, trim=trim)
        sampling = replace(sampling, seed=sampling.seed + 1)
        text = trim(session.tokenizer.decode(answer.tokens))
        functions = parse_calls(text, session.tokenizer.decode(prompt)) if takes_calls else []
        messages.append(_as_message(text, functions, len(messages)))
        waiting = list(messages[-1].get("tool_calls", []))


def _picture(path: str, session: Session) -> list[Picture]:
    """The picture at `path`, which a terminal may have quoted. A bad one only gets a warning."""
    try:
        picture = read_picture(path.strip().strip("'\""))
        session.tokenizer.vision.add([picture])
        return [picture]
    except UserError as error:
        logger.warning(printable(str(error)))
        return []


def _read(label: str) -> str:
    try:
        with handling([signal.SIGINT], raise_stopped):  # Ctrl-C must raise for input() to restore the tty
            return input(f"{label}: " if sys.stdin.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        return "/exit"


def _as_message(text: str, functions: list[dict[str, Any]], number: int) -> Message:
    """The model's reply as a chat message. `functions` are the tool calls parsed from `text`."""
    reasoning, answer = split_thoughts(text)
    # Keep <think> reasoning in the content, as training data does. The tokenizer may split it out later.
    if "</think>" in text:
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

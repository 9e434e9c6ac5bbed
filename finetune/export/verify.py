"""`--verify`: asks the export in the programs that will serve it."""

import json
import logging
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from importlib.util import find_spec
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune.data.batches import build_batch
from finetune.data.findings import printable
from finetune.data.tokenize.jinja import for_template
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, make_sample
from finetune.errors import UserError
from finetune.export.examples import MAX_TOKENS, Question, Served, questions_for
from finetune.export.gguf import GET_PROGRAMS, GgufExport, last_lines, run
from finetune.files import scratch_beside
from finetune.inference.output import say
from finetune.inference.prompts import PromptEncoder
from finetune.inference.replies import parse_calls
from finetune.inference.sampler import Answer, Sampling
from finetune.inference.saved import SavedModel
from finetune.inference.session import Session

logger = logging.getLogger(__name__)

# --- A GGUF export in llama.cpp and in Ollama. Each gets a short-lived server of our own, on loopback.

HOST = "127.0.0.1"
PATIENCE = 900  # seconds, for a large model to load or to answer
Ask = Callable[[Question], Served]


class Server:
    def __init__(self) -> None:
        with socket.create_server((HOST, 0)) as free:
            self.port = free.getsockname()[1]
        # The user's settings are for the user's own servers.
        own = ("OLLAMA_", "LLAMA_")
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith(own)}

    @contextmanager
    def running(self, command: list[str], log: Path, health_path: str) -> Iterator[None]:
        with log.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = subprocess.Popen(command, env=self.environment, **streams)  # type: ignore[call-overload]
        try:
            deadline = time.monotonic() + PATIENCE
            while not self._is_ready(health_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise UserError(f"It did not start:\n{last_lines(log.read_bytes())}")
                time.sleep(0.1)
            yield
        finally:
            process.terminate()  # so that Ollama ends its own children
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()

    def _is_ready(self, path: str) -> bool:
        with suppress(UserError):
            self.call(path)
            return True
        return False

    def call(self, path: str, **fields: Any) -> Any:
        try:
            with closing(HTTPConnection(HOST, self.port, timeout=PATIENCE)) as connection:
                connection.request("POST" if fields else "GET", path, json.dumps(fields) if fields else None)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
        except OSError as error:
            raise UserError(str(error)) from error
        if response.status != 200:
            raise UserError(printable(text[:400]))
        return json.loads(text)


def _chat(question: Conversation, export: GgufExport) -> dict[str, Any]:
    messages = [for_template(message) for message in question.messages]
    if export.wording.system and messages[0] == {"role": "system", "content": export.wording.system}:
        del messages[0]  # the export must bring it
    return {"messages": messages, "tools": question.tools} if question.tools else {"messages": messages}


def _calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    calls = []
    for call in message.get("tool_calls") or []:
        arguments = call["function"]["arguments"]
        with suppress(TypeError, ValueError):  # Ollama has parsed them
            arguments = json.loads(arguments)
        calls.append({"name": call["function"]["name"], "arguments": arguments})
    return calls


@contextmanager
def in_llama_cpp(program: str, folder: Path, export: GgufExport, tokenizer: Tokenizer) -> Iterator[Ask]:
    server = Server()

    def ask(question: Question) -> Served:
        text = (
            question
            if isinstance(question, str)
            else server.call("/apply-template", **_chat(question, export))["prompt"]
        )
        prompt = server.call("/tokenize", content=text, add_special=True)["tokens"]
        done = server.call("/completion", prompt=prompt, n_predict=MAX_TOKENS, return_tokens=True)
        answer = [token for token in done["tokens"] if token not in tokenizer.stop_ids]
        calls = None
        if isinstance(question, Conversation) and question.tools and done["stop_type"] != "limit":
            reply = server.call("/v1/chat/completions", **_chat(question, export), max_tokens=2 * MAX_TOKENS)
            calls = _calls(reply["choices"][0]["message"])
        return Served(prompt, tokenizer.decode(answer), calls, answer)

    command = [program, "-m", str(folder / export.file_name), "--host", HOST]
    command += ["--port", str(server.port), "--offline", "--parallel", "1", "--ctx-size", str(export.context)]
    command += ["--threads", str(torch.get_num_threads())]
    with scratch_beside(folder) as scratch, server.running(command, scratch / "log", "/health"):
        yield ask


@contextmanager
def in_ollama(program: str, folder: Path, export: GgufExport) -> Iterator[Ask]:
    server = Server()

    def call(path: str, options: dict[str, Any], **fields: Any) -> Any:
        options = options | {"num_thread": torch.get_num_threads()}
        return server.call(path, model="tuned", stream=False, options=options, **fields)

    def ask(question: Question) -> Served:
        calls = None
        if isinstance(question, str):
            text = question
        else:
            chat = _chat(question, export)
            if export.ollama_flags:
                chat["think"] = False
            text = call("/api/chat", {}, **chat, _debug_render_only=True)["_debug_info"]["rendered_template"]
            if question.tools:
                calls = _calls(call("/api/chat", {"num_predict": 2 * MAX_TOKENS}, **chat)["message"])
        # Ollama shows tokens only as the `context` of a prompt and its answer, so this stops at once.
        # With a limit of one token, its newer engine would give that token before it looks for a stop.
        read = call("/api/generate", {"num_predict": 8, "stop": [""]}, prompt=text, template="{{ .Prompt }}")
        added = export.added_begin if read["prompt_eval_count"] > len(read["context"]) else []
        unknown = [0] * (read["prompt_eval_count"] - len(read["context"]) - len(added))
        answer = call("/api/generate", {"num_predict": MAX_TOKENS}, prompt=text, raw=True)["response"]
        return Served(unknown + added + read["context"], answer, calls)

    with scratch_beside(folder) as scratch:
        server.environment |= {
            "HOME": str(scratch),  # for the key that it makes
            "OLLAMA_MODELS": str(scratch / "models"),
            "OLLAMA_HOST": f"{HOST}:{server.port}",
            "OLLAMA_NO_CLOUD": "1",
        }
        with server.running([program, "serve"], scratch / "log", "/api/version"):
            problem = "`ollama create` refused it"
            run([program, "create", "tuned", "-f", folder / "Modelfile"], problem, server.environment)
            yield ask


# --- `--verify`: asks the export in the programs that will serve it, and compares with the run's own model.

ROWS = 8
NEAR_TIE = 0.5  # of log-probability. Rounding to 16 bits moves a logit by less


class Consumer(NamedTuple):
    name: str
    start: Callable[[], AbstractContextManager[Callable[[Question], Served]]]
    has_fixed_date: bool = False  # otherwise it gives a template today's


class Verification:
    """Made before the long work, so that it can say at once what is missing."""

    def __init__(self, saved: SavedModel, format: str, folder: Path, gguf: GgufExport | None) -> None:
        self.session = Session(saved, base="", compare=False, pp_degree=1, base_dtype="", settings={})
        self.consumers = _consumers(format, folder, self.session, gguf)
        wording = gguf.wording if gguf else saved.settings.data.wording
        self.questions = questions_for(saved, self.session.tokenizer, ROWS, wording)

    def run(self) -> None:
        served = {}
        failed = []
        for consumer in self.consumers:  # first, so that one model is in memory at a time
            logger.info(f"Asking {consumer.name}")
            try:
                with consumer.start() as ask:
                    served[consumer] = [ask(question) for question in self.questions]
            except (UserError, OSError) as error:
                logger.warning(f"{consumer.name} fails: {error}")
                failed.append(consumer.name)
        if served:
            run = _Run(self.session)
            failed += [each.name for each in served if not run.agrees(each, self.questions, served[each])]
        if failed:
            raise UserError(f"The export is written, but fails --verify in {' and '.join(failed)}")


def _consumers(format: str, folder: Path, session: Session, gguf: GgufExport | None) -> list[Consumer]:
    if gguf:
        return _servers(folder, session, gguf)
    if format == "mistral":
        raise UserError("--verify cannot run mistral-inference or vLLM. Leave it out, or verify --format hf")
    needed = ["transformers", "peft"] if format == "peft" else ["transformers"]
    missing = " ".join(name for name in needed if not find_spec(name))
    if missing:
        raise UserError(f"--verify has nothing to load the export in. Run: pip install {missing}")
    from finetune.export.in_transformers import in_transformers

    return [
        Consumer("PEFT" if format == "peft" else "transformers", partial(in_transformers, folder, session))
    ]


def _servers(folder: Path, session: Session, gguf: GgufExport) -> list[Consumer]:
    llama_server = gguf.llama_cpp.program("llama-server")
    ollama = shutil.which("ollama")
    consumers = []
    if llama_server:
        start = partial(in_llama_cpp, llama_server, folder, gguf, session.tokenizer)
        consumers.append(Consumer("llama.cpp", start, has_fixed_date=True))
    if ollama:
        consumers.append(Consumer("Ollama", partial(in_ollama, ollama, folder, gguf), has_fixed_date=True))
    if not consumers:
        raise UserError(f"--verify finds neither llama-server nor ollama. {GET_PROGRAMS}")
    if len(consumers) == 1:
        logger.info(
            f"{'ollama' if llama_server else 'llama-server'} is not on PATH, so --verify leaves it out."
        )
    return consumers


class _Run:
    """The run's own model, as `finetune generate` loads it."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.tokenizer = session.tokenizer
        self.runner = session.load("tuned")
        self.answers: dict[str, list[Answer]] = {}  # by their prompts

    def agrees(self, consumer: Consumer, questions: list[Question], served: list[Served]) -> bool:
        """Says the counts, and shows the first difference of each kind."""
        dated = (
            self.tokenizer if consumer.has_fixed_date else replace(self.session.saved, date="").tokenizer()
        )
        prompts = [PromptEncoder(dated, "", []).encode(question).tokens for question in questions]
        if str(prompts) not in self.answers:
            self.answers[str(prompts)] = self.session.answer(self.runner, prompts, Sampling(MAX_TOKENS))

        differences: dict[str, list[str]] = {"prompts": [], "answers": [], "calls": [], "near ties": []}
        with_calls = 0
        for prompt, answer, theirs in zip(prompts, self.answers[str(prompts)], served, strict=True):
            text = self.tokenizer.decode(answer.tokens)
            if theirs.prompt != prompt:
                start = max(len(commonprefix([prompt, theirs.prompt])) - 2, 0)
                parts = [tokens[start : start + 8] for tokens in (prompt, theirs.prompt)]
                differences["prompts"].append(_pair(*(f"{part} {dated.decode(part)!r}" for part in parts)))
            if _bare(theirs.answer) != _bare(text):
                is_near = self._lead(prompt, answer.tokens, theirs) < NEAR_TIE
                differences["near ties" if is_near else "answers"].append(
                    _pair(repr(text), repr(theirs.answer))
                )
            calls = parse_calls(theirs.answer, dated.decode(prompt))
            if calls and theirs.calls is not None:
                with_calls += 1
                if theirs.calls != calls:
                    differences["calls"].append(_pair(str(calls), str(theirs.calls)))

        total = len(questions)
        ties = len(differences["near ties"])
        line = (
            f"{consumer.name}: the same prompt tokens in {total - len(differences['prompts'])}/{total} rows"
        )
        line += f", the same answer in {total - len(differences['answers']) - ties}"
        line += f", another from a near tie on in {ties}" if ties else ""
        line += (
            f", calls parsed in {with_calls - len(differences['calls'])}/{with_calls}" if with_calls else ""
        )
        say(line)
        del differences["near ties"]
        for kind, found in differences.items():
            if found:
                logger.warning(printable(f"The {kind} differ. The first:\n{found[0]}"))
        if differences["answers"] and not differences["prompts"]:
            logger.warning("Rounding may be the cause. Export again with a wider --dtype or --quant.")
        return not any(differences.values())

    def _parting(self, ours: list[int], theirs: Served) -> tuple[int, int]:
        """How many tokens two answers share, and the token that theirs goes on with."""
        decode = self.tokenizer.decode
        stop = self.tokenizer.stop_ids[0]
        if theirs.tokens is not None:
            shared = len(commonprefix([ours, theirs.tokens]))
            return shared, [*theirs.tokens, stop][shared]
        # Ollama gives only text, so its token is taken to be the longest that fits.
        shared = max(
            count for count in range(len(ours) + 1) if theirs.answer.startswith(decode(ours[:count]))
        )
        rest = theirs.answer.removeprefix(decode(ours[:shared]))
        spelt = (self.tokenizer.token_id(rest[:size]) for size in range(min(len(rest), 32), 0, -1))
        return shared, next((token for token in spelt if token is not None), stop)

    def _lead(self, prompt: list[int], ours: list[int], theirs: Served) -> float:
        """Where two answers part: by how much the run's model prefers its own token."""
        shared, other = self._parting(ours, theirs)
        if shared == MAX_TOKENS:
            return 0.0
        stop = self.tokenizer.stop_ids[0]
        losses = []
        for token in (other, [*ours, stop][shared]):
            tokens = np.array([*prompt, *ours[:shared], token])
            sample = make_sample(tokens, [(len(tokens) - 1, len(tokens))])
            losses += self.runner.losses([build_batch([sample], share_prefixes=False)])
        return losses[0] - losses[1]


def _bare(answer: str) -> str:
    """An answer that is cut off may end inside a character."""
    return answer.rstrip("\ufffd").strip()


def _pair(ours: str, theirs: str) -> str:
    return f"  run:    {ours}\n  export: {theirs}"

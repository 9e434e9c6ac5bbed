"""A GGUF export in llama.cpp and in Ollama. Each gets a short-lived server of our own, on loopback."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import torch

from finetune.data.findings import printable
from finetune.data.tokenize.jinja import for_template
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation
from finetune.drafts import scratch_beside
from finetune.errors import UserError
from finetune.export.examples import MAX_TOKENS, Question, Served
from finetune.export.gguf import GgufExport
from finetune.export.llama_cpp import last_lines, run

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

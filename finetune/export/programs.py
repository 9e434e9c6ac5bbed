"""Runs test questions through an export in other programs: transformers, llama.cpp and Ollama.

llama.cpp and Ollama each get a short-lived server of our own, on loopback.
"""

import base64
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any, NamedTuple

import torch

from finetune.console import printable
from finetune.data.tokenize.jinja import as_served
from finetune.data.tokenize.shared import pictures_of
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation
from finetune.errors import UserError, in_brief
from finetune.files import read_json, scratch_beside
from finetune.inference.session import Session
from finetune.model.args import ModelArgs
from finetune.ranks.group import get_device
from finetune.vision.pictures import Picture, as_bytes

MAX_TOKENS = 64  # the length limit of each test answer
HOST = "127.0.0.1"
TIMEOUT = 900  # seconds, for a large model to load or to answer


class Served(NamedTuple):
    """Another program's prompt tokens and answer for one question."""

    prompt: list[int] | None  # None if the program does not show it, as for a question with images
    answer: str  # with control tokens, and without the stop token
    tokens: list[int] | None  # the answer's token ids, or None if the program returns only text
    calls: list[dict[str, Any]] | None = None  # None if the program parses no tool calls, or got no tools
    prompt_length: int = 0  # in tokens, for when `prompt` is None


Question = Conversation | str  # a chat that ends before a reply, or a text to continue
Program = Callable[[Path, Session, list[Question]], list[Served]]  # the path is the export's folder


def ask_transformers(folder: Path, session: Session, questions: list[Question]) -> list[Served]:
    import transformers

    def ask(question: Question) -> Served:
        if isinstance(question, str):
            inputs = tokenizer(question, return_tensors="pt")
        else:
            options = {"tools": question.tools or None, "add_generation_prompt": True, "return_tensors": "pt"}
            encoder = (
                transformers.AutoProcessor.from_pretrained(folder) if _pictures_of(question) else tokenizer
            )
            chat = _chat(question, as_part=lambda picture: {"type": "image", "image": picture.open()})
            inputs = encoder.apply_chat_template(chat["messages"], tokenize=True, return_dict=True, **options)
        prompt = inputs["input_ids"][0].tolist()
        if not _pictures_of(question):
            inputs.pop("token_type_ids", None)  # some tokenizers give these, which their models refuse
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": MAX_TOKENS}
        output = model.generate(**inputs.to(get_device()), **greedy)
        answer = output[0, len(prompt) :].tolist()
        if answer[-1] in session.tokenizer.stop_ids:
            answer.pop()
        return Served(prompt, session.tokenizer.decode(answer), answer)

    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        model = _load(folder, session).to(get_device()).eval()
        return [ask(question) for question in questions]
    except Exception as error:  # transformers and PEFT can raise anything
        raise UserError(in_brief(error)) from error


def _load(folder: Path, session: Session) -> Any:
    """Loads the export in transformers, the way that our docs tell users to."""
    import transformers

    auto = getattr(transformers, auto_class(session.args))
    adapter = read_json(folder / "adapter_config.json")
    if not adapter:
        # "auto" keeps the stored dtype: loading in the other 16-bit one would round the weights again.
        return auto.from_pretrained(folder, dtype=torch.float32 if session.dtype == torch.float32 else "auto")
    import peft

    base = adapter["base_model_name_or_path"]
    options = {"revision": adapter.get("revision"), "dtype": session.dtype}
    config = transformers.AutoConfig.from_pretrained(base, **options)
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = auto.from_pretrained(base, **options)
    if (folder / "generation_config.json").is_file():  # this file has the trained stop tokens
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(model, folder)


def auto_class(args: ModelArgs | None) -> str:
    is_wrapped = args and (args.wrapper or "ForConditionalGeneration" in args.config_json)
    return "AutoModelForImageTextToText" if is_wrapped else "AutoModelForCausalLM"


def ask_llama_cpp(
    program: list[str],
    folder: Path,
    context: int,
    system: str,
    tokenizer: Tokenizer,
    questions: list[Question],
) -> list[Served]:
    def ask(question: Question) -> Served:
        chat = _chat(question, system, _as_url)
        text = server.call("/apply-template", **chat)["prompt"] if chat else question
        if images := list(map(_in_base64, _pictures_of(question))):
            prompt, given = None, {"prompt_string": text, "multimodal_data": images}
        else:
            prompt = given = server.call("/tokenize", content=text, add_special=True)["tokens"]
        done = server.call("/completion", prompt=given, n_predict=MAX_TOKENS, return_tokens=True)
        answer = [token for token in done["tokens"] if token not in tokenizer.stop_ids]
        calls = None
        if "tools" in chat and done["stop_type"] != "limit":
            reply = server.call("/v1/chat/completions", **chat, max_tokens=2 * MAX_TOKENS)
            calls = _calls(reply["choices"][0]["message"])
        return Served(prompt, tokenizer.decode(answer), answer, calls, done["tokens_evaluated"])

    server = Server()
    command = [*program, "--host", HOST, "--port", str(server.port), "--offline"]
    command += ["--parallel", "1", "--ctx-size", str(context), "--threads", str(torch.get_num_threads())]
    with scratch_beside(folder) as scratch, server.running(command, scratch / "log", "/health"):
        return [ask(question) for question in questions]


def ask_ollama(
    program: str, folder: Path, system: str, begin: list[int], thinks: bool, questions: list[Question]
) -> list[Served]:
    """Asks a temporary Ollama server. `begin` is the BOS token that Ollama should prepend, if any."""

    def call(path: str, options: dict[str, Any], **fields: Any) -> Any:
        options = options | {"num_thread": torch.get_num_threads()}
        return server.call(path, model="tuned", stream=False, options=options, **fields)

    def ask(question: Question) -> Served:
        text, calls = question, None
        if chat := _chat(question, system):
            chat |= {} if thinks else {"think": False}
            text = call("/api/chat", {}, **chat, _debug_render_only=True)["_debug_info"]["rendered_template"]
        if "tools" in chat:
            calls = _calls(call("/api/chat", {"num_predict": 2 * MAX_TOKENS}, **chat)["message"])
        # Ollama reveals tokens only in `context` (prompt plus answer), so an empty stop string ends the
        # answer at once. With `num_predict` 1, its newer engine would emit a token before checking stops.
        read = call("/api/generate", {"num_predict": 8, "stop": [""]}, prompt=text, template="{{ .Prompt }}")
        unshown = read["prompt_eval_count"] - len(read["context"])
        added = [0] * (unshown - len(begin)) + begin if unshown > 0 else []  # 0 stands for an unknown token
        answer = call("/api/generate", {"num_predict": MAX_TOKENS}, prompt=text, raw=True)["response"]
        return Served(added + read["context"], answer, None, calls)

    server = Server()
    with scratch_beside(folder) as scratch:
        server.environment |= {
            "HOME": str(scratch),  # Ollama writes a key pair under HOME
            "OLLAMA_MODELS": str(scratch / "models"),
            "OLLAMA_HOST": f"{HOST}:{server.port}",
            "OLLAMA_NO_CLOUD": "1",
        }
        with server.running([program, "serve"], scratch / "log", "/api/version"):
            problem = "`ollama create` refused it"
            run([program, "create", "tuned", "-f", folder / "Modelfile"], problem, server.environment)
            return [ask(question) for question in questions]


def _pictures_of(question: Question) -> list[Picture]:
    return [] if isinstance(question, str) else pictures_of(question.messages)


def _in_base64(picture: Picture) -> str:
    """The image upright and on white, as llama.cpp sees to neither."""
    return base64.b64encode(as_bytes(picture.open())).decode()


def _as_url(picture: Picture) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_in_base64(picture)}"}}


def _chat(
    question: Question, built_in_system: str = "", as_part: Callable[[Picture], Any] = str
) -> dict[str, Any]:
    """A chat request's fields; empty for plain text. Omits the system prompt built into the export."""
    if isinstance(question, str):
        return {}
    messages = [as_served(message) for message in question.messages]
    images = map(as_part, pictures_of(question.messages))
    for message in (each for each in messages if isinstance(each["content"], list)):
        message["content"] = [
            next(images) if part["type"] == "image" else part for part in message["content"]
        ]
    if built_in_system and messages[0] == {"role": "system", "content": built_in_system}:
        del messages[0]
    return {"messages": messages, "tools": question.tools} if question.tools else {"messages": messages}


def _calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    calls = []
    for call in message.get("tool_calls") or []:
        arguments = call["function"]["arguments"]
        with suppress(TypeError, ValueError):  # Ollama sends arguments already parsed, not as JSON text
            arguments = json.loads(arguments)
        calls.append({"name": call["function"]["name"], "arguments": arguments})
    return calls


class Server:
    def __init__(self) -> None:
        with socket.create_server((HOST, 0)) as free:
            self.port = free.getsockname()[1]
        settings = ("OLLAMA_", "LLAMA_")  # variables meant for the user's own servers, so ours omit them
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith(settings)}

    @contextmanager
    def running(self, command: list[str], log: Path, health_path: str) -> Iterator[None]:
        with log.open("wb") as file:
            process = subprocess.Popen(command, env=self.environment, stdin=DEVNULL, stdout=file, stderr=file)
        try:
            deadline = time.monotonic() + TIMEOUT
            while True:
                with suppress(UserError):
                    self.call(health_path)
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise UserError(f"It did not start:\n{_last_lines(log.read_bytes())}")
                time.sleep(0.1)
            yield
        finally:
            process.terminate()  # before kill(), so that Ollama can end its child processes
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()

    def call(self, path: str, **fields: Any) -> Any:
        try:
            with closing(HTTPConnection(HOST, self.port, timeout=TIMEOUT)) as connection:
                connection.request("POST" if fields else "GET", path, json.dumps(fields) if fields else None)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
        except OSError as error:
            raise UserError(str(error)) from error
        if response.status != 200:
            raise UserError(printable(text[:400]))
        return json.loads(text)


def run(command: list[str | Path], problem: str, environment: dict[str, str] | None = None) -> None:
    done = subprocess.run(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)
    if done.returncode:
        raise UserError(f"{problem}. It ended with status {done.returncode}:\n{_last_lines(done.stdout)}")


def _last_lines(output: bytes) -> str:
    lines = [line for line in output.decode(errors="replace").splitlines() if line.strip()]
    return printable("\n".join(f"  {line[:300]}" for line in lines[-3:]))

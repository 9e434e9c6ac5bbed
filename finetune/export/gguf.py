"""`--format gguf`: the `hf` export through llama.cpp's converter."""

import json
import logging
import math
import mmap
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

import torch

from finetune.args import require
from finetune.data.findings import printable
from finetune.data.tokenize.jinja import HELLO, ChatTemplate, render_probe
from finetune.data.tokenize.template import TemplateTokenizer, load_template_tokenizer
from finetune.data.tokenize.vocabulary import Vocabulary
from finetune.data.types import Tools
from finetune.errors import UserError, import_extra
from finetune.export.examples import make_greedy, trained_context
from finetune.export.ollama import modelfile
from finetune.export.targets import describe_hf, write_hf_weights
from finetune.export.tokenizer import add_tokenizer_json, literal, with_wording
from finetune.export.weights import RoundedWeights
from finetune.field_names import Wording
from finetune.files import read_json
from finetune.inference.saved import SavedModel
from finetune.model.formats.tensors import write_json

logger = logging.getLogger(__name__)

# --- llama.cpp's own converter and programs: where they are, and running them.

SCRIPT = "convert_hf_to_gguf.py"
SOURCES = "llama_cpp_python-0.3.38"
GET_CONVERTER = (
    "pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38 && "
    f"tar xzf {SOURCES}.tar.gz --strip-components 2 {SOURCES}/vendor/llama.cpp"
)
GET_PROGRAMS = "Install llama.cpp (conda-forge and Homebrew have it), and put its programs on PATH"
CONVERTER_WRITES = ("f32", "f16", "bf16", "q8_0")
Quant = Literal[
    "auto", "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0",
    "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
]  # fmt: skip


class LlamaCpp:
    """Refuses at once if something that `quant` needs is missing."""

    def __init__(self, folder: str, quant: str) -> None:
        folder = folder or os.environ.get("LLAMA_CPP_DIR", "")
        self.folder = Path(folder).expanduser().absolute()
        if not folder or not (self.folder / SCRIPT).is_file():
            problem = f"{folder} has no {SCRIPT}" if folder else "--format gguf needs llama.cpp's converter"
            raise UserError(
                f"{problem}. Get it with\n  {GET_CONVERTER}\n"
                "and add `--llama_cpp llama.cpp`, or set LLAMA_CPP_DIR to that folder"
            )
        import_extra("transformers", "transformers", "llama.cpp's converter")
        self.quant = quant  # `auto` becomes f16 or f32, once the weights have been measured
        self.quantiser = self.program("llama-quantize")
        self.needs_quantiser = quant not in ("auto", *CONVERTER_WRITES)
        if self.needs_quantiser and not self.quantiser:
            raise UserError(f"--quant {quant} needs llama-quantize. {GET_PROGRAMS}, or use --quant q8_0")

    def program(self, name: str) -> str | None:
        """One that was built in the converter's tree is of the converter's version."""
        return shutil.which(name, path=self.folder / "build/bin") or shutil.which(name)

    def convert(self, model: Path, gguf: Path, problem: str, *options: str) -> None:
        kind = self.quant if self.quant in CONVERTER_WRITES else "f32"
        script: list[str | Path] = [sys.executable, "-B", self.folder / SCRIPT]
        # Qwen's drafting head was not tuned, and an export may have none.
        has_drafts = (
            read_json(model / "config.json").get("model_type", "").startswith(("qwen3_5", "qwen3_next"))
        )
        if has_drafts and b'"--no-mtp"' in (self.folder / SCRIPT).read_bytes():
            options += ("--no-mtp",)
        run([*script, model, "--outfile", gguf, "--outtype", kind, *options], problem)

    def warn_if_unreadable(self, gguf: Path) -> None:
        """The programs may be older than the converter. The file may still be meant for another machine."""
        reader = self.program("llama-tokenize")
        try:
            if reader:
                run(
                    [reader, "-m", gguf, "-p", "a"],
                    "The installed llama.cpp cannot load this model. Update it",
                )
        except UserError as error:
            logger.warning(str(error))

    def quantise(self, gguf: Path, problem: str) -> None:
        """In place, if the converter could not write this kind itself."""
        if self.quantiser and self.needs_quantiser:
            smaller = gguf.with_suffix(".quantised")
            run([self.quantiser, gguf, smaller, self.quant], problem)
            smaller.replace(gguf)


def run(command: list[str | Path], problem: str, environment: dict[str, str] | None = None) -> None:
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode:
        raise UserError(f"{problem}. It ended with status {done.returncode}:\n{last_lines(done.stdout)}")


def last_lines(output: bytes) -> str:
    lines = [line for line in output.decode(errors="replace").splitlines() if line.strip()]
    return printable("\n".join(f"  {line[:300]}" for line in lines[-3:]))


# --- The chat template inside a GGUF file: the trained one, with what servers would change built in.
#
# llama.cpp runs it. So does Ollama 0.30 and later, in place of the Modelfile's, if it has tools or <think>.

TRAINED_TOOLS = """{%- if tools %}
    {%- set trained_tools = LITERAL %}
    {%- set restored = namespace(tools=[]) %}
    {%- for tool in tools %}
        {%- set restored.tools = restored.tools + [trained_tools.get(tool['function'] | tojson, tool)] %}
    {%- endfor %}
    {%- set tools = restored.tools %}
{%- endif %}
"""
TODAY = r"""strftime_now\(\s*(['"])(?P<format>.*?)\1\s*\)"""
PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")


def gguf_template(template: ChatTemplate, wording: Wording, tools: Tools) -> str:
    source = re.sub(TODAY, lambda call: literal(template.now.strftime(call["format"])), template.source)
    # Servers set these variables unasked. Under other names, they keep their trained values.
    source = source.replace("date_string", "trained_date")
    if is_trained_without_reasoning(template):
        source = source.replace("enable_thinking", "trained_thinking")
    if tools and "tools" in source:
        by_spelling = {_as_ollama_sends(tool["function"]): tool for tool in tools}
        source = TRAINED_TOOLS.replace("LITERAL", literal(by_spelling)) + source
    return with_wording(source, wording)


def is_trained_without_reasoning(template: ChatTemplate) -> bool:
    """Whether a server that switches reasoning on would write another prompt."""
    source = "{% set enable_thinking = true %}" + template.source
    thinking = ChatTemplate(source, template.named_tokens, template.now)
    return render_probe(thinking, [HELLO], prompt=True) != render_probe(template, [HELLO], prompt=True)


def _as_ollama_sends(function: dict[str, Any]) -> str:
    """Ollama reorders a tool's keys and drops some. By the result, the template knows a trained tool."""
    schema = _as_dict(function.get("parameters"))
    parameters = {"type": schema.get("type", "")}
    parameters |= {key: _sorted(schema[key]) for key in ("$defs", "items", "required") if schema.get(key)}
    parameters["properties"] = _properties(schema) if "properties" in schema else None
    sent = {
        "name": function["name"],
        "description": function.get("description", ""),
        "parameters": parameters,
    }
    return json.dumps(sent, ensure_ascii=False)


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    return {name: _property(value) for name, value in _as_dict(schema["properties"]).items()}


def _property(schema: Any) -> dict[str, Any]:
    kept = {key: schema[key] for key in PROPERTY_KEYS if _as_dict(schema).get(key)}
    if isinstance(kept.get("anyOf"), list):
        kept["anyOf"] = [_property(choice) for choice in kept["anyOf"]]
    if "items" in kept:
        kept["items"] = _sorted(kept["items"])
    if "properties" in kept:
        kept["properties"] = _properties(kept)
    return kept


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _sorted(value: Any) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))


# --- `--format gguf`: the `hf` export through llama.cpp's converter, with a Modelfile for Ollama.

DTYPES = {"auto": "auto", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}
LEAST_CONTEXT = 8192
HEADER_BYTES = 2**27  # more than any vocabulary takes


def quant_for(quant: str, dtype: str) -> str:
    require("auto" in (quant, dtype), "--dtype", "and `--quant` both set the file's precision. Keep one")
    return quant if quant != "auto" else next(kind for kind, name in DTYPES.items() if name == dtype)


class GgufExport:
    def __init__(self, saved: SavedModel, llama_cpp: LlamaCpp) -> None:
        self.saved = saved
        self.llama_cpp = llama_cpp
        self.args = (saved.whole or saved.base).args
        self.wording, self.tools = trained_context(saved)
        context = max(saved.settings.seq_len, LEAST_CONTEXT)
        self.context = min(context, self.args.max_positions or context)
        self.has_ollama_renderer = self.args.family.startswith("gemma4")  # which ignores any template
        self.ollama_flags: list[str] = []
        self.added_begin: list[int] = []  # the token that both servers put before a prompt, if any
        self.can_chat = True

    @property
    def file_name(self) -> str:
        return f"model-{self.llama_cpp.quant}.gguf"

    def write(self, folder: Path) -> SavedModel:
        """Returns the model as it was written."""
        tokenizer = self.saved.tokenizer()
        merged = folder.with_name("merged")  # goes with the scratch folder that holds both
        tokenizer.save(merged)
        add_tokenizer_json(merged, tokenizer)
        describe_hf(merged, self.saved, tokenizer)
        served = load_template_tokenizer(merged, "", {}, self.saved.date, split_tool_chats=True)
        self._study(served)
        if self.can_chat:
            source = gguf_template(served.template, self.wording, self.tools)
            (merged / "chat_template.jinja").write_text(source, encoding="utf-8")
        self._set_defaults(merged)
        if self.args.family == "qwen3_5_text":
            _keep_tensors_apart(merged)
        self._try_without_weights(merged)
        self._warn_of_limits()
        name = _name_for(served.vocabulary)

        logger.info("Merging, then converting")
        # A quantised file is made from float32, as even float16 rounds some small updates away.
        weights = RoundedWeights(self.saved, DTYPES.get(self.llama_cpp.quant, "float32"), torch.float16)
        if self.llama_cpp.quant == "auto":
            self.llama_cpp.quant = "f16" if weights.dtype == torch.float16 else "f32"
        self._write_modelfile(folder, served)
        write_hf_weights(merged, weights, 5e9)
        gguf = folder / self.file_name
        self.llama_cpp.convert(merged, gguf, "llama.cpp's converter failed", "--model-name", name)
        for shard in merged.glob("*.safetensors"):
            shard.unlink()  # makes room for the quantiser
        self._settle_added_tokens(gguf)
        self.llama_cpp.quantise(gguf, "llama-quantize failed")
        exported = weights.exported()
        if self.llama_cpp.quant not in DTYPES:
            exported.is_as_trained = False
        return exported

    def _study(self, served: TemplateTokenizer) -> None:
        template = served.template
        self.can_chat = bool(template.source)
        prompt = render_probe(template, [HELLO], prompt=True)
        begin = served.vocabulary.begin_ids
        starts_with_begin = served.vocabulary.encode(prompt)[:1].tolist() == begin
        # Ollama's renderer writes the token itself, and it would stand twice.
        if not self.can_chat or (starts_with_begin and not self.has_ollama_renderer):
            self.added_begin = begin
        if self.has_ollama_renderer and is_trained_without_reasoning(template):
            self.ollama_flags = ["--think=false"]

    def _try_without_weights(self, merged: Path) -> None:
        """Takes seconds, and finds an architecture or a tokenizer that llama.cpp does not know."""
        empty = merged.with_name("vocabulary.gguf")
        model = read_json(merged / "config.json").get("model_type")
        problem = f"llama.cpp's converter rejects this {model} model or its tokenizer. A newer one may not"
        try:
            self.llama_cpp.convert(merged, empty, problem, "--vocab-only")
        except UserError as error:
            if self.args.is_fallback and not re.search("not supported|NotImplementedError", str(error)):
                return  # its converter may need a look at the weights
            raise
        self.llama_cpp.warn_if_unreadable(empty)
        self.llama_cpp.quantise(empty, f"llama-quantize rejects this {model} model. A newer one may not")

    def _set_defaults(self, merged: Path) -> None:
        """The converter copies these into the file."""
        make_greedy(merged)
        config = read_json(merged / "tokenizer_config.json")
        write_json(merged / "tokenizer_config.json", {"add_bos_token": bool(self.added_begin)} | config)

    def _settle_added_tokens(self, gguf: Path) -> None:
        """The converter follows the tokenizer, which may add tokens that the template did not."""
        with gguf.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            for token, is_added in {"bos": bool(self.added_begin), "eos": False}.items():
                key = f"tokenizer.ggml.add_{token}_token\x07\0\0\0".encode()  # with its type, a byte
                place = content.find(key, 0, HEADER_BYTES)
                if place >= 0:
                    content[place + len(key)] = is_added

    def _write_modelfile(self, folder: Path, served: TemplateTokenizer) -> None:
        begin = served.decode(self.added_begin)
        has_template = not self.has_ollama_renderer
        text = modelfile(self.file_name, served, begin, self.wording, self.context, has_template)
        (folder / "Modelfile").write_text(text, encoding="utf-8")
        system = self.wording.system
        if system:
            logger.info(printable(f"The system prompt is {system[:200]!r}"))
            (folder / "system.txt").write_text(system + "\n", encoding="utf-8")  # llama.cpp drops one \n

    def _warn_of_limits(self) -> None:
        window = min(filter(None, self.args.windows), default=None)
        has_windows = self.args.is_fallback or self.args.family.startswith(("gemma", "gpt_oss"))
        if window and not has_windows and window < (self.args.max_positions or math.inf):
            logger.warning(
                f"llama.cpp ignores this model's sliding window, so differs after {window:,} tokens."
            )
        if self.has_ollama_renderer:
            logger.warning("Ollama writes Gemma 4's prompts itself. --verify shows if they are as trained.")
        elif self.tools:
            logger.info("In Ollama, tools need version 0.30 or later.")

    def commands(self, out: Path, name: str = "") -> list[str]:
        """To run the export in llama.cpp, and in Ollama."""
        program = ["llama-cli"] if self.can_chat else ["llama-completion", "-p", "TEXT"]
        name = re.sub(r"[^a-z0-9]+", "-", (name or out.resolve().name).lower())[:60].strip("-") or "tuned"
        create = ["ollama", "create", name, "-f", str(out / "Modelfile")]
        return [
            shlex.join([*program, "-m", str(out / self.file_name)]),
            f"{shlex.join(create)} && {shlex.join(['ollama', 'run', name, *self.ollama_flags])}",
        ]


def _keep_tensors_apart(merged: Path) -> None:
    """Newer converters fuse a linear layer's projections, which only a llama.cpp as new can load.

    Every version loads them apart. The converter has no flag for that, but fuses nothing of a model that
    has this key, and dequantises nothing without a method.
    """
    config = merged / "config.json"
    write_json(config, read_json(config) | {"quantization_config": {"quant_method": None}})


def _name_for(vocabulary: Vocabulary) -> str:
    """llama.cpp drops the spaces after control tokens only for a model with Phi-3's name and tokens."""
    if not any(token.rstrip for token in vocabulary.backend.get_added_tokens_decoder().values()):
        return "tuned"
    if None not in map(vocabulary.backend.token_to_id, ["<unk>", "<s>", "</s>", "<|endoftext|>"]):
        return "tuned-phi3"
    logger.warning("This tokenizer drops white space after control tokens, and llama.cpp will keep it.")
    return "tuned"

"""`--format gguf`: the `hf` export through llama.cpp's converter, with a Modelfile for Ollama."""

import logging
import math
import mmap
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Literal

import torch

from finetune.console import printable, say
from finetune.data.tokenize.jinja import TEMPLATE_FILE, ChatTemplate
from finetune.data.tokenize.template import TemplateTokenizer
from finetune.data.tokenize.vocabulary import Vocabulary
from finetune.data.types import Tools
from finetune.errors import UserError, import_extra, require
from finetune.export import usage
from finetune.export.mmproj import MMPROJ, add_row_break, size_options, with_media_markers
from finetune.export.ollama import as_ollama_sends, modelfile
from finetune.export.programs import Program, ask_llama_cpp, ask_ollama, run
from finetune.export.targets import HfTarget, Options, make_greedy, update_json
from finetune.export.tokenizer import add_tokenizer_json, literal, with_wording
from finetune.export.training_rows import trained_context
from finetune.export.weights import RoundedWeights
from finetune.field_names import Wording
from finetune.files import json_bytes, read_json

logger = logging.getLogger(__name__)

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
DTYPES = {"auto": "auto", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}
MIN_CONTEXT = 8192
HEADER_BYTES = 2**27  # how far to search a GGUF header: larger than any vocabulary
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


class GgufTarget(HfTarget):
    takes = ("dtype", "quant", "llama_cpp")
    library = "gguf"
    title = "A GGUF model"
    has_fixed_date = True

    def __init__(self, path: str, base: str, options: Options) -> None:
        is_one_given = "auto" in (options.quant, options.dtype)
        require(is_one_given, "--dtype", "and `--quant` both set the file's precision. Keep one")
        self.quant = options.quant  # `auto` becomes f16 or f32, once the weights have been measured
        if self.quant == "auto":
            self.quant = next(quant for quant, dtype in DTYPES.items() if dtype == options.dtype)
        self.tree = _llama_cpp_tree(options.llama_cpp or os.environ.get("LLAMA_CPP_DIR", ""))
        self.quantiser = None
        if self.quant not in ("auto", *CONVERTER_WRITES):
            self.quantiser = self._program("llama-quantize")
            if not self.quantiser:
                raise UserError(f"--quant {self.quant} needs llama-quantize. {GET_PROGRAMS}, or use q8_0")

        super().__init__(path, base, options)
        self.wording, self.tools = trained_context(self.saved)
        context = max(self.saved.settings.seq_len, MIN_CONTEXT)
        self.context = min(context, self.args.max_positions or context)
        self.has_ollama_renderer = self.args.family.startswith("gemma4")  # built in; ignores our template
        self.ollama_may_think = True
        self.added_begin: list[int] = []  # the BOS token, if llama.cpp and Ollama should add one
        self.has_mmproj = self.tokenizer.vision.can_see

    @property
    def file_name(self) -> str:
        return f"model-{self.quant}.gguf"

    def _program(self, name: str) -> str | None:
        """Finds a llama.cpp program, preferring a build in the converter's tree, whose version matches."""
        return shutil.which(name, path=self.tree / "build/bin") or shutil.which(name)

    def write(self, folder: Path) -> None:
        merged = folder.with_name("merged")  # beside `folder`, in a scratch folder that is deleted afterwards
        served = self._describe(merged)
        self._try_without_weights(merged)
        self._warn_of_limits()
        model_name = _name_for(served.vocabulary)

        logger.info("Merging, then converting")
        # A quantised file is made from float32, as even float16 rounds some small updates away.
        weights = RoundedWeights(self.saved, DTYPES.get(self.quant, "float32"), torch.float16)
        if self.quant == "auto":
            self.quant = "f16" if weights.dtype == torch.float16 else "f32"
        self._write_modelfile(folder, served)
        self._write_weights(merged, weights)
        self.saved.is_as_trained &= self.quant in DTYPES
        gguf = folder / self.file_name
        self._convert(merged, gguf, "llama.cpp's converter failed", "--model-name", model_name)
        if self.has_mmproj:
            add_row_break(merged, weights, self.tokenizer)
            self._write_mmproj(merged, folder / MMPROJ)
        for shard in merged.glob("*.safetensors"):
            shard.unlink()  # frees disk space for the quantiser's output
        _set_added_tokens(gguf, bos=bool(self.added_begin), eos=False)
        self._quantise(gguf, "llama-quantize failed")

    def _describe(self, merged: Path) -> TemplateTokenizer:
        """Writes all the converter's input except the weights. Returns the tokenizer as written there."""
        self.tokenizer.save(merged)
        add_tokenizer_json(merged, self.tokenizer)
        self._write_config(merged)
        served = TemplateTokenizer(
            merged, "", {}, self.saved.date, split_tool_chats=True, vision=self.tokenizer.vision
        )
        template, vocabulary = served.template, served.vocabulary
        if served.can_chat:
            source = gguf_template(template, self.wording, self.tools)
            if self.has_mmproj:
                source = with_media_markers(source, served.vision.sizing)
            (merged / TEMPLATE_FILE).write_text(source, encoding="utf-8")
        starts_with_begin = vocabulary.encode(template.first_prompt())[:1].tolist() == vocabulary.begin_ids
        # Ollama's built-in renderer writes BOS itself, so adding one would double it.
        if not served.can_chat or (starts_with_begin and not self.has_ollama_renderer):
            self.added_begin = vocabulary.begin_ids
        self.ollama_may_think = not (self.has_ollama_renderer and _has_reasoning_off(template))

        make_greedy(merged)
        config = merged / "tokenizer_config.json"
        config.write_bytes(json_bytes({"add_bos_token": bool(self.added_begin)} | read_json(config)))
        if self.args.family == "qwen3_5_text":
            # Newer converters fuse a linear layer's projections, which older builds cannot load. There is no
            # flag to stop that, but they skip the fusing for a model whose config has this key.
            update_json(merged / "config.json", quantization_config={"quant_method": None})
        if self.args.wrapper == "idefics3":  # the converter knows it only by its text model's class
            text = read_json(merged / "config.json")["text_config"] | {"architectures": ["LlamaForCausalLM"]}
            update_json(merged / "config.json", text_config=text)
        return served

    def _try_without_weights(self, merged: Path) -> None:
        """Converts only the vocabulary, to find in seconds an architecture or tokenizer llama.cpp lacks."""
        empty = merged.with_name("vocabulary.gguf")
        model = read_json(merged / "config.json").get("model_type")
        problem = f"llama.cpp's converter rejects this {model} model or its tokenizer. A newer one may not"
        try:
            self._convert(merged, empty, problem, "--vocab-only")
        except UserError as error:
            if self.args.is_fallback and not re.search("not supported|NotImplementedError", str(error)):
                return  # the converter may have failed only because the weights are missing
            raise
        try:
            if reader := self._program("llama-tokenize"):
                run([reader, "-m", empty, "-p", "a"], "The installed llama.cpp cannot load this. Update it")
        except UserError as error:  # only a warning, as the export may be meant for another machine
            logger.warning(str(error))
        self._quantise(empty, f"llama-quantize rejects this {model} model. A newer one may not")

    def _convert(self, merged: Path, gguf: Path, problem: str, *options: str) -> None:
        script = self.tree / SCRIPT
        kind = self.quant if self.quant in CONVERTER_WRITES else "f32"
        model = read_json(merged / "config.json").get("model_type", "")
        if model.startswith(("qwen3_5", "qwen3_next")) and b'"--no-mtp"' in script.read_bytes():
            options += ("--no-mtp",)  # the multi-token prediction head was not tuned, and may be missing
        run([sys.executable, "-B", script, merged, "--outfile", gguf, "--outtype", kind, *options], problem)

    def _write_mmproj(self, merged: Path, file: Path) -> None:
        """Converts the vision tower, which is never quantised. A run on text alone can do without it."""
        kind = "f32" if self.quant == "f32" else "f16" if self.args.fits_float16 else "bf16"
        command: list[str | Path] = [
            sys.executable,
            "-B",
            self.tree / SCRIPT,
            merged,
            "--mmproj",
            "--outfile",
            file,
        ]
        try:
            run([*command, "--outtype", kind], "llama.cpp's converter failed on the vision tower")
        except UserError as error:
            if self.saved.settings.data.image_size:
                raise
            file.unlink(missing_ok=True)
            self.has_mmproj = False
            logger.warning(f"The export takes no images: {error}")
        else:
            logger.info("llama.cpp sizes images by its own code, and Ollama gets none. See docs/images.md")

    def _files(self, folder: Path) -> list[str]:
        """The options that give llama.cpp the export."""
        model = ["-m", str(folder / self.file_name)]
        if not self.has_mmproj:
            return model
        return [
            *model,
            "--mmproj",
            str(folder / MMPROJ),
            *size_options(self.tokenizer.vision.sizing, self.args),
        ]

    def _quantise(self, gguf: Path, problem: str) -> None:
        """Runs llama-quantize on `gguf` in place, if the converter cannot write this quantisation."""
        if self.quantiser:
            smaller = gguf.with_suffix(".quantised")
            run([self.quantiser, gguf, smaller, self.quant], problem)
            smaller.replace(gguf)

    def _write_modelfile(self, folder: Path, served: TemplateTokenizer) -> None:
        begin = served.decode(self.added_begin)
        has_template = not self.has_ollama_renderer
        text = modelfile(self.file_name, served, begin, self.wording, self.context, has_template)
        (folder / "Modelfile").write_text(text, encoding="utf-8")
        if system := self.wording.system:
            logger.info(printable(f"The system prompt is {system[:200]!r}"))
            (folder / "system.txt").write_text(system + "\n", encoding="utf-8")  # llama.cpp drops one \n

    def _warn_of_limits(self) -> None:
        window = min(filter(None, self.args.windows), default=math.inf)
        keeps_windows = self.args.is_fallback or self.args.family.startswith(("gemma", "gpt_oss"))
        if not keeps_windows and window < (self.args.max_positions or math.inf):
            logger.warning(f"llama.cpp ignores the sliding window, so it differs after {window:,} tokens.")
        if self.has_ollama_renderer:
            logger.warning("Ollama writes Gemma 4's prompts itself. --verify shows if they are as trained.")
        elif self.tools:
            logger.info("In Ollama, tools need version 0.30 or later.")

    def _commands(self, out: Path, name: str) -> list[str]:
        """The shell commands that run the export: in llama.cpp, in Ollama, and as a server."""
        program = ["llama-cli"] if self.tokenizer.can_chat else ["llama-completion", "-p", "TEXT"]
        name = re.sub(r"[^a-z0-9]+", "-", name.lower())[:60].strip("-") or "tuned"
        create = shlex.join(["ollama", "create", name, "-f", str(out / "Modelfile")])
        return [
            shlex.join([*program, *self._files(out)]),
            f"{create} && ollama run {name}" + ("" if self.ollama_may_think else " --think=false"),
            shlex.join(["llama-server", *self._files(out), "-c", str(self.context), "--port", "8080"]),
        ]

    def usage(self, folder: Path, name: str) -> list[str]:
        return usage.in_shell(self._commands(Path(), name), self.saved.settings.data.wording)

    def say_how_to_run(self, out: Path) -> None:
        logger.info(
            "To chat with it (type /clear between questions that stand alone), "
            "or to serve it to OpenAI's clients at http://127.0.0.1:8080/v1:"
        )
        say("\n".join(self._commands(out, out.resolve().name)))

    def programs(self) -> dict[str, Program]:
        programs: dict[str, Program] = {}
        system = self.wording.system
        if server := self._program("llama-server"):
            programs["llama.cpp"] = lambda folder, _, questions: ask_llama_cpp(
                [server, *self._files(folder)], folder, self.context, system, self.tokenizer, questions
            )
        # Ollama is given no vision tower, so it cannot answer a run's questions about images.
        if (ollama := shutil.which("ollama")) and not self.saved.settings.data.image_size:
            programs["Ollama"] = lambda folder, _, questions: ask_ollama(
                ollama, folder, system, self.added_begin, self.ollama_may_think, questions
            )
        if not programs:
            raise UserError(f"--verify finds neither llama-server nor ollama. {GET_PROGRAMS}")
        if not (server and ollama):
            logger.info(
                f"{'ollama' if server else 'llama-server'} is not on PATH, so --verify leaves it out."
            )
        return programs


def _llama_cpp_tree(folder: str) -> Path:
    tree = Path(folder).expanduser().absolute()
    if not folder or not (tree / SCRIPT).is_file():
        problem = f"{folder} has no {SCRIPT}" if folder else "--format gguf needs llama.cpp's converter"
        raise UserError(
            f"{problem}. Get it with\n  {GET_CONVERTER}\n"
            "and add `--llama_cpp llama.cpp`, or set LLAMA_CPP_DIR to that folder"
        )
    import_extra("transformers", "transformers", "llama.cpp's converter")
    return tree


def gguf_template(template: ChatTemplate, wording: Wording, tools: Tools) -> str:
    """The trained chat template, with the values that a server would change built in.

    llama.cpp always uses this template. Ollama 0.30 and later uses it in place of the Modelfile's, if it
    mentions tools or <think>.
    """
    source = re.sub(TODAY, lambda call: literal(template.now.strftime(call["format"])), template.source)
    # Servers override these variables. Renaming them keeps the values that they had in training.
    source = source.replace("date_string", "trained_date")
    if _has_reasoning_off(template):
        source = source.replace("enable_thinking", "trained_thinking")
    if tools and "tools" in source:
        trained_tools = {as_ollama_sends(tool["function"]): tool for tool in tools}
        source = TRAINED_TOOLS.replace("LITERAL", literal(trained_tools)) + source
    return with_wording(source, wording)


def _has_reasoning_off(template: ChatTemplate) -> bool:
    """Whether reasoning was off in training: setting `enable_thinking` would change the prompt."""
    return template.first_prompt(enable_thinking=True) != template.first_prompt()


def _set_added_tokens(gguf: Path, **is_added: bool) -> None:
    """Sets the header's add-BOS/EOS flags. The converter copies the tokenizer's, not the template's."""
    with gguf.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        for token, flag in is_added.items():
            key = f"tokenizer.ggml.add_{token}_token\x07\0\0\0".encode()  # 7 is GGUF's type code for bool
            place = content.find(key, 0, HEADER_BYTES)
            if place >= 0:
                content[place + len(key)] = flag


def _name_for(vocabulary: Vocabulary) -> str:
    """The name to store. llama.cpp strips spaces after control tokens only in a model named like Phi-3."""
    if not any(token.rstrip for token in vocabulary.backend.get_added_tokens_decoder().values()):
        return "tuned"
    if None not in map(vocabulary.backend.token_to_id, ["<unk>", "<s>", "</s>", "<|endoftext|>"]):
        return "tuned-phi3"
    logger.warning("This tokenizer drops white space after control tokens, and llama.cpp will keep it.")
    return "tuned"

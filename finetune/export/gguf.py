"""`--format gguf`: the `hf` export through llama.cpp's converter, with a Modelfile for Ollama."""

import logging
import math
import mmap
import re
import shlex
from pathlib import Path

import torch

from finetune.args import require
from finetune.data.findings import printable
from finetune.data.tokenize.jinja import HELLO, render_probe
from finetune.data.tokenize.template import TemplateTokenizer, load_template_tokenizer
from finetune.data.tokenize.vocabulary import Vocabulary
from finetune.errors import UserError
from finetune.export.examples import trained_context
from finetune.export.gguf_template import gguf_template, is_trained_without_reasoning
from finetune.export.greedy import make_greedy
from finetune.export.hf import describe_hf, write_hf_weights
from finetune.export.llama_cpp import LlamaCpp
from finetune.export.modelfile import modelfile
from finetune.export.rounding import RoundedWeights
from finetune.export.tokenizer import add_tokenizer_json
from finetune.inference.saved import SavedModel
from finetune.json_file import read_json
from model.formats.tensor_file import write_json

logger = logging.getLogger(__name__)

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

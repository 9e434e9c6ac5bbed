"""Finds llama.cpp and Ollama, and writes tokenizers that the converter knows: it refuses made-up ones."""

import json
import os
import runpy
import shutil
import struct
import sys
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.errors import UserError
from finetune.export import gguf as llama_cpp
from finetune.export.mistral_tokenizer import write_converted
from tests.data.test_tokenize_mistral import write_mistral
from tests.family_tokenizers import TOKENS, Tokens, template_source
from tests.test_utils import REPO
from tests.tiny_models import write_model

TREE = Path(os.environ.get("LLAMA_CPP_DIR") or REPO / ".venv/llama.cpp")
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DIGITS = {"qwen2": r"\p{N}", "qwen35": r"\p{N}", "llama-bpe": r"\p{N}{1,3}"}
FAMILY_TOKENS = TOKENS | {
    "llama3": Tokens(
        "<|eot_id|>", "<|begin_of_text|> <|start_header_id|> <|end_header_id|>", begin="<|begin_of_text|>"
    ),
    "phi3": Tokens("<|end|> <|endoftext|>", "<|system|> <|user|> <|assistant|>", strips=True),
    "smollm2": TOKENS["qwen"],
}


@pytest.fixture
def llama_tools(monkeypatch):
    installed = [str(REPO / ".venv" / name / "bin") for name in ("llama", "ollama")]
    monkeypatch.setenv("PATH", os.pathsep.join([*installed, os.environ["PATH"]]))
    monkeypatch.setenv("LLAMA_CPP_DIR", str(TREE))
    if not (TREE.is_dir() and shutil.which("llama-server") and shutil.which("ollama")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("No llama.cpp: run .ci/install-llama-cpp")


@pytest.fixture
def quick_converter(llama_tools, monkeypatch):
    """Runs the converter in this process, as most of its time goes into importing PyTorch."""
    run = llama_cpp.run

    def run_here(command, problem):
        if command[0] != sys.executable:
            return run(command, problem)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", list(map(str, command[2:])))
            patch.setattr(sys, "path", [str(TREE), *sys.path])
            try:
                runpy.run_path(sys.argv[0], run_name="__main__")
            except Exception as error:  # as `run` reports a process that failed
                raise UserError(f"{problem}: {error!r}") from error

    monkeypatch.setattr(llama_cpp, "run", run_here)


def strings_in(gguf, key):
    """A GGUF's array of strings: after its key come two types and a count, and a length before each."""
    place = gguf.index(key) + len(key) + 16
    strings = []
    for _ in range(struct.unpack_from("<Q", gguf, place - 8)[0]):
        end = place + 8 + struct.unpack_from("<Q", gguf, place)[0]
        strings.append(gguf[place + 8 : end].decode())
        place = end
    return strings


def byte_level(name):
    """From the vocabularies that llama.cpp keeps for its own tests."""
    gguf = (TREE / f"models/ggml-vocab-{name}.gguf").read_bytes()
    ids = {token: index for index, token in enumerate(strings_in(gguf, b"tokenizer.ggml.tokens"))}
    merges = [tuple(merge.split(" ")) for merge in strings_in(gguf, b"tokenizer.ggml.merges")]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=name == "llama-bpe"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in DIGITS)
    if name in DIGITS:
        pattern = WORDS.replace("DIGITS", DIGITS[name])
        if name == "qwen35":  # which takes marks for letters
            pattern = pattern.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
        words = pre_tokenizers.Split(Regex(pattern), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, tokenizer.pre_tokenizer])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(folder, puts_space):
    """Mistral's first, which is of Llama 2's kind. Gemma's kind puts no space before a text."""
    write_converted(folder, load_tokenizer(write_mistral(folder / "v1", "*.v1").parent))
    shutil.rmtree(folder / "v1")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = None
    if not puts_space:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def write_known_tokenizer(folder, vocabulary, template):
    """With no `template`, `vocabulary` is one of mistral-common's files."""
    if not template:
        return write_mistral(folder, vocabulary)
    is_sentencepiece = vocabulary in ("llama-2", "gemma")
    tokenizer = sentencepiece(folder, vocabulary == "llama-2") if is_sentencepiece else byte_level(vocabulary)
    tokens = next(tokens for start, tokens in FAMILY_TOKENS.items() if template.startswith(start))
    stops = tokens.stops.split()
    special = [*stops, *tokens.special.split()]
    tokenizer.add_special_tokens([AddedToken(text, rstrip=tokens.strips, special=True) for text in special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in tokens.plain.split()])
    if tokens.begin:
        begin = (tokens.begin, tokenizer.token_to_id(tokens.begin))
        tokenizer.post_processor = processors.TemplateProcessing(f"{tokens.begin} $A", None, [begin])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": stops[0], "bos_token": tokens.begin}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template_source(template))
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": list(map(tokenizer.token_to_id, stops))})
    )


def write_known_model(folder, family, vocabulary, template="", **config):
    apart = folder.with_name("tokenizer")
    apart.mkdir()
    write_known_tokenizer(apart, vocabulary, template)
    size = load_tokenizer(apart).vocab_size
    if family == "gemma4":
        config["vocab_size_per_layer_input"] = size
    write_model(folder, family, **{"vocab_size": size, "max_position_embeddings": 1024} | config)
    for path in [*folder.glob("tokenizer*"), folder / "generation_config.json"]:
        path.unlink()
    return shutil.copytree(apart, folder, dirs_exist_ok=True)

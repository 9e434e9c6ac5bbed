"""Models and data to measure on, made on the spot."""

import json
import math
import random
import string
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from finetune.data.tokenize.tokenizer import load_tokenizer
from model.formats.hf import args_from_config
from model.formats.names import hf_name, stored_names
from model.formats.reader import parameter_shapes
from model.formats.tensor_file import write_tensors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MISTRAL_7B = {
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32768,
    "sliding_window": None,
    "rope_theta": 1e6,
    "max_position_embeddings": 262144,
}
QWEN3_0_6B = MISTRAL_7B | {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40960,
}
QWEN3_30B_A3B = MISTRAL_7B | {  # with 8 of its 48 layers
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
TINY = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 8,
    "vocab_size": 320,
}
WORDS = ["the", "a", "one", "two", "of", "and", "to", "in", "is", "was", "cat", "dog", "bird", "fish", "red"]


def weights_gib(config: dict[str, Any]) -> float:
    """In bf16."""
    shapes = parameter_shapes(args_from_config(config))
    return 2 * sum(math.prod(shape) for shape in shapes.values()) / 2**30


def write_random_model(folder: Path, config: dict[str, Any], tokenizer_folder: Path | None = None) -> Path:
    """In bf16, in Hugging Face's format. Without a tokenizer to copy, each byte is a token."""
    from tests.tiny_tokenizer import write_tokenizer

    folder.mkdir(parents=True)
    if tokenizer_folder:
        tokenizer = load_tokenizer(tokenizer_folder)
        tokenizer.save(folder)
        config = config | {"vocab_size": max(config["vocab_size"], tokenizer.vocab_size)}
    else:
        write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    args = args_from_config(config)
    shapes = {
        hf_name(key, args): shape[-2:]
        for name, shape in parameter_shapes(args).items()
        for key in stored_names(name, args)
    }

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        torch.manual_seed(0)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        for name, shape in shapes.items():
            tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
            yield name, tensor.fill_(1) if "norm" in name else tensor.normal_(std=0.02)

    write_tensors(folder / "model.safetensors", shapes, torch.bfloat16, tensors(), {})
    return folder


def write_documents(path: Path, count: int, tokens: int) -> Path:
    """Plain text in which, with the byte tokenizer and its end token, each row fills `tokens` exactly.

    The tokenizer merges no digits. Each row starts with a letter of its own, so no prefix is shared.
    """
    draw = random.Random(0)
    letters = draw.sample(string.ascii_letters, count)
    texts = (letter + "".join(draw.choices(string.digits, k=tokens - 1)) for letter in letters)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_chats(path: Path, count: int = 200) -> Path:
    """Rows of about 220 tokens, half of them trained, that share only the template's opening."""
    draw = random.Random(0)

    def turn(role: str, least: int, most: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(least, most)))}

    rows = ([turn("system", 4, 9), turn("user", 40, 120), turn("assistant", 50, 180)] for _ in range(count))
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return path


if __name__ == "__main__":
    written = write_random_model(Path(sys.argv[1]), json.loads(sys.argv[2]))
    print(f"Wrote {written}")

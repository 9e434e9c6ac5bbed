"""Models and data to measure on, made on the spot."""

import json
import random
import string
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from finetune.build.base_model import find_model
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.model.formats.hf import args_from_config
from finetune.model.formats.reader import parameter_shapes
from finetune.model.formats.tensors import hf_name, stored_names, stored_shape, write_tensors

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
QWEN3_4B = QWEN3_0_6B | {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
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
QWEN3_5_4B = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "vocab_size": 248320,
    "tie_word_embeddings": True,
}
QWEN3_5_9B = QWEN3_5_4B | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4_E2B = {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": [SLIDING, SLIDING, SLIDING, SLIDING, FULL] * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
# The fewest layers among which is each kind that the family has. For the others, it is two.
FEWEST_LAYERS = {
    "qwen3_5_text": {"num_hidden_layers": 4},
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2},
}
SMALL = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 4, "vocab_size": 32768}
SMALL_QWEN3_5 = QWEN3_5_4B | SMALL | {"num_hidden_layers": 8, "num_key_value_heads": 1}
SMALL_QWEN3_5 |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
SMALL_GEMMA4 = GEMMA4_E2B | SMALL | {"num_hidden_layers": 10, "layer_types": GEMMA4_E2B["layer_types"][:10]}
SMALL_GEMMA4 |= {"num_kv_shared_layers": 5, "vocab_size_per_layer_input": 32768}
TINY = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64}
TINY |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 8,
    "vocab_size": 320,
    "vocab_size_per_layer_input": 320,
}
WORDS = ["the", "a", "one", "two", "of", "and", "to", "in", "is", "was", "cat", "dog", "bird", "fish", "red"]


def with_fewest_layers(config: dict[str, Any]) -> dict[str, Any]:
    return config | FEWEST_LAYERS.get(config["model_type"], {"num_hidden_layers": 2})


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
        hf_name(key, args): stored_shape(shape, args)
        for name, shape in parameter_shapes(args).items()
        for key in stored_names(name, args)
    }

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        torch.manual_seed(0)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        for name, shape in shapes.items():
            tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
            is_gain = "norm" in name or name.endswith("layer_scalar")
            yield name, tensor.fill_(1) if is_gain else tensor.normal_(std=0.02)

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
    tokenizer_folder = find_model(sys.argv[3]).folder if sys.argv[3] else None
    written = write_random_model(Path(sys.argv[1]), json.loads(sys.argv[2]), tokenizer_folder)
    print(f"Wrote {written}")

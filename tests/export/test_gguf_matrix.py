"""Every family and kind of tokenizer in llama.cpp. It takes minutes, so runs by `make test-matrix`."""

import shutil

import pytest

from finetune.data.types import Conversation
from tests.export.llama_tools import write_known_model
from tests.inference.test_generate import finetune
from tests.tiny_chats import SYSTEM, TOOLS, TURNS, user
from tests.tiny_models import FAMILIES

pytestmark = pytest.mark.matrix

# The tiny models' oddities that llama.cpp has no place for are set as in the published ones.
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
MINISTRAL_ROPE = FAMILIES["ministral3"]["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 1.0}
GEMMA_LAYERS = ["sliding_attention", "full_attention"]
QWEN_ROPE = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
QWEN_LINEAR = {
    **{"linear_value_head_dim": 8, "linear_conv_kernel_dim": 4, "rope_parameters": QWEN_ROPE},
    **{"full_attention_interval": 4, "num_hidden_layers": 4},
}
CASES = {
    "llama": ("llama-bpe", "llama3_1", {}),
    "smollm2": ("gpt-2", "smollm2", {}),
    "mistral": ("*.v3", "", {"sliding_window": None}),
    "mistral_small": ("tekken_240911.json", "", {"intermediate_size": 64}),
    "ministral": ("*.v7", "", {"sliding_window": 512}),
    "ministral3": ("tekken_240911.json", "", {"rope_parameters": MINISTRAL_ROPE, "intermediate_size": 96}),
    "phi3": ("llama-2", "phi3_5", {"sliding_window": 1024, "original_max_position_embeddings": 1024}),
    "phi3 as phi4": (
        "gpt-2",
        "phi4_mini",
        {"sliding_window": 1024, "original_max_position_embeddings": 1024},
    ),
    "mixtral": ("*.v1", "", {}),
    "qwen2": ("qwen2", "qwen2_5", NO_WINDOW | {"head_dim": 8}),
    "qwen3": ("gpt-2", "qwen3", {"attention_bias": False}),
    "qwen3_moe": (
        "gpt-2",
        "qwen3_instruct_2507",
        NO_WINDOW | {"mlp_only_layers": [], "norm_topk_prob": True},
    ),
    "qwen3_5_text": ("qwen35", "qwen3_5_nothink", QWEN_LINEAR | {"attention_bias": False}),
    "qwen3_5_moe_text": ("qwen35", "qwen3_5_think", QWEN_LINEAR),
    "smollm3": ("gpt-2", "smollm2", NO_WINDOW | {"no_rope_layer_interval": 4, "num_hidden_layers": 4}),
    "gemma3": (
        "gemma",
        "gemma3",
        {"sliding_window_pattern": 6, "num_hidden_layers": 6, "query_pre_attn_scalar": 16},
    ),
    "gemma4": ("gemma", "gemma4", {"num_hidden_layers": 4, "layer_types": 2 * GEMMA_LAYERS}),
    "gemma4_moe": ("gemma", "gemma4", {}),
    "gpt_oss": ("gpt-2", "gptoss", {"swiglu_limit": 7.0}),
}
assert {name.split()[0] for name in CASES} == set(FAMILIES)


@pytest.mark.parametrize("name", CASES)
def test_our_tokens_and_greedy_text_in_llama_cpp(tmp_path, quick_converter, monkeypatch, capsys, name):
    vocabulary, template, config = CASES[name]
    model = write_known_model(tmp_path / "model", name.split()[0], vocabulary, template, **config)
    questions = [
        Conversation([user("Größe:  1234 中文?\n\nIt's so.")]),
        Conversation([SYSTEM, *TURNS[:3]]),
        Conversation([SYSTEM, user("Rain?")], [] if vocabulary == "*.v1" else TOOLS),
    ]
    monkeypatch.setattr("finetune.export.training_rows._made_up", lambda can_chat: questions)
    for module in ("verify", "programs"):  # a random model soon meets a near tie
        monkeypatch.setattr(f"finetune.export.{module}.MAX_TOKENS", 8)
    which = shutil.which
    monkeypatch.setattr(
        shutil, "which", lambda name, **rest: None if name == "ollama" else which(name, **rest)
    )
    finetune("export", model, tmp_path / "out", "--format", "gguf", "--quant", "f32", "--verify")
    assert "llama.cpp: the same prompt tokens in 3/3 rows, the same answer in 3\n" in capsys.readouterr().out

"""Each family that sees, in llama.cpp: its `mmproj` file, and the spacing around an image."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from finetune.data.types import Conversation
from tests.export.llama_tools import write_known_tokenizer
from tests.export.test_gguf_matrix import CASES
from tests.inference.test_generate import finetune
from tests.tiny_chats import TOOLS, user
from tests.tiny_models import write_model
from tests.vision.models import SEEING, asking, noise

TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# For each: the case of test_gguf_matrix.py with its text model, its tower, its processor, and an image's size.
# llama.cpp resamples by its own code, so these sizes need no resampling.
MODELS = {
    "smolvlm": (
        "smollm2",
        {"image_size": 32, "patch_size": 8},
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        (64, 32),
    ),
    "ministral3": (
        "ministral3",
        {"head_dim": 16, "image_size": 256, "patch_size": 4, "hidden_act": "silu"},
        {"size": {"longest_edge": 64}, "patch_size": 4},
        (48, 24),
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {"num_heads": 2, "patch_size": 4, "num_position_embeddings": 16},
        {"size": {"shortest_edge": 512, "longest_edge": 4096}, "patch_size": 4},
        (48, 24),
    ),
    "gemma3": (
        "gemma3",
        {"image_size": 64, "patch_size": 4},
        {"size": {"height": 64, "width": 64}},
        (64, 64),
    ),
    "gemma4": ("gemma4", {"head_dim": 16, "patch_size": 4}, {"patch_size": 4}, (120, 84)),
}


def write_seeing_model(folder, name):
    case, (text_case, tower, processor, _) = SEEING[name], MODELS[name]
    vocabulary, template, text = CASES[text_case]
    apart = folder.with_name("tokenizer")
    apart.mkdir()
    write_known_tokenizer(apart, vocabulary, template)
    if template:
        tokenizer = Tokenizer.from_file(str(apart / "tokenizer.json"))
        tokenizer.add_special_tokens(case["tokens"])
        tokenizer.save(str(apart / "tokenizer.json"))
    size = tokenizer.get_vocab_size() if template else 2**17
    if name == "smolvlm":
        turn = "{{ m.role }}:{% if m.content is string %} {{ m.content }}{% else %}PARTS{% endif %}<|im_end|>"
        parts = "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
        source = "{% for m in messages %}" + turn.replace("PARTS", parts) + "{% endfor %}"
        (apart / "chat_template.jinja").write_text(
            source + "{{ 'assistant:' if add_generation_prompt else '' }}"
        )

    wrapper = case["wrapper"] | {"vision_config": case["wrapper"]["vision_config"] | TOWER | tower}
    text = text | {"vocab_size": size, "max_position_embeddings": 1024, "wrapper": wrapper}
    write_model(
        folder, text_case, **text | ({"vocab_size_per_layer_input": size} if name == "gemma4" else {})
    )
    for path in [*folder.glob("tokenizer*"), folder / "generation_config.json"]:
        path.unlink()
    outer = case.get("outer", {}) | ({"patch_size": 4} if name == "ministral3" else {})
    processor = case["image_processor"] | HALVES | processor
    (folder / "processor_config.json").write_text(json.dumps(outer | {"image_processor": processor}))
    return shutil.copytree(apart, folder, dirs_exist_ok=True)


@pytest.mark.matrix
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_answers_about_an_image_as_we_do(tmp_path, quick_converter, monkeypatch, capsys, name):
    model = write_seeing_model(tmp_path / "model", name)
    first, second = (noise(*MODELS[name][3], seed) for seed in range(2))
    questions = [
        Conversation([asking(first, "What?")]),
        Conversation([asking("Is ", first, " like ", second)]),
        Conversation([user("Rain?")], [] if name in ("smolvlm", "gemma3") else TOOLS),
    ]
    monkeypatch.setattr("finetune.export.training_rows._made_up", lambda can_chat: questions)
    for module in ("verify", "programs"):
        monkeypatch.setattr(f"finetune.export.{module}.MAX_TOKENS", 6)
    which = shutil.which
    monkeypatch.setattr(
        shutil, "which", lambda name, **rest: None if name == "ollama" else which(name, **rest)
    )
    finetune("export", model, tmp_path / "out", "--format", "gguf", "--quant", "f32", "--verify")
    printed = capsys.readouterr().out
    assert "1/1 rows (it shows none for 2 with images), the same answer in 3\n" in printed
    assert f"--mmproj {tmp_path}/out/mmproj.gguf" in printed

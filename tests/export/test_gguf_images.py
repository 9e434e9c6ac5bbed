"""Each family that sees, in llama.cpp: its `mmproj` file, and the spacing around an image."""

import json
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from finetune.data.types import Conversation
from finetune.export.programs import HOST, Server, _as_url, _chat, _in_base64
from finetune.inference.session import Session
from finetune.vision.pictures import read_picture
from tests.export.llama_tools import write_known_tokenizer
from tests.export.test_gguf_matrix import CASES
from tests.inference.test_generate import finetune
from tests.tiny_models import write_model
from tests.vision.models import SEEING, asking, noise

TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# For each: its text model in test_gguf_matrix.py, its tower, its processor, and an image's size.
# llama.cpp resamples by its own code, so these sizes need little resampling of pixels or position tables.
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
        {"num_heads": 2, "patch_size": 4, "num_position_embeddings": 64},
        {"size": {"shortest_edge": 512, "longest_edge": 4096}, "patch_size": 4},
        (32, 32),
    ),
    "gemma3": (
        "gemma3",
        {"image_size": 64, "patch_size": 4},
        {"size": {"height": 64, "width": 64}},
        (64, 64),
    ),
    "gemma4": (
        "gemma4",
        {"head_dim": 16, "patch_size": 4},
        {"patch_size": 4, "image_mean": [0.0] * 3, "image_std": [1.0] * 3},
        (120, 84),
    ),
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
    if name == "gemma4":  # llama.cpp attends both ways within an image, unless the width is E2B's or E4B's
        text |= {"vocab_size_per_layer_input": size, "use_bidirectional_attention": "vision"}
    write_model(folder, text_case, **text)
    for path in [*folder.glob("tokenizer*"), folder / "generation_config.json"]:
        path.unlink()
    if name == "gemma3":  # the published files have transformers 4's names for the tower
        weights = load_file(folder / "model.safetensors").items()
        renamed = {
            key.replace("vision_tower.", "vision_tower.vision_model."): value for key, value in weights
        }
        save_file(renamed, folder / "model.safetensors")
    outer = case.get("outer", {}) | ({"patch_size": 4} if name == "ministral3" else {})
    processor = case["image_processor"] | HALVES | processor
    (folder / "processor_config.json").write_text(json.dumps(outer | {"image_processor": processor}))
    return shutil.copytree(apart, folder, dirs_exist_ok=True)


@pytest.mark.matrix
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_answers_about_an_image_as_we_do(tmp_path, quick_converter, capsys, name):
    """By the first token's log-probabilities, as a random model's likeliest tokens are nearly tied."""
    model = write_seeing_model(tmp_path / "model", name)
    finetune("export", model, tmp_path / "out", "--format", "gguf", "--quant", "f32")
    printed = shlex.split(capsys.readouterr().out.splitlines()[-1])
    session = Session(str(model), "", False, 1, "", {"cache_dir": str(tmp_path)})
    engine = session.load("tuned")

    def log_probs(message):
        tokens = np.array(session.tokenizer.encode_prompt([message]))
        x, layout = engine.inputs(tokens, np.arange(len(tokens)))
        return len(tokens), engine.model(x, layout=layout)[-1].log_softmax(-1)

    first, second = (
        noise(2, 2, seed).resize(MODELS[name][3], Image.Resampling.BILINEAR) for seed in range(2)
    )
    tolerance = 0.03 if name == "gemma4" else 0.02
    server = Server()
    command = [*printed[:-1], str(server.port), "--host", HOST, "--offline", "--threads", "1"]
    with server.running([*command, "-fa", "off", "-ctk", "f32", "-ctv", "f32"], tmp_path / "log", "/health"):
        for message in (asking(first, "What?"), asking("Is ", first, " like ", second)):
            text = server.call("/apply-template", **_chat(Conversation([message]), "", _as_url))["prompt"]
            prompt = {"prompt_string": text, "multimodal_data": list(map(_in_base64, message["images"]))}
            done = server.call("/completion", prompt=prompt, n_predict=1, n_probs=8)
            theirs = {
                each["id"]: each["logprob"] for each in done["completion_probabilities"][0]["top_logprobs"]
            }
            length, ours = log_probs(message)
            assert done["tokens_evaluated"] == length
            assert ours[list(theirs)].tolist() == pytest.approx(list(theirs.values()), abs=tolerance)
            _, other = log_probs(message | {"images": [read_picture(second)] * len(message["images"])})
            assert (other - ours)[list(theirs)].abs().max() > tolerance

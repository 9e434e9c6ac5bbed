"""What a run writes is the model that it trained, in the tools that will load it."""

import json
import re
import warnings

import pytest
import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from finetune.args import LoraArgs
from finetune.wrapped_model import load_model
from tests.model.test_model import assert_logits_match, our_logits
from tests.test_utils import last_checkpoint, run_training, tiny_args
from tests.tiny_models import FAMILIES, TOKENS, family_folder, their_logits, their_model, write_model

LORA = {"lora.scaling": 3.0, "lora.dropout": 0.1, "optim.lr": 0.03}


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains, and gives the checkpoint with the logits of the model as it stood in memory."""
    models = []
    monkeypatch.setattr(
        "finetune.engine.training.load_model",
        lambda *a, **k: models.append(load_model(*a, **k)) or models[-1],
    )

    def train(folder, overrides):
        run = run_training(tiny_args(tmp_path / "run", overrides, model_id_or_path=folder, no_eval=True))
        with torch.no_grad():
            logits = models[-1].eval()(TOKENS.to(models[-1].norm.weight.device)).cpu()
        assert (logits - our_logits(folder)).abs().max() > 0.1
        return last_checkpoint(run), logits

    return train


def peft_logits(folder, checkpoint, merge=False):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        model = PeftModel.from_pretrained(their_model(folder), checkpoint / "peft")
    return their_logits(model.merge_and_unload() if merge else model)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_adapter_matches_in_peft_and_merged(train, family):
    checkpoint, logits = train(family_folder(family), LORA | {"ckpt_only_lora": False})
    torch.testing.assert_close(peft_logits(family_folder(family), checkpoint), logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(our_logits(checkpoint / "consolidated"), logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_full_checkpoint_loads_back_and_trains_on(train, tmp_path, family):
    checkpoint, logits = train(family_folder(family), {"lora.enable": False})
    torch.testing.assert_close(our_logits(checkpoint / "consolidated"), logits, atol=1e-6, rtol=0)
    again = run_training(
        tiny_args(tmp_path / "again", model_id_or_path=checkpoint / "consolidated", max_steps=1)
    )
    assert not (checkpoint / "peft").exists() and (last_checkpoint(again) / "peft").is_dir()


@pytest.mark.parametrize("family", ["smollm2", "qwen2"])  # tied and not
def test_trained_tokens_and_chosen_modules_match_in_peft(train, family):
    tokens = ["<|im_end|>", int(TOKENS[5])]
    chosen = {"lora.train_tokens": tokens, "lora.target_modules": "q_proj,w2", "ckpt_only_lora": False}
    checkpoint, logits = train(family_folder(family), LORA | chosen)
    for merge in (False, True):
        torch.testing.assert_close(
            peft_logits(family_folder(family), checkpoint, merge), logits, atol=1e-4, rtol=0
        )
    merged = load_file(checkpoint / "consolidated/consolidated.safetensors")["output.weight"]
    changed = (merged != their_model(family_folder(family)).lm_head.weight).any(1).nonzero().flatten()
    assert changed.tolist() == [2, int(TOKENS[5])]
    assert json.loads((checkpoint / "peft/adapter_config.json").read_text())["target_modules"] == [
        "down_proj",
        "q_proj",
    ]


NATIVE_NAMES = [
    (r"^model\.", ""),
    ("embed_tokens", "tok_embeddings"),
    ("lm_head", "output"),
    (r"self_attn\.(\w)_proj", r"attention.w\1"),
    ("input_layernorm", "attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp|block_sparse_moe", "feed_forward"),
    ("gate_proj", "w1"),
    ("down_proj", "w2"),
    ("up_proj", "w3"),
]


def write_native_twin(folder, twin, params):
    """Converts by the format's definition, with none of the code under test."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if re.search("[qk]_proj", name):
            tensor = tensor[[row // 16 * 16 + row % 16 // 2 + row % 2 * 8 for row in range(len(tensor))]]
        for pattern, replacement in NATIVE_NAMES:
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    twin.mkdir()
    save_file(tensors, twin / "consolidated.safetensors")
    sizes = {"dim": 32, "n_layers": 3, "head_dim": 16, "hidden_dim": 48, "n_heads": 4, "n_kv_heads": 2}
    (twin / "params.json").write_text(json.dumps(sizes | {"vocab_size": 320} | params))
    return tensors


@pytest.mark.parametrize(
    ("family", "params"),
    [
        ("mixtral", {"norm_eps": 1e-5, "moe": {"num_experts": 4, "num_experts_per_tok": 2}}),
        ("ministral", {"norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": [9, None]}),
    ],
)
def test_native_twin_and_its_adapter_at_the_fixed_scaling(train, tmp_path, family, params):
    twin = tmp_path / "twin"
    tensors = write_native_twin(family_folder(family), twin, params)
    assert_logits_match(twin, family_folder(family))

    checkpoint, logits = train(family_folder(family), LORA)
    with safe_open(checkpoint / "consolidated/lora.safetensors", "pt") as file:
        assert {"rank": "4", "scaling": "3.0", "folded_into_B": "1.5"}.items() <= file.metadata().items()
    adapter = load_file(checkpoint / "consolidated/lora.safetensors")
    for name in tensors:
        if (lora_a := adapter.pop(name.replace("weight", "lora_A.weight"), None)) is not None:
            tensors[name] = (
                tensors[name] + 2.0 * adapter.pop(name.replace("weight", "lora_B.weight")) @ lora_a
            )
    assert not adapter
    save_file(tensors, twin / "consolidated.safetensors")
    torch.testing.assert_close(our_logits(twin), logits, atol=1e-4, rtol=0)


def test_native_yarn_matches_its_twin(tmp_path):
    lengths = {"factor": 4.0, "original_max_position_embeddings": 64}
    rope = lengths | {"rope_type": "yarn", "rope_theta": 1e6, "beta_fast": 8, "attention_factor": 1.0}
    folder = write_model(tmp_path / "hf", "mistral", rope_parameters=rope, sliding_window=None)
    params = {"norm_eps": 1e-6, "yarn": lengths | {"beta": 8, "alpha": 1, "apply_scale": False}}
    write_native_twin(folder, tmp_path / "twin", params)
    assert_logits_match(tmp_path / "twin", folder)


def test_a_new_adapter_changes_nothing():
    model = load_model(family_folder("mixtral"), LoraArgs(), True, torch.float32)
    logits = model(TOKENS.to(model.norm.weight.device), [len(TOKENS)]).cpu()
    torch.testing.assert_close(logits, our_logits(family_folder("mixtral")), atol=1e-6, rtol=0)

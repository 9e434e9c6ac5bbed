"""Merging an adapter and starting a run from it read it alike, and as PEFT does."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from finetune.build.adapters import read_adapter_file
from finetune.errors import UserError
from finetune.model.args import ModelError
from finetune.model.formats.adapters import adapted_reader, read_adapter
from finetune.model.formats.reader import WeightReader
from finetune.model.formats.tensors import hf_name
from tests.inference.test_generate import finetune
from tests.test_utils import MODEL_PATH
from tests.tiny_models import family_folder, their_model

TOKEN_IDS = [9, 4]
TIED, UNTIED = "smollm2", "qwen2"


def save_adapter(folder, family, tokens=TOKEN_IDS):
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["k_proj"], trainable_token_indices=tokens)
    model = get_peft_model(their_model(family_folder(family)), config)
    for param in model.parameters():
        if param.requires_grad:
            param.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return model


def edit_config(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_both_refuse(folder, base, shapes, message):
    with pytest.raises(ModelError, match=message):
        read_adapter(folder, base)
    with pytest.raises(UserError, match=message):
        read_adapter_file(folder, shapes, base.args, 3.0, TOKEN_IDS)


@pytest.mark.parametrize("family", [TIED, UNTIED])
@pytest.mark.parametrize("tokens", [TOKEN_IDS, {"embed_tokens": TOKEN_IDS}])
def test_both_spellings_of_trained_tokens(tmp_path, family, tokens):
    wanted = save_adapter(tmp_path, family, tokens).merge_and_unload().state_dict()
    base = WeightReader(family_folder(family))
    read = adapted_reader(tmp_path, base)
    for name in base.shapes:
        torch.testing.assert_close(read(name), wanted[hf_name(name, base.args)])

    weights = read_adapter(tmp_path, base).weights
    start = read_adapter_file(tmp_path, weights.shapes, base.args, 3.0, TOKEN_IDS)
    torch.testing.assert_close(start, {name: weights.read(name) for name in weights.shapes})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"r": 4}, "gives the rank 4"),
        ({"r": 0}, "gives the rank 0"),
        ({"use_dora": True}, "`use_dora: True`, which is not supported"),
        ({"trainable_token_indices": {"embed_tokens": [9, 4], "lm_head": [4, 9]}}, "not supported"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, fields, message):
    save_adapter(tmp_path, UNTIED)
    base = WeightReader(family_folder(UNTIED))
    shapes = read_adapter(tmp_path, base).weights.shapes
    edit_config(tmp_path, **fields)
    assert_both_refuse(tmp_path, base, shapes, message)


def test_trained_tokens_without_their_rows_are_refused(tmp_path):
    save_adapter(tmp_path, UNTIED)
    base = WeightReader(family_folder(UNTIED))
    shapes = read_adapter(tmp_path, base).weights.shapes
    file = tmp_path / "adapter_model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items() if ".lora_" in key}, file)
    with pytest.raises(KeyError, match="trainable_tokens_delta"):
        PeftModel.from_pretrained(their_model(base.folder), tmp_path)
    assert_both_refuse(tmp_path, base, shapes, "their rows are not stored")


@pytest.mark.parametrize("format", ["hf", "peft"])
def test_a_base_that_does_not_fit_is_the_users_to_fix(tmp_path, format):
    save_adapter(tmp_path / "adapter", UNTIED)
    with pytest.raises(UserError, match="^The adapter in .* does not fit .* merge it with PEFT$"):
        finetune("export", tmp_path / "adapter", tmp_path / "out", "--format", format, "--base", MODEL_PATH)

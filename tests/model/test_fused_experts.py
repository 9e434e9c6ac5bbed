"""Fused experts are read from either kind of file, and their adapters pass to and from PEFT."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from finetune.args import LoraArgs
from finetune.build.adapters import read_adapter_file, target_projections
from finetune.errors import UserError
from finetune.model.args import ModelError
from finetune.model.formats.adapters import adapted_reader, read_adapter, write_peft
from finetune.model.formats.hf import write_hf_model
from finetune.model.formats.reader import WeightReader
from tests.model.test_model import edited_copy
from tests.tiny_models import family_folder, their_logits, their_model, write_model

GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
UNTRANSPOSED = "qwen3_5_moe_text"


def save_adapter(folder, base, stacks):
    config = LoraConfig(r=2, lora_alpha=6, target_modules=[], target_parameters=stacks)
    model = get_peft_model(their_model(base), config)
    for param in model.parameters():
        if param.requires_grad:
            param.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return model


def test_experts_saved_apart_and_stacked_are_read_alike(tmp_path):
    apart = WeightReader(family_folder(UNTRANSPOSED))
    stacked = WeightReader(write_model(tmp_path, UNTRANSPOSED, save={"save_original_format": False}))
    assert "model.layers.0.mlp.experts.5.up_proj.weight" in load_file(apart.folder / "model.safetensors")
    assert f"model.layers.0.mlp.{GATE_UP}" in load_file(stacked.folder / "model.safetensors")
    for name in apart.shapes:
        assert torch.equal(apart.read(name), stacked.read(name)), name


@pytest.mark.parametrize("family", ["gpt_oss", UNTRANSPOSED])
@pytest.mark.parametrize("stacks", [[GATE_UP], [DOWN], [DOWN, GATE_UP]])
def test_an_adapter_from_peft_merges_and_goes_back(tmp_path, family, stacks):
    base = WeightReader(family_folder(family))
    wanted = their_logits(save_adapter(tmp_path / "theirs", base.folder, stacks))

    merged = edited_copy(base.folder, tmp_path / "merged")
    (merged / "model.safetensors").unlink()
    write_hf_model(merged, base, adapted_reader(tmp_path / "theirs", base), torch.float32, 1e9)
    torch.testing.assert_close(their_logits(their_model(merged)), wanted, atol=1e-4, rtol=0)

    weights = read_adapter(tmp_path / "theirs", base).weights
    start = read_adapter_file(tmp_path / "theirs", weights.shapes, base.args, 3.0, [])
    torch.testing.assert_close(start, {name: weights.read(name) for name in weights.shapes})

    write_peft(tmp_path, weights, base.args, 2, 3.0, 0.0, [], str(base.folder))
    back = PeftModel.from_pretrained(their_model(base.folder), tmp_path)
    torch.testing.assert_close(their_logits(back), wanted)


@pytest.mark.parametrize("change", [{"num_local_experts": 10}, {"intermediate_size": 40}])
def test_an_adapter_for_other_experts_is_refused(tmp_path, change):
    save_adapter(tmp_path / "adapter", write_model(tmp_path / "other", "gpt_oss", **change), [GATE_UP, DOWN])
    with pytest.raises(ModelError, match="does not fit .*--base"):
        read_adapter(tmp_path / "adapter", WeightReader(family_folder("gpt_oss")))


def test_gate_and_up_together_name_the_stack_that_joins_them():
    def targets(named, present):
        return target_projections(LoraArgs(target_modules=named), True, present)

    stacks = ["gate_up_proj", "down_proj"]
    assert targets(["w1", "w3"], stacks) == {"gate_up_proj"}
    beside_a_shared_expert = [*stacks, "gate_proj", "up_proj"]
    assert targets(["gate_proj", "up_proj", "w2"], beside_a_shared_expert) == set(beside_a_shared_expert)
    with pytest.raises(UserError, match="names up_proj. Choose among gate_up_proj"):
        targets(["up_proj"], stacks)

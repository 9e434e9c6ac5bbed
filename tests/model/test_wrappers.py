"""A language model inside a vision wrapper. Its training is compared in test_conformance.py."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from finetune.build.base_model import find_model
from finetune.commands.export import export
from finetune.errors import UserError
from tests.model.test_model import assert_logits_match, edited_copy, our_logits
from tests.test_utils import last_checkpoint, run_training, tiny_args
from tests.tiny_models import TOKENS, family_folder, their_logits, their_model, write_model

UNTIED, TIED = "mistral_small", "ministral3"
ODD_TENSORS = {
    "vision_tower.flags": torch.tensor([True, False, True]),
    "vision_tower.limit": torch.tensor(float("inf"), dtype=torch.float16),
    "vision_tower.steps": torch.tensor([2**40 + 1]),
}


def all_tensors(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def with_ties(folder, copy, outer, inner):
    """None leaves the key out."""
    key = "tie_word_embeddings"
    text = json.loads((folder / "config.json").read_text())["text_config"] | {key: inner}
    if inner is None:
        del text[key]
    return edited_copy(folder, copy, drop=[key], text_config=text, **{} if outer is None else {key: outer})


@pytest.mark.parametrize("is_full", [False, True])
def test_an_export_carries_the_rest_bit_for_bit(tmp_path, is_full):
    base = shutil.copytree(family_folder(UNTIED), tmp_path / "base")
    published = all_tensors(family_folder(UNTIED)) | ODD_TENSORS
    save_file(published, base / "model.safetensors", {"format": "pt"})
    (base / "preprocessor_config.json").write_text('{"patch_size": 2}')
    settings = {"model_id_or_path": base, "lora.enable": not is_full, "no_eval": True}
    run = run_training(tiny_args(tmp_path / "run", settings, max_steps=1))
    if is_full:  # such a checkpoint needs no base
        shutil.rmtree(base)

    out = tmp_path / "out"
    export(str(run), str(out), dtype="bfloat16", shard_gb=3e-5)
    written = all_tensors(out)
    assert written.keys() == published.keys()
    assert (
        written.keys() == json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].keys()
    )
    for key, tensor in written.items():
        assert tensor.data_ptr() % tensor.element_size() == 0
        if key.startswith("language_model."):
            assert tensor.dtype == torch.bfloat16
        else:
            assert tensor.dtype == published[key].dtype and tensor.equal(published[key])
    assert (out / "preprocessor_config.json").read_text() == '{"patch_size": 2}'
    assert type(their_model(out)).__name__ == "Mistral3ForConditionalGeneration"


@pytest.mark.parametrize(
    ("family", "outer", "inner"),
    [
        (UNTIED, None, None),  # as Mistral Small is published
        (UNTIED, True, False),  # and as transformers then saves it
        (TIED, None, True),
        (TIED, True, None),
    ],
)
def test_the_head_is_tied_as_in_transformers(tmp_path, family, outer, inner):
    folder = with_ties(family_folder(family), tmp_path / "model", outer, inner)
    assert find_model(folder).args.tied_embeddings == (family == TIED)
    assert_logits_match(folder)


def test_the_names_that_transformers_uses_in_memory_are_read_too(tmp_path):
    assert_logits_match(write_model(tmp_path, UNTIED, {"save_original_format": False}))
    assert "model.language_model.norm.weight" in all_tensors(tmp_path)


@pytest.mark.parametrize("family", [UNTIED, TIED])
def test_our_adapter_stays_out_of_the_tower_and_is_read_back(tmp_path, family):
    base = family_folder(family)
    settings = {"model_id_or_path": base, "lora.train_tokens": [int(TOKENS[5])], "optim.lr": 0.03}
    adapter = last_checkpoint(run_training(tiny_args(tmp_path / "run", settings, no_eval=True))) / "peft"
    theirs = PeftModel.from_pretrained(their_model(base), adapter)
    adapted = [name for name, _ in theirs.named_parameters() if ".lora_" in name]
    assert len(adapted) == 3 * 7 * 2 and all(".language_model." in name for name in adapted)

    export(str(adapter), str(tmp_path / "merged"))
    torch.testing.assert_close(our_logits(tmp_path / "merged"), their_logits(theirs), atol=1e-4, rtol=0)
    still = settings | {"resume.path": adapter, "resume.load": "weights", "optim.lr": 0, "no_eval": True}
    again = last_checkpoint(run_training(tiny_args(tmp_path / "again", still, max_steps=1))) / "peft"
    torch.testing.assert_close(all_tensors(again), all_tensors(adapter))


def test_adapters_that_others_trained(tmp_path):
    theirs = get_peft_model(their_model(family_folder(UNTIED)), LoraConfig(r=2, target_modules=["q_proj"]))
    for name, param in theirs.named_parameters():
        if ".lora_B." in name and ".language_model." in name:
            param.data.normal_(std=0.1)
    theirs.save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    saved = {key: tensor.clone() for key, tensor in load_file(file).items()}

    for number, prefix in enumerate(["model.language_model.", "language_model.model.", "model."]):
        save_file({key.replace("model.language_model.", prefix): saved[key] for key in saved}, file)
        export(str(file.parent), str(tmp_path / str(number)))
        torch.testing.assert_close(
            our_logits(tmp_path / str(number)), their_logits(theirs), atol=1e-4, rtol=0
        )

    in_tower = next(key for key in saved if "vision_tower" in key and ".lora_B." in key)
    save_file(saved | {in_tower: saved[in_tower] + 1}, file)
    with pytest.raises(UserError, match="vision_tower.*merge it with PEFT"):
        export(str(file.parent), str(tmp_path / "refused"))


def test_a_stray_tensor_in_the_text_part_is_not_carried(tmp_path):
    folder = shutil.copytree(family_folder(UNTIED), tmp_path / "model")
    stray = {"language_model.model.layers.0.self_attn.q_proj.bias": torch.ones(64)}
    save_file(all_tensors(family_folder(UNTIED)) | stray, folder / "model.safetensors")
    with pytest.raises(UserError, match="q_proj.bias, which this architecture has no use for"):
        our_logits(folder)

"""Our transformer and its loaders, against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune.args import LoraArgs
from finetune.build.base_model import find_model
from finetune.errors import UserError
from finetune.wrapped_model import load_model
from tests.test_utils import MODEL_PATH
from tests.tiny_models import FAMILIES, SHORT, TOKENS, family_folder, their_logits, their_model, write_model


@torch.no_grad()
def our_logits(folder, tokens=TOKENS, seqlens=None):
    model = load_model(folder, LoraArgs(enable=False), False, torch.float32)
    return model(input_ids=tokens.to(model.norm.weight.device), seqlens=seqlens or [len(tokens)]).cpu()


def assert_logits_match(folder, reference_folder=None):
    wanted = their_logits(their_model(reference_folder or folder))
    torch.testing.assert_close(our_logits(folder), wanted, atol=1e-4, rtol=0)


def edited_copy(folder, copy, file_name="config.json", drop=(), **fields):
    shutil.copytree(folder, copy)
    config = json.loads((copy / file_name).read_text())
    (copy / file_name).write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | fields))
    return copy


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_logits_match_transformers(family):
    folder, seqlens = family_folder(family), [70, 1, 9]
    assert_logits_match(folder)
    theirs = their_model(folder)
    wanted = torch.cat([their_logits(theirs, sample) for sample in TOKENS.split(seqlens)])
    torch.testing.assert_close(our_logits(folder, seqlens=seqlens), wanted, atol=1e-4, rtol=0)


def test_a_packed_sample_does_not_see_its_neighbour():
    changed = torch.cat([TOKENS[:30].flip(0), TOKENS[30:]])
    before, after = (our_logits(MODEL_PATH, tokens, [30, 50]) for tokens in (TOKENS, changed))
    assert torch.equal(before[30:], after[30:]) and not torch.allclose(before[:30], after[:30])


@pytest.mark.parametrize(
    ("family", "save"),
    [
        ("qwen2", {"max_shard_size": "20KB"}),
        ("mixtral", {"save_original_format": False}),
        ("qwen3_moe", {"save_original_format": False, "max_shard_size": "20KB"}),
    ],
)
def test_sharded_and_fused_folders(tmp_path, family, save):
    assert_logits_match(write_model(tmp_path, family, save), family_folder(family))


YARN = SHORT | {"type": "yarn"}


@pytest.mark.parametrize(
    ("family", "drop", "fields"),
    [
        ("qwen3", ["rope_parameters"], {"rope_theta": 300.0, "rope_scaling": YARN | {"truncate": False}}),
        ("qwen3", [], {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 4}}),
        (
            "qwen3",
            [],
            {"rope_scaling": YARN | {"attention_factor": 1.5}, "original_max_position_embeddings": 32},
        ),
        ("qwen2", ["layer_types"], {"max_window_layers": 2}),
        ("qwen2", ["layer_types", "use_sliding_window"], {}),
        ("mixtral", ["rope_parameters", "rms_norm_eps", "num_experts_per_tok"], {"sliding_window": 5}),
        ("mistral", [], {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("smollm3", ["rope_parameters", "tie_word_embeddings", "no_rope_layers", "layer_types"], {}),
        ("qwen3_moe", [], {"norm_topk_prob": True}),
    ],
)
def test_other_spellings_and_defaults(tmp_path, family, drop, fields):
    assert_logits_match(edited_copy(family_folder(family), tmp_path / "model", drop=drop, **fields))


def test_mistral_without_a_window_field_has_one(tmp_path):
    folder = edited_copy(family_folder("mistral"), tmp_path / "model", drop=["sliding_window"])
    assert set(find_model(folder).args.windows) == {their_model(folder).config.sliding_window} == {4096}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gemma3n"}, "gemma3n"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "twist": 1}}, "twist"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1.0}}}, "full_attention"),
        ({"layer_types": ["linear_attention"] * 3}, "linear_attention"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_other_maths_is_refused_by_name_without_weights(tmp_path, fields, named):
    folder = edited_copy(family_folder("llama"), tmp_path / "model", **fields)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match=named):
        find_model(folder)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"vision_encoder": {"layers": 2}}, "vision_encoder"),
        (
            {"moe": {"num_experts": 4, "num_experts_per_tok": 2, "num_shared_experts": 1}},
            "num_shared_experts",
        ),
        ({"lean_finetune": {"version": 3}}, "newer release"),
    ],
)
def test_native_fields_are_refused_by_name(tmp_path, fields, named):
    with pytest.raises(UserError, match=named):
        find_model(edited_copy(MODEL_PATH, tmp_path / "model", "params.json", **fields))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.0.self_attn.q_proj.bias", torch.zeros(64), "q_proj.bias, which this architecture"),
        ("lm_head.weight", torch.zeros(320, 32), "tied, but lm_head.weight differs"),
        ("model.norm.weight", torch.zeros(31), r"model.norm.weight is F32 \[31\]"),
        ("model.norm.weight", None, "lacks the tensor model.norm.weight"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, name, tensor, message):
    path = edited_copy(family_folder("smollm2"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(family_folder("smollm2") / path.name) | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, path)
    with pytest.raises(UserError, match=message):
        our_logits(path.parent)


def test_a_hub_model_is_judged_before_its_weights_are_fetched(tmp_path, monkeypatch):
    requests = []

    def snapshot_download(repo_id, revision, allow_patterns, tqdm_class):
        requests.append((revision, allow_patterns))
        folder = tmp_path / repo_id.partition("/")[2]
        if "model.safetensors" in allow_patterns:
            shutil.copy(family_folder("llama") / "model.safetensors", folder)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    edited_copy(family_folder("llama"), tmp_path / "odd", hidden_act="relu")
    with pytest.raises(UserError, match="hidden_act"):
        our_logits("team/odd")
    assert not any(pattern.endswith(".safetensors") for _, patterns in requests for pattern in patterns)

    (edited_copy(family_folder("llama"), tmp_path / "abc123") / "model.safetensors").unlink()
    assert_logits_match("team/abc123", family_folder("llama"))
    assert requests[-1] == ("abc123", ["model.safetensors"])

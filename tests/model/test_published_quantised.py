"""Models that are published in FP8 or MXFP4 are read as transformers dequantises them. Others are refused."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune.build.base_model import find_model
from finetune.commands.export import export
from finetune.errors import UserError
from finetune.model.args import QuantisationError
from finetune.model.formats.reader import WeightReader, read_args
from tests.model.test_model import assert_logits_match, edited_copy, our_logits
from tests.test_utils import MODEL_PATH, run_training, tiny_args
from tests.tiny_models import family_folder, their_logits, their_model, write_model

# Without `dequantize`, transformers would fetch kernels from the Hub.
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "dequantize": True}
MXFP4 = {"quant_method": "mxfp4", "dequantize": True}
PROJECTION = r"layers\.\d.*_proj\.weight$"


def compressed_tensors(**weights):
    scheme = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": scheme}}}


def write_fp8(source, folder, said, block, ending="_scale_inv", more=None):
    """Gives what the files stand for. `block` is (rows, columns), where None is all of them."""
    edited_copy(source, folder, quantization_config=said)
    tensors = load_file(source / "model.safetensors")
    meant = dict(tensors)
    for key in filter(re.compile(PROJECTION).search, meant):
        rows, columns = meant[key].shape
        high, wide = block[0] or rows, block[1] or columns
        scales = torch.rand(-(-rows // high), -(-columns // wide)) / 100 + 0.002
        spread = torch.kron(scales, torch.ones(high, wide))[:rows, :columns]
        tensors[key] = (meant[key] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[key + ending] = scales.squeeze() if block == (None, None) else scales
        meant[key] = tensors[key].float() * spread
        if more:
            tensors[key.replace("weight", more)] = torch.tensor(0.5)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return meant


def assert_exports_unquantised(folder, out, meant):
    export(str(folder), str(out))
    assert "quantization" not in (out / "config.json").read_text()
    written = load_file(out / "model.safetensors")
    assert written.keys() == meant.keys()
    for key, tensor in written.items():
        assert tensor.dtype != torch.float8_e4m3fn and tensor.equal(meant[key].to(tensor.dtype)), key


@pytest.mark.parametrize(
    ("family", "said", "block", "more"),
    [
        ("qwen3_moe", FP8 | {"weight_block_size": [8, 4]}, (8, 4), None),
        (
            "mistral_small",
            FP8 | {"weight_block_size": None, "activation_scheme": "static"},
            (None, None),
            "activation_scale",
        ),
    ],
)
def test_fp8_is_read_as_transformers_dequantises_it(tmp_path, family, said, block, more):
    folder = tmp_path / "fp8"
    meant = write_fp8(family_folder(family), folder, said, block, more=more)
    assert_logits_match(folder)
    assert (our_logits(folder) - our_logits(family_folder(family))).abs().max() > 1e-3
    assert_exports_unquantised(folder, tmp_path / "out", meant)


@pytest.mark.parametrize(
    ("said", "block", "ending", "more"),
    [
        (FP8 | {"weight_block_size": [20, 24]}, (20, 24), "_scale_inv", None),  # cut short at the edges
        ({"quant_method": "fbgemm_fp8"}, (1, None), "_scale", "input_scale_ub"),
        (compressed_tensors(), (1, None), "_scale", None),
        (compressed_tensors(strategy="tensor"), (None, None), "_scale", "input_scale"),
        (compressed_tensors(strategy="block", block_structure=[20, 24]), (20, 24), "_scale", None),
    ],
)
def test_other_layouts_of_scales(tmp_path, said, block, ending, more):
    meant = write_fp8(family_folder("llama"), tmp_path / "fp8", said, block, ending, more)
    assert_exports_unquantised(tmp_path / "fp8", tmp_path / "out", meant)


def write_mxfp4(tmp_path):
    plain = write_model(tmp_path / "plain", "gpt_oss", hidden_size=64, intermediate_size=96)
    folder = edited_copy(plain, tmp_path / "mxfp4", quantization_config=MXFP4)
    tensors = load_file(plain / "model.safetensors")
    for key in [key for key in tensors if re.search(r"experts\.\w+_proj$", key)]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(119, 123, blocks, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_run_says_that_it_widens_and_its_checkpoint_is_unquantised(tmp_path, caplog):
    said = FP8 | {"weight_block_size": None}
    meant = write_fp8(family_folder("ministral3"), tmp_path / "fp8", said, (None, None))
    settings = {"model_id_or_path": tmp_path / "fp8", "lora.enable": False, "optim.lr": 0, "no_eval": True}
    run = run_training(tiny_args(tmp_path / "run", settings, max_steps=1))
    assert "FP8 weights are widened" in caplog.text
    assert_exports_unquantised(run, tmp_path / "out", meant)


def test_mxfp4_is_read_as_transformers_dequantises_it(tmp_path):
    folder = write_mxfp4(tmp_path)
    theirs = their_model(folder).float()
    torch.testing.assert_close(our_logits(folder), their_logits(theirs), atol=1e-4, rtol=0)
    assert_exports_unquantised(folder, tmp_path / "out", theirs.state_dict())


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (None, "is in FP8, but has no scales"),
        (torch.ones(5, 3), r"is F32 \[5, 3\], which cannot scale F8_E4M3 \[64, 32\]"),
        (torch.ones(8, 8, dtype=torch.uint8), "is U8"),
    ],
)
def test_scales_that_do_not_fit_are_refused(tmp_path, scales, message):
    path = tmp_path / "fp8/model.safetensors"
    write_fp8(family_folder("llama"), path.parent, FP8 | {"weight_block_size": [8, 4]}, (8, 4))
    tensors = load_file(path) | {"model.layers.1.self_attn.q_proj.weight_scale_inv": scales}
    save_file({key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}, path)
    with pytest.raises(ValueError, match=message):
        WeightReader(path.parent)


SKIPPED = {"modules_to_not_convert": [f"model.layers.{layer}.mlp" for layer in range(1000)]}


@pytest.mark.parametrize(
    ("said", "named"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "GPTQ"),
        ({"quant_method": "awq"}, "AWQ"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 32, "mode": "mxfp4"}, "MLX"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"ModelOpt \(NVFP4\)"),
        (MXFP4, "mxfp4"),
        (FP8 | {"expert_dtype": "fp4"}, r"fp8 \(fp4\)"),
        (compressed_tensors(num_bits=4), r"compressed-tensors \(float4"),
        (compressed_tensors(type="int"), r"compressed-tensors \(int8"),
        (compressed_tensors() | {"transform_config": {"config_groups": 1}}, "compressed-tensors .*transform"),
    ],
)
def test_other_kinds_are_refused_in_brief_whatever_the_family(tmp_path, said, named):
    inner = {"text_config": {"quantization_config": said | SKIPPED}}
    for config in ({"quantization_config": said | SKIPPED}, inner):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "unheard_of"} | config))
        with pytest.raises(
            QuantisationError, match=f"(?i)quantised with {named}.*the unquantised model"
        ) as error:
            read_args(tmp_path)
        assert len(str(error.value)) < len(str(tmp_path)) + 240


def test_a_side_file_is_fetched_and_refused_before_the_weights(tmp_path, monkeypatch):
    published = shutil.copytree(family_folder("llama"), tmp_path / "published")
    (published / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    cache = tmp_path / "abc123"
    cache.mkdir()

    def snapshot_download(repo_id, revision, allow_patterns, tqdm_class):
        for file in (file for pattern in allow_patterns for file in published.glob(pattern)):
            shutil.copy(file, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    with pytest.raises(UserError, match="quantised with the method in hf_quant_config.json"):
        our_logits("team/model")
    assert not (cache / "model.safetensors").exists()


@pytest.mark.parametrize("key", ["model_type", "hidden_act", "hidden_size", "layer_types", "rope_theta"])
@pytest.mark.parametrize("value", ["x" * 10_000, [str(number) for number in range(3000)]], ids=type)
def test_no_refusal_quotes_a_huge_value(tmp_path, key, value):
    config = json.loads((family_folder("llama") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_parameters": None, key: value}))
    with pytest.raises(ValueError) as error:
        read_args(tmp_path)
    assert len(str(error.value)) < len(str(tmp_path)) + 460


def test_mistrals_own_files_of_a_newer_model_point_to_the_others(tmp_path):
    scaling = {"original_max_position_embeddings": 16384, "beta": 0.1}
    with pytest.raises(UserError, match="`llama_4_scaling` is read only in Hugging Face's format"):
        find_model(edited_copy(MODEL_PATH, tmp_path / "model", "params.json", llama_4_scaling=scaling))

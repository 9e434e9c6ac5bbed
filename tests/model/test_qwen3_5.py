"""What is Qwen3.5's own, beside test_conformance.py and test_recurrent.py."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from finetune.args import LoraArgs
from finetune.build.memory import Keep, MemoryModel, MemoryPlan
from finetune.engine.graphs import replays
from finetune.model.args import ModelError
from finetune.model.formats.hf import args_from_config
from finetune.model.formats.reader import WeightReader, read_args
from finetune.model.kernels.attention import lay_out_compiled
from finetune.model.recurrent.forest import Forest
from finetune.wrapped_model import load_model
from tests.build.test_speedups import compiled_path, loss_and_gradients  # noqa: F401
from tests.test_utils import tiny_args
from tests.tiny_models import TOKENS, family_folder, their_logits, their_model, write_model

CPU = torch.device("cpu")
FULL = LoraArgs(enable=False)


def config_with(**changes):
    return json.loads((family_folder("qwen3_5_moe_text") / "config.json").read_text()) | changes


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"norm_topk_prob": False},
        {"mlp_only_layers": [1]},
        {"layer_types": ["sliding_attention"] * 3},
        {"linear_num_value_heads": 3},
        {"linear_conv_kernel_dim": 0},
        {"partial_rotary_factor": 0.2, "rope_parameters": None},
    ],
)
def test_other_maths_is_refused_by_name(change):
    with pytest.raises(ModelError, match=next(iter(change))):
        args_from_config(config_with(**change))


def test_keys_that_only_restate_the_maths_are_taken():
    restated = {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}
    by_interval = {"layer_types": None, "full_attention_interval": 3}
    assert args_from_config(config_with(**restated, **by_interval)) == args_from_config(config_with())


def test_a_text_part_that_transformers_took_from_its_wrapper_loads(tmp_path):
    """It keeps the wrapper's prefix. Published files also hold layers for drafting."""
    AutoModelForCausalLM.from_pretrained(family_folder("qwen3_5_text")).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.ones(2, 3)}, file, {"format": "pt"})
    assert list(WeightReader(tmp_path).carried) == ["mtp.fc.weight"]
    got = load_model(tmp_path, FULL, False, torch.float32)(TOKENS)
    torch.testing.assert_close(got, their_logits(their_model(tmp_path)), atol=1e-4, rtol=0)


def test_a_linear_block_compiles_once_for_every_forest(tmp_path, compiled_path):  # noqa: F811
    folder = write_model(tmp_path, "qwen3_5_text", wrapper=None, num_hidden_layers=1)
    lora = LoraArgs(rank=2, target_modules=["in_proj_qkv", "in_proj_a"])
    compiled = load_model(folder, lora, MemoryPlan((Keep.ATTENTION,)), torch.float32, compile=True)
    plain = load_model(folder, lora, False, torch.float32)
    for runs in ([(0, 200), (70, 126)], [(0, 384)]):
        positions = np.concatenate([np.arange(*run) for run in runs])
        layout = lay_out_compiled(positions, compiled.args.windows, CPU)
        tokens = TOKENS.repeat(5)[: len(positions)]
        torch.testing.assert_close(*(loss_and_gradients(m, tokens, layout=layout) for m in (compiled, plain)))
    assert len(compiled_path) == 1


@pytest.mark.parametrize("lora", [LoraArgs(rank=2), FULL])
def test_a_linear_block_keeps_what_is_estimated(tmp_path, lora):
    shape = {
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "hidden_size": 64,
        "intermediate_size": 192,
    }
    folder = write_model(tmp_path, "qwen3_5_text", wrapper=None, num_hidden_layers=1, **shape)
    model = load_model(folder, lora, False, torch.float32)
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model.layers[0](torch.randn(256, 64, requires_grad=True), None, Forest(np.arange(256), 4, CPU), None)
    for param in model.parameters():
        saved.pop(param.untyped_storage().data_ptr(), None)
    args = tiny_args("run", {"lora.enable": lora.enable}, seq_len=256)
    memory = MemoryModel(args, model.args, torch.float32, "cpu", compiled=False)
    assert memory._kept(0, Keep.EVERYTHING) == pytest.approx(sum(saved.values()), rel=0.1)


def test_cuda_graphs_stay_off_and_say_why(caplog):
    shape = read_args(family_folder("qwen3_5_text"))
    memory = MemoryModel(tiny_args("run", cuda_graphs=True), shape, torch.bfloat16, "cuda", compiled=True)
    assert not replays(memory, 2**36, torch.device("cuda"))
    assert "linear attention" in caplog.text

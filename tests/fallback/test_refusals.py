"""What is not handed to transformers, and the settings that it cannot honour."""

import sys
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune.build.base_model import find_model
from finetune.errors import UserError
from finetune.tasks.inputs import open_inputs
from tests.fallback.models import fallback_folder, write_model
from tests.inference.test_generate import finetune
from tests.model.test_model import edited_copy
from tests.test_utils import MODEL_PATH, TINY_CONFIG, run_training, tiny_args
from tests.tiny_models import family_folder

OWN_CODE = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}


@pytest.mark.parametrize(
    "setting",
    [
        {"base_dtype": "float8"},
        {"lora.train_tokens": [5]},
        {"lora.target_modules": ["q_proj"]},
        {"checkpoint": "offload"},
        {"compile": True},
        {"cuda_graphs": True},
        {"parallel.tp_degree": 2},
        {"parallel.cp_degree": 2},
        {"model_revision": "main"},
    ],
    ids=str,
)
def test_a_setting_is_refused_by_name(setting):
    with pytest.raises(UserError, match=f"^`{next(iter(setting))}`"):
        open_inputs(tiny_args("run", setting, model_id_or_path=fallback_folder("gpt2")))


@pytest.mark.parametrize("place", ["load_weights", "TransformersEngine.loss"])
def test_running_out_of_memory_suggests_nothing_that_is_refused(tmp_path, place):
    failing = patch(f"finetune.engine.fallback.{place}", side_effect=torch.OutOfMemoryError())
    with failing, pytest.raises(UserError, match="lower `seq_len`") as error:
        run_training(tiny_args(tmp_path / "run", model_id_or_path=fallback_folder("gpt2"), checkpoint="auto"))
    assert "base_dtype" not in str(error.value) and "offload" not in str(error.value)


def test_commands_name_what_is_not_possible(tmp_path, capsys):
    folder = fallback_folder("gpt2")
    with pytest.raises(UserError, match="`--base_dtype` is not possible"):
        finetune("generate", folder, "--prompt", "Hi", "--base_dtype", "float8")
    with pytest.raises(UserError, match="Cannot export as mistral"):
        finetune("export", folder, tmp_path / "out", "--format", "mistral")
    finetune("check", TINY_CONFIG, "--model_id_or_path", folder, "--run_dir", tmp_path / "run")
    assert "transformers will run this model" in capsys.readouterr().out

    short = edited_copy(folder, tmp_path / "short", n_positions=32)
    with pytest.raises(UserError, match="`seq_len` .* only 32 positions"):
        open_inputs(tiny_args("run", model_id_or_path=short))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM is not a causal"),
        ({"model_type": "bert", "architectures": None}, "bert is not a causal"),
        ({"model_type": "t5", "architectures": None}, "t5 is not a causal"),
        ({"architectures": ["LlamaModel"]}, "LlamaModel is not a causal"),
        ({"model_type": "novel"}, "unknown here and to transformers"),
        ({"model_type": "novel"} | OWN_CODE, "never run"),
        ({"architectures": ["NovelForCausalLM"]} | OWN_CODE, "never run"),
        ({"hidden_act": "gelu", "quantization_config": {"quant_method": "gptq"}}, "GPTQ"),
        ({"hidden_act": "gelu", "output_router_logits": True}, "output_router_logits"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rms_norm_eps": "small"}, "wrong kind"),
        ({"drop": ["hidden_size"]}, "lacks the field"),
    ],
)
def test_a_model_is_refused_in_brief(tmp_path, fields, message):
    folder = edited_copy(family_folder("llama"), tmp_path / "model", **fields)
    with pytest.raises(UserError, match=message) as refusal:
        find_model(folder, backend="auto")
    assert len(str(refusal.value).replace(str(folder), "")) < 240


def test_the_backend_setting_decides(tmp_path, monkeypatch):
    folder = edited_copy(family_folder("llama"), tmp_path / "model", hidden_act="gelu")
    assert find_model(folder, backend="auto").backend == "transformers"
    assert find_model(family_folder("llama"), backend="auto").backend == "own"
    with pytest.raises(UserError, match="hidden_act"):
        find_model(folder, backend="own")
    with pytest.raises(UserError, match="not in Hugging Face's format"):
        find_model(MODEL_PATH, backend="transformers")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r'(?s)hidden_act.*pip install ".\[transformers\]"'):
        find_model(folder, backend="auto")


def test_code_that_a_config_names_is_not_run(tmp_path):
    named = OWN_CODE | {"_attn_implementation": "./own", "attn_implementation": "./own"}
    folder = edited_copy(fallback_folder("gpt2"), tmp_path / "model", **named)
    (folder / "own.py").write_text("raise SystemExit('the code ran')")
    network = find_model(folder, backend="auto").open_weights().network
    assert type(network.model).__module__.startswith("transformers.models.")
    assert network.model.config._attn_implementation == "sdpa"


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    folder = write_model(tmp_path / "model", "granite", is_causal=False)
    with pytest.raises(UserError, match="its tokens see later ones"):
        run_training(tiny_args(tmp_path / "run", model_id_or_path=folder))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("transformer.h.2.ln_1.weight", torch.zeros(32), "h.2.ln_1.weight, which this architecture"),
        ("lm_head.weight", torch.zeros(320, 32), "is tied, but it differs"),
        ("transformer.ln_f.weight", torch.zeros(31), r"ln_f.weight is \[31\]"),
        ("transformer.ln_f.weight", torch.zeros(32, dtype=torch.int8), "ln_f.weight is I8"),
        ("transformer.ln_f.weight", None, "lacks the tensor transformer.ln_f.weight"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, name, tensor, message):
    path = edited_copy(fallback_folder("gpt2"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(fallback_folder("gpt2") / path.name) | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, path)
    with pytest.raises(UserError, match=message):
        find_model(path.parent, backend="auto").open_weights()

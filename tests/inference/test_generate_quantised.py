"""`--base_dtype` in `generate`, `chat` and `eval`, and what they say when memory runs out."""

import io
import re
import sys

import pytest
import torch

from finetune.errors import UserError
from finetune.inference.saved import open_saved
from finetune.inference.session import load_engine
from finetune.model.formats.reader import WeightReader
from finetune.model.transformer import Transformer
from tests.build.test_speedups import Tensors
from tests.inference.test_eval import scores
from tests.inference.test_generate import finetune, trained
from tests.test_utils import (
    EVAL_DATA_PATH,
    MODEL_PATH,
    last_checkpoint,
    read_metrics,
    run_training,
    tiny_args,
    write_native_model,
)
from tests.tiny_models import write_model

RUNS = {  # a family, its changes, and the run's settings
    "tied, with biases": ("qwen3", {}, {"lora.train_tokens": "2", "lora.scaling": 3.0}),
    "experts": ("qwen3_moe", {"moe_intermediate_size": 32}, {}),
    "merged": ("mistral", {}, {"ckpt_only_lora": False, "lora.target_modules": "wq,w2"}),
}


@pytest.mark.parametrize(
    ("kind", "base_dtype"), [("tied, with biases", "nf4"), ("experts", "nf4"), ("merged", "float8")]
)
def test_eval_gives_a_quantised_runs_own_losses(tmp_path, caplog, kind, base_dtype):
    family, config, settings = RUNS[kind]
    model = write_model(tmp_path / "model", family, intermediate_size=64, **config)
    run = run_training(tiny_args(tmp_path / "run", settings, model_id_or_path=model, base_dtype=base_dtype))
    logged = read_metrics(run, "eval_loss", "eval")

    got = scores(tmp_path, run, "--base_dtype", base_dtype)
    assert [got["base"]["loss"], got["tuned"]["loss"]] == pytest.approx(logged, abs=1e-5)
    assert "add --base_dtype" not in caplog.text

    (tmp_path / "scores.json").unlink()
    on_original_weights = scores(tmp_path, run, "--compare", "false")["tuned"]["loss"]
    assert 1e-4 < abs(on_original_weights - logged[-1]) < 0.2
    assert f"add --base_dtype {base_dtype}" in caplog.text


def test_a_full_fine_tune_is_quantised_as_training_would(tmp_path):
    tuned = last_checkpoint(trained("full")) / "consolidated"
    run = run_training(tiny_args(tmp_path / "run", model_id_or_path=tuned, base_dtype="float8", max_steps=1))
    got = scores(tmp_path, trained("full"), "--base_dtype", "float8", "--compare", "false")
    assert got["tuned"]["loss"] == pytest.approx(read_metrics(run, "eval_loss", "eval")[0], abs=1e-5)


def test_the_whole_model_is_never_held_unquantised(tmp_path):
    folder = write_native_model(tmp_path, dim=64, hidden_dim=128, n_layers=24)
    weights = open_saved(str(folder)).tuned_weights()
    in_16_bits = 2 * sum(shape.numel() for shape in weights.stored.shapes.values())
    with Tensors() as seen:
        load_engine(weights, torch.bfloat16, base_dtype="float8")
    assert 0.5 * in_16_bits < seen.peak < 0.7 * in_16_bits


def test_generate_and_chat_answer_from_the_quantised_model(monkeypatch, capsys):
    def said(command, *argv):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        sampling = ["--max_tokens", 30, "--temperature", 1, "--seed", 0]
        finetune(command, MODEL_PATH, *sampling, "--param_dtype", "float32", *argv)
        return capsys.readouterr().out

    quantised = said("generate", "--prompt", "Hi", "--base_dtype", "float8")
    assert said("chat", "--base_dtype", "float8") == quantised != said("chat")


def test_what_cannot_be_done_is_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    monkeypatch.delattr(WeightReader, "read")
    with pytest.raises(UserError, match="--base_dtype.*float8, nf4, not 'int4'"):
        finetune("chat", MODEL_PATH, "--base_dtype", "int4")
    with pytest.raises(UserError, match="divisible by 32"):
        finetune("eval", MODEL_PATH, "--base_dtype", "nf4")
    (tmp_path / "transformer").mkdir()
    with pytest.raises(UserError, match="--base_dtype.*is for language models"):
        finetune("generate", tmp_path, "--prompt", "A cat", "--base_dtype", "float8")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match="--base_dtype nf4.*pip install"):
        finetune("chat", MODEL_PATH, "--base_dtype", "nf4")


def fail_on_the_cpu(*args, **kwargs):
    torch.empty(2**60, dtype=torch.uint8)


def fail_in_a_stage(*args, **kwargs):
    raise RuntimeError("The stage failed to run forward") from torch.OutOfMemoryError()


LOADING = (WeightReader, "read", fail_on_the_cpu)
RUNNING = (Transformer, "run_layers", fail_in_a_stage)
IN_16_BITS = ["--param_dtype", "bfloat16"]


@pytest.mark.parametrize(
    ("failure", "argv", "advised"),
    [
        (
            LOADING,
            ["generate", "--prompt", "Hi", "--param_dtype", "float32"],
            "base_dtype param_dtype pp_degree",
        ),
        (LOADING, ["chat", "--compare", "--base", MODEL_PATH, *IN_16_BITS], "base_dtype compare pp_degree"),
        (RUNNING, ["eval", "--data", EVAL_DATA_PATH, *IN_16_BITS], "seq_len base_dtype pp_degree"),
        (
            RUNNING,
            ["generate", "--prompts", EVAL_DATA_PATH, *IN_16_BITS],
            "batch_size max_tokens base_dtype pp_degree",
        ),
    ],
)
def test_running_out_of_memory_names_what_helps(monkeypatch, failure, argv, advised):
    monkeypatch.setattr(*failure)
    with pytest.raises(UserError, match="Out of memory") as caught:
        finetune(argv[0], MODEL_PATH, *argv[1:])
    assert re.findall(r"--(\w+)", str(caught.value)) == advised.split()


@pytest.mark.parametrize(("base_dtype", "advised"), [("float8", ["--base_dtype nf4"]), ("nf4", [])])
def test_quantising_that_is_in_force_is_not_advised(tmp_path, monkeypatch, base_dtype, advised):
    monkeypatch.setattr(*LOADING)
    with pytest.raises(UserError, match="Out of memory") as caught:
        finetune("chat", write_native_model(tmp_path, hidden_dim=64), "--base_dtype", base_dtype)
    assert re.findall(r"--base_dtype \w+", str(caught.value)) == advised

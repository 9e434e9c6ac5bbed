"""A merge keeps the training by default, and says what a chosen `--dtype` loses."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from finetune import load
from finetune.export.weights import RetainedUpdate
from tests.fallback.models import fallback_folder
from tests.inference.test_generate import finetune
from tests.test_utils import last_checkpoint, read_metrics, run_training, tiny_args
from tests.tiny_models import family_folder


def test_the_share_is_the_length_that_is_left():
    base = torch.ones(300_000, dtype=torch.bfloat16)  # the next number is 2**-7 away
    tuned = base.float() + 2**-9
    tuned[:10_000] = 1 + 2**-7
    survival = RetainedUpdate()
    survival.add(base, tuned)
    left = (tuned[:10_000] - 1).norm() / (tuned - 1).norm()
    assert survival.share(torch.bfloat16) == pytest.approx(float(left), rel=1e-3)
    assert survival.share(torch.float16) == pytest.approx(1)


def weights_of(folder):
    tensors = load_file(folder / "model.safetensors")
    return torch.cat([tensors[key].flatten().float() for key in sorted(tensors)])


def test_float16_is_no_choice_for_a_weight_that_overflows_it():
    base = torch.ones(300_000)
    base[1] = 1e6  # which the sample steps over
    survival = RetainedUpdate()
    survival.add(base, base + 2**-9)
    assert survival.share(torch.float16) == 0


def short_run(tmp_path, source, settings):
    """On a bfloat16 base."""
    finetune("export", source, tmp_path / "base", "--dtype", "bfloat16")
    settings = {"max_steps": 2, "model_id_or_path": str(tmp_path / "base")} | settings
    return run_training(tiny_args(tmp_path / "run", settings))


def share_kept(tmp_path, name):
    """Of the update's length, with the noise of rounding left out."""
    start, rounded, exact = (weights_of(tmp_path / each) for each in ("base", name, "exact"))
    return float((rounded - start) @ (exact - start) / (exact - start).square().sum()) ** 0.5


@pytest.mark.parametrize(
    ("family", "settings", "dtype"),
    [
        ("smollm2", {"optim.lr": 1e-1}, torch.bfloat16),
        ("smollm2", {"optim.lr": 5e-4}, torch.float16),
        ("smollm2", {"optim.lr": 1e-5}, torch.float32),
        ("smollm2", {"optim.lr": 1e-5, "ckpt_only_lora": False, "param_dtype": "bfloat16"}, torch.float32),
        ("gemma3", {"optim.lr": 5e-4}, torch.float32),  # its activations overflow float16
        ("granite", {"optim.lr": 5e-4}, torch.float32),  # run by transformers
    ],
)
def test_the_default_is_the_narrowest_dtype_that_keeps_the_update(tmp_path, caplog, family, settings, dtype):
    source = fallback_folder(family) if family == "granite" else family_folder(family)
    run = short_run(tmp_path, source, settings | {"no_eval": True})
    finetune("export", run, tmp_path / "exact", "--dtype", "float32")
    caplog.clear()
    finetune("export", run, tmp_path / "auto")
    assert {
        param.dtype for param in AutoModelForCausalLM.from_pretrained(tmp_path / "auto").parameters()
    } == {dtype}
    assert share_kept(tmp_path, "auto") >= 0.95
    assert "WARNING" not in caplog.text
    if dtype != torch.bfloat16:
        assert f"--dtype {str(dtype).removeprefix('torch.')}" in caplog.text  # for vLLM
        finetune("export", run, tmp_path / "rounded", "--dtype", "bfloat16")
        said = re.search(r"WARNING.* keeps only (\d+)%", caplog.text)
        assert int(said[1]) / 100 == pytest.approx(share_kept(tmp_path, "rounded"), abs=0.01)
        assert share_kept(tmp_path, "rounded") < 0.95


def test_a_wide_export_is_not_rounded_again(tmp_path, monkeypatch):
    run = short_run(tmp_path, family_folder("smollm2"), {"optim.lr": 1e-5})
    finetune("export", run, tmp_path / "out")
    finetune("export", tmp_path / "out", tmp_path / "again", "--format", "mistral")
    monkeypatch.setattr("finetune.ranks.hardware.has_bfloat16", lambda device: True)
    data = json.loads((run / "run.json").read_text())["settings"]["data.eval_instruct_data"]
    logged = read_metrics(run, "eval_loss", "eval")[-1]
    for name in ("out", "again"):
        loss = load(tmp_path / name, seq_len=tiny_args(run).seq_len).evaluate(data, generate=False)["loss"]
        assert loss == pytest.approx(logged, abs=1e-5)


@pytest.mark.parametrize(("rate", "dtype"), [(5e-4, "float16"), (1e-5, "float32")])
def test_a_run_from_a_wide_export_keeps_its_dtype_and_hands_it_on(tmp_path, monkeypatch, rate, dtype):
    finetune("export", short_run(tmp_path, family_folder("smollm2"), {"optim.lr": rate}), tmp_path / "out")
    monkeypatch.setattr("finetune.ranks.hardware.has_bfloat16", lambda device: True)
    settings = {"model_id_or_path": tmp_path / "out", "param_dtype": "auto", "optim.lr": 0.1, "max_steps": 1}
    run = run_training(tiny_args(tmp_path / "second", settings, no_eval=True))
    assert json.loads((run / "run.json").read_text())["settings"]["param_dtype"] == dtype
    for format in ("hf", "peft"):
        finetune("export", run, tmp_path / format, "--format", format)
    for path in (run, tmp_path / "hf", tmp_path / "peft"):
        assert load(path)._session.dtype == getattr(torch, dtype)


def test_a_full_run_is_exported_as_it_was_scored_or_else_from_its_masters(tmp_path):
    settings = {"lora.enable": False, "param_dtype": "bfloat16", "optim.lr": 1e-5}
    run = short_run(tmp_path, family_folder("smollm2"), settings)
    finetune("export", run, tmp_path / "auto")
    finetune("export", run, tmp_path / "exact", "--dtype", "float32")
    rounded, exact = weights_of(tmp_path / "auto"), weights_of(tmp_path / "exact")
    assert exact.bfloat16().float().equal(rounded) and not exact.equal(rounded)
    assert "Held-out loss" in (tmp_path / "auto/README.md").read_text()
    assert "Held-out loss" not in (tmp_path / "exact/README.md").read_text()

    shutil.rmtree(tmp_path / "base")
    next(last_checkpoint(run).glob("state/*.distcp")).unlink()
    finetune("export", run, tmp_path / "alone", "--dtype", "float32")
    assert weights_of(tmp_path / "alone").equal(rounded)

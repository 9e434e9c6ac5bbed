"""Runs that the released commit stopped half way still open, resume, score and export, in another folder.

tests/released/write_fixtures.py wrote them, and what that commit made of them. Only public names are used.
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file

from finetune.__main__ import main
from finetune.args import TrainArgs
from tests.test_utils import REPO, read_metrics, train_on_ranks
from tests.tiny_models import their_logits, their_model

PROJECT = REPO / "tests/released/project"
EXPECTED = REPO / "tests/released/expected"
LANGUAGE_RUNS = ["lora", "full", "fp16", "schedule_free", "quantised"]
ALL_RUNS = [*LANGUAGE_RUNS, "diffusion"]
STEPS_DONE = 4
HALF_WAY = "checkpoints/checkpoint_000004"
LAST = "checkpoints/checkpoint_000008"

# Another CPU or another order of sums stays far inside these. Losing the optimizer's state does not.
FP32_TOLERANCE = 1e-4
FP16_TOLERANCE = 1e-3
NORM_TOLERANCE = 1e-2  # relative


@pytest.fixture
def project(tmp_path):
    """A copy of the folder that the release worked in, with its models, data, settings and runs."""
    return Path(shutil.copytree(PROJECT, tmp_path / "moved"))


def finetune(*words):
    with patch("sys.argv", ["finetune", *map(str, words)]):
        main()


def finetune_in(folder, *words):
    with chdir(folder):
        finetune(*words)


def base_of(project, name):
    return project / TrainArgs.load(project / f"{name}.yaml").model_id_or_path


def base_option(project, name):
    """An adapter names its base by an absolute path, so a moved one must be told. A whole model has none."""
    return [] if name == "full" else ["--base", base_of(project, name)]


def read_expected(name, file):
    return json.loads((EXPECTED / name / file).read_text())


def assert_ends_as_released(run_dir, name):
    expected = EXPECTED / name
    tolerance = FP16_TOLERANCE if name == "fp16" else FP32_TOLERANCE

    weight_files = list(expected.glob("*/*.safetensors"))
    assert weight_files
    for path in weight_files:
        weights = load_file(run_dir / LAST / path.relative_to(expected))
        released = load_file(path)
        # A native adapter is stored in its base's bf16, where the least difference can tip the last bit.
        last_bit = max(torch.finfo(tensor.dtype).eps for tensor in released.values())
        torch.testing.assert_close(weights, released, atol=tolerance, rtol=last_bit)

    for key in ("step", "epoch", "trained_tokens", "lr", "loss_scale"):
        assert read_metrics(run_dir, key) == pytest.approx(read_metrics(expected, key)), key
    norms = read_metrics(expected, "grad_norm")[STEPS_DONE:]  # fp16's first half has a step without one
    assert read_metrics(run_dir, "grad_norm")[STEPS_DONE:] == pytest.approx(norms, rel=NORM_TOLERANCE)
    for key, kind in (("loss", "train"), ("eval_loss", "eval")):
        losses = read_metrics(expected, key, kind)
        assert read_metrics(run_dir, key, kind) == pytest.approx(losses, abs=tolerance), key


def assert_resumed(run_dir):
    """Starting afresh could end with the same weights, but would not repeat the release's timings."""
    speeds = read_metrics(PROJECT / "runs" / run_dir.name, "wps")
    assert read_metrics(run_dir, "wps")[:STEPS_DONE] == speeds


@pytest.mark.parametrize("name", ALL_RUNS)
def test_a_run_opens(project, name):
    run_dir = project / "runs" / name
    assert TrainArgs.load(run_dir / "args.yaml").optim == TrainArgs.load(project / f"{name}.yaml").optim

    finetune("report", run_dir)
    assert "<svg" in (run_dir / "report.html").read_text()


@pytest.mark.parametrize("name", ALL_RUNS)
def test_the_same_command_ends_a_run_as_the_release_does(project, name):
    """On one rank, so the full run is also resharded, and accumulates what two ranks computed."""
    finetune_in(project, "train", f"{name}.yaml")
    assert_resumed(project / "runs" / name)
    assert_ends_as_released(project / "runs" / name, name)


def test_the_full_run_resumes_on_its_two_ranks_with_other_paths(project):
    args = TrainArgs.load(project / "full.yaml")
    args.run_dir = str(project / args.run_dir)
    args.model_id_or_path = str(project / args.model_id_or_path)
    args.data.instruct_data = str(project / args.data.instruct_data)
    args.data.eval_instruct_data = str(project / args.data.eval_instruct_data)
    train_on_ranks(2, [args])
    assert_resumed(project / "runs/full")
    assert_ends_as_released(project / "runs/full", "full")


def test_a_new_folder_carries_on_from_a_checkpoint_and_the_stored_settings(project, tmp_path):
    run_dir = tmp_path / "lora"
    options = ["--run_dir", run_dir, "--resume.path", f"runs/lora/{HALF_WAY}"]
    finetune_in(project, "train", "runs/lora/args.yaml", *options)
    assert_resumed(run_dir)
    assert_ends_as_released(run_dir, "lora")


def score(project, path, *options):
    finetune_in(project, "eval", path, "--out", "scores.json", "--param_dtype", "float32", *options)
    return json.loads((project / "scores.json").read_text())


@pytest.mark.parametrize("name", LANGUAGE_RUNS)
def test_a_run_scores_as_in_the_release(project, name):
    scores = score(project, f"runs/{name}", *base_option(project, name))
    expected = read_expected(name, "scores.json")
    for model in ("base", "tuned"):
        assert scores[model]["loss"] == pytest.approx(expected[model]["loss"], abs=FP32_TOLERANCE)


def assert_logits_as_released(model, name):
    expected = read_expected(name, "export.json")
    logits = their_logits(model, torch.tensor(expected["tokens"]))
    assert logits[-1].tolist() == pytest.approx(expected["last_logits"], abs=FP32_TOLERANCE)


@pytest.mark.parametrize("name", LANGUAGE_RUNS)
def test_a_merged_export_gives_the_release_s_logits(project, tmp_path, name):
    options = ["--dtype", "float32", *base_option(project, name)]
    finetune("export", project / "runs" / name, tmp_path / "merged", *options)
    assert_logits_as_released(their_model(tmp_path / "merged"), name)


@pytest.mark.parametrize("name", ["lora", "schedule_free", "quantised"])
def test_an_exported_adapter_gives_the_release_s_logits(project, tmp_path, name):
    options = ["--format", "peft", *base_option(project, name)]
    finetune("export", project / "runs" / name, tmp_path / "adapter", *options)
    model = PeftModel.from_pretrained(their_model(base_of(project, name)), tmp_path / "adapter")
    assert_logits_as_released(model, name)


@pytest.mark.parametrize("name", ["full", "fp16"])
def test_a_native_export_scores_as_in_the_release(project, tmp_path, name):
    options = ["--format", "mistral", "--dtype", "float32", *base_option(project, name)]
    finetune("export", project / "runs" / name, tmp_path / "native", *options)
    scores = score(project, tmp_path / "native", "--data", "data/eval.jsonl")
    expected = read_expected(name, "scores.json")
    assert scores["tuned"]["loss"] == pytest.approx(expected["tuned"]["loss"], abs=FP32_TOLERANCE)


def test_the_diffusion_run_draws_the_release_s_image(project, tmp_path):
    """`eval` and `export` are for language models. Here diffusers loads the checkpoint's own adapter."""
    options = ["--height", 32, "--width", 32, "--steps", 2, "--guidance", 1, "--param_dtype", "float32"]
    options += ["--prompt", "a red", "--out", tmp_path / "images", *base_option(project, "diffusion")]
    finetune("generate", project / "runs/diffusion", *options)

    drawn = np.asarray(Image.open(tmp_path / "images/0001.png"), dtype=int)
    expected = np.asarray(Image.open(EXPECTED / "diffusion/generated.png"), dtype=int)
    assert np.abs(drawn - expected).max() <= 1  # of 255


@pytest.mark.parametrize("name", ALL_RUNS)
def test_check_finds_it_ready_to_resume(project, name, capsys):
    finetune_in(project, "check", f"{name}.yaml")
    assert capsys.readouterr().out.endswith("Ready to train.\n")

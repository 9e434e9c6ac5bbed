"""What commit 6cc85f2 stored, under its defaults, gives the same results today, in another folder.

tests/released/write_6cc85f2.py wrote it, and says what each run leans on. Only public names are used.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from finetune import fit
from tests.test_released_runs import FP32_TOLERANCE, finetune
from tests.test_utils import REPO, last_checkpoint, read_metrics
from tests.tiny_models import their_logits, their_model

RELEASED = REPO / "tests/released"
PROJECT = RELEASED / "6cc85f2/project"
EXPECTED = RELEASED / "6cc85f2/expected"
TRAINED = ["defaults", "dpo", "early_stopping", "transformers"]  # by `finetune train NAME.yaml`
RUNS = {name: f"runs/{name}" for name in TRAINED}
RUNS |= {"fit": "runs/fit-58f3c508", "sweep": "runs/sweep/optim.lr=0.02"}
EXPORTS = {"merged": "exports/merged", "adapter": "exports/adapter"}
MODELS = RUNS | EXPORTS


@pytest.fixture(autouse=True)
def in_a_copy_of_the_project(tmp_path, monkeypatch):
    shutil.copytree(PROJECT, tmp_path / "moved")
    shutil.copytree(RELEASED / "project/models/llama", tmp_path / "moved/models/llama")
    monkeypatch.chdir(tmp_path / "moved")


def read_json(path):
    return json.loads(Path(path).read_text())


def base_option(name):
    """An adapter names its base by an absolute path, so a moved one must be told."""
    base = "./models/gemma" if name == "early_stopping" else "./models/llama"
    return [] if name == "merged" else ["--base", base]


def assert_holds(found, released, place=""):
    """A later release may add keys."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(found[key], value, f"{place}/{key}")
    elif isinstance(released, list):
        for index, pair in enumerate(zip(found, released, strict=True)):
            assert_holds(*pair, f"{place}/{index}")
    else:
        assert found == pytest.approx(released, abs=FP32_TOLERANCE), place


def assert_ends_as_released(name):
    run_dir, expected = Path(RUNS[name]), EXPECTED / name
    # Starting afresh could end with the same weights, but would not repeat the release's timings.
    speeds = read_metrics(PROJECT / run_dir, "wps")
    assert read_metrics(run_dir, "wps")[: len(speeds)] == speeds

    (released,) = expected.glob("checkpoint_*")
    last = last_checkpoint(run_dir)
    assert last.name == released.name
    weights = load_file(last / "peft/adapter_model.safetensors")
    wanted = load_file(released / "adapter_model.safetensors")
    torch.testing.assert_close(weights, wanted, atol=FP32_TOLERANCE, rtol=0)

    for key in ("step", "epoch", "tokens", "lr", "loss"):
        assert_holds(read_metrics(run_dir, key), read_metrics(expected, key), key)
    for key in ("step", "eval_loss"):
        assert_holds(read_metrics(run_dir, key, "eval"), read_metrics(expected, key, "eval"), key)


@pytest.mark.parametrize("name", TRAINED)
def test_the_same_command_ends_a_run_as_the_release_does(name):
    finetune("train", f"{name}.yaml")
    assert_ends_as_released(name)


def test_the_stored_settings_resume_a_run_and_keep_every_checkpoint():
    finetune("train", "runs/defaults/args.yaml", "--ckpt_freq", 1)
    assert_ends_as_released("defaults")
    assert len(list(Path("runs/defaults/checkpoints").glob("checkpoint_*"))) == 5  # steps 96 to 100


def test_the_same_call_of_fit_finds_its_run_and_ends_it_as_the_release_does():
    call = read_json("fit_call.json")
    tuned = fit(call["examples"], **call["options"])
    assert tuned.run_dir.samefile(RUNS["fit"])
    assert_ends_as_released("fit")


def test_a_sweep_resumes_and_ranks_its_points_as_the_release_does():
    finetune("sweep", "sweep.yaml", "--optim.lr", "0.01,1e30,0.02")
    assert_ends_as_released("sweep")
    released = read_json(EXPECTED / "sweep/sweep.json")
    del released["version"]
    assert_holds(read_json("runs/sweep/sweep.json"), released)


def test_finished_folds_are_not_trained_again_and_give_the_same_mean():
    Path("runs/cv/cv.json").unlink()
    finetune("cv", "cv.yaml", "--folds", 2)
    released = read_json(PROJECT / "runs/cv/cv.json")
    del released["version"]
    assert_holds(read_json("runs/cv/cv.json"), released)
    assert read_metrics("runs/cv/fold_2", "wps") == read_metrics(PROJECT / "runs/cv/fold_2", "wps")


@pytest.mark.parametrize(
    ("folder", "shown"),
    [
        ("runs/defaults", "Majority baseline"),  # from latest_scores.json
        ("runs/dpo", "<svg"),
        ("runs/early_stopping", "<svg"),
        ("runs/sweep", "optim.lr=0.01"),
        ("runs/cv", "fold_2"),
    ],
)
def test_a_report_shows_what_is_stored(folder, shown):
    finetune("report", folder)
    assert shown in Path(folder, "report.html").read_text()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_scores_as_in_the_release(name):
    options = ["--data", "data/unseen.jsonl"] if name in EXPORTS else ["--generate", name == "defaults"]
    options += ["--param_dtype", "float32", *base_option(name)]
    finetune("eval", MODELS[name], "--out", "scores.json", *options)

    scores, released = read_json("scores.json"), read_json(EXPECTED / name / "scores.json")
    assert [each["rows"] for each in scores["data"]] == [each["rows"] for each in released["data"]]
    assert scores.get("step") == released.get("step")
    for model in released.keys() & {"base", "tuned"}:
        assert_holds(scores[model]["loss"], released[model]["loss"], model)
    for reply, wanted in zip(scores["replies"], released["replies"], strict=True):
        assert (reply["prompt"], reply["tuned"]["answer"]) == (wanted["prompt"], wanted["tuned"]["answer"])


@pytest.mark.parametrize("name", MODELS)
def test_a_merged_export_gives_the_release_s_logits(name):
    finetune("export", MODELS[name], "exported", "--dtype", "float32", *base_option(name))
    released = read_json(EXPECTED / name / "export.json")
    logits = their_logits(their_model("exported"), torch.tensor(released["tokens"]))
    assert logits[-1].tolist() == pytest.approx(released["last_logits"], abs=FP32_TOLERANCE)

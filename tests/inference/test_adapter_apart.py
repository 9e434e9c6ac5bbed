"""In 16 bits an adapter stays apart, as it did in training. Merged, a short run's update rounds away."""

import json

import pytest

from tests.fallback.models import fallback_folder
from tests.inference.test_generate import finetune
from tests.test_utils import read_metrics, run_training, tiny_args
from tests.tiny_models import FAMILIES, family_folder

SHORT_RUN = {"param_dtype": "bfloat16", "optim.lr": 1e-3, "max_steps": 2}


@pytest.mark.parametrize("family", [*FAMILIES, "granite"])
def test_eval_gives_the_logged_loss_and_answers_come(tmp_path, family):
    model = family_folder(family) if family in FAMILIES else fallback_folder(family)
    run = run_training(tiny_args(tmp_path / "run", SHORT_RUN | {"model_id_or_path": str(model)}))
    options = ["--param_dtype", "bfloat16", "--compare", "false", "--limit", 2, "--max_tokens", 3]
    finetune("eval", run, *options, "--out", tmp_path / "scores.json")
    got = json.loads((tmp_path / "scores.json").read_text())
    assert got["tuned"]["loss"] == pytest.approx(read_metrics(run, "eval_loss", "eval")[-1], abs=1e-5)
    assert len(got["replies"]) == 2


def test_a_checkpoints_rounded_merge_is_warned_of(tmp_path, caplog):
    run = run_training(tiny_args(tmp_path / "run", SHORT_RUN | {"ckpt_only_lora": False}))
    finetune("generate", run, "--prompt", "Hi", "--max_tokens", 1)
    [adapter] = run.glob("checkpoints/*/peft")
    assert f"To keep the adapter apart, give {adapter}" in caplog.text
    caplog.clear()
    finetune("generate", adapter, "--prompt", "Hi", "--max_tokens", 1)
    assert "apart" not in caplog.text

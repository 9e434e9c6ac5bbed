"""In 16 bits an adapter stays apart, as it did in training. Merged, a short run's update rounds away."""

import json
import shutil

import pytest
import torch

from finetune import load
from finetune.inference.saved import open_saved
from finetune.inference.session import load_engine
from finetune.model.formats.adapters import read_adapter
from finetune.model.lora import plain_name
from tests.fallback.models import fallback_folder
from tests.inference.test_generate import finetune
from tests.test_utils import read_metrics, run_training, tiny_args
from tests.tiny_models import FAMILIES, family_folder

SHORT_RUN = {"param_dtype": "bfloat16", "optim.lr": 1e-3, "max_steps": 2}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_eval_gives_the_logged_loss_and_answers_come(tmp_path, family):
    run = run_training(
        tiny_args(tmp_path / "run", SHORT_RUN | {"model_id_or_path": str(family_folder(family))})
    )
    options = ["--param_dtype", "bfloat16", "--compare", "false", "--limit", 2, "--max_tokens", 3]
    finetune("eval", run, *options, "--out", tmp_path / "scores.json")
    got = json.loads((tmp_path / "scores.json").read_text())
    assert got["tuned"]["loss"] == pytest.approx(read_metrics(run, "eval_loss", "eval")[-1], abs=1e-5)
    assert len(got["replies"]) == 2


@pytest.mark.parametrize("family", ["gpt2", "granite"])
def test_a_model_that_transformers_runs(tmp_path, family):
    """Its batches differ from training's, and so does its rounding. So its weights are compared."""
    settings = SHORT_RUN | {"model_id_or_path": str(fallback_folder(family)), "optim.lr": 1e-4}
    weights = open_saved(str(run_training(tiny_args(tmp_path / "run", settings)))).tuned_weights()
    adapter = read_adapter(weights.adapter, weights.stored).weights
    params = dict(load_engine(weights, torch.bfloat16).model.named_parameters())
    assert adapter.shapes.keys() < params.keys()
    for name, param in params.items():
        wanted = adapter.read(name) if name in adapter.shapes else weights.stored.read(plain_name(name))
        assert torch.equal(param, wanted.bfloat16()), name


def test_a_checkpoints_rounded_merge_is_used_only_without_its_base(tmp_path, caplog):
    base = shutil.copytree(family_folder("smollm2"), tmp_path / "base")
    settings = SHORT_RUN | {"ckpt_only_lora": False, "model_id_or_path": str(base)}
    run = run_training(tiny_args(tmp_path / "run", settings))
    logged = pytest.approx(read_metrics(run, "eval_loss", "eval")[-1], abs=1e-5)

    def loss(**options):
        caplog.clear()
        return load(run, param_dtype="bfloat16", **options).evaluate(generate=False)["loss"]

    assert loss() == logged and "are rounded" not in caplog.text
    moved = base.rename(tmp_path / "moved")
    assert loss(base=moved) == logged
    rounded = loss()
    assert rounded != logged and "are rounded" in caplog.text
    shutil.copytree(family_folder("llama"), base)  # another model in its place
    assert loss() == rounded

    shutil.rmtree(base)
    moved.rename(base)
    finetune("export", run, tmp_path / "out")
    assert "Perplexity" not in (tmp_path / "out/README.md").read_text()  # the last scores were the merge's

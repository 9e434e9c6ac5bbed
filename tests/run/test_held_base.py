"""Whole checkpoints hold the base that the run started from, whatever becomes of its folder meanwhile."""

import shutil

import pytest

from tests.fallback.models import fallback_folder
from tests.inference.test_stored_inputs import change_weights
from tests.run.test_resume import after_step
from tests.test_utils import last_checkpoint, run_training, tiny_args
from tests.tiny_models import family_folder
from tests.tiny_pipelines import diffusion_args, pipeline_folder

MERGED = {"ckpt_only_lora": False}
KINDS = {
    "merged": (lambda: family_folder("mistral_small"), MERGED),
    "full": (lambda: family_folder("mistral_small"), {"lora.enable": False}),
    "fallback": (lambda: fallback_folder("granite"), MERGED),
    "diffusion": (lambda: pipeline_folder("cogview4"), MERGED),
}


def written(run):
    """The last checkpoint's files for other tools."""
    checkpoint = last_checkpoint(run)
    files = (path for path in checkpoint.rglob("*") if path.is_file() and path.parent.name != "state")
    return {path.relative_to(checkpoint).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("kind", KINDS)
def test_a_base_that_changes_during_the_run_is_not_saved(tmp_path, caplog, kind):
    original, settings = KINDS[kind]
    base = tmp_path / "base"
    weights = base / "transformer" if kind == "diffusion" else base
    settings = settings | {"model_id_or_path": base, "max_steps": 1, "no_eval": True}

    def train(name, meanwhile):
        shutil.rmtree(base, ignore_errors=True)
        shutil.copytree(original(), base)
        (base / "preprocessor_config.json").write_text("{}")
        run = tmp_path / name
        args = diffusion_args("cogview4", run, settings) if kind == "diffusion" else tiny_args(run, settings)
        with after_step(1, meanwhile):
            return written(run_training(args))

    def replace_and_delete():
        change_weights(weights)
        shutil.rmtree(base.rename(tmp_path / "renamed"))

    undisturbed = train("undisturbed", lambda: None)
    assert train("replaced", replace_and_delete) == undisturbed
    assert "was overwritten" not in caplog.text

    overwritten = train("overwritten", lambda: change_weights(weights, in_place=True))
    if kind == "full":
        assert overwritten == undisturbed
    else:
        whole = {name for name in undisturbed if "model.safetensors" in name or "consolidated." in name}
        adapters = {name for name in undisturbed if "adapter_model" in name or "lora_weights" in name}
        assert not (whole - adapters) & overwritten.keys() and "was overwritten" in caplog.text
        assert [overwritten[name] for name in adapters] == [undisturbed[name] for name in adapters] != []

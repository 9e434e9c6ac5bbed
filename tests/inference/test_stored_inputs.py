"""A stored run is scored on its own base and rows, or refused, whatever has become of their files."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from finetune.errors import UserError
from tests.fallback.models import fallback_folder
from tests.inference.test_generate import finetune
from tests.test_released_runs import PROJECT, read_expected
from tests.test_utils import (
    DATA_PATH,
    EVAL_DATA_PATH,
    MODEL_PATH,
    read_metrics,
    run_training,
    tiny_args,
    write_chats,
)
from tests.tiny_models import family_folder

RELATIVE = {
    "model_id_or_path": "models/base",
    "data.instruct_data": "train.jsonl",
    "data.eval_instruct_data": "eval.jsonl",
    "max_steps": 1,
}
FOLD = {"eval_fold": 2, "data.eval_fraction": 0.25, "data.eval_instruct_data": ""}


def change_weights(folder, in_place=False, part=""):
    """Other numbers in the same shapes, for the tensors whose names hold `part`."""
    (file,) = folder.glob("*.safetensors")
    tensors = {key: tensor * 0.5 if part in key else tensor for key, tensor in load_file(file).items()}
    other = folder / "other"
    save_file(tensors, other, {"format": "pt"})
    if in_place:
        file.write_bytes(other.read_bytes())
        other.unlink()
    else:
        other.replace(file)


def make_project(folder, base=MODEL_PATH):
    shutil.copytree(base, folder / "models/base")
    shutil.copyfile(DATA_PATH, folder / "train.jsonl")
    shutil.copyfile(EVAL_DATA_PATH, folder / "eval.jsonl")


def train_in(folder, settings=None, base=MODEL_PATH):
    """A run that was given relative paths."""
    make_project(folder, base)
    with chdir(folder):
        run_training(tiny_args("runs/one", RELATIVE | (settings or {})))
    return folder / "runs/one"


def losses(run, *options):
    out = run.parent / "scores.json"
    out.unlink(missing_ok=True)
    finetune("eval", run, "--param_dtype", "float32", "--out", out, *options)
    scores = json.loads(out.read_text())
    return [scores[name]["loss"] for name in ("base", "tuned") if name in scores]


def logged(run):
    return pytest.approx(read_metrics(run, "eval_loss", "eval"), abs=1e-4)


def lines_of(path):
    return Path(path).read_text().splitlines(keepends=True)


@pytest.mark.parametrize("backend", ["own", "transformers"])
def test_every_command_knows_its_base(tmp_path, caplog, backend):
    run = train_in(tmp_path, base=MODEL_PATH if backend == "own" else fallback_folder("granite"))
    base = tmp_path / "models/base"
    moved = shutil.copytree(base, tmp_path / "moved")
    change_weights(base)
    for command in (
        ["eval", run],
        ["generate", run, "--prompt", "Hi"],
        ["chat", run],
        ["export", run, tmp_path / "out"],
        ["export", run, tmp_path / "out", "--format", "peft"],
    ):
        with pytest.raises(UserError, match="is not the model that .* --base"):
            finetune(*command)
    assert not (tmp_path / "out").exists()

    assert losses(run, "--base", moved) == logged(run)
    assert "is not the model" not in caplog.text
    assert losses(run, "--base", base) != logged(run)
    assert caplog.text.count("is not the model") == 1


def test_another_backend_is_no_other_base(tmp_path):
    run = train_in(tmp_path, base=family_folder("qwen3"))
    assert losses(run, "--backend", "transformers") == logged(run)


def test_another_vision_tower_is_another_base(tmp_path):
    run = train_in(tmp_path, base=family_folder("mistral_small"))
    change_weights(tmp_path / "models/base", part="vision_tower")
    with pytest.raises(UserError, match="is not the model that"):
        finetune("export", run, tmp_path / "out")
    with chdir(tmp_path), pytest.raises(UserError, match="other towers changed"):
        run_training(tiny_args(run, RELATIVE, max_steps=2))


def test_a_diffusion_run_knows_its_base(tmp_path, caplog):
    base = shutil.copytree(PROJECT / "models/cogview4", tmp_path / "base")
    run = shutil.copytree(PROJECT / "runs/diffusion", tmp_path / "run")
    change_weights(base / "transformer")
    command = ["generate", run, "--prompt", "a red", "--height", 32, "--width", 32, "--steps", 1]
    finetune(*command, "--out", tmp_path / "warned", "--base", base)
    assert "is not the model" in caplog.text

    (described,) = run.glob("checkpoints/*/diffusers/base.json")
    described.write_text(json.dumps({"version": 1, "model_id_or_path": str(base), "commit": None}))
    (described.parents[1] / "state/manifest.json").unlink()
    with pytest.raises(UserError, match="is not the model that"):
        finetune(*command, "--out", tmp_path / "refused")


def test_relative_paths_mean_the_folder_that_the_run_started_in(tmp_path):
    project, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    run = train_in(project, {"lora.enable": False})
    make_project(elsewhere)
    change_weights(elsewhere / "models/base")
    write_chats(elsewhere / "eval.jsonl", [("Other", "rows")])
    with chdir(elsewhere):
        assert losses(run) == logged(run)
        moved_alone = shutil.copytree(run, tmp_path / "alone")
        assert losses(moved_alone) == logged(run)

        run = project.rename(tmp_path / "renamed") / "runs/one"
        assert losses(run) == logged(run)
        with pytest.raises(UserError, match="eval.jsonl .*--data"):
            losses(moved_alone)


def test_an_eval_file_is_known_by_its_content(tmp_path, caplog):
    run = train_in(tmp_path)
    file, rows = tmp_path / "eval.jsonl", lines_of(EVAL_DATA_PATH)
    file.write_text("".join(lines_of(DATA_PATH)[:3] + rows[::-1] + rows[:1]))
    assert losses(run) == logged(run)
    assert "4 rows" in caplog.text

    file.write_text("".join(rows[1:]))
    with pytest.raises(UserError, match="1 of the 7 rows .*--data"):
        losses(run)
    assert losses(run, "--data", file) != logged(run)
    assert losses(run, "--data.eval_instruct_data", EVAL_DATA_PATH) == logged(run)


def test_a_fold_is_scored_on_the_rows_that_it_held_out(tmp_path):
    run = train_in(tmp_path, FOLD)
    data = tmp_path / "train.jsonl"

    def scored(*options):
        losses(run, "--generate", "--max_tokens", 1, "--compare", "false", *options)
        return {row["expected"] for row in json.loads((run.parent / "scores.json").read_text())["replies"]}

    held_out = scored()
    assert scored("--seq_len", 48, "--data.too_long", "drop") < held_out

    data.write_text("".join(lines_of(EVAL_DATA_PATH) + lines_of(DATA_PATH) * 2))
    assert losses(run) == logged(run)
    data.rename(tmp_path / "renamed.jsonl")
    with pytest.raises(UserError, match="--data.instruct_data"):
        losses(run)
    assert losses(run, "--data.instruct_data", tmp_path / "renamed.jsonl") == logged(run)


def test_a_released_run_is_split_again_only_on_the_same_data(tmp_path, caplog):
    project = shutil.copytree(PROJECT, tmp_path / "project")
    run = project / "runs/schedule_free"
    options = ["--base", project / "models/llama", "--compare", "false"]
    wanted = [pytest.approx(read_expected("schedule_free", "scores.json")["tuned"]["loss"], abs=1e-4)]
    assert losses(run, *options) == wanted
    assert losses(run, *options, "--seq_len", 127, "--chat_template", "chatml")

    with (project / "data/train.jsonl").open("a") as file:
        file.writelines(lines_of(DATA_PATH))
    with chdir(project), pytest.raises(UserError, match="has changed.*--data"):
        losses(run, *options)

    losses(project / "runs/lora", *options)
    assert "cannot be checked" in caplog.text

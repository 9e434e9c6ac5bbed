"""Early stopping, cross-validation and schedule-free AdamW."""

import json
import math
import shutil
import statistics
import sys
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
from schedulefree import AdamWScheduleFree

from finetune.__main__ import main
from finetune.args import TrainArgs
from finetune.commands.export import export
from finetune.data.packing import Packer
from finetune.errors import UserError
from finetune.inference.saved import open_saved
from finetune.model.formats.native import native_storage
from finetune.monitoring.report import page
from finetune.optimizer import open_optimizer
from finetune.run import stopping as early_stopping
from finetune.tasks.inputs import open_inputs
from finetune.wrapped_model import load_model
from tests.run.test_resume import snapshot, steps_saved, stop_at
from tests.test_utils import (
    DATA_PATH,
    MODEL_PATH,
    TINY_CONFIG,
    assert_same_run,
    last_checkpoint,
    read_metrics,
    run_training,
    saved_weights,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
    write_chats,
)

STOPPING = {"early_stopping.patience": 3, "eval_freq": 1, "max_steps": 9, "num_ckpt_keep": 1}
FREE = {"optim.name": "schedule_free", "optim.pct_start": 0.5, "max_steps": 4, "packs_per_step": 2}
FULL = FREE | {"lora.enable": False, "max_norm": 0.5}


def eval_losses(*losses):
    return patch("train.evaluate", side_effect=[{"loss": loss} for loss in losses])


def finetune(*words):
    with patch.object(sys, "argv", ["finetune", *map(str, words)]):
        main()


def test_the_best_outlives_pruning_and_the_machine(tmp_path, caplog):
    run, store = tmp_path / "run", tmp_path / "store"
    settings = STOPPING | {"early_stopping.min_delta": 0.1, "ckpt_store": f"file://{store}"}
    with eval_losses(5, 4, 3, 2.95):  # too small a gain at step 3
        stop_at(3, tiny_args(run, settings))
    best = snapshot(run / "checkpoints/checkpoint_000002")
    shutil.rmtree(run)
    with eval_losses(math.nan, 3.5):
        run_training(tiny_args(run, settings))

    assert read_metrics(run, "step") == [1, 2, 3, 4, 5]
    assert steps_saved(run) == steps_saved(store) == [2, 5]
    assert snapshot(open_saved(str(run)).adapter.parent) == best
    assert json.loads((store / "checkpoints/best.json").read_text()) == {"version": 1, "step": 2}

    before = snapshot(run)
    run_training(tiny_args(run, settings))
    assert snapshot(run) == before and "finished at step 5. Raise `early_stopping.patience`" in caplog.text
    with eval_losses(1):
        run_training(tiny_args(run, settings | {"early_stopping.patience": 4, "max_steps": 6}))
    assert steps_saved(run) == steps_saved(store) == [6]


def test_the_best_outlives_a_start_without_patience(tmp_path):
    run, store = tmp_path / "run", tmp_path / "store"
    settings = STOPPING | {"early_stopping.patience": 1, "ckpt_store": f"file://{store}"}

    def as_first_released(task, describe=early_stopping._describe_eval_data):
        return {"eval_size": describe(task)["eval_size"]}

    with eval_losses(5, 3, 4), patch.object(early_stopping, "_describe_eval_data", as_first_released):
        run_training(tiny_args(run, settings))

    settings["early_stopping.patience"] = 0
    run_training(tiny_args(run, settings, max_steps=3, no_eval=True))
    assert steps_saved(run) == steps_saved(store) == [1, 3]
    assert open_saved(str(run)).origin.checkpoint.name == "checkpoint_000003"  # which nothing has scored
    with eval_losses(6, 7):
        run_training(tiny_args(run, settings, max_steps=5))
    assert steps_saved(run) == steps_saved(store) == [1, 5]
    with eval_losses(2, 8):
        run_training(tiny_args(run, settings, max_steps=7))
    assert steps_saved(run) == [6, 7] and open_saved(str(run)).adapter.parent.name == "checkpoint_000006"


def test_a_start_that_is_never_beaten_and_new_eval_data(tmp_path, caplog):
    run, settings = tmp_path / "run", STOPPING | {"early_stopping.patience": 1}
    with eval_losses(1, 2, 3):
        run_training(tiny_args(run, settings))
    assert steps_saved(run) == [1, 2] and "loss rose" in caplog.text

    caplog.clear()
    settings["data.eval_instruct_data"] = write_chats(tmp_path / "other.jsonl", [("a", "b")])
    with eval_losses(7, 8):
        run_training(tiny_args(run, settings))
    assert steps_saved(run) == [3, 4] and "forgets its best loss" in caplog.text
    assert "loss rose" not in caplog.text

    write_chats(tmp_path / "other.jsonl", [("a", "c")])  # a corrected label, with as many tokens
    with eval_losses(9, 10):
        run_training(tiny_args(run, settings))
    assert steps_saved(run) == [5, 6]


def test_losses_on_other_eval_data_are_not_compared(tmp_path, caplog):
    run = tmp_path / "run"
    with eval_losses(2, 1):
        run_training(tiny_args(run, max_steps=1))
    settings = {
        "eval_freq": 1,
        "data.eval_instruct_data": write_chats(tmp_path / "other.jsonl", [("a", "b")]),
    }
    for steps, losses in {3: (8, 7), 4: (6,)}.items():  # the last start only finds the change in the record
        caplog.clear()
        with eval_losses(*losses):
            run_training(tiny_args(run, settings, max_steps=steps))
        assert "rose" not in caplog.text and "before training" not in caplog.text
    assert "<td>8.0000 at step 2</td><td>6.0000 at step 4</td>" in page([run])
    export(str(run), str(tmp_path / "out"), format="peft")
    assert "Held-out loss: 6.0000." in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (STOPPING | {"eval_freq": 0}, "Set `eval_freq`"),
        (STOPPING | {"data.eval_instruct_data": ""}, "needs eval data"),
        (STOPPING | {"no_ckpt": True}, "no_ckpt"),
        ({"early_stopping.min_delta": 1}, "needs a `patience`"),
        (FREE | {"optim.schedule": "one_cycle"}, "must be `constant`"),
        (FREE | {"optim.betas": [0, 0.9]}, "above 0"),
        ({"eval_fold": 3, "data.eval_fraction": 0.5}, "from 1 to K"),
        ({"eval_fold": 1, "data.eval_fraction": 0.01}, "cannot fill 100 folds"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        run_training(tiny_args(tmp_path, settings))


def test_folds_part_the_rows_and_cv_resumes(tmp_path, capsys):
    rows = Path(DATA_PATH).read_text().splitlines(keepends=True)[:10]
    (data := tmp_path / "twice.jsonl").write_text("".join(rows * 2))
    command = ("cv", TINY_CONFIG, "--folds", 3, "--run_dir", tmp_path / "cv", "--data.instruct_data", data)
    finetune(*command, "--max_steps", 1)
    shutil.rmtree(tmp_path / "cv/fold_3")
    first = snapshot(tmp_path / "cv/fold_1")
    finetune(*command, "--max_steps", 1)
    assert snapshot(tmp_path / "cv/fold_1") == first

    folds, held = [tmp_path / f"cv/fold_{fold}" for fold in (1, 2, 3)], []
    for fold in folds:
        datasets = open_inputs(TrainArgs.load(fold / "args.yaml")).datasets
        trained, scored = ([line % 10 for line in s.rows["line"]] for s in (*datasets.train, *datasets.eval))
        assert len(trained + scored) == 20 and not set(trained) & set(scored) and len(scored) in (6, 8)
        held += scored
    assert sorted(held) == sorted([*range(10)] * 2)
    scores = [read_metrics(fold, "eval_loss", "eval")[-1] for fold in folds]
    wanted = f"Mean {statistics.mean(scores):.4f}, standard deviation {statistics.stdev(scores):.4f}"
    assert wanted in capsys.readouterr().out


@pytest.fixture(scope="module")
def free_run(tmp_path_factory):
    return run_training(tiny_args(tmp_path_factory.mktemp("free"), FULL, eval_freq=1))


def test_schedule_free_matches_a_plain_loop_with_the_package(free_run):
    args = tiny_args(free_run, FULL)
    model = load_model(Path(MODEL_PATH), args.lora, False, torch.float32)
    optimizer = AdamWScheduleFree(model.parameters(), 1e-2, (0.9, 0.95), weight_decay=0.1, warmup_steps=2)
    datasets = open_inputs(args).datasets
    (source,), (held_out,), packs = datasets.train, datasets.eval, Packer(datasets.train, 128, args.seed)

    def loss_of(samples):
        logits, targets = [], []
        for sample in samples:
            tokens, trained = torch.tensor(sample.tokens.astype(int)), torch.tensor(sample.trained[1:])
            logits.append(model(input_ids=tokens[:-1], seqlens=[len(trained)])[trained])
            targets.append(tokens[1:][trained])
        return torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(targets))

    losses, evals = [], []
    for _ in range(4):
        optimizer.train()
        loss = loss_of([source.sample(i) for pack in islice(packs, 2) for _, i in pack])
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
        optimizer.eval()
        losses.append(loss.item())
        evals.append(loss_of(map(held_out.sample, range(len(held_out.sizes)))).item())

    assert read_metrics(free_run, "loss") == pytest.approx(losses, abs=1e-4)
    assert read_metrics(free_run, "eval_loss", "eval")[1:] == pytest.approx(evals, abs=1e-4)
    wanted = {
        name: native_storage(name, param.shape, model.args).encode(param)
        for name, param in model.state_dict().items()
    }
    torch.testing.assert_close(saved_weights(free_run), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [FULL, FREE | {"param_dtype": "bfloat16"}], ids=["full", "lora-bf16"])
def test_schedule_free_is_unmoved_by_evaluating_and_resuming(tmp_path, settings):
    plain = run_training(tiny_args(tmp_path / "plain", settings))
    args = tiny_args(tmp_path / "broken", settings, eval_freq=1)
    stop_at(2, args)
    broken = run_training(args)
    assert read_metrics(broken, "loss") == read_metrics(plain, "loss")
    for path in last_checkpoint(plain).rglob("*.safetensors"):
        twin = broken / path.relative_to(plain)
        torch.testing.assert_close(*map(safetensors.torch.load_file, (path, twin)), atol=0, rtol=0)

    start = {"resume.path": plain, "resume.load": "weights", "optim.name": "adamw", "max_steps": 1}
    after = run_training(tiny_args(tmp_path / "after", settings | start))
    assert read_metrics(after, "eval_loss", "eval")[0] == read_metrics(plain, "eval_loss", "eval")[-1]


def test_schedule_free_skips_a_gradient_that_is_not_finite(tmp_path):
    param = torch.nn.Parameter(torch.ones(3))
    optimizer = open_optimizer(tiny_args(tmp_path, FREE), torch.nn.ParameterDict({"w": param}), torch.float32)
    states = []
    for value in (1.0, math.inf, math.nan):
        param.grad = torch.full((3,), value)
        optimizer.step(0.1)
        states.append(
            ({key: tensor.tolist() for key, tensor in optimizer.tensors().items()}, optimizer.values())
        )
    assert states[0] == states[1] == states[2] and param[0] < 1


def _on_two_ranks(rank, world_size, filename, filename_rpc, folder):
    setup_mp_test_dist(rank, world_size, filename)
    args = tiny_args(folder / "sharded", FULL, eval_freq=1)
    stop_at(2, args)
    run_training(args)
    local = {"parallel.dp_degree": 2, "parallel.local_sgd_steps": 2, "early_stopping.patience": 1}
    with eval_losses(5, 4, 4.5 - rank):  # the ranks disagree about the last
        run_training(tiny_args(folder / "local", FREE | STOPPING | local))
    finetune("cv", TINY_CONFIG, "--folds", 2, "--run_dir", folder / "cv", "--max_steps", 1)


@pytest.mark.slow
def test_two_ranks(tmp_path, free_run):
    spawn_for_all_world_sizes(_on_two_ranks, [2], [tmp_path])
    assert_same_run(tmp_path / "sharded", free_run)
    assert read_metrics(tmp_path / "local", "step", "eval") == [0, 2, 4]
    assert steps_saved(tmp_path / "local") == [2, 4]
    assert len(json.loads((tmp_path / "cv/cv.json").read_text())["folds"]) == 2

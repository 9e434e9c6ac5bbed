"""A sweep's points against plain runs, and what it refuses before any of them trains."""

import json
import re
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest

from finetune.commands.report import report
from finetune.commands.sweep import grid_of
from finetune.commands.sweep import sweep as sweep_command
from finetune.errors import UserError
from finetune.inference.saved import open_saved
from finetune.run.stopping import Stopped
from finetune.run_dir import read_metrics
from tests.preference.common import pair_args
from tests.test_utils import (
    EVAL_DATA_PATH,
    TINY_CONFIG,
    run_training,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
)
from train import _train

DIVERGES = "1e30"


def sweep(folder, flags, train=_train):
    words = flags.split()
    overrides = {key[2:]: value for key, value in zip(words[::2], words[1::2], strict=True)}
    with patch("train._train", train):
        sweep_command(TINY_CONFIG, run_dir=str(folder), **overrides)


def results(folder):
    return json.loads((folder / "sweep.json").read_text())


def never(args, exit_stack):
    pytest.fail("a point was trained")


def plain_loss(folder, overrides):
    run_training(tiny_args(folder, overrides))
    return read_metrics(folder, "eval")[-1]["eval_loss"]


def test_commas_split_only_numbers_booleans_and_choices():
    whole = {
        "run_dir": "a,b",
        "data.instruct_data": "x.jsonl,y.jsonl",
        "optim.betas": "0.8,0.9",
        "lora.target_modules": "wq,wv",
        "profile.steps": "1,2",
        "chat_template_kwargs.motto": "1,2",
    }
    swept = {"optim.schedule": "linear, constant", "checkpoint": "auto,no", "ckpt_freq": "epoch,2"}
    points = grid_of(TINY_CONFIG, whole | swept)
    assert len(points) == 8
    assert points[-1].name == "checkpoint=false,ckpt_freq=2,optim.schedule=constant"
    last = {"optim.schedule": "constant", "checkpoint": False, "ckpt_freq": 2}
    assert points[-1].args == tiny_args("", whole | last)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optim.lr 1e-3", "No setting has several values"),
        ("--optim.rl 1,2", "Did you mean `optim.lr`"),
        ("--optim.lr 1e-3,0.001", "optim.lr=0.001 twice"),
        ("--optim.lr 1e-3,", "empty value"),
        ("--optim.lr [1,2]", "without brackets"),
        ("--seq_len 1,024", "comma inside a number"),
        ("--lora.rank 4,0", "`lora.rank` must be at least 1"),
        ("--seed 0,1,2,3,4,5,6,7,8,9,10 --max_norm 1,2,3,4,5,6,7,8,9,10", "110 points, and the limit is 100"),
        ("--seed 0,1 --data.eval_instruct_data null", "no eval data"),
        ("--no_eval false,true", "At no_eval=true: `no_eval`"),
        ("--data.eval_fraction 0.1,0.3", "different rows or tokens"),
        ("--seq_len 128,2", "At seq_len=2: "),
        ("--parallel.tp_degree 1,2", "At parallel.tp_degree=2: .*does not divide"),
        ("--max_steps 3,1 --profile.steps 2", "At max_steps=1: `profile.steps`"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        sweep(tmp_path / "sweep", flags, never)
    assert not list(tmp_path.iterdir())


def test_a_stopped_failing_and_widened_sweep_gives_the_plain_runs(tmp_path, capsys):
    folder = tmp_path / "sweep"
    eval_data = Path(shutil.copy(EVAL_DATA_PATH, tmp_path))
    fixed = f"--data.eval_instruct_data {eval_data}"
    trained = []

    def train(args, exit_stack):
        if args.optim.lr == 0.01 and len(trained) == 2:
            trained.append("stop")
            raise Stopped(signal.SIGTERM)
        if not read_metrics(args.run_dir, "train"):
            trained.append((args.optim.lr, args.lora.rank))
        _train(args, exit_stack)

    with pytest.raises(SystemExit, match="143"):
        sweep(folder, f"--optim.lr {DIVERGES},1e-3,1e-2 {fixed}", train)
    first_rows = read_metrics(folder / "optim.lr=0.001", "train")  # with their timings
    sweep(folder, f"--optim.lr {DIVERGES},1e-3,1e-2 {fixed}", train)
    table = capsys.readouterr().out.split("at step\n")[1].split()
    losses = [plain_loss(tmp_path / str(lr), {"optim.lr": lr}) for lr in (0.01, 0.001)]
    best = str(folder / "optim.lr=0.01")
    expected = f"0.01 {losses[0]:.4f} 3 0.001 {losses[1]:.4f} 3 1e+30 failed Best:"
    assert table == [*expected.split(), best]

    sweep(folder, f"--lora.rank 4,2 --optim.lr 1e-2,1e-3 {fixed}", train)
    assert trained == [(1e30, 4), (0.001, 4), "stop", (0.01, 4), (0.01, 2), (0.001, 2)]
    assert read_metrics(folder / "optim.lr=0.001", "train") == first_rows
    found = {point["run"]: point["eval_loss"] for point in results(folder)["points"]}
    assert found["optim.lr=0.01"] == losses[0]
    assert found["lora.rank=2,optim.lr=0.01"] == plain_loss(tmp_path / "rank", {"lora.rank": 2})
    assert results(folder)["best"] == min(found, key=found.get)
    with pytest.raises(UserError, match=re.escape(f"the best is {folder / min(found, key=found.get)}")):
        open_saved(str(folder))

    report(str(folder))
    page = (folder / "report.html").read_text()
    assert all(name in page for name in [*found, "optim.lr=1e+30"])

    for flag, change in (
        ("--max_steps 5", "`max_steps` was 3"),
        ("--batch_size 2", "`packs_per_step` was 1"),
    ):
        with pytest.raises(UserError, match=change):
            sweep(folder, f"--optim.lr 3e-3,1e-2 {flag} {fixed}", never)
    eval_data.write_text("".join(eval_data.read_text().splitlines(True)[1:]))
    with pytest.raises(UserError, match="the eval data changed"):
        sweep(folder, f"--optim.lr 3e-3,1e-2 {fixed}", never)


def test_a_sweep_with_no_sound_point_fails(tmp_path):
    with pytest.raises(UserError, match="Every point diverged"):
        sweep(tmp_path, f"--optim.lr {DIVERGES} --seed 0,1 --no_ckpt true")
    assert results(tmp_path)["best"] is None


def test_points_whose_losses_differ_in_kind_are_ranked_by_their_pairs(tmp_path, capsys):
    data = pair_args(tmp_path).data
    files = f"--data.instruct_data {data.instruct_data} --data.eval_instruct_data {data.eval_instruct_data}"
    sweep(tmp_path, f"--preference.loss dpo --preference.beta 0.1,1 --seq_len 160 --no_ckpt true {files}")
    runs = [tmp_path / point["run"] for point in results(tmp_path)["points"]]
    shares = [read_metrics(run, "eval")[-1]["eval_rewards/accuracies"] for run in runs]
    table = capsys.readouterr().out.split("pairs ranked rightly")[1]
    assert re.findall(r"\S+%", table) == [f"{share:.1%}" for share in sorted(shares, reverse=True)]


def test_warnings_are_given_once_before_the_first_point(tmp_path, capsys):
    def stop(args, exit_stack):
        raise Stopped(signal.SIGINT)

    with pytest.raises(SystemExit):
        sweep(tmp_path, "--seed 0,1 --early_stopping.patience 1 --eval_freq 50", stop)
    assert capsys.readouterr().out.count("Warning: `early_stopping.patience` has no effect") == 1


def _sweep_on_two_disks(rank, world_size, filename, filename_rpc, root):
    setup_mp_test_dist(rank, world_size, filename)
    flags = f"--optim.lr {DIVERGES},1e-2 --packs_per_step 2 --ckpt_store file://{root}/store"
    sweep(root / f"disk{rank}", flags)
    sweep(root / f"new_disk{rank}", flags)


@pytest.mark.slow
def test_two_ranks_go_past_a_failure_and_resume_from_the_store(tmp_path):
    spawn_for_all_world_sizes(_sweep_on_two_disks, args=(tmp_path,))
    sound, failed = results(tmp_path / "disk0")["points"]
    assert sound["eval_loss"] == pytest.approx(
        plain_loss(tmp_path / "plain", {"packs_per_step": 2}), rel=1e-4
    )
    assert failed["eval_loss"] is None
    assert results(tmp_path / "new_disk0") == results(tmp_path / "disk0")
    timed_rows = [read_metrics(tmp_path / disk / sound["run"], "train") for disk in ("disk0", "new_disk0")]
    assert timed_rows[0] == timed_rows[1]

"""However a run is stopped, moved or changed, its reference stays the model that it started from."""

import functools
import math
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from finetune.errors import UserError
from finetune.tasks.preference import PairBatch
from finetune.tasks.reference import LOG_PROBS, TaskWithReference, read_reference
from tests.preference.common import TRAIN_ROWS, counting_pairs, pair_args, write_pairs
from tests.run.test_resume import after_step, assert_identical, snapshot
from tests.test_utils import (
    MODEL_PATH,
    assert_same_run,
    last_checkpoint,
    read_metrics,
    run_training,
    tiny_args,
    train_on_ranks,
    write_native_model,
)

LN_2 = pytest.approx(math.log(2), abs=1e-7)
STEADY = {"optim.schedule": "constant", "optim.pct_start": 0, "optim.eps": 1e-4, "eval_freq": 1}
LORA = {"lora.train_tokens": [2, 40]}
FULL = {"lora.enable": False, "optim.lr": 1e-3}
STARTS = ["base", "adapter", "PEFT adapter", "full base", "full weights"]


class Killed(Exception):
    pass


def kill():
    raise Killed


@functools.cache
def supervised(is_lora):
    run_dir = Path(MODEL_PATH).parent / f"supervised-{is_lora}"
    return run_training(tiny_args(run_dir, LORA if is_lora else FULL, no_eval=True))


def starting_from(start):
    is_lora = "full" not in start
    settings = STEADY | (LORA if is_lora else FULL)
    if "base" in start:
        return settings
    path = last_checkpoint(supervised(is_lora)) / "peft" if "PEFT" in start else supervised(is_lora)
    return settings | {"resume.path": path, "resume.load": "weights"}


@functools.cache
def unbroken(start):
    return run_training(pair_args(Path(MODEL_PATH).parent / f"dpo-{start}", starting_from(start)))


@contextmanager
def counting_scored_pairs():
    """Gives the ids of the pairs that go through the reference."""
    scored, score, sum_answers = [], TaskWithReference._score, PairBatch.sum_answers

    def counted_score(self):
        with patch.object(PairBatch, "sum_answers", autospec=True, side_effect=sum_answers) as calls:
            score(self)
        scored.extend(pair for call in calls.call_args_list for pair in call.args[0].ids.tolist())

    with patch.object(TaskWithReference, "_score", counted_score):
        yield scored


@pytest.mark.parametrize(
    ("start", "more"),
    [("adapter", {"lora.dropout": 0.3}), ("full base", {"param_dtype": "bfloat16"})],
)
def test_a_killed_run_ends_bit_for_bit_the_same(tmp_path, start, more):
    settings = starting_from(start) | more | {"ckpt_freq": 2, "max_steps": 4}
    whole = run_training(pair_args(tmp_path / "whole", settings))
    assert read_metrics(whole, "eval_loss", "eval")[0] == LN_2

    args = pair_args(tmp_path / "killed", settings | {"ckpt_store": f"file://{tmp_path}/store"})
    in_the_reference_pass = patch.object(PairBatch, "sum_answers", side_effect=Killed)
    for moment in (in_the_reference_pass, after_step(1, kill), after_step(3, kill)):
        with moment, pytest.raises(Killed):
            run_training(args)
    shutil.rmtree(args.run_dir)  # as on a new machine
    with counting_scored_pairs() as scored:
        assert_identical(run_training(args), whole)
    assert not scored


@pytest.mark.parametrize("start", STARTS)
def test_a_longer_run_on_other_eval_data_keeps_its_reference(tmp_path, start):
    whole = unbroken(start)
    assert [read_metrics(whole, "loss")[0], read_metrics(whole, "eval_loss", "eval")[0]] == [LN_2, LN_2]

    settings = starting_from(start)
    other_eval = {"data.eval_instruct_data": write_pairs(tmp_path / "other.jsonl", counting_pairs(3, seed=7))}
    is_kept = start != "full weights"
    run = run_training(pair_args(tmp_path / "run", settings | (other_eval if is_kept else {}), max_steps=1))
    settings = {key: value for key, value in settings.items() if not key.startswith("resume.")}
    if not is_kept:
        before = snapshot(run)
        with pytest.raises(UserError, match="3 pair.* are new to this run.*Undo the change"):
            run_training(pair_args(run, settings | other_eval))
        assert snapshot(run) == before
    run_training(pair_args(run, settings))
    assert read_metrics(run, "loss") == pytest.approx(read_metrics(whole, "loss"), abs=1e-5)
    evals = read_metrics(run, "eval_loss", "eval")
    assert evals[2:] == pytest.approx(read_metrics(whole, "eval_loss", "eval")[2:], abs=1e-5)


def test_a_run_is_made_longer_on_two_ranks(tmp_path):
    runs = []
    for start in ("adapter", "full base"):
        run_training(pair_args(tmp_path / start, starting_from(start), max_steps=1))
        runs.append(pair_args(tmp_path / start, starting_from(start)))
    train_on_ranks(2, runs)
    for args, start in zip(runs, ("adapter", "full base"), strict=True):
        assert_same_run(args.run_dir, unbroken(start))


def test_each_pair_is_scored_once_and_only_if_it_is_needed(tmp_path):
    with counting_scored_pairs() as scored:
        run = run_training(pair_args(tmp_path / "run", max_steps=1, no_eval=True))
        assert len(scored) <= read_metrics(run, "pairs")[0] < len(TRAIN_ROWS)
        run_training(pair_args(run, max_steps=8, no_eval=True))
    assert read_metrics(run, "epoch")[-1] > 2
    assert sorted(scored) == read_reference(last_checkpoint(run)).ids.tolist()

    for loss in ("simpo", "orpo"):
        with counting_scored_pairs() as scored:
            run = run_training(pair_args(tmp_path / loss, {"preference.loss": loss}, max_steps=1))
        assert not scored and not read_reference(last_checkpoint(run))


def test_going_on_from_another_preference_run(tmp_path):
    settings = starting_from("adapter")
    first = run_training(pair_args(tmp_path / "first", settings, max_steps=2))
    settings |= {"resume.path": first}

    carried_on = run_training(pair_args(tmp_path / "all", settings | {"resume.load": "all"}))
    assert_same_run(carried_on, unbroken("adapter"))
    in_step = run_training(
        pair_args(tmp_path / "in step", settings | {"resume.load": "weights_and_schedule"})
    )
    wanted = read_metrics(unbroken("adapter"), "eval_loss", "eval")[2]
    assert read_metrics(in_step, "eval_loss", "eval")[0] == pytest.approx(wanted, abs=1e-5) != LN_2
    anew = run_training(pair_args(tmp_path / "anew", settings, max_steps=1))
    assert read_metrics(anew, "loss") == [LN_2]

    (last_checkpoint(first) / LOG_PROBS).write_bytes(b"damaged")
    with pytest.raises(UserError, match="damaged"):
        run_training(pair_args(first, starting_from("adapter")))


def test_a_reference_that_cannot_be_had_is_refused_even_if_not_strict(tmp_path):
    run_training(pair_args(tmp_path / "run", {"preference.loss": "simpo"}, max_steps=1))
    with pytest.raises(UserError, match="holds none.*`resume.load: weights`"):
        run_training(pair_args(tmp_path / "run", {"resume.strict": False}))

    carried_on = starting_from("base") | {"resume.path": unbroken("base"), "resume.strict": False}
    other_model = write_native_model(tmp_path / "model", std=0.2)
    for change in ({"base_dtype": "float8"}, {"model_id_or_path": other_model}):
        with pytest.raises(UserError, match="reference had other base weights"):
            run_training(pair_args(tmp_path / "changed", carried_on | change, max_steps=4))

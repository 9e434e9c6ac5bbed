"""`finetune.fit` and `finetune.load`, against the commands on the same rows in a file."""

import json
import logging
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import finetune
import train
from finetune.commands.eval import eval as eval_command
from finetune.commands.generate import generate
from finetune.commands.init import init
from finetune.inference.session import Session
from finetune.interrupts import STOP_SIGNALS
from finetune.monitoring.monitor import Monitor
from finetune.ranks.group import alone, from_all_ranks
from tests.test_utils import (
    MODEL_PATH,
    REPO,
    assert_same_run,
    read_metrics,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
)

FRAME = pd.DataFrame(
    {"text": [f"Is {number} even?" for number in range(60)], "category": ["yes", "no"] * 30},
    index=[f"t{number}" for number in range(60)],
)
SYSTEM = "[Be] brief."  # on a command line, other settings would be read as YAML
SETTINGS = {"max_steps": 4, "seq_len": 128, "optim": {"lr": 1e-2}, "data": {"system": SYSTEM}}


def fit(run_dir, examples=FRAME, **changes):
    settings = {key: value for key, value in (SETTINGS | changes).items() if value is not None}
    return finetune.fit(examples, model=MODEL_PATH, run_dir=run_dir, **settings)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("api") / "run").run_dir


@pytest.fixture
def moved(finished, tmp_path):
    """As on another machine: in a new place, with the old one gone."""
    shutil.copytree(finished, tmp_path / "moved")
    hidden = finished.rename(finished.with_name("hidden"))
    yield tmp_path / "moved"
    hidden.rename(finished)


def test_a_frame_trains_as_its_file_does_with_init_and_train(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("rows.csv", index=False)
    flags = {"max_steps": "4", "seq_len": "128", "optim.lr": "1e-2", "data.system": SYSTEM}
    init("rows.csv", model=MODEL_PATH, **flags)
    train.train("config.yaml")
    assert_same_run(finished, "runs/rows", tolerance=0)
    assert [row["loss"] for row in finetune.load(finished).metrics["train"]] == read_metrics(finished, "loss")


def test_answers_and_scores_are_the_commands_from_one_loaded_model(moved, tmp_path, monkeypatch):
    asked = FRAME[:3]
    asked.to_csv(tmp_path / "asked.csv", index=False)
    generate(str(moved), prompts=str(tmp_path / "asked.csv"), out=str(tmp_path / "said.jsonl"), max_tokens=6)
    wanted = [json.loads(line)["answer"] for line in (tmp_path / "said.jsonl").read_text().splitlines()]
    eval_command(
        str(moved), generate=True, data=str(tmp_path / "asked.csv"), out=str(tmp_path / "scores.json")
    )
    scores = json.loads((tmp_path / "scores.json").read_text())

    loads = []
    load = Session.load
    monkeypatch.setattr(Session, "load", lambda self, name: loads.append(name) or load(self, name))
    tuned = finetune.load(moved)
    chats = [[{"role": "user", "content": text}] for text in asked.text]
    for prompts in (list(asked.text), asked, asked.text, asked[["text"]], chats, tmp_path / "asked.csv"):
        assert tuned.generate(prompts, max_tokens=6) == wanted
    for prompt in (
        asked.text["t0"],
        {"text": asked.text["t0"]},
        asked.iloc[0],
        chats[0],
        {"messages": chats[0]},
    ):
        assert tuned.generate(prompt, max_tokens=6) == wanted[:1]
    assert tuned.generate(asked, system="Other.", max_tokens=6) != wanted
    assert tuned.generate([]) == []

    got = tuned.evaluate(asked, compare=True)
    assert (got["loss"], got["base"]["loss"]) == (scores["tuned"]["loss"], scores["base"]["loss"])
    assert got["accuracy"] == scores["tuned"]["accuracy"]["share"]
    assert [reply["row"] for reply in got["replies"]] == ["t0", "t1", "t2"]
    own_rows = tuned.evaluate(generate=False)
    assert own_rows["loss"] == pytest.approx(
        read_metrics(moved, "eval_loss", "eval")[own_rows["step"]], abs=1e-4
    )
    assert loads == ["tuned", "base"]
    with pytest.raises(finetune.UserError, match=r"finetune.load\(path, data="):
        tuned.evaluate(asked.rename(columns={"category": "Team"}))


def test_a_stopped_call_resumes_elsewhere_without_choosing_again(finished, tmp_path, monkeypatch):
    record = Monitor.record

    def interrupt(self, number, *args, **kwargs):
        record(self, number, *args, **kwargs)
        if number == 2:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Monitor, "record", interrupt)
        fit(tmp_path / "first")
    assert read_metrics(tmp_path / "first", "step") == [1, 2]
    (tmp_path / "first").rename(tmp_path / "second")
    monkeypatch.delattr("finetune.api.fitting.choose")
    assert_same_run(fit(tmp_path / "second", log_freq=1).run_dir, finished, tolerance=0)


def test_a_finished_run_is_returned_only_for_the_same_call(moved):
    def files():
        return {path: path.read_bytes() for path in moved.rglob("*") if path.is_file()}

    before = files()
    assert fit(moved, FRAME.to_dict("records"), optim={"lr": "0.010"}).run_dir == moved
    for changes, message in [
        ({"examples": FRAME[1:]}, "training data .* changed"),
        ({"max_steps": 2}, "`max_steps` was 4 and is now 2"),
        ({"max_steps": None, "epochs": 9}, "`max_steps` was 4 and is now left out"),
        ({"optim": None}, "`optim.lr` was 0.01 and is now left out"),
        ({"batch_size": 2}, "`batch_size` was 1 and is now 2"),
        ({"lora": {"rank": 2}}, "`lora.rank` was"),
        ({"eval_data": FRAME[:4]}, "`data.eval_instruct_data` was"),
    ]:
        with pytest.raises(finetune.UserError, match=message):
            fit(moved, **changes)
    assert files() == before
    assert len(fit(moved, max_steps=5, resume={"strict": False}).metrics["train"]) == 5
    with pytest.raises(finetune.UserError, match="`max_steps` was 5 and is now 4"):
        fit(moved)


def test_eval_rows_in_memory_a_folder_named_by_the_call_and_a_base_that_moved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbered = FRAME.set_axis([0, 1], axis=1)
    settings = {
        "data": {"columns": {"prompt": 0, "completion": 1}},
        "eval_data": numbered[50:],
        "max_steps": 1,
    }
    shutil.copytree(MODEL_PATH, "base")
    run_dir = finetune.fit(numbered[:50], model=Path("base"), **settings).run_dir
    assert finetune.fit(numbered[:50], model="base", **settings).run_dir == run_dir
    shutil.rmtree("base")
    tuned = finetune.fit(numbered[:50], model=MODEL_PATH, run_dir=run_dir, **settings)
    monkeypatch.chdir("/")
    last_loss = tuned.metrics["eval"][-1]["eval_loss"]
    for rows in (None, numbered[50:]):
        assert tuned.evaluate(rows, generate=False)["loss"] == pytest.approx(last_loss, abs=1e-4)


def test_mistakes_raise_in_the_user_s_terms(finished, tmp_path):
    gap = FRAME.copy()
    gap.loc["t7", "category"] = pd.NA
    tuned = finetune.load(finished)
    for call, message in [
        (lambda: fit(tmp_path / "run", gap), r"(?s)answer is empty.*data\.loc\['t7'\]"),
        (lambda: fit(tmp_path, eval_data=gap.to_dict("records")), r"eval_data\[7\]"),
        (
            lambda: fit(tmp_path, FRAME.assign(other=FRAME.text)),
            r"(?s)^`data` does not make clear.*In Python",
        ),
        (lambda: fit(tmp_path, optim={"lrr": 1}), "^`optim.lrr`.*`optim.lr`"),
        (lambda: fit(tmp_path, no_ckpt=True), "no model to return"),
        (lambda: finetune.load(finished, optim={"lr": 1}), "not an option"),
        (lambda: tuned.evaluate(gap), r"held_out\.loc\['t7'\]"),
        (lambda: tuned.evaluate(kind="label"), "`kind`"),
        (lambda: tuned.generate(["Is 1 even?", None]), r"prompts\[1\]"),
        (lambda: tuned.generate(["\ud800"]), r"prompts\[0\]"),
        (lambda: tuned.generate("Is 1 even?", max_token=1), "Did you mean `max_tokens`"),
        (lambda: tuned.export(tmp_path / "out", format="onnx"), "`format`"),
    ]:
        with pytest.raises(finetune.UserError, match=message):
            call()
    assert not list(tmp_path.iterdir())


def test_the_process_is_left_as_it_was(moved, tmp_path, monkeypatch, capsys):
    loggers = (logging.getLogger(), logging.getLogger("finetune"))
    for logger in loggers:  # as in a new process
        monkeypatch.setattr(logger, "handlers", [])
    loggers[1].setLevel(logging.NOTSET)

    def state():
        logs = [(logger.level, list(logger.handlers)) for logger in loggers]
        return logs, [signal.getsignal(number) for number in STOP_SIGNALS], torch.get_rng_state().tolist()

    before = state()
    tuned = fit(tmp_path / "run", max_steps=1)
    tuned.generate("Is 1 even?", max_tokens=1, temperature=1)
    tuned.evaluate()
    assert (tuned.export(tmp_path / "out", format="peft") / "adapter_config.json").is_file()
    assert state() == before
    assert "# what it learns to answer" in capsys.readouterr().out


def _fit_on_a_rank(rank, world_size, filename, _, run_dir, wanted):
    setup_mp_test_dist(rank, world_size, filename)
    packs = json.loads((wanted / "run.json").read_text())["settings"]["packs_per_step"]
    tuned = fit(run_dir, packs_per_step=packs)
    assert len(tuned.generate(FRAME[:3], max_tokens=2)) == len(tuned.evaluate(FRAME[:3])["replies"]) == 3
    same = tuned.generate(FRAME[:3], max_tokens=2, temperature=1, n=2), tuned.classify(FRAME[:40])
    assert from_all_ranks(same) == [same] * world_size
    with alone():
        assert tuned.classify(FRAME[:40])[-1] == pytest.approx(same[1][-1], rel=1e-3)
    assert (tuned.export(run_dir / "out") / "config.json").is_file()


@pytest.mark.slow
def test_two_ranks_give_one_process_s_run(finished, tmp_path):
    spawn_for_all_world_sizes(_fit_on_a_rank, [2], [tmp_path, finished])
    assert_same_run(tmp_path, finished, tolerance=1e-3)


def test_importing_the_package_loads_no_library():
    program = (
        "import sys, finetune; assert 'fit' in dir(finetune) and not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=REPO, check=True)

"""Rewards and teachers in `fit`, `eval` and the report. Training itself is tested in tests/reinforcement."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from finetune import UserError, fit, load
from finetune.tuning.choose import choose
from tests.inference.test_generate import finetune, script_answers
from tests.inference.test_scores import answer_with, read_csv, report_text, write_csv
from tests.test_utils import MODEL_PATH

ROWS = [{"prompt": f"Say {number}", "size": number} for number in range(8)]
SETTINGS = {"model": MODEL_PATH, "max_steps": 2, "log_freq": 1, "eval_data": [{"prompt": "<b>", "size": 9}]}
SAMPLING = {"prompts": 2, "samples": 2, "max_tokens": 3}
CODE = """
open({mark!r}, "a").close()

def length(completions, **_):
    return [len(text) for text in completions]
"""


def scaled(completion_ids, size, **_):
    return [sum(ids) * each / 1000 for ids, each in zip(completion_ids, size, strict=True)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its rewards are a function and a file. Importing the file leaves `imported` beside the run."""
    folder = tmp_path_factory.mktemp("rewards")
    (folder / "mine.py").write_text(CODE.format(mark=str(folder / "imported")))
    rewards = [scaled, f"{folder}/mine.py:length"]
    sampling = SAMPLING | {"weights": [1, 10]}
    run = fit(ROWS, run_dir=folder / "run", rewards=rewards, reinforcement=sampling, **SETTINGS).run_dir
    (folder / "imported").unlink()
    return run


def test_nothing_imports_what_a_stored_run_names(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "fit.json").unlink()
    write_csv(tmp_path / "new.csv", [("prompt", "answer"), ("Say it", "it")])
    modules = set(sys.modules)
    finetune("generate", copy, "--prompt", "Hi")
    finetune("eval", copy, "--data", tmp_path / "new.csv")
    finetune("export", copy, tmp_path / "out")
    finetune("report", copy)
    with pytest.raises(UserError, match="`--rewards` is needed"):
        finetune("eval", copy)
    with pytest.raises(UserError, match="`reinforcement.rewards` was set"):
        fit(ROWS, run_dir=copy, resume={"strict": False}, **SETTINGS)
    record = json.loads((copy / "run.json").read_text())
    settings = {key: value for key, value in record["settings"].items() if "reinforcement" not in key}
    settings["reinforcement"] = {"rewards": record["settings"]["reinforcement.rewards"][1:]}
    settings["packs_per_step"] = None
    (copy / "run.json").write_text(json.dumps(record | {"settings": settings}))
    with pytest.raises(UserError, match="`reinforcement.rewards` was set"):
        fit(ROWS, run_dir=copy, resume={"strict": False}, **SETTINGS)
    assert not run.with_name("imported").exists()
    assert not [name for name in sys.modules.keys() - modules if name.startswith("rewards_")]
    assert load(tmp_path / "out")._session.sampling().max_tokens == SAMPLING["max_tokens"]


def test_another_function_is_another_call_of_fit(run):
    for changes, message in [
        ({"rewards": [lambda completions, **_: [0.0] * len(completions), "match"]}, "rewards` was"),
        ({"rewards": scaled, "reinforcement": {"rewards": [scaled]}}, "Keep one"),
        ({"teacher": MODEL_PATH, "reinforcement": SAMPLING}, "rewards` was set"),
    ]:
        with pytest.raises(UserError, match=message):
            fit(ROWS, run_dir=run, **SETTINGS | changes)


def test_eval_scores_with_the_rewards_that_it_is_given(run, tmp_path, monkeypatch, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    answer_with(monkeypatch, ["abc", "", "ab"])
    own = load(copy).evaluate(rewards=lambda prompts, size, **_: [len(prompts[0]) + size[0]])
    assert (own["reward"], "loss" in own, "accuracy" in own) == (12, False, False)
    (tmp_path / "moved.py").write_text(CODE.format(mark=str(tmp_path / "imported")))
    weighted = load(copy).evaluate(rewards=[scaled, f"{tmp_path}/moved.py:length"])
    assert weighted["reward"] == pytest.approx(weighted["rewards"]["scaled"] + 10 * 3)

    def some(completions, size, **_):
        return [None if each == 1 else len(text) * each for text, each in zip(completions, size, strict=True)]

    scores = load(MODEL_PATH).evaluate(ROWS[:3], rewards=[some])
    assert (scores["reward"], scores["rewards"]) == (2, {"some": 2})
    assert [reply["tuned"]["mistake"] for reply in scores["replies"]] == ["reward 0", "", ""]

    (tmp_path / "own.py").write_text(CODE.format(mark=str(tmp_path / "imported")))
    data = write_csv(tmp_path / "new.csv", [("question", "solution"), ("A", "ABC"), ("B", "b"), ("C", "b")])
    options = ["--data", data, "--rewards", f"match,{tmp_path}/own.py:length", "--out", tmp_path / "a.csv"]
    finetune("eval", copy, "--compare", "false", *options)
    printed = " ".join(capsys.readouterr().out.split())
    assert "Reward 2.0000 Reward: match 0.3333 Reward: length 1.6667" in printed
    assert [row["reward"] for row in read_csv(tmp_path / "a.csv")] == ["4.0", "0.0", "2.0"]
    with pytest.raises(UserError, match="needs --data"):
        finetune("eval", MODEL_PATH, "--rewards", "match")


def test_a_run_s_built_in_rewards_score_it_unasked(tmp_path, monkeypatch):
    rows = [{"question": f"Double {number}", "answer": f"It is\n#### {2 * number}"} for number in range(6)]
    options = {"model": MODEL_PATH, "run_dir": tmp_path, "max_steps": 1, "eval_data": rows[4:]}
    tuned = fit(rows[:4], rewards="number", teacher=MODEL_PATH, reinforcement=SAMPLING, **options)
    answer_with(monkeypatch, ["So 8.", "11"])
    scores = tuned.evaluate()
    assert (scores["rewards"], "exact_answers" in scores) == ({"number": 0.5}, False)
    assert "Double 5|It is\n#### 10|11|reward 0|" in report_text(tmp_path)


def test_the_report_plots_rewards_and_shows_early_and_late_answers(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    answers = [
        {"step": step, "prompt": "Q", "answer": f"<img {step}>", "finish": "stop"} for step in range(9)
    ]
    lines = (json.dumps(row | {"reward": row["step"] / 2}) + "\n" for row in answers)
    assert "|Say " in report_text(copy).partition("Early")[2].partition("Late")[0]
    (copy / "metrics.answers.jsonl").write_text("".join(lines))
    page = report_text(copy)
    early, _, late = page.partition("Late")
    assert "Q|<img 2>|1|2" in early and "Q|<img 6>|3|6" in late and "<img 3>" not in page
    for title in ("First eval reward", "Eval reward", "Reward: scaled", "Reward: length", "Entropy"):
        assert f"|{title}|" in page
    assert "|Loss|" not in page


@pytest.mark.parametrize(
    ("out", "column", "reply"),
    [
        ("a.jsonl", "text", '{"to": {"city": "Oslo"}}'),
        ("a.csv", "question", '{"n": 1}'),
        ("a.xlsx", "text", "yes"),
    ],
)
def test_init_takes_a_teacher_s_answers_as_they_are_written(tmp_path, monkeypatch, out, column, reply):
    monkeypatch.chdir(tmp_path)
    write_csv(Path("in.csv"), [("id", column), *((number, f"Is it number {number}?") for number in range(6))])
    script_answers(monkeypatch, [reply, reply.upper()[1:-1]] * 6)
    options = ["--n", 2, "--temperature", 1, "--batch_size", 1, "--data.columns.prompt", column]
    finetune("generate", MODEL_PATH, "--prompts", "in.csv", "--out", out, *options)
    report = choose(out, MODEL_PATH, {})[2]
    assert f"Train {out}: " in report and "`answer` is not used" not in report

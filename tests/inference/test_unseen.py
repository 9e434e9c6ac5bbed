"""No score includes a prompt that the run, or a run that it started from, trained on."""

import json
import shutil
from pathlib import Path

import pytest

from finetune.args import TrainArgs
from finetune.errors import UserError
from finetune.tasks.inputs import open_inputs
from finetune.tuning.choose import choose
from tests.data.test_support import chat, load, write
from tests.test_released_6cc85f2 import PROJECT, RELEASED
from tests.test_released_runs import finetune
from tests.test_utils import MODEL_PATH, last_checkpoint, read_metrics, run_training, tiny_args

ROWS = [chat(f"Q{number}", f"A{number}") for number in range(40)]
NEW = [chat(f"New {number}", "B") for number in range(3)]
POEMS = [chat("Write a poem.", f"Poem {number}") for number in range(40)]
GREETED = [chat("Hi", "Hello", f"Q{number}", "A", "More", "B") for number in range(40)]
PAIRS = [{"prompt": f"Q{number}", "chosen": "Yes", "rejected": "No"} for number in range(40)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def told(system, row):
    return row | {"system": system}


def files(train, listed=None):
    scored = write(Path("eval.jsonl"), listed) if listed else ""
    return {"data.instruct_data": write(Path("train.jsonl"), train), "data.eval_instruct_data": scored}


def lines_of(sources):
    return [int(line) for source in sources for line in source.rows["line"]]


def scores(path, *options):
    Path("scores.json").unlink(missing_ok=True)
    finetune("eval", path, "--out", "scores.json", "--compare", False, "--generate", False, *options)
    return json.loads(Path("scores.json").read_text())


@pytest.mark.parametrize(
    ("train", "seen", "unseen"),
    [
        (ROWS, [ROWS[0], chat("Q1 ", "another answer"), chat("Q2", "A2", "And?", "C")], [chat("Q", "A1")]),
        ([chat("ok", "yes")] * 50 + [chat("ok", "no"), *ROWS], [chat("ok", "maybe")], NEW),
        (POEMS, POEMS[:1], [chat("Write a poem.", "A new one")]),
        (POEMS[:3], POEMS[:1], POEMS[3:5]),
        (GREETED, [chat("Hi", "Hello", "Q1", "other")], [chat("Hi", "Hello", "Q", "A", "More", "B")]),
        ([told("Be brief.", row) for row in ROWS], [ROWS[0], told("Be kind.", ROWS[1])], NEW),
        ([told(text, ROWS[0]) for text in "ab"], [told("a", ROWS[0])], [told("c", ROWS[0])]),
        ([{"text": "a b"}, {"text": "c"}], [{"text": "a b"}], [{"text": "a"}]),
    ],
    ids=["plain", "labels", "one prompt", "few rows", "greeting", "one system", "own systems", "text"],
)
def test_which_eval_rows_are_left_out(train, seen, unseen):
    datasets = open_inputs(tiny_args("run", files(train, seen + unseen))).datasets
    assert lines_of(datasets.eval) == list(range(len(seen) + 1, len(seen + unseen) + 1))
    assert datasets.size["eval_rows"] == len(unseen) and datasets.size["rows"] == len(train)
    assert f"{len(seen)} of the {len(seen + unseen)} rows of eval.jsonl" in datasets.summary()


def test_a_prompt_s_rows_are_held_out_together_unless_all_rows_share_it(tmp_path):
    twice = write(Path("twice.jsonl"), ROWS + [chat(f"Q{number}", "other") for number in range(40)])
    datasets = load(tmp_path, instruct_data=twice, eval_fraction=0.3)
    trained, scored = lines_of(datasets.train), lines_of(datasets.eval)
    assert len(trained + scored) == 80 and not {n % 40 for n in trained} & {n % 40 for n in scored}
    for rows in (POEMS, GREETED):
        datasets = load(tmp_path, instruct_data=write(Path("rows.jsonl"), rows), eval_fraction=0.3)
        assert 5 < len(lines_of(datasets.eval)) == 40 - len(lines_of(datasets.train)) < 20


def test_training_eval_and_the_card_give_the_score_of_the_unseen_rows_alone():
    clean = run_training(tiny_args("clean", files(ROWS, NEW), max_steps=1))
    (*_, wanted) = read_metrics(clean, "eval_loss", "eval")
    run = run_training(tiny_args("run", files(ROWS, ROWS[:20] + NEW), max_steps=1))
    assert read_metrics(run, "eval_loss", "eval")[-1] == pytest.approx(wanted)
    for options in ([], ["--data", "eval.jsonl"]):
        result = scores(run, *options)
        assert result["tuned"]["loss"] == pytest.approx(wanted, abs=1e-4) and result["left_out"] == 20
    finetune("export", run, "out", "--format", "peft")
    card = Path("out/README.md").read_text()
    assert f"Held-out loss: {wanted:.4f}" in card and "Held out: 3 rows" in card


def test_without_an_unseen_row_it_is_training_loss_and_picks_nothing(capsys, caplog):
    settings = files(ROWS, ROWS[:20]) | {"eval_freq": 1}
    with pytest.raises(UserError, match="patience.*every eval prompt is trained on"):
        run_training(tiny_args("run", settings | {"early_stopping.patience": 1}))
    run = run_training(tiny_args("run", settings, max_steps=1))
    assert "only its training loss" in caplog.text
    assert not [*run.glob("metrics.eval.jsonl"), *run.glob("checkpoints/best.json")]
    assert scores(run)["trained_on"] == 20 and "Training loss" in capsys.readouterr().out
    finetune("export", run, "out", "--format", "peft")
    assert "These weights were not scored." in Path("out/README.md").read_text()
    chosen = choose("train.jsonl", MODEL_PATH, {"data.eval_instruct_data": "eval.jsonl"}).args
    assert not chosen.early_stopping.patience


def test_what_earlier_runs_trained_on_stays_out_of_every_later_score():
    first = tiny_args("first", files(ROWS) | {"data.eval_fraction": 0.2}, max_steps=1, ckpt_only_lora=False)
    unseen = lines_of(open_inputs(first).datasets.eval)
    checkpoint = last_checkpoint(run_training(first))

    on_pairs = files(PAIRS) | {"preference.loss": "dpo", "data.eval_fraction": 0.6}
    finetune("export", "first", "merged")
    finetune("export", "first", "adapter", "--format", "peft")
    assert scores("merged", "--data", write(Path("all.jsonl"), ROWS))["left_out"] == 40 - len(unseen)
    paths = ("first", checkpoint / "peft", "adapter")
    starts = [{"resume.path": str(path), "resume.load": "weights"} for path in paths]
    starts += [{"model_id_or_path": str(path)} for path in (checkpoint / "consolidated", "./merged")]
    for start in starts:
        assert lines_of(open_inputs(tiny_args("second", on_pairs | start)).datasets.eval) == unseen

    second = files(NEW[:1], ROWS + NEW) | starts[0]
    run_training(tiny_args("second", second, max_steps=1))
    shutil.rmtree("first")
    run_training(tiny_args("second", second, max_steps=2))
    assert (
        json.loads(Path("second/run.json").read_text())["extra"]["data_size"]["eval_rows"] == len(unseen) + 2
    )
    third = files(NEW[1:2], ROWS + NEW) | {"resume.path": "second", "resume.load": "weights"}
    assert lines_of(open_inputs(tiny_args("third", third)).datasets.eval) == [*unseen, 43]


def test_a_run_of_an_earlier_release_is_known_by_its_data():
    shutil.copytree(PROJECT / "runs/transformers", "old")
    shutil.copytree(PROJECT / "data", "data")
    shutil.copytree(RELEASED / "project/models/llama", "models/llama")
    settings = {"resume.path": "old", "resume.load": "weights", "data.eval_fraction": 0, "backend": "own"}
    settings |= {"data.instruct_data": "data/unseen.jsonl", "data.eval_instruct_data": "data/labels.jsonl"}
    args = TrainArgs.load(PROJECT / "transformers.yaml", settings | {"lora.target_modules": ["wv"]})
    held_out = json.loads(Path("old/run.json").read_text())["extra"]["data_size"]["eval_rows"]
    assert open_inputs(args).datasets.size["eval_rows"] == held_out

    write(Path("data/labels.jsonl"), ROWS)
    assert any("was trained on is not known" in notice for notice in open_inputs(args).notices)


def test_a_run_of_an_earlier_release_keeps_its_code_page_and_its_eval_rows():
    """The first start reads the file as those releases did."""
    text = "prompt,completion\n" + "".join(
        f"Gdzie są moje pieniądze {n},Proszę czekać na odpowiedź\n" for n in range(9)
    )
    table = write(Path("polish.csv"), text.encode("cp1250"))
    settings = {"data.instruct_data": table, "data.eval_instruct_data": table}
    old = settings | {"data.version": 1, "data.encoding": "cp1252"}
    run = run_training(tiny_args("run", old, max_steps=1))
    run_training(tiny_args("run", settings, max_steps=2))
    assert "cp1252" not in (run / "args.yaml").read_text()
    wanted = read_metrics(run, "eval_loss", "eval")[-1]
    for options in ([], ["--data", table]):
        assert scores(run, *options)["tuned"]["loss"] == pytest.approx(wanted, abs=1e-4)

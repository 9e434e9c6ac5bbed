"""`eval` on labels and JSON: figures worked out on paper, the CSV file, and the scores in the report."""

import csv
import errno
import json
import shutil
from collections import Counter
from contextlib import chdir
from html.parser import HTMLParser

import pytest

from finetune.engine.sampler import Answer
from finetune.errors import UserError
from finetune.evaluate.evaluation import evaluate
from finetune.inference.session import Session
from finetune.monitoring.scores import share
from finetune.run.folder import SCORES_FILE
from finetune.tasks.graders import Labels, grade_json
from tests.inference.test_generate import finetune
from tests.test_utils import MODEL_PATH, last_checkpoint, run_training, tiny_args

TRAINED = ["card"] * 2 + ["fee"] * 5 + ["pin"] * 3 + ["loan"] * 2
# The prompt, the wanted label and the model's answer. Only training has `loan`, and `fee` leads only there.
TICKETS = [
    ("lost it", "card", "card"),
    ("stolen", "card", " CARD"),
    ("=1+1", "card", "loan"),
    ("too dear", "fee", "card"),
    ("<script>é", "pin", "<img src=x>"),
]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def answer_with(monkeypatch, texts):
    def answer(session, runner, prompts, sampling):
        encode = session.tokenizer.vocabulary.encode
        return [Answer(number, list(encode(texts[number])), "stop") for number in range(len(prompts))]

    monkeypatch.setattr(Session, "answer", answer)


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    write_csv(folder / "train.csv", [("prompt", "answer"), *enumerate(TRAINED)])
    rows = [(f"00{number}", text, label, "@me") for number, (text, label, _) in enumerate(TICKETS)]
    write_csv(folder / "test.csv", [("-id", "prompt", "answer", "line"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        files = {"data.instruct_data": "train.csv", "data.eval_instruct_data": "test.csv"}
        run_training(tiny_args("run", files, max_steps=1))
    return folder


@pytest.fixture
def run(trained_project, tmp_path, monkeypatch):
    """In a project that has moved, seen from another folder."""
    answer_with(monkeypatch, [answer for _, _, answer in TICKETS])
    copy = shutil.copytree(trained_project, tmp_path / "project") / "run"
    hidden = trained_project.rename(trained_project.with_name("hidden"))
    yield copy
    hidden.rename(trained_project)


def counts(part):
    return part["count"], part["of"]


def test_intervals_are_wilsons():
    """As statsmodels' `proportion_confint` gives them."""
    assert share(25, 33)["interval"] == pytest.approx([0.589754, 0.871683], abs=1e-6)
    assert share(0, 10)["interval"] == pytest.approx([0, 0.277533], abs=1e-6)
    assert share(10, 10)["interval"] == pytest.approx([0.722467, 1], abs=1e-6)


def test_labels_are_found_and_scored_unasked(run, tmp_path, capsys):
    finetune("eval", run, "--out", tmp_path / "scores.json")
    result = json.loads((tmp_path / "scores.json").read_text())
    tuned = result["tuned"]
    assert (counts(tuned["accuracy"]), counts(tuned["no_label"])) == ((2, 5), (1, 5))
    assert tuned["exact_answers"] == {"count": 1, "of": 5}
    by_label = {name: (counts(of["precision"]), counts(of["recall"])) for name, of in tuned["labels"].items()}
    assert by_label == {
        "card": ((2, 3), (2, 3)),
        "fee": ((0, 0), (0, 1)),
        "loan": ((0, 1), (0, 0)),
        "pin": ((0, 0), (0, 1)),
    }
    assert [tuple(each.values()) for each in tuned["confusions"]] == [("card", "loan", 1), ("fee", "card", 1)]
    assert (result["majority_baseline"]["label"], counts(result["majority_baseline"])) == ("fee", (1, 5))
    assert [row["prompt"] for row in result["replies"]] == [text for text, _, _ in TICKETS]
    printed = " ".join(capsys.readouterr().out.split())
    assert "The commonest label in the scored rows would get 3/5 (60%)." in printed
    assert "Accuracy 2/5 (40%) 2/5 (40%) 95% interval 12-77% 12-77%" in printed

    finetune("eval", run, "--show", "wrong", "--compare", "false")
    lines = capsys.readouterr().out.splitlines()
    assert [line[10:] for line in lines if line.startswith("Prompt:")] == ["=1+1", "too dear", "<script>é"]
    assert "Mistake:  no label (test.csv, line 6)" in lines


def test_answers_are_not_asked_for_if_declined_or_slow(run, monkeypatch, capsys, caplog):
    finetune("eval", run, "--generate", "false", "--compare", "false")
    assert "add --generate" not in caplog.text
    monkeypatch.setattr("finetune.evaluate.evaluation.QUICK_REPLIES", 4)
    finetune("eval", run, "--compare", "false")
    assert "add --generate" in caplog.text
    assert "Accuracy" not in capsys.readouterr().out
    with pytest.raises(UserError, match="is needed for"):
        finetune("eval", run, "--generate", "false", "--limit", 1)


def test_a_loaded_model_is_scored_in_silence(run, monkeypatch, capsys):
    session = Session(str(run), "", False, 1, "", {})
    tuned = session.load("tuned")
    monkeypatch.delattr(Session, "load")
    assert evaluate(session, str(run.parent / "train.csv"), tuned=tuned, limit=5)["trained_on"] == 12

    session.saved.replies = None  # as from an earlier release
    (run.parent / "train.csv").unlink()  # five rows alone show no small set of labels
    assert evaluate(session, tuned=tuned, generate=True)["kind"] == "text"
    baseline = evaluate(session, tuned=tuned, kind="labels")["majority_baseline"]
    assert (baseline["label"], baseline["commonest_in"]) == ("card", "the scored rows")
    assert capsys.readouterr().out == ""


def test_spellings_of_a_label_are_one_and_a_cut_off_answer_is_none(tmp_path, monkeypatch):
    rows = [("prompt", "answer"), ("a", "top  up"), ("b", "Top up"), ("c", "fee"), ("d", "Top up")]
    data = write_csv(tmp_path / "new.csv", rows)
    session = Session(MODEL_PATH, "", False, 1, "", {})
    said = [("TOP UP", "stop"), ("top_up", "stop"), ("fee", "length"), ("fee", "stop")]
    answers = [Answer(0, list(session.tokenizer.vocabulary.encode(text)), finish) for text, finish in said]
    monkeypatch.setattr(Session, "answer", lambda *_: answers)
    result = evaluate(session, str(data))
    assert [row["tuned"]["mistake"] for row in result["replies"]] == [
        "",
        "no label",
        "cut off",
        "wrong label",
    ]
    assert counts(result["tuned"]["no_label"]) == (2, 4)
    assert list(result["tuned"]["labels"]) == ["Top up", "fee"]
    assert result["majority_baseline"]["label"] == "Top up"


def test_spellings_that_are_kept_apart_are_different_labels():
    grade = Labels(Counter(["CO", "Co", "Fe"]), kept_apart=["CO", "Co", "Fe"])
    assert [grade(answer, "Co").mistake for answer in ("Co", "CO", "co")] == ["", "wrong label", "no label"]
    assert grade("<think>Iron.</think>FE", "Fe").mistake == ""


def test_new_data_is_scored_in_the_spelling_that_was_trained(run, tmp_path, caplog):
    def loss(label, path=run):
        data = write_csv(tmp_path / "new.csv", [("prompt", "answer"), ("new", label), ("newer", "pin")])
        session = Session(str(path), "", False, 1, "", {})
        session.saved.replies = None  # as from an earlier release
        return evaluate(session, str(data), generate=False)["tuned"]["loss"]

    caplog.set_level("INFO", "finetune")
    trained = loss("card")
    assert loss("CARD") == trained
    assert "the label `CARD` is read as `card`" in caplog.text
    (run.parent / "test.csv").unlink()  # only the training data is needed
    assert loss("Card") == trained
    with chdir(run.parent):
        assert loss("CARD", shutil.copytree(last_checkpoint(run), tmp_path / "alone")) == trained
    assert "spelling" not in caplog.text

    (run.parent / "train.csv").unlink()
    assert loss("CARD") != trained
    assert "the spelling of its labels is not known" in caplog.text


ORDER = '{"to": {"city": "Oslo"}, "items": [{"n": 1}, {"n": 2}]}'


@pytest.mark.parametrize(
    ("answer", "reply", "mistake"),
    [
        ('{"items":[{"n":1.0},{"n":2}],"to":{"city":"Oslo"}}', ORDER, ""),
        (ORDER.replace("1", "true"), ORDER, "wrong items[].n"),
        ('{"to": {"city": "Oslo"}, "items": [{"n": 2}, {"n": 1}]}', ORDER, "wrong items[].n"),
        (ORDER.replace('"city"', '"town"'), ORDER, "wrong to.city, to.town"),
        ('{"a.b": 1}', '{"a": {"b": 1}}', "wrong a.b"),
        ("{}", '{"a": null}', "wrong a, {}"),
        ('{"a": {}}', '{"a": []}', "wrong a[], a"),
        (ORDER.replace("1", "NaN"), ORDER, "not JSON"),
        (f"```json\n{ORDER}\n```", ORDER, "not JSON"),
        (f"```\n{ORDER}```", f"```json\n{ORDER}\n```", ""),
        pytest.param("[" * 10**5, ORDER, "not JSON", id="deep"),
    ],
)
def test_what_is_wrong_in_json(answer, reply, mistake):
    assert grade_json(answer, reply).mistake == mistake


def test_json_fields_and_rows_that_share_a_line(tmp_path, monkeypatch):
    rows = [{"id": number, "prompt": "Order", "completion": ORDER} for number in range(4)]
    rows.insert(1, {"id": "too long", "prompt": "Order " * 200, "completion": ORDER})
    (tmp_path / "orders.json").write_text(json.dumps(rows))
    answer_with(monkeypatch, [ORDER, ORDER.replace(" ", ""), ORDER.replace("Oslo", "Rome"), ORDER[:-1]])
    options = [MODEL_PATH, "--data", tmp_path / "orders.json", "--seq_len", 128]
    options += ["--data.too_long", "drop", "--out"]
    finetune("eval", *options, tmp_path / "scores.json")
    tuned = json.loads((tmp_path / "scores.json").read_text())["tuned"]
    assert (counts(tuned["accuracy"]), counts(tuned["parses"])) == ((2, 4), (3, 4))
    assert {name: counts(of) for name, of in tuned["fields"].items()} == {
        "to.city": (2, 4),
        "items[].n": (3, 4),
    }
    finetune("eval", *options, tmp_path / "answers.csv")
    written = [(row["id"], row["mistake"]) for row in read_csv(tmp_path / "answers.csv")]
    assert written == [("0", ""), ("1", ""), ("2", "wrong to.city"), ("3", "not JSON")]


def test_csv_keeps_other_columns_and_runs_no_formula(run, tmp_path, monkeypatch):
    answer_with(monkeypatch, ["card", "-1.5", " +cmd|x", '"a",\r\nb', "😀" * 20_000])
    finetune("eval", run, "--compare", "false", "--out", tmp_path / "answers.CSV")
    assert (tmp_path / "answers.CSV").read_bytes().startswith(b'\xef\xbb\xbf"\'-id",')
    rows = read_csv(tmp_path / "answers.CSV")
    assert rows[2] == {
        "'-id": "002",
        "prompt": "'=1+1",
        "answer": "card",
        "line": "'@me",
        "eval_expected": "card",
        "eval_answer": "' +cmd|x",
        "eval_confidence": "1.0",
        "eval_right": "false",
        "eval_mistake": "no label",
        "eval_source": "test.csv",
        "eval_line": "4",
    }
    assert [rows[index]["eval_answer"] for index in (1, 3, 4)] == ["-1.5", '"a",\nb', "😀" * 16_000 + " ..."]


def report_text(run):
    finetune("report", run)
    texts = []
    tags = set()
    parser = HTMLParser()
    parser.handle_data = texts.append
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed((run / "report.html").read_text())
    assert not tags & {"script", "img"}
    return "|".join(texts)


def test_the_report_shows_scores_only_while_they_hold(run, monkeypatch):
    assert "Not scored yet" in report_text(run)
    finetune("eval", run, "--compare", "false")
    page = report_text(run)
    assert "Step 1, on 5 rows of test.csv." in page
    assert "Accuracy|2/5 (40%)" in page
    assert "<script>é|pin|<img src=x>|no label|test.csv:6" in page

    manifest = run / "checkpoints/checkpoint_000001/state/manifest.json"
    for file, change, reason in [
        (run.parent / "test.csv", ("fee", "pin"), "test.csv before it was changed"),
        (manifest, ('"run_id": "', '"run_id": "new'), "an earlier checkpoint_000001"),
        (run / SCORES_FILE, ('"version": 1', '"version": 2'), "a newer release"),
        (run / SCORES_FILE, ('"recall"', '"other"'), "cannot be read"),
    ]:
        before = file.read_bytes()
        file.write_text(file.read_text().replace(*change))
        page = report_text(run)
        assert reason in page
        assert "Accuracy" not in page
        file.write_bytes(before)

    monkeypatch.chdir(run.parent)
    files = {"data.instruct_data": "train.csv", "data.eval_instruct_data": "test.csv"}
    run_training(tiny_args("run", files, max_steps=2))
    assert "are of checkpoint_000001, not of checkpoint_000002" in report_text(run)


def test_a_read_only_run_is_scored(run, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("finetune.files.scratch_beside", refuse)  # root ignores permissions
    finetune("eval", run, "--compare", "false")
    assert "2/5 (40%)" in capsys.readouterr().out
    assert not (run / SCORES_FILE).exists()

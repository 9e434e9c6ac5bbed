"""`data.system`, `data.prompt_template` and listed answers give what a file prepared by a script gives."""

import csv
import io
import json
import shutil
from datetime import date
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from finetune.args import TrainArgs
from finetune.commands.cli import run_command
from finetune.data.args import DataArgs
from finetune.data.dataset import fold_of
from finetune.errors import UserError
from finetune.inference.prompts import PromptEncoder
from tests.data.test_support import as_lists, chat, load, load_file, tokenizer, trained_texts, write
from tests.inference.test_generate import finetune, script_answers
from tests.test_utils import last_checkpoint, read_metrics, run_training, tiny_args

HEADER = ["Subject", "Customer Message", "Category", "Priority"]
TICKETS = [[f"Card {n}", f"It is {n} days late", "cards", "high" if n % 2 else "low"] for n in range(40)]
TEMPLATE = "Subject: {Subject}\n{Customer Message}"
WORDED = {
    "system": "Sort it.",
    "prompt_template": TEMPLATE,
    "columns": {"completion": ["Priority", "Category"]},
}


def table(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def prepared(prompt, answer, system=None):
    messages = chat(prompt, answer)["messages"]
    return {"messages": [{"role": "system", "content": system}, *messages] if system else messages}


def same_as(folder, datasets, rows):
    return as_lists(datasets) == as_lists(load_file(folder, rows, "prepared.jsonl"))


def test_each_kind_of_file_trains_as_the_prepared_one(tmp_path):
    rows = [dict(zip(HEADER, cells, strict=True)) for cells in TICKETS]
    book = openpyxl.Workbook()
    for cells in [["Our tickets"], HEADER, *TICKETS]:
        book.active.append(cells)
    book.save(tmp_path / "t.xlsx")
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    write(tmp_path / "t.csv", table(HEADER, *TICKETS))
    write(tmp_path / "t.txt", table([name.upper() for name in HEADER], *TICKETS).replace(",", "\t"))
    write(tmp_path / "t.jsonl", rows)
    write(tmp_path / "t.json", json.dumps({name: [row[name] for row in rows] for name in HEADER}))
    wanted = [
        prepared(f"Subject: {subject}\n{text}", json.dumps({"Priority": rank, "Category": kind}), "Sort it.")
        for subject, text, kind, rank in TICKETS
    ]
    for suffix in ("csv", "txt", "jsonl", "json", "xlsx", "parquet"):
        datasets = load(tmp_path, instruct_data=str(tmp_path / f"t.{suffix}"), **WORDED)
        assert same_as(tmp_path, datasets, wanted), suffix


@pytest.mark.parametrize(
    "name",
    ["0", "a.b", "a!r", "a:>9", "a[0]", "__class__", "größe", "dialogue", "label", "response", "image"],
)
def test_any_header_is_a_name_and_any_cell_is_text(tmp_path, name):
    cells = [
        "{other}",
        "{{",
        r"\1 \g<0>",
        "007",
        '[{"role": "user", "content": "Hi"}]',
        "\n\nHuman: a\n\nAssistant:",
    ]
    content = table([name, "other", "kind"], *([cell, "", "yes"] for cell in cells))
    template = "{" + name + "}{other}"
    datasets = load_file(tmp_path, content, "t.csv", prompt_template=template, columns={"completion": "kind"})
    assert same_as(tmp_path, datasets, [prepared(cell, "yes") for cell in cells])


def test_values_keep_their_spelling_and_an_answer_is_never_a_call(tmp_path):
    row = '{"a": 1.50, "b": true, "c": null, "d": ["x", 2], "name": "é", "arguments": {"k": 1}, "tools": []}'
    answers = {"completion": ["name", "arguments"]}
    datasets = load_file(tmp_path, row, prompt_template="{{{a}}} {b}|{c}|{d}", columns=answers)
    assert same_as(
        tmp_path, datasets, [prepared('{1.50} true||["x", 2]', '{"name": "é", "arguments": {"k": 1}}')]
    )

    typed = {"question": ["Q"], "n": [float("nan")], "sum": [Decimal("1.50")], "day": [date(2024, 2, 1)]}
    pq.write_table(pa.table(typed), tmp_path / "t.parquet")
    datasets = load(
        tmp_path, instruct_data=str(tmp_path / "t.parquet"), columns={"completion": ["n", "sum", "day"]}
    )
    assert trained_texts(datasets) == ['{"n": null, "sum": 1.50, "day": "2024-02-01"}<|im_end|>']


def test_conversations_and_plain_text_beside_a_table(tmp_path):
    rows = [
        {"text": "Late", "answer": "cards", "context": "Not asked for"},
        chat("a", "b"),
        prepared("c", "d", "Own"),
    ]
    book = write(tmp_path / "book.jsonl", [{"text": "Plain words", "id": 1}])
    datasets = load_file(tmp_path, rows, data=book, system="Sort it.", prompt_template="Sort: {text}")
    wanted = [prepared("Sort: Late", "cards", "Sort it."), prepared("a", "b", "Sort it."), rows[2]]
    assert as_lists(datasets) == as_lists(load_file(tmp_path, wanted, "prepared.jsonl", data=book))
    for said in ("`context` is not used", "keeps its own system prompt", "does not get the prompt template"):
        assert said in datasets.summary()


def test_a_system_prompt_that_equals_the_setting_gets_no_note(tmp_path):
    held_out = write(tmp_path / "eval.jsonl", [prepared("c", "d", "Own")])
    datasets = load_file(tmp_path, [prepared("a", "b", "Own")], eval_instruct_data=held_out)
    assert "system" not in datasets.summary().replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (
            None,
            {"prompt_template": "{Subjet}"},
            r"(?s)Did you mean `Subject`.*t.csv, line 2.*`Customer Message`",
        ),
        (None, {"prompt_template": 'As {"a": 1}: {Subject}'}, "a brace is written {{"),
        (None, {"columns": {"completion": ["Category", "Rank"]}}, "answer is built from `Rank`"),
        (None, {"columns": {"completion": "Category, Priority"}}, r"\[NAME, NAME\]"),
        ("a,b\n1,2\n", {}, "(?s)`Subject`, and the row has no such column.*`a`, `b`"),
        (table(HEADER, ["", " ", "a", "b"]), {}, "Every cell that"),
        (table(HEADER, ["a", "b", "", ""]), {}, "The answer is empty"),
        (table([*HEADER[1:], "subject", "SUBJECT"], "abcde"), {}, "fits two columns"),
        ([chat("a", "b")], {"columns": {}}, "No row uses `data.prompt_template`"),
        (
            "system,prompt,completion\nOwn.,a,b\n",
            {"columns": {}, "prompt_template": ""},
            "No row uses `data.system`",
        ),
        (None, {"prompt_template": "{Subject} }"}, "has a brace that holds no"),
        (None, {"prompt_template": "{}"}, "has a brace that holds no"),
        (None, {"prompt_template": "{{Subject}}"}, "must name from 1"),
        (None, {"prompt_template": "{category}", "columns": {"completion": "Category"}}, "names the answer"),
        (None, {"columns": {"prompt": "Body"}}, "lacks `Body`"),
        (None, {"columns": {"prompt": ["a", "b"]}}, "lacks `a`"),
        (None, {"columns": {"system": ["a", "b"]}}, "is one name"),
        (None, {"columns": {"completion": ["a", "a"]}}, "each once"),
        (None, {"system": "caf\udce9"}, "cannot be decoded"),
    ],
)
def test_mistakes(tmp_path, content, settings, message):
    with pytest.raises(UserError, match=message):
        load_file(tmp_path, content or table(HEADER, TICKETS[0]), "t.csv", **WORDED | settings)


def test_rewording_changes_the_tokens_and_moves_no_row(tmp_path):
    def split(**settings):
        datasets = load_file(tmp_path, table(HEADER, *TICKETS), "t.csv", eval_fraction=0.3, **settings)
        rows = datasets.reports[0].source.rows
        folds = [fold_of(rows["content"], fold, 3).tolist() for fold in (1, 2, 3)]
        return (datasets.eval[0].rows["line"].tolist(), folds), datasets.fingerprint

    changes = [
        {},
        {"system": ""},
        {"prompt_template": "{customer message}, about {Subject}. Again: {Subject}"},
        {"columns": {"completion": ["Category", "Priority"]}},
    ]
    sides, fingerprints = zip(*(split(**WORDED | change) for change in changes), strict=True)
    assert all(side == sides[0] for side in sides) and len(set(fingerprints)) == len(changes)
    columns = {"prompt": "Subject", "completion": "Category"}
    assert split(columns=columns)[0] == split(columns=columns, system="A", prompt_template="B {Subject}")[0]


def test_typed_settings_stay_the_text_that_they_were():
    found = []

    def command(**settings):
        found.append(TrainArgs.load(None, settings).data)

    words = ["--data.prompt_template", r"{a}: \n{b} \\nabla", "--data.system", r"[Be]\n{brief}: #1 \\n"]
    run_command(command, "train", [*words, "--data.columns.completion", "[no, Due date]"])
    assert found[0].wording == ("[Be]\n{brief}: #1 \\n", "{a}: \n{b} \\nabla", ("no", "Due date"))
    with pytest.raises(SystemExit, match="needs a value"):
        run_command(command, "train", ["--data.system"])


def test_raw_rows_are_asked_as_they_were_trained(tmp_path, caplog):
    data = DataArgs(**WORDED)
    encoder = PromptEncoder(tokenizer(), "", [], data=data)
    sample = load_file(tmp_path, table(HEADER, TICKETS[0]), "t.csv", **WORDED).train[0].sample(0)
    wanted = sample.tokens[~sample.trained].tolist()
    row = dict(zip(HEADER, TICKETS[0], strict=True))
    unanswered = {name: row[name] for name in HEADER[:2]}
    for asked in (row, unanswered, row | {"Category": None}, json.dumps(unanswered)):
        assert encoder.of_row(asked).tokens == wanted
    file = write(tmp_path / "new.csv", table(HEADER[:2], TICKETS[0][:2]))
    assert [prompt.tokens for prompt in encoder.of_source(file, data)] == [wanted]
    assert not caplog.text
    for _ in range(2):
        assert encoder.of_row("Subject: Card 0\nIt is 0 days late").tokens == wanted
    assert caplog.text.count("sent as it is") == 1
    with pytest.raises(UserError, match=r"new.csv, line 2: .* from `Customer Message`"):
        encoder.of_source(write(tmp_path / "new.csv", "Subject\nCard\n"), data)

    data = DataArgs(prompt_template="Sort: {text}", columns={"completion": "kind"})
    encoder = PromptEncoder(tokenizer(), "", [], data=data)
    for name, content in {"a.txt": "x, y\n", "a.csv": "text\nx, y\n", "a.jsonl": [{"text": "x, y"}]}.items():
        assert encoder.of_source(write(tmp_path / name, content), data)[0].text == "Sort: x, y"
    assert encoder.of_row(chat("Whole")).text == "Whole"


def test_a_run_keeps_its_wording(tmp_path, monkeypatch, caplog):
    run = tmp_path / "run"
    settings = {
        **{"data.instruct_data": write(tmp_path / "t.csv", table(HEADER, *TICKETS)), "max_steps": 1},
        **{"data.eval_instruct_data": "", "data.eval_fraction": 0.2, "data.columns.completion": "[Category]"},
        **{"data.system": "None", "data.prompt_template": "{Subject}: sort"},
    }
    run_training(tiny_args(run, settings))
    with pytest.raises(UserError, match=r'`data.system` was "None" and is now "Other"'):
        run_training(tiny_args(run, settings | {"data.system": "Other", "max_steps": 2}))

    def loss(name, *options):
        finetune(
            "eval", run, "--compare", "false", "--param_dtype", "float32", "--out", tmp_path / name, *options
        )
        return json.loads((tmp_path / name).read_text())["tuned"]["loss"]

    logged = pytest.approx(read_metrics(run, "eval_loss", "eval")[-1], abs=1e-4)
    assert loss("own.json") == logged
    assert loss("reworded.json", "--data.prompt_template", "Please sort {Subject}") != logged
    assert "other tokens" not in caplog.text

    moved = shutil.copytree(last_checkpoint(run), tmp_path / "moved")
    prompts = script_answers(monkeypatch, [""] * 4)
    monkeypatch.setattr("sys.stdin", io.StringIO("Card\n"))
    finetune("chat", run)
    finetune("generate", moved, "--prompt", "Card")
    finetune("generate", run, "--prompt", "Card", "--system", "Mine")
    finetune("generate", run, "--prompt", "Card", "--data.system", "", "--data.prompt_template", "")
    assert prompts[0] == prompts[1] == prompts[2].replace("Mine", "None")
    assert "system\nNone<" in prompts[0] and "user\nCard: sort<" in prompts[0]
    assert "None" not in prompts[3] and "user\nCard<" in prompts[3]

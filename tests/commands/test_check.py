import json
import re
import sys

import pytest

from finetune.commands import check as forecast
from finetune.commands.check import check
from finetune.errors import UserError
from tests.data.test_support import chat, jsonl, tokenizer, write
from tests.tiny_tokenizer import write_tokenizer

ROWS = [chat(f"Question {number}", f"Answer {number}") for number in range(10, 30)]
SIZE = 28  # of each of those, in tokens


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A model folder without weights, and a config."""
    monkeypatch.chdir(tmp_path)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    write(
        write_tokenizer(tmp_path / "model") / "config.json",
        [{"model_type": "llama", "vocab_size": 320} | shape],
    )
    write(tmp_path / "train.jsonl", ROWS)
    settings = "model_id_or_path: model\nrun_dir: run\ncache_dir: cache\nseq_len: 80\nmax_steps: 15\n"
    write(tmp_path / "config.yaml", settings + "data:\n  instruct_data: train.jsonl\n")


def test_the_report(tmp_path, capsys):
    write(tmp_path / "train.jsonl", [*ROWS[:19], ROWS[0], chat("Q", "z" * 99)])
    write(tmp_path / "eval.jsonl", [chat("new", "row"), ROWS[3]])
    check("config.yaml", **{"data.eval_instruct_data": "eval.jsonl", "data.too_long": "drop"})
    report = capsys.readouterr().out
    for phrase in (
        f"Train train.jsonl: 20 rows, {20 * SIZE} tokens, 200 trained",
        "1 row dropped (line 21)",
        f"packing efficiency {2 * SIZE / 80:.1%}",
        "1.50 epochs of train.jsonl",
        "duplicate an earlier one: 1\n    train.jsonl, line 20",
        "1 of the 2 rows of eval.jsonl (first: eval.jsonl, line 2)",
        "Question 10<|im_end|>\n<|im_start|>assistant\n[[Answer 10<|im_end|>]]",
    ):
        assert phrase in report
    assert re.search(r"up to 40 +20 #+\n +up to 80 +0\n +over 80 +1 #", report)
    assert "\x1b" not in report and not (tmp_path / "run").exists()


def test_a_prompt_with_several_answers_is_listed(tmp_path, capsys):
    write(tmp_path / "train.jsonl", [chat("a", "x"), chat("b", "x"), chat("a", "x"), chat("a", "y")])
    check("config.yaml")
    report = capsys.readouterr().out
    assert "an earlier prompt differently: 1\n    train.jsonl, line 4" in report


def test_epochs_of_a_mixture_counted_or_estimated(tmp_path, capsys, monkeypatch):
    write(tmp_path / "few.jsonl", ROWS[:5])
    for limit in (1000, 10):
        monkeypatch.setattr(forecast, "SIMULATED_PACKS", limit)
        check("config.yaml", max_steps="100", **{"data.instruct_data": "train.jsonl:3,few.jsonl"})
        report = capsys.readouterr().out
        assert "7.50 epochs of train.jsonl" in report and "10.00 epochs of few.jsonl" in report
        assert ("estimated" in report) == (limit == 10)


def test_a_terminal_gets_colours_but_not_the_datas_own_escapes(tmp_path, capsys, monkeypatch):
    write(tmp_path / "train.jsonl", [chat("\x1b[2J", "Yes")])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    check("config.yaml")
    report = capsys.readouterr().out
    assert "\x1b[30;42mYes<|im_end|>\x1b[0m" in report and "\x1b[2J" not in report


def test_it_fails_when_training_would_and_lists_every_bad_line(tmp_path, capsys):
    write(tmp_path / "train.jsonl", jsonl(ROWS) + "{oops\n" * 8 + jsonl([ROWS[0], chat("Hi")]) + "{oops\n")
    with pytest.raises(
        UserError, match=r"(?s)\(9 rows\).*line 21.*also lines 26-28, 31\n.*no assistant.*line 30"
    ):
        check("config.yaml", dump="dump.jsonl")
    assert "21 rows" in capsys.readouterr().out and not (tmp_path / "dump.jsonl").exists()
    check("config.yaml", **{"data.on_error": "skip"})
    assert "also lines 26-28, 31" in capsys.readouterr().out
    with pytest.raises(UserError, match="run_dir"):
        check("config.yaml", run_dir="config.yaml", **{"data.on_error": "skip"})


def test_the_dump(tmp_path):
    for _ in ("written", "replaced"):
        check("config.yaml", dump="dump.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "dump.jsonl").read_text().splitlines()]
    assert [(line["source"], line["line"]) for line in lines] == [("train.jsonl", n) for n in range(1, 21)]
    trained = [
        token for token, flag in zip(lines[2]["tokens"], lines[2]["trained"], strict=True) if flag == 1
    ]
    assert tokenizer().decode(trained) == "Answer 12<|im_end|>"


@pytest.mark.parametrize(
    "target", ["train.jsonl", "link", "config.yaml", "model/tokenizer.json", "set/new.jsonl"]
)
def test_the_dump_never_touches_an_input(tmp_path, target):
    write(tmp_path / "set/rows.jsonl", ROWS)
    (tmp_path / "link").symlink_to("train.jsonl")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match="Choose another path"):
        check("config.yaml", dump=target, **{"data.instruct_data": "train.jsonl,set"})
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before

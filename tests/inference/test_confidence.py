"""Confidence, `classify`, stop texts, samples and answered sheets. transformers gives the probabilities."""

import functools
import io
import json
import math
import re
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import torch
from openpyxl import Workbook, load_workbook
from transformers import AutoTokenizer

from finetune import load
from finetune.args import DataArgs
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.engine.own import OwnEngine
from finetune.engine.sampler import Answer
from finetune.errors import UserError
from finetune.inference.confidence import confidence_of
from finetune.inference.output import write_sheet
from finetune.inference.prompts import PromptEncoder
from finetune.inference.session import Session
from finetune.run.record import MANIFEST, RECORD, checksum
from tests.inference.test_generate import finetune, read_lines, script_answers, user
from tests.inference.test_scores import read_csv, report_text, write_csv
from tests.test_utils import MODEL_PATH, last_checkpoint, run_training, tiny_args
from tests.tiny_models import their_model

LABELS = ["card", "card lost", "card late", "fée"]  # the first is the start of two others
PROMPTS = ["Ticket 7", "Ticket 70 is a longer one", "Hi"]


@functools.cache
def classifier():
    """A run that has learnt to answer with some label. Its data is gone. Tests leave it as it is."""
    folder = Path(MODEL_PATH).parent / "classifier"
    folder.mkdir()
    rows = [(f"Ticket {number}", LABELS[number % 5 % 4]) for number in range(20)]
    data = write_csv(folder / "rows.csv", [("text", "category"), *rows])
    settings = {"data.instruct_data": str(data), "no_eval": True, "optim.lr": 0.02, "lora.enable": False}
    settings |= {"data.columns.prompt": "text", "data.columns.completion": "category"}
    run = run_training(tiny_args(folder / "run", settings, max_steps=40))
    data.rename(folder / "moved.csv")
    return run


@functools.cache
def oracle():
    out = load(classifier()).export(classifier().with_name("export"), dtype="float32")
    return their_model(out), AutoTokenizer.from_pretrained(out)


def their_log_prob(prompt, answer):
    model, tokenizer = oracle()
    asked = tokenizer.apply_chat_template([user(prompt)], add_generation_prompt=True)["input_ids"]
    ids = torch.tensor(asked + tokenizer.encode(answer, add_special_tokens=False))
    log_probs = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
    return log_probs.gather(1, ids[1:, None])[len(asked) - 1 :].sum().item()


def assert_as_in_transformers(results):
    for prompt, chances in zip(PROMPTS, results, strict=True):
        wanted = {label: their_log_prob(prompt, label + "<|im_end|>") for label in LABELS}
        assert {label: math.log(each) for label, each in chances.items()} == pytest.approx(wanted, abs=1e-4)
        assert list(chances) == sorted(wanted, key=wanted.get, reverse=True)


def test_classify_gives_the_probabilities_of_transformers_from_one_prefix_tree(monkeypatch):
    sizes = []
    log_probs = OwnEngine.log_probs
    monkeypatch.setattr(OwnEngine, "log_probs", lambda *args: sizes.append(args[1].sizes) or log_probs(*args))
    tuned = load(classifier())
    assert_as_in_transformers(tuned.classify(PROMPTS))
    assert [len(trees) for trees in sizes] == [1]
    monkeypatch.setattr("finetune.inference.confidence.PASS_TOKENS", 1)
    assert_as_in_transformers(tuned.classify(PROMPTS))
    assert tuned.classify([]) == []
    with pytest.raises(UserError, match="`labels` must be a list"):
        tuned.classify(PROMPTS, labels="card")


def test_an_export_carries_its_labels_and_their_spelling(tmp_path, caplog):
    out = load(classifier()).export(tmp_path / "out", dtype="float32")
    assert_as_in_transformers(load(out).classify(PROMPTS))
    assert_as_in_transformers(load(out, backend="transformers").classify(PROMPTS))
    exported = load(out)
    upper, lower = (exported.evaluate([{"text": "New", "category": each}]) for each in ("CARD", "card"))
    assert (upper["loss"], set(upper["labels"])) == (lower["loss"], set(LABELS))
    assert "is not known" not in caplog.text

    label = json.loads((out / "finetune.json").read_text())
    for replies, message in [({"labels": ["a"]}, "damaged"), ({"has_reasoning": True}, "Use `generate`")]:
        (out / "finetune.json").write_text(json.dumps(label | {"replies": label["replies"] | replies}))
        with pytest.raises(UserError, match=message):
            load(out).classify("Hi")


def test_an_earlier_release_s_run_takes_its_labels_from_its_data_or_the_caller(tmp_path, monkeypatch, caplog):
    run = shutil.copytree(classifier(), tmp_path / "run")
    checkpoint = last_checkpoint(run)
    record, manifest = (json.loads((checkpoint / name).read_text()) for name in (RECORD, MANIFEST))
    del record["extra"]["replies"]
    record["settings"]["data.instruct_data"] = str(tmp_path / "rows.csv")
    (checkpoint / RECORD).write_text(json.dumps(record))
    manifest["files"][RECORD] = checksum(checkpoint / RECORD)
    (checkpoint / MANIFEST).write_text(json.dumps(manifest))

    assert load(run)._session.sampling().max_tokens == 256
    with pytest.raises(UserError, match=r"does not say which labels.*labels=\["):
        load(run).classify(PROMPTS)
    assert_as_in_transformers(load(run).classify(PROMPTS, labels=LABELS))
    shutil.copy(classifier().parent / "moved.csv", tmp_path / "rows.csv")
    assert_as_in_transformers(load(run).classify(PROMPTS))
    prompts = script_answers(monkeypatch, ["card", "card", "neither"])
    monkeypatch.setattr("sys.stdin", io.StringIO("First\nSecond\n"))
    finetune("chat", run)
    assert "First" not in prompts[1]
    load(run).generate("Third")
    assert "1 none of the trained labels" in caplog.text


def test_each_sample_has_its_own_confidence_up_to_its_stop(tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS))
    options = [classifier(), "--prompts", tmp_path / "in.txt", "--n", 8, "--temperature", 0.7, "--seed", 1]
    finetune("generate", *options, "--out", tmp_path / "whole.jsonl")
    finetune("generate", *options, "--out", tmp_path / "stopped.jsonl", "--stop", "d l", "--stop", "x,\\n")
    whole, stopped = read_lines(tmp_path / "whole.jsonl"), read_lines(tmp_path / "stopped.jsonl")
    assert [(row["line"], row["sample"]) for row in whole] == [(a, b) for a in (1, 2, 3) for b in range(1, 9)]
    assert [row["answer"] for row in stopped] == [row["answer"].partition("d l")[0] for row in whole]

    pairs = [(row, short) for row, short in zip(whole, stopped, strict=True) if row["answer"] in LABELS]
    assert {"card", "car"} <= {short["answer"] for _, short in pairs}
    tokenizer = oracle()[1]
    for row, short in pairs:
        written = row["answer"] + "<|im_end|>"
        assert row["confidence"] == pytest.approx(math.exp(their_log_prob(row["prompt"], written)), rel=1e-3)
        tokens = tokenizer.encode(written, add_special_tokens=False)
        starts = (tokenizer.decode(tokens[:count]) for count in range(len(tokens)))
        written = next((start for start in starts if "d l" in start), written)
        assert short["confidence"] == pytest.approx(
            math.exp(their_log_prob(row["prompt"], written)), rel=1e-3
        )
        assert short["finish"] == "stop"


def test_sampling_is_new_each_time_and_its_logged_seed_repeats_it(caplog):
    caplog.set_level("INFO", "finetune")
    sample = functools.partial(load(MODEL_PATH).generate, PROMPTS[:2], temperature=1, n=3, max_tokens=4)
    first, second = sample(), sample()
    assert [len(set(answers)) for answers in first] == [3, 3] and first != second
    assert sample(seed=int(re.search(r"Sampling with seed (\d+)", caplog.text)[1])) == first
    for options, message in [({"temperature": 0}, "would repeat one answer"), ({"stop": [""]}, "is empty")]:
        with pytest.raises(UserError, match=message):
            sample(**options)


@pytest.mark.parametrize(
    ("pieces", "wanted"),
    [
        (["ca", "rd"], {"": 3}),
        (["<think></think>", "a"], {"": 3}),
        (["<think>", "Hm", "</think>\n", "a"], {"": 2}),
        (['{"a', '": 1', "2", ', "', 'b": "', 'x\\": 1', '"}'], {"": 4, ".a": 4, ".b": 4}),
        (['{"a": [{"n": 1', "}", ', {"n": 2', '}], "b": [', "]", "}"], {"": 4, ".a[].n": 4, ".b[]": 3}),
        (
            ["<think>", "{}</think>", "```json\n", '{"a": {}', ",", '"b": null}', "```"],
            {"": 3, ".a": 3, ".b": 3},
        ),
        (['{"a": 1', ', "a": 2}'], {"": 3, ".a": 3}),
        (["{", "}"], {"": 3}),
    ],
)
def test_which_tokens_count_towards_a_confidence(pieces, wanted):
    """Each token, the stop token too, has a probability of 1/2. `wanted` counts the tokens."""
    answer = Answer(0, list(range(len(pieces))), "stop", log_probs=[math.log(0.5)] * (len(pieces) + 1))
    got = confidence_of(answer, "".join(pieces), lambda tokens: "".join(pieces[token] for token in tokens))
    assert got == {f"confidence{name}": 0.5**count for name, count in wanted.items()}


def test_a_character_of_several_tokens_counts_whole():
    tokenizer = load_tokenizer(MODEL_PATH)
    thought, said = (list(tokenizer.vocabulary.encode(text)) for text in ("<think>☔</think>", "☔"))
    answer = Answer(0, thought + said, "stop", log_probs=[-1.0] * (len(thought + said) + 1))
    got = confidence_of(answer, tokenizer.decode(answer.tokens), tokenizer.decode)["confidence"]
    assert len(said) > 1 and math.log(got) == pytest.approx(-len(said) - 1, abs=1e-5)


def test_a_workbook_keeps_its_columns_and_texts_and_the_last_line_counts_faults(
    tmp_path, monkeypatch, caplog
):
    header = ["Zip", "text", "Confidence", "model_line", "empty"]
    rows = [["00501", "=1+1", "+44 20", "#N/A", ""], ["1", "B", "", "\uffff", ""], ["2", "C", "", "", ""]]
    write_csv(tmp_path / "in.csv", [header, *rows])
    run = classifier()
    longest = max(len(load_tokenizer(MODEL_PATH).vocabulary.encode(label)) for label in LABELS)
    script_answers(monkeypatch, ["CARD", '{"to": "=A1"}', "~" * 200])
    finetune(
        "generate", run, "--prompts", tmp_path / "in.csv", "--batch_size", 1, "--out", tmp_path / "a.xlsx"
    )
    counts = f"3 answers: 1 cut off at {2 * longest + 32} tokens, 1 none of the trained labels"
    assert caplog.messages[-1] == counts

    names, *cells = load_workbook(tmp_path / "a.xlsx").active.rows
    ours = ["answer", "confidence", "finish", "line", "confidence.to"]
    assert [cell.value for cell in names] == header + [f"model2_{name}" for name in ours]
    assert [(cell.value, cell.data_type) for cell in cells[0][:4]] == [(text, "s") for text in rows[0][:4]]
    first, second, third = ([cell.value for cell in row[5:]] for row in cells)
    assert (first[0], first[2:]) == ("CARD", ["stop", 2, None])
    assert 0 < second[1] == second[4] < 1 and third[1:3] == [None, "length"]


def test_a_workbook_has_numbers_and_dates_where_they_show_unchanged(tmp_path):
    typed = {"12.50": 12.5, "-3": -3, "2024-02-29": datetime(2024, 2, 29)}
    typed["2024-01-05T09:30:00"] = datetime(2024, 1, 5, 9, 30)
    texts = [*typed, "007", "1e3", "-0", "1234567890123456", "2023-02-29", "1800-01-01"]
    out = tmp_path / "a.xlsx"
    write_sheet(str(out), [{"text": text} for text in texts], [{"prompt": ""}] * len(texts), {}, "model")
    assert [row[0] for row in load_workbook(out).active.values][1:] == [
        typed.get(text, text) for text in texts
    ]
    assert [
        prompt.text
        for prompt in PromptEncoder(load_tokenizer(MODEL_PATH), "", []).of_source(str(out), DataArgs())
    ] == texts


def test_a_workbook_s_cells_come_back_with_their_own_types_and_formats(tmp_path):
    book = Workbook()
    book.active.append(["text", "phone", "ref", "sum", "share", "paid", "day"])
    book.active.append(["Hi", "447700900123", "1.10", 12.5, 0.15, True, datetime(2024, 1, 2)])
    book.active["D2"].number_format, book.active["E2"].number_format = '"£"0.00', "0%"
    book.save(tmp_path / "in.xlsx")
    finetune("generate", classifier(), "--prompts", tmp_path / "in.xlsx", "--out", tmp_path / "out.xlsx")
    got = load_workbook(tmp_path / "out.xlsx").active[2]
    for cell, wanted in zip(got, book.active[2], strict=False):
        assert (cell.value, cell.number_format) == (wanted.value, wanted.number_format)


def test_eval_says_what_a_threshold_buys_and_the_report_plots_it(tmp_path, monkeypatch, capsys):
    run = shutil.copytree(classifier(), tmp_path / "run")
    data = write_csv(tmp_path / "new.csv", [("text", "category"), *((text, "card") for text in "abcd")])
    encode = load_tokenizer(MODEL_PATH).vocabulary.encode
    said = [("card", "stop", 0.95), ("card", "stop", 0.9), ("fée", "stop", 0.6), ("card", "length", 1)]
    answers = [Answer(0, list(encode(text)), end, log_probs=[math.log(chance)]) for text, end, chance in said]
    monkeypatch.setattr(Session, "answer", lambda *_: answers)
    finetune("eval", run, "--data", data, "--compare", "false", "--out", tmp_path / "a.csv")
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("Confidence")] == [
        "Confidence at 0.5 or more: 75% of the rows, 67% right (21-94%).",
        "Confidence at 0.7 or more: 50% of the rows, 100% right (34-100%).",
        "Confidence at 0.9 or more: 50% of the rows, 100% right (34-100%).",
    ]
    assert [row["confidence"] for row in read_csv(tmp_path / "a.csv")] == ["0.95", "0.9", "0.6", ""]
    assert "Right among those rows" in report_text(run)
    plots = re.findall(r'confidence, %</text>.*?points="([^"]*)"', (run / "report.html").read_text())
    heights = [[float(point.split(",")[1]) for point in plot.split()] for plot in plots]
    assert [len(set(each)) for each in heights] == [5, 3] and heights[0] == sorted(heights[0])


@pytest.mark.parametrize("options", [[], ["--history"]])
def test_chat_answers_each_line_alone_if_the_model_knows_only_that(monkeypatch, capsys, caplog, options):
    run = classifier()
    prompts = script_answers(monkeypatch, ["cards. End", "fée"])
    monkeypatch.setattr("sys.stdin", io.StringIO("First\nSecond\n"))
    capsys.readouterr()
    finetune("chat", run, "--stop", "s. End", *options)
    assert capsys.readouterr().out.splitlines()[0] == "card"
    assert ("First" in prompts[1]) == bool(options) != ("answered alone" in caplog.text)
    assert "End" not in prompts[1]

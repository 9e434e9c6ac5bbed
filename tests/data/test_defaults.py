"""What a run takes from its data when the settings leave it open, and keeps when it resumes."""

import json
import re
from pathlib import Path
from unittest.mock import patch

import pytest

from finetune import fit
from finetune.args import TrainArgs
from finetune.commands.check import check
from finetune.data import packing as run_length
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.errors import UserError
from finetune.inference.saved import open_saved
from finetune.tasks.inputs import open_inputs
from finetune.tuning.choose import choose
from tests.data.test_columns import FERRIES, NOTES, QA, SPELT, as_csv, rows_of
from tests.data.test_support import chat, load, load_file, write
from tests.data.test_tokenize_mistral import write_mistral
from tests.inference.test_generate import finetune, script_answers
from tests.test_released_runs import finetune as run_finetune
from tests.test_utils import MODEL_PATH, read_metrics, run_training, write_native_model
from tests.tiny_models import family_folder
from tests.tiny_tokenizer import SPECIAL_TOKENS, TEMPLATE, write_tokenizer

ROWS = [chat(f"Question {number}", f"Answer number {number}") for number in range(30)]
QUICK = {"model_id_or_path": MODEL_PATH, "run_dir": "run", "param_dtype": "float32", "compile": False}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settings_for(content, name="rows.jsonl", **settings):
    return TrainArgs.load(None, QUICK | {"data.instruct_data": write(Path(name), content)} | settings)


def test_init_fit_and_train_ask_in_the_same_words():
    table = {"Body": NOTES, **QA}
    args = settings_for(as_csv(table), "rows.csv")
    questions = []
    for start in (
        lambda: run_training(args),
        lambda: choose("rows.csv", MODEL_PATH, {}),
        lambda: fit(rows_of(table), model=MODEL_PATH),
    ):
        with pytest.raises(UserError) as refusal:
            start()
        questions.append(str(refusal.value).partition(" does not make clear ")[2])
    assert "`Body`" in questions[0] and all(each.startswith(questions[0]) for each in questions)


@pytest.mark.parametrize("setting", ["instruct_data", "eval_instruct_data"])
def test_seq_len_grows_to_fit_every_row_and_a_given_one_stops_the_run(setting):
    files = {"data.instruct_data": write(Path("rows.jsonl"), ROWS)}
    files[f"data.{setting}"] = write(Path("long.jsonl"), [*ROWS, chat("z" * 2500, "A")])
    args = TrainArgs.load(None, QUICK | files)
    assert len(open_inputs(args).datasets.reports[-1].source.rows) == 31 and args.seq_len == 2560
    with pytest.raises(UserError, match=r"`data.too_long`.*\n  long.jsonl, line 31: 2,5\d\d tokens"):
        open_inputs(TrainArgs.load(None, QUICK | files | {"seq_len": 2048}))


def test_seq_len_holds_a_whole_pair():
    args = settings_for(
        [{"prompt": "Q", "chosen": "y" * 1100, "rejected": "n" * 1100}], preference={"loss": "dpo"}
    )
    assert len(open_inputs(args).datasets.train[0].rows) == 1 and args.seq_len == 2304


@pytest.mark.parametrize("seq_len", [0, 100])
@pytest.mark.parametrize("row", [chat("z" * 300, "A"), {"prompt": "z" * 300, "chosen": "A", "rejected": "B"}])
def test_no_advice_goes_beyond_the_context(row, seq_len):
    settings = {"model_id_or_path": family_folder("qwen3"), "seq_len": seq_len}  # of 256 positions
    settings["preference.loss"] = "dpo" if "chosen" in row else ""
    shorter = json.loads(json.dumps(row).replace("z" * 300, "z" * 150))
    with pytest.raises(UserError, match=r"context is only 256 tokens.*\n  rows.jsonl, line 2: 3") as error:
        open_inputs(settings_for([shorter, row], **settings))
    assert f"`seq_len` ({seq_len or 256})" in str(error.value)
    advised = [int(length) for length in re.findall(r"Raise it to (\d+)", str(error.value))]
    assert len(advised) == bool(seq_len) and all(150 < length <= 256 for length in advised)


@pytest.mark.parametrize(("rows", "seq_len", "epochs"), [(30, 2048, 10), (30, 128, 5), (450, 1024, 1)])
def test_the_length_is_the_one_that_init_chooses(rows, seq_len, epochs):
    answer = "Quite so. " * (10 if rows > 30 else 2)
    args = settings_for([chat(f"Question {number}", answer) for number in range(rows)], seq_len=seq_len)
    open_inputs(args)
    assert (args.max_steps, args.epochs) == (None, epochs)
    given = {"seq_len": seq_len, "packs_per_step": 1, "data.eval_fraction": 0}
    assert choose("rows.jsonl", MODEL_PATH, given).args.epochs == epochs


def test_a_run_stores_what_it_found_and_resumes_and_scores_by_it():
    table = as_csv({"text": [*FERRIES, *NOTES], "team": SPELT * 2})
    held_out = {"data.eval_instruct_data": write(Path("eval.csv"), "text,team\nWhy?,LATE\n")}
    run_training(settings_for(table, "rows.csv", max_steps=1, **held_out))
    stored = TrainArgs.load("run/args.yaml")
    assert stored.data.columns == {"prompt": "text", "completion": "team"}
    assert (stored.seq_len, stored.data.spellings) == (2048, ["late", "lost card"])

    run_training(settings_for(table, "rows.csv", **held_out))
    assert read_metrics("run", "step") == [1]  # it has its length, and has reached it
    options = ["--compare", "false", "--generate", "false", "--param_dtype", "float32"]
    finetune("eval", "run", "--out", "own.json", *options)
    loss = json.loads(Path("own.json").read_text())["tuned"]["loss"]
    assert loss == pytest.approx(read_metrics("run", "eval_loss", "eval")[-1], abs=1e-4)

    write(Path("new.csv"), f"text,team\nWhy?,late\n{'z' * 2100},late\n")
    finetune("eval", "run", "--data", "new.csv", "--out", "new.json", *options)
    assert json.loads(Path("new.json").read_text())["data"][0]["rows"] == 2


def test_the_points_of_a_sweep_get_one_length():
    data = {"instruct_data": write(Path("rows.jsonl"), ROWS[:12]), "eval_fraction": 0.1}
    write(Path("config.yaml"), [QUICK | {"data": data, "seq_len": 40, "no_ckpt": True}])
    with (
        patch.object(run_length, "FEWEST_UPDATES", 12),
        patch.object(run_length, "usual_epochs", lambda _: 1),
    ):
        for _ in ("trained", "found again"):
            run_finetune("sweep", "config.yaml", "--packs_per_step", "1,4")
    assert [TrainArgs.load(path).epochs for path in Path("run").glob("*/args.yaml")] == [2, 2]


def test_a_token_that_is_trained_is_that_token_in_the_data_and_in_later_prompts():
    model = write_native_model(Path("model"))
    template = TEMPLATE.replace("<|im_start|>", "{{ '<|im_' + 'start|>' }}")
    write_tokenizer(model, [*SPECIAL_TOKENS, "<|go|>", "<|halt|>"], chat_template=template)
    text = "<|go|><|halt|><|im_start|><|im_end|>"
    settings = {"model_id_or_path": model, "lora.train_tokens": ["<|go|>", "<|im_start|>", 2], "max_steps": 1}
    args = settings_for([chat(text, text)], **settings)
    tokens, trained = open_inputs(args).datasets.train[0].sample(0)
    assert [token for token in tokens[trained] if token < 5] == [3, 2]
    saved = open_saved(str(run_training(args))).tokenizer()
    assert saved.encode_prompt([{"role": "user", "content": text}]) == tokens[~trained].tolist()

    args.data.version = 1
    assert 3 not in open_inputs(args).datasets.train[0].sample(0).tokens


def test_mistral_s_tokenizer_refuses_a_token_that_no_text_can_give():
    tokenizer = load_tokenizer(write_mistral(Path("model"), "v7").parent)
    tokenizer.allow_in_data([tokenizer.stop_ids[0], 200])
    with pytest.raises(UserError, match="`lora.train_tokens` names <SPECIAL_99>"):
        tokenizer.allow_in_data([99])


@pytest.mark.parametrize("out", ["answers.jsonl", "answers.csv"])
def test_an_answer_that_was_cut_off_is_a_bad_row(tmp_path, monkeypatch, out):
    script_answers(monkeypatch, ["Yes", "No, and so on"])
    write(Path("prompts.txt"), "Is it?\nIs it not?\n")
    options = ["--max_tokens", 5, "--batch_size", 1]
    finetune("generate", MODEL_PATH, "--prompts", "prompts.txt", "--out", out, *options)
    with pytest.raises(UserError, match="answer was cut off"):
        load(tmp_path, instruct_data=out)
    assert len(load(tmp_path, instruct_data=out, on_error="skip").train[0].rows) == 1
    corrected = [{"prompt": "Is it?", "answer": "No, a", "finish": "length", "fixed": "No."}]
    assert len(load_file(tmp_path, corrected, columns={"completion": "fixed"}).train[0].rows) == 1
    replaced = [{"prompt": "Is it?", "completion": "No.", "answer": "", "finish": "length"}]
    assert len(load_file(tmp_path, replaced).train[0].rows) == 1
    compared = [{"prompt": "Is it?", "base": {"answer": "No, a", "finish": "length"}}]
    with pytest.raises(UserError, match="`base.finish` is `length`"):
        load_file(tmp_path, compared, columns={"completion": "base.answer"})


@pytest.mark.parametrize(
    ("names", "listed"),
    [
        (["train.jsonl", "test.jsonl"], "test: 1 file, such as test.jsonl\n.*train.jsonl"),
        (["train/a.jsonl", "train/b.jsonl", "dev/a.jsonl"], "train: 2 files, such as train/a.jsonl"),
        (["wiki.train.txt", "wiki.valid.txt"], "valid: 1 file, such as wiki.valid.txt"),
        (["train_1.jsonl", "train_2.jsonl"], None),
        (["latest.jsonl", "contest.jsonl"], None),
        (["testing.md", "setup.md"], None),
    ],
)
def test_a_folder_s_splits_are_not_mixed(tmp_path, names, listed):
    for name in names:
        write(Path("set", name), ROWS[:1])
    if listed:
        with pytest.raises(UserError, match=f"(?s)set has several splits.*{listed}$"):
            load(tmp_path, data="set")
    else:
        assert len(load(tmp_path, data=str(tmp_path / "set")).train[0].rows) == len(names)


def test_check_and_init_fail_when_no_memory_plan_fits(capsys):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4}
    shape |= {"num_attention_heads": 32, "vocab_size": 32000, "model_type": "llama"}
    write(write_tokenizer("large") / "config.json", [shape])  # and no weights
    write(Path("config.yaml"), choose(write(Path("rows.jsonl"), ROWS), "large", {}, gpu_gib=8).yaml)
    with pytest.raises(UserError, match="No memory plan fits a GPU of 1 GiB.*What helps"):
        check("config.yaml", gpu_gib=1)
    assert "Ready to train" not in capsys.readouterr().out
    with pytest.raises(UserError, match="No memory plan fits"):
        choose("rows.jsonl", "large", {}, gpu_gib=1)
    full = {"lora.enable": False}
    with pytest.raises(UserError, match="No memory plan fits"):
        choose("rows.jsonl", "large", full, gpu_gib=8)
    assert choose("rows.jsonl", "large", full | {"parallel.dp_shards": 8}, gpu_gib=8)

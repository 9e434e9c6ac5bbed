"""`finetune init`, and the warnings about a run's length."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from finetune.args import LoraArgs, TrainArgs
from finetune.commands.check import check
from finetune.commands.cli import run_command
from finetune.commands.export import export
from finetune.commands.init import init
from finetune.data.packing import length_warnings, plan_steps
from finetune.errors import UserError
from finetune.inference.teacher import Teacher
from finetune.tasks.inputs import open_inputs
from finetune.tuning import choose as rules
from finetune.tuning.choose import choose
from tests.family_tokenizers import write_family_tokenizer
from tests.test_utils import MODEL_PATH, read_metrics, run_training, tiny_args, write_chats
from tests.tiny_models import family_folder, write_model
from tests.tiny_tokenizer import write_tokenizer
from tests.vision.models import noise, seeing_folder

TEXTS = [f"Where has parcel {number} got to?" for number in range(240)]
LABELS = [("lost", "late", "broken")[number % 3] for number in range(240)]
NUMBERS = [str(number) for number in range(240)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(columns, name="tickets.csv", rows=240):
    lines = [columns, *zip(*columns.values(), strict=True)][: rows + 1]
    Path(name).write_text("".join(",".join(line) + "\n" for line in lines))
    return name


def command(line):
    run_command(init, "finetune init", shlex.split(f"{line} --model {MODEL_PATH}"))
    return TrainArgs.load("config.yaml")


def updates_of(args):
    return plan_steps(args, open_inputs(args).datasets.train).total_steps


def test_a_spreadsheet_gets_a_file_that_trains_as_it_says(capsys):
    args = command(table({"text": TEXTS, "category": LABELS}))
    shown = capsys.readouterr().out
    assert args.data.columns == {"prompt": "text", "completion": "category"}
    assert (args.run_dir, args.data.eval_fraction, args.early_stopping.patience) == ("runs/tickets", 0.1, 3)
    assert 80 <= updates_of(args) <= 125
    assert f"in {updates_of(args)} updates" in shown and "will take roughly" in shown
    written = Path("config.yaml").read_text()
    assert written in shown and len(written.splitlines()) < 20

    check("config.yaml")
    assert "Warning" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Nothing is overwritten"):
        command("tickets.csv --epochs 1")
    assert Path("config.yaml").read_text() == written

    losses = read_metrics(run_training(TrainArgs.load("config.yaml", {"max_steps": 5})), "eval_loss", "eval")
    assert losses[-1] < losses[0]
    assert choose("tickets.csv", MODEL_PATH, {}).args.run_dir == "runs/tickets-2"


def test_an_earlier_adapter_s_shape_is_followed():
    shape = {"lora.rank": 2, "lora.scaling": 3.0, "lora.target_modules": "wq", "lora.train_tokens": "2"}
    first = run_training(
        tiny_args("first", shape | {"data.system": "Sort.", "chat_template": "chatml"}, max_steps=1)
    )
    data = table({"text": TEXTS, "label": LABELS}, rows=30)
    args = command(f"{data} --resume.path {first} --max_steps 1")
    assert (args.lora, args.data.system) == (TrainArgs.load(first / "args.yaml").lora, "Sort.")
    assert (args.chat_template, args.resume.load) == ("chatml", "weights")
    export(str(run_training(args)), "merged")
    assert choose(data, "merged", {}).args.data.system == "Sort."
    own = table({"system": LABELS, "prompt": TEXTS, "answer": LABELS}, "own.csv", 30)
    assert choose(own, "merged", {}).args.data.inherited == ["system"]  # so no row need use it


def test_a_prompt_with_two_labels_is_told_of(capsys):
    command(table({"text": TEXTS[:200] + TEXTS[:40], "label": LABELS}))
    assert re.search(r"3\d rows answer an earlier prompt differently", capsys.readouterr().out)


def test_one_long_row_is_dropped_and_does_not_spoil_a_small_file():
    data = table({"prompt": ["long " * 900, *TEXTS[1:60]], "answer": LABELS[:60]})
    choice = choose(data, MODEL_PATH, {})
    assert updates_of(choice.args) >= 50 and re.search("too_long: drop +# 1 outlier", choice.yaml)
    with pytest.raises(UserError, match="`data.too_long`.*\n.*line 2"):
        choose(data, MODEL_PATH, {"seq_len": 256})
    assert choose(data, MODEL_PATH, {"seq_len": 0, "data.too_long": "stop"}).args.seq_len > 4500


def test_a_constant_is_no_answer_and_a_template_s_slip_is_named():
    with pytest.raises(SystemExit, match="--data.columns.text NAME"):
        command(table({"text": TEXTS, "language": ["en"] * 240}))
    with pytest.raises(SystemExit, match="from `Txt`, and the row has no such column"):
        command(table({"text": TEXTS, "label": LABELS}) + " --data.prompt_template 'Sort: {Txt}'")
    assert command("tickets.csv --data.columns.text text").data.data == "tickets.csv"


def test_overrides_win_and_come_back_from_the_file_as_they_were_typed():
    system = 'Say "no": #1\n\tcafé\xa0\u2028 {x} \\n'
    overrides = {"data.system": system, "run_dir": "010", "optim": "{lr: 1e-4}", "max_steps": "40"}
    overrides |= {"lora.target_modules": "wq,wv", "batch_size": "2", "seed": "0", "lora.rank": 4}
    choice = choose(table({"text": TEXTS, "label": LABELS}), MODEL_PATH, overrides)
    Path("config.yaml").write_text(choice.yaml)
    args = TrainArgs.load("config.yaml")
    assert args == choice.args
    assert (args.optim.lr, args.max_steps, args.epochs, args.eval_freq) == (1e-4, 40, None, 8)
    by_another_reader = yaml.safe_load(choice.yaml)
    assert (by_another_reader["data"]["system"], by_another_reader["run_dir"]) == (system, "010")
    assert "#" not in re.search(".*lr:.*", choice.yaml)[0]  # our reason is not given for their value


@pytest.mark.parametrize("flags", ["--no_eval", "--no_ckpt", "--eval_freq 0", "--data.eval_fraction 0"])
def test_early_stopping_is_left_out_where_it_cannot_work(flags):
    assert command(f"{table({'text': TEXTS, 'label': LABELS})} {flags}").early_stopping.patience == 0


def test_chatml_is_set_only_if_the_template_cannot_hold_the_rows():
    call = {"type": "function", "function": {"name": "track", "arguments": "{}"}}
    reply = {"role": "assistant", "tool_calls": [call]}
    tools = [{"type": "function", "function": {"name": "track", "parameters": {}}}]
    rows = [{"messages": [{"role": "user", "content": text}, reply], "tools": tools} for text in TEXTS[:8]]
    Path("calls.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert choose("calls.jsonl", MODEL_PATH, {}).args.chat_template == "chatml"
    assert choose(write_chats("chats.jsonl", [("Why?", "lost")]), MODEL_PATH, {}).args.chat_template == ""


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
def test_reasoning_is_switched_off_only_if_no_row_has_any(template):
    model = write_model(Path("model"), "qwen3", vocab_size=512, max_position_embeddings=4096)
    shutil.copytree(write_family_tokenizer(Path("tokenizer"), template), model, dirs_exist_ok=True)
    chats = list(zip(TEXTS[:8], LABELS, strict=False))
    choice = choose(write_chats("plain.jsonl", chats), str(model), {})
    assert yaml.safe_load(choice.yaml)["chat_template_kwargs"] == {"enable_thinking": False}
    chats[5] = ("Why?", "<think>\nHmm\n</think>\n\nlost")
    assert not choose(write_chats("thoughts.jsonl", chats), str(model), {}).args.chat_template_kwargs


def test_plain_text_and_a_handful_of_rows():
    Path("book.txt").write_text(" ".join(TEXTS))
    args = choose("book.txt", MODEL_PATH, {}).args
    assert (args.data.data, args.data.instruct_data) == ("book.txt", "") and updates_of(args) >= 50
    args = choose(table({"text": TEXTS[:8], "label": LABELS[:8]}), MODEL_PATH, {}).args
    assert (args.epochs, args.data.eval_fraction, args.eval_freq) == (rules.MOST_EPOCHS, 0, 0)


def test_the_base_is_quantised_only_as_far_as_the_card_needs():
    shape = {"hidden_size": 4096, "intermediate_size": 67584, "num_hidden_layers": 8}  # a 7B's weights
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32000, "model_type": "llama"}
    (write_tokenizer("7B") / "config.json").write_text(json.dumps(shape))  # and no weights
    data = table({"text": TEXTS, "label": LABELS}, rows=30)
    chosen = [choose(data, "7B", {}, gib).args for gib in (24, 12, 8)]
    assert [args.base_dtype for args in chosen] == ["", "float8", "nf4"]
    assert chosen[0].optim.lr == 3e-4


def test_every_bad_row_is_listed_as_there_is_no_file_to_check_yet():
    with pytest.raises(SystemExit, match="also lines 7-10") as refusal:
        command(table({"prompt": TEXTS, "answer": [""] * 9 + LABELS[9:]}))
    assert "finetune check" not in str(refusal.value)


def test_more_than_a_few_rows_beyond_the_context_are_not_dropped():
    data = table({"prompt": ["long " * 100 + text for text in TEXTS[:9]] + TEXTS[9:], "answer": LABELS})
    with pytest.raises(UserError, match=r"`seq_len` \(256\).*`data.too_long`.*\(9 rows\)"):
        choose(data, str(family_folder("qwen3")), {})


def test_one_outlier_does_not_set_the_size_of_every_step():
    sizes = np.full(200, 50)
    assert rules.seq_len_for(np.append(sizes, 900), step=384, packs=1) == 1024
    assert rules.seq_len_for(np.append(sizes, 9000), step=384, packs=1) == 384
    assert rules.seq_len_for(np.append(sizes, [9000] * 5), step=384, packs=1) == 9088
    assert rules.learning_rate(576, LoraArgs(enable=False)) == rules.learning_rate(576, LoraArgs()) / 10


@pytest.mark.parametrize(
    ("rows", "settings", "warning"),
    [
        (240, {"epochs": 3}, r"only 1\d updates"),
        (240, {"max_steps": 5, "num_microbatches": 4}, "only 5 updates"),
        (20, {"max_steps": 100}, r"each row 2\d\d times"),
        (240, {"seq_len": 64, "max_steps": 40}, r"only 16.7% of the data"),
    ],
)
def test_a_given_length_that_does_not_fit_the_data_is_warned_of(rows, settings, warning):
    data = write_chats("chats.jsonl", zip(TEXTS[:rows], LABELS, strict=False))
    args = TrainArgs.load(None, {"model_id_or_path": MODEL_PATH, "data.instruct_data": data} | settings)
    sources = open_inputs(args).datasets.train
    [message] = length_warnings(args, sources, plan_steps(args, sources))
    assert re.search(warning, message)


def test_training_warns_of_its_length_and_of_a_loss_that_rose(caplog):
    run_training(tiny_args("fine"))
    assert "The run sees only" in caplog.text and "rose" not in caplog.text
    unlike = {"max_steps": 10, "data.instruct_data": write_chats("same.jsonl", [("Why?", "a" * 50)])}
    losses = read_metrics(run_training(tiny_args("worse", unlike)), "eval_loss", "eval")
    assert losses[-1] > losses[0] and "The eval loss rose" in caplog.text


def test_pairs_get_a_preference_loss_and_a_lower_rate():
    data = table({"prompt": TEXTS, "chosen": LABELS, "rejected": NUMBERS}, rows=12)
    args = choose(data, MODEL_PATH, {"preference.beta": 0.2}).args
    assert (args.preference.loss, args.preference.sft_weight, args.optim.lr) == ("dpo", 1, 5e-4)
    named = table(
        {"Question": TEXTS, "Good answer": LABELS, "Bad answer": LABELS[1:] + LABELS[:1]}, "named.csv", 12
    )
    mapped = command(f"{named} --data.columns.chosen 'Good answer' --data.columns.rejected 'Bad answer'")
    assert (mapped.preference.loss, mapped.data.columns["rejected"]) == ("dpo", "Bad answer")
    assert choose(named, MODEL_PATH, {"data.columns": json.dumps(mapped.data.columns)}).args == mapped
    assert choose(data, MODEL_PATH, {"preference.loss": "orpo"}).args.preference.sft_weight == 0
    assert choose(data, MODEL_PATH, {"data.columns.completion": "chosen"}).args.preference.loss == ""


def test_a_built_in_reward_gets_its_settings_from_the_replies(capsys):
    args = command(table({"text": TEXTS, "category": LABELS}) + " --reinforcement.rewards match")
    inputs = open_inputs(args)
    source = inputs.datasets.train[0]
    assert args.data.columns == {"prompt": "text", "completion": "category"}
    assert source.targets.max() < args.reinforcement.max_tokens <= 2 * source.targets.max() + 4
    assert args.max_steps == -(-len(source.rows) // 4) and args.optim.schedule == "constant"
    check("config.yaml", dump="dump.jsonl")
    shown = capsys.readouterr().out
    assert f"{args.max_steps} steps of 8 answers to each of 4 prompts" in shown
    first = json.loads(Path("dump.jsonl").read_text().splitlines()[0])
    assert f"Expected reply: {first['expected']}\n" in shown and first["expected"] in LABELS


def test_init_and_check_do_not_run_a_rewards_file(capsys):
    Path("rewards.py").write_text("open('ran', 'w')\ndef short(completions, **columns): ...\n")
    flags = " --reinforcement.rewards rewards.py:short --reinforcement.max_tokens 8"
    command(table({"question": TEXTS, "hint": TEXTS[::-1]}) + flags)
    check("config.yaml")
    assert "Columns for the rewards: question, hint" in capsys.readouterr().out
    assert not Path("ran").exists()


def test_small_images_get_one_tile_and_check_gives_their_cost(capsys):
    for number in range(24):
        noise(8, 6, number).save(f"{number}.png")
    data = table({"file": [f"{number % 24}.png" for number in range(48)], "team": LABELS[:48]})
    choice = choose(data, str(seeing_folder("smolvlm")), {}, image_folder=".")
    assert choice.args.data.columns == {"images": "file", "completion": "team"}
    assert (choice.args.data.image_size, choice.args.data.image_folder) == (8, ".")
    assert "at most 8 pixels long" in choice.yaml and "a model 1 wide" not in choice.yaml
    Path("config.yaml").write_text(choice.yaml)
    check("config.yaml")
    shown = capsys.readouterr().out
    assert "24 distinct images of 4 tokens each, 96 in all" in shown and "(4 image tokens)" in shown
    assert not choose(
        table({"text": TEXTS, "team": LABELS}), MODEL_PATH, {}, image_folder="."
    ).args.data.image_folder


def test_a_teacher_is_checked_and_takes_its_memory(monkeypatch):
    data, given = table({"prompt": TEXTS}), {"reinforcement.max_tokens": 8}
    with pytest.raises(UserError, match="has other tokens"):
        choose(data, MODEL_PATH, given | {"reinforcement.teacher": str(seeing_folder("smolvlm"))})
    given["reinforcement.teacher"] = MODEL_PATH
    Path("config.yaml").write_text(choose(data, MODEL_PATH, given).yaml)
    check("config.yaml", gpu_gib=24)
    monkeypatch.setattr(Teacher, "nbytes", 24 * 2**30)
    with pytest.raises(UserError, match="beside a teacher of 24.0 GiB"):
        check("config.yaml", gpu_gib=24)

"""`finetune eval`: the loss of training and of transformers, and the marking of answers."""

import json
import math
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.data.types import Conversation
from finetune.errors import UserError
from finetune.tasks.graders import grade_calls
from finetune.tasks.replies import parse_calls
from tests.data.test_tokenize_mistral import NAMES, write_mistral
from tests.inference.test_generate import (
    TOOL,
    finetune,
    read_lines,
    script_answers,
    trained,
    tuned_in_peft,
    user,
)
from tests.test_utils import (
    EVAL_DATA_PATH,
    MODEL_PATH,
    last_checkpoint,
    read_metrics,
    run_training,
    tiny_args,
)

WEATHER = {"name": "weather", "arguments": {"city": "Oslo", "days": 1}}


def scores(tmp_path, *argv):
    finetune("eval", *argv, "--param_dtype", "float32", "--out", tmp_path / "scores.json")
    return json.loads((tmp_path / "scores.json").read_text())


def calling(*functions):
    calls = [{"id": f"call0000{i}", "type": "function", "function": f} for i, f in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls, "weight": 1}


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)


@pytest.mark.parametrize("kind", ["lora", "experts", "full", "held_out"])
def test_base_and_tuned_losses_are_the_runs_first_and_last(tmp_path, kind):
    held_out = {"data.eval_fraction": 0.2, "data.eval_instruct_data": ""}
    run = run_training(tiny_args(tmp_path / "run", held_out)) if kind == "held_out" else trained(kind)
    got = scores(tmp_path, run)
    losses = [got["base"]["loss"], got["tuned"]["loss"]]
    assert losses == pytest.approx(read_metrics(run, "eval_loss", "eval"), abs=1e-4)
    assert got["tuned"]["perplexity"] == pytest.approx(math.exp(losses[1]))


def test_a_checkpoint_away_from_its_run_still_knows_its_base(tmp_path):
    moved = shutil.copytree(last_checkpoint(trained("full")), tmp_path / "moved")
    first_loss = read_metrics(trained("full"), "eval_loss", "eval")[0]
    got = scores(tmp_path, moved, "--data", EVAL_DATA_PATH)
    assert got["base"]["loss"] == pytest.approx(first_loss, abs=1e-4)


def test_loss_on_a_file_matches_peft(tmp_path):
    model, losses = tuned_in_peft("lora"), []
    tokenizer = AutoTokenizer.from_pretrained(last_checkpoint(trained("lora")) / "peft")
    for row in read_lines(EVAL_DATA_PATH):
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(prompt + tokenizer.encode(row["messages"][1]["content"] + "<|im_end|>"))
        logits = model(input_ids=ids[None]).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none").tolist()
    got = scores(tmp_path, trained("lora"), "--data", EVAL_DATA_PATH, "--compare", "false")
    assert got["tuned"]["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4) and "base" not in got


def test_each_reply_is_marked_and_shown(tmp_path, monkeypatch, capsys):
    result, said = {"role": "tool", "content": "wet"}, {"role": "assistant", "content": "Yes."}
    chats = [[user("Rain?"), calling(WEATHER), result, said], [user("Sun?"), calling(WEATHER)]]
    rows = [{"messages": chat, "tools": [TOOL]} for chat in chats] + [{"text": "Not asked."}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prompts = script_answers(monkeypatch, [tagged(WEATHER).replace(": ", ":"), " Yes.", "Sunny."])
    options = ["--chat_template", "chatml", "--show", 1, "--batch_size", 1]
    got = scores(tmp_path, MODEL_PATH, "--data", tmp_path / "data.jsonl", *options)
    assert prompts[0].endswith("Rain?<|im_end|>\n<|im_start|>assistant\n")
    assert [(row["line"], row["tuned"]["right"]) for row in got["replies"]] == [
        (1, True),
        (1, True),
        (2, False),
    ]
    assert got["tuned"]["right_calls"] == {"count": 1, "of": 2}
    assert got["tuned"]["exact_answers"] == {"count": 1, "of": 1}
    shown = capsys.readouterr().out
    assert shown.startswith("Prompt:   Rain?\nExpected: <tool_call>") and "1/2 (50%)" in shown


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith(".v1")])
def test_calls_as_mistral_common_writes_them(tmp_path, name):
    write_mistral(tmp_path, name)
    tokenizer, functions = load_tokenizer(tmp_path), [WEATHER, {"name": "time", "arguments": {}}]
    (sample,) = tokenizer.encode_conversation(
        Conversation([user("Rain?"), calling(*functions)], [TOOL]), set()
    )
    assert parse_calls(tokenizer.decode(sample.tokens[sample.trained][:-1])) == functions


def with_days(days):
    return {"name": "weather", "arguments": {"days": days, "city": "Oslo"}}


LLAMA = '{"name": "weather", "parameters": {"city": "Oslo", "days": 1}}'


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        ("<think>Hm.</think> One moment. " + tagged(with_days(1.0)), tagged(WEATHER), True),
        (tagged(with_days(2), WEATHER), tagged(WEATHER, with_days(2)), True),
        (tagged(with_days(True)), tagged(WEATHER), False),
        (tagged(with_days("1")), tagged(WEATHER), False),
        (tagged(WEATHER | {"name": "time"}), tagged(WEATHER), False),
        (tagged(WEATHER, WEATHER), tagged(WEATHER), False),
        (tagged(WEATHER).removesuffix("</tool_call>"), tagged(WEATHER), False),
        (tagged(WEATHER) + "<tool_call>{</tool_call>", tagged(WEATHER), False),
        pytest.param("<tool_call>" + "[" * 10**5 + "</tool_call>", tagged(WEATHER), False, id="deep"),
        (json.dumps(WEATHER), tagged(WEATHER), False),
        ("<|python_tag|>" + LLAMA.replace(", ", ","), LLAMA, True),
        ('{"name":"Ada"}', '{"name": "Ada"}', False),  # not a call, so compared as text
        ("4", "<think>2 + 2</think>\n4", True),
    ],
)
def test_what_counts_as_right(answer, reply, right):
    assert grade_calls(answer, reply).mistake == ("" if right else "differs")


def test_bad_data_is_refused_unless_skipped(tmp_path):
    (data := tmp_path / "data.jsonl").write_text('{"text": "a"}\n{"colour": "red"}\n{"text": "b"}\n')
    for argv, message in [
        ([], "Name a file with --data"),
        (["--data", data], "line 2"),
        (["--data", data, "--data.on_error", "skip", "--generate"], "needs conversations"),
        (["--data", data, "--optim.lr", 1], "not an option"),
    ]:
        with pytest.raises(UserError, match=message):
            finetune("eval", MODEL_PATH, *argv)
    assert scores(tmp_path, MODEL_PATH, "--data", data, "--data.on_error", "skip")["tuned"]["loss"] > 1

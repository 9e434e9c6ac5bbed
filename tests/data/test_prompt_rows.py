"""Rows whose prompts the model answers itself, for a reward or a teacher."""

from itertools import islice

import pytest

from finetune.args import TrainArgs
from finetune.data.dataset import load_datasets
from finetune.data.packing import plan_steps, train_packer
from finetune.data.tokenize.jinja import PROBE_TOOL
from finetune.errors import UserError
from finetune.inference.prompts import PromptEncoder
from tests.data.test_support import chat, load_file, tokenizer, write

OWN = "rewards.py:is_right"


def settings(folder, content, reward=OWN, name="rows.jsonl", **more):
    given = {"data.instruct_data": write(folder / name, content), "cache_dir": str(folder / ".cache")}
    return TrainArgs.load(None, given | {"reinforcement.rewards": [reward]} | more)


def load(folder, content, reward=OWN, name="rows.jsonl", **more):
    return load_datasets(settings(folder, content, reward, name, **more), tokenizer())


def prompts(sources):
    return [source.prompt(index) for source in sources for index in range(len(source.rows))]


def test_every_form_gives_the_prompt_of_generate_its_reply_and_its_columns(tmp_path):
    cases = [  # a row, its expected reply, and whether its prompt is a text
        ({"prompt": "One?", "tests": [1, 2.5], "label": 7}, None, True),
        ({"question": "Two?", "answer": "2", "notes": "a long text that no prompt holds"}, "2", True),
        ({"prompt": chat("Three?")["messages"], "solution": "3"}, "3", False),
        (chat("Hi", "Hello", "Four?"), None, False),
        (chat("Hi", "Hello", "Five?", "5"), "5", False),
        ({"prompt": "Six?", "chosen": "6", "rejected": "7"}, "6", True),
        ({"prompt": "Eight?", "tools": [PROBE_TOOL]}, None, True),
    ]
    rows = prompts(load(tmp_path, [row for row, _, _ in cases]).train)
    encoder = PromptEncoder(tokenizer(), "", [])
    for got, (row, expected, is_text) in zip(rows, cases, strict=True):
        assert got.tokens == encoder.of_row(row).tokens
        assert (got.expected, got.is_text, got.columns) == (expected, is_text, row)
    assert rows[3].messages == cases[3][0]["messages"]


def test_a_text_is_asked_or_continued_only_as_the_columns_say(tmp_path):
    rows, encoder = [{"text": "Seven is"}], PromptEncoder(tokenizer(), "", [])
    with pytest.raises(UserError, match="may be a question, or plain text"):
        load(tmp_path, rows)
    for meaning in ("text", "prompt"):
        (got,) = prompts(load(tmp_path, rows, **{f"data.columns.{meaning}": "text"}).train)
        assert got.tokens == encoder.of_row({meaning: "Seven is"}).tokens


def test_an_answer_that_could_not_be_trained_goes_only_to_the_rewards(tmp_path):
    written = [
        {"prompt": "Primes?", "answer": [2, 3], "weight": 0},
        {"problem": "Sum?", "solution": "1 + 1 = 2", "answer": "2"},
        {"prompt": "Sum?", "completion": "3", "label": False},
    ]
    rows = prompts(load(tmp_path, written).train)
    assert [(row.expected, row.columns) for row in rows] == [(None, row) for row in written]


def test_tools_that_the_template_would_drop_are_refused(tmp_path):
    template = write(tmp_path / "plain.jinja", "{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    with pytest.raises(UserError, match=r"(?s)drops `tools`.*line 1"):
        load_datasets(settings(tmp_path, [{"prompt": "Call", "tools": [PROBE_TOOL]}]), tokenizer(template))


def test_a_built_in_reward_needs_a_reply_and_finds_the_labels(tmp_path):
    with pytest.raises(UserError, match=r"(?s)one expected reply.*rows.jsonl, line 3"):
        load(tmp_path, [chat("A", "a"), chat("B", "b"), chat("C", "c", "D")], "match")
    table = "text,category\n" + "".join(f"Ticket number {n},{'ab'[n % 2]}\n" for n in range(8))
    rows = prompts(load(tmp_path, table, "match", "tickets.csv").train)
    assert [row.expected for row in rows] == ["a", "b"] * 4


def test_the_split_is_the_supervised_one_and_the_fingerprint_covers_the_columns(tmp_path):
    def rows(**more):
        return [{"prompt": f"Question {n % 30}", "level": n // 30} | more for n in range(60)]

    def held_out(datasets):
        return datasets.eval[0].rows["line"].tolist()

    split = {"data.eval_fraction": 0.3}
    plain, changed = load(tmp_path, rows(), **split), load(tmp_path, rows(topic="x"), **split)
    supervised = load_file(tmp_path, rows(answer="Yes"), eval_fraction=0.3)
    assert held_out(plain) == held_out(changed) == held_out(supervised)
    assert plain.fingerprint != changed.fingerprint
    assert len(set(plain.reports[0].source.rows["content"])) == 60


def test_a_row_needs_room_for_the_longest_answer(tmp_path):
    row = {"prompt": "Hi"}
    room = len(prompts(load(tmp_path, [row]).train)[0].tokens) + 256 - 1
    assert load(tmp_path, [row], seq_len=room).train[0].longest == room
    with pytest.raises(UserError, match=r"(?s)longer than `seq_len`.*reinforcement.max_tokens"):
        load(tmp_path, [row], seq_len=room - 1)


def test_each_step_has_as_many_prompts_on_any_number_of_ranks(tmp_path):
    args = settings(tmp_path, [{"prompt": "word " * n} for n in range(1, 11)], epochs=2)
    sources = load_datasets(args, tokenizer()).train
    packs = list(islice(train_packer(args, sources), 99))
    assert [len(pack) for pack in packs] == [4] * 5
    assert sorted(row for pack in packs for _, row in pack) == sorted([*range(10)] * 2)
    assert plan_steps(args, sources, data_ranks=3).total_steps == 5

import random

import numpy as np
import pytest

from finetune.data.args import DataArgs
from finetune.data.read.sources import parse_sources
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.errors import UserError
from tests.data.test_support import chat, jsonl, load, load_file, samples, tokenizer, trained_texts, write
from tests.tiny_tokenizer import write_tokenizer

ROWS = [chat(f"Question {number}", f"Answer {number}") for number in range(200)]
BROKEN = (
    jsonl(ROWS[:1])
    + '{"messages": [{"role": "user"\n'
    + jsonl([chat("Hello?"), {"messages": [{"role": "usr", "content": "Hi"}]}, ROWS[1]])
)


def test_paths_with_colons_commas_and_spaces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["E:/data/x.jsonl", "a, b.jsonl", "at 12:30", "a"]
    for name in names:
        write(tmp_path / name, ROWS[:1])
    items = ["E:/data/x.jsonl", "a, b.jsonl:0.5", "at 12:30", " a : 2 "]
    for value in (items, ",".join(items) + ","):
        specs = parse_sources(value, "data")
        assert [(spec.name, spec.weight) for spec in specs] == list(
            zip(names, [None, 0.5, None, 2], strict=True)
        )


@pytest.mark.parametrize(
    "value, message",
    [
        ("row.jsonl", "Did you mean `rows.jsonl`"),
        ("rows.jsonl:half", "not a number"),
        ("rows.jsonl:0", "above 0"),
        ("rows.jsonl:nan", "above 0"),
        ("rows.jsonl,./rows.jsonl", "twice"),
        ("s3://bucket/rows.jsonl", "local file"),
        ("", "no training data"),
    ],
)
def test_bad_sources(tmp_path, monkeypatch, value, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "rows.jsonl", ROWS[:1])
    with pytest.raises(UserError, match=message):
        load(tmp_path, instruct_data=value)


def test_bad_settings(tmp_path):
    with pytest.raises(UserError, match="below 1"):
        DataArgs(eval_fraction=5)
    with pytest.raises(UserError, match="Did you mean `prompt: Frage`"):
        DataArgs(columns={"Frage": "prompt"})
    with pytest.raises(UserError, match="no row uses"):
        load_file(tmp_path, ROWS[:1], columns={"system": "persona"})


def test_a_folder_is_one_source_and_a_missing_weight_is_one(tmp_path):
    write(tmp_path / "set/b/c.csv", "prompt,completion\nQ,second\n")
    write(tmp_path / "set/a.jsonl", [chat("Q", "first")])
    write(tmp_path / "set/README.md", "About the data")
    write(tmp_path / "set/.old.jsonl", BROKEN)
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    book = write(tmp_path / "book.txt", "Once")
    datasets = load(tmp_path, data=book, instruct_data=f"{tmp_path / 'set'}:3")
    assert [(source.weight, source.shuffle) for source in datasets.train] == [(1, False), (3, True)]
    assert trained_texts(datasets)[1:] == ["first<|im_end|>", "second<|im_end|>"]
    assert datasets.train[1].place(1) == (str(tmp_path / "set/b/c.csv"), 2)
    assert "not read: README.md" in datasets.summary()
    assert load(tmp_path, data=book).train[0].weight is None


def test_bad_rows_of_all_files_are_reported_at_once_or_skipped(tmp_path):
    files = {key: write(tmp_path / key, BROKEN) for key in ("instruct_data", "eval_instruct_data")}
    for _ in ("built", "cached"):
        with pytest.raises(
            UserError, match="(?s)on_error.*not valid JSON.*no assistant reply.*unknown role"
        ) as error:
            load(tmp_path, **files)
        assert all(
            f"{file}, line {line}" in str(error.value) for file in files.values() for line in (2, 3, 4)
        )
    datasets = load(tmp_path, **files, on_error="skip")
    assert trained_texts(datasets) == ["Answer 0<|im_end|>", "Answer 1<|im_end|>"]
    assert datasets.summary().count("1 row skipped") == 3 and not datasets.eval
    assert (tmp_path / "instruct_data").read_text() == BROKEN
    assert load(tmp_path, **files, on_error="skip", no_eval=True).eval == []


def test_too_long(tmp_path):
    rows = [*ROWS[:3], chat("Q", "z" * 100), chat("z" * 100, "A")]
    dropped = load_file(tmp_path, rows, seq_len=50, too_long="drop")
    assert dropped.train[0].rows["line"].tolist() == [1, 2, 3] and "2 rows dropped" in dropped.summary()
    cut = load_file(tmp_path, rows, seq_len=50, too_long="truncate")
    assert cut.train[0].sizes[-1] == 50 and trained_texts(cut)[-1] == "z" * cut.train[0].targets[-1]
    assert "1 row dropped (line 5)" in cut.summary() and "1 row (line 4): cut" in cut.summary()
    with pytest.raises(UserError, match=r"(?s)Raise it to \d+.*line 4.*line 5") as error:
        load_file(tmp_path, rows, seq_len=50, too_long="stop", on_error="skip")
    enough = int(str(error.value).split("Raise it to ")[1].split()[0])
    assert load_file(tmp_path, rows, seq_len=enough, too_long="stop").train[0].sizes.max() == enough


@pytest.mark.parametrize(
    "content, message",
    [
        ([ROWS[0]] * 3 + [chat("Q", "z" * 99), {}] * 2, "4 of 7 rows"),
        ("", "no usable rows"),
        ("[]", "no usable"),
    ],
)
def test_losing_most_of_a_source_is_an_error(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load_file(tmp_path, content, seq_len=50, too_long="drop", on_error="skip")


@pytest.mark.parametrize("seq_len", [1, 2, 7, 32, 64])
def test_each_token_of_a_text_is_a_target_once(tmp_path, seq_len):
    texts = ["z" * length for length in range(1, 70)]
    source = load_file(tmp_path, [{"text": text} for text in texts], setting="data", seq_len=seq_len).train[0]
    parts = samples(source)
    assert source.sizes.tolist() == [len(part.tokens) - 1 for part in parts] and source.sizes.max() == seq_len
    assert source.targets.tolist() == [part.trained.sum() for part in parts] and source.targets.min() >= 1
    for text, start, end in zip(texts, source.row_starts[:-1], source.row_starts[1:], strict=True):
        targets = np.concatenate([part.tokens[part.trained] for part in parts[start:end]])
        assert targets.tolist() == tokenizer().encode_text(text, set()).tokens[1:].tolist()


def test_a_split_conversation_is_one_row(tmp_path):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.last or m.role == 'user' else m.content[:1] }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    forgetful = load_tokenizer(write_tokenizer(tmp_path / "model", chat_template=template))
    rows = [ROWS[0], chat("a", "first", "b", "z" * 50), chat("a", "first", "b", "second")]
    assert load_file(tmp_path, rows, using=forgetful).train[0].row_starts.tolist() == [0, 1, 3, 5]
    source = load_file(tmp_path, rows, using=forgetful, seq_len=50, too_long="drop").train[0]
    assert source.row_starts.tolist() == [0, 1, 3] and source.place(2)[1] == 3
    assert forgetful.decode(source.sample(2).tokens).endswith("second<|im_end|>")


def test_the_eval_split_is_stable_and_keeps_duplicates_together(tmp_path):
    def sides(rows, **options):
        datasets = load_file(tmp_path, rows, eval_fraction=0.2, **options)
        texts = [
            [tokenizer().decode(s.tokens) for s in samples(x[0])] for x in (datasets.train, datasets.eval)
        ]
        assert len(texts[0]) + len(texts[1]) == len(rows)
        return set(texts[0]), set(texts[1])

    train, held = sides(ROWS)
    assert 25 <= len(held) <= 55 and not train & held
    assert sides(random.Random(0).sample(ROWS * 2, 400), using=tokenizer("")) == (train, held)
    fewer_train, fewer_held = sides(ROWS[:100])
    assert fewer_train < train and fewer_held < held
    assert len(load_file(tmp_path, ROWS[:3], eval_fraction=1e-6).eval[0].rows) == 1
    with pytest.raises(UserError, match="every row"):
        load_file(tmp_path, ROWS[:1] * 2, eval_fraction=0.1)


def test_the_fingerprint_follows_the_training_tokens_and_not_the_files(tmp_path):
    rows = [chat("a", "b", "c", "d"), ROWS[0]]
    first = load_file(tmp_path, rows).fingerprint
    assert load_file(tmp_path, "\n\n" + jsonl(rows), "moved.json", seq_len=99).fingerprint == first
    others = [
        load_file(tmp_path, rows[::-1]),
        load_file(tmp_path, [rows[0] | {"only_last": True}, rows[1]]),
        load_file(tmp_path, [chat("a", "b", "c", "e"), rows[1]]),
        load_file(tmp_path, rows, seq_len=20, too_long="truncate"),
        load(tmp_path, instruct_data=write(tmp_path / "weighted", rows) + ":2"),
    ]
    assert len({first, *(other.fingerprint for other in others)}) == 6

"""Tables in one JSON object, bare lists of messages, and Arrow."""

import json

import pytest

from finetune.errors import UserError
from tests.data.test_read import PAIRS, ROWS, records
from tests.data.test_support import as_lists, jsonl, load, load_file, trained_texts, write

NAMES = ("question", "answer")
RECORDS = [dict(zip(NAMES, pair, strict=True)) for pair in PAIRS]


def by_column(rows, labels):
    return {name: {label: row[name] for label, row in zip(labels, rows, strict=True)} for name in NAMES}


def lists(reshape):
    return jsonl([reshape(message) for message in row["messages"]] for row in ROWS)


LAYOUTS = {
    "columns": json.dumps(by_column(RECORDS, ["7", "2", "10"]), indent=2),
    "edited": json.dumps({"version": 2, "input": {"1": ""}, **by_column(RECORDS, "123")}),
    "joined": jsonl([by_column(RECORDS[:1], "0"), by_column(RECORDS[1:], "01")]),
    "index": json.dumps(dict(enumerate(RECORDS))),
    "named index": json.dumps(dict(zip("abc", RECORDS, strict=True))),
    "split": json.dumps({"columns": NAMES, "index": [0, 1, 2], "data": PAIRS}),
    "table": json.dumps({"schema": {"fields": []}, "data": RECORDS}),
    "column lists": json.dumps({name: [row[name] for row in RECORDS] for name in NAMES}),
    "content first": lists(lambda message: dict(sorted(message.items()))),
    "long id first": lists(lambda message: {"id": "x" * 70_000, **message}),
    "value first": lists(lambda message: {"value": message["content"], "From": message["role"]}),
    "rows with a role": json.dumps([{"role": "user", **row} for row in RECORDS]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_clean_files_tokens(tmp_path, layout):
    assert as_lists(load_file(tmp_path, LAYOUTS[layout], "a.json")) == as_lists(load_file(tmp_path, ROWS))


def test_what_only_resembles_a_table_or_a_message(tmp_path):
    row = {"prompt": "Rank them.", "completion": {"0": "tea", "1": "coffee"}}
    assert trained_texts(load_file(tmp_path, [row])) == [json.dumps(row["completion"]) + "<|im_end|>"]
    subtitles = {
        "instruction": "Translate.",
        "input": {"1": "Ja", "2": "Nein"},
        "output": {"1": "Yes", "2": "No"},
    }
    assert len(records(jsonl([subtitles]))) == 1
    assert len(records(json.dumps([{"text": "A tale.", "from": "a book"}] * 2))) == 2
    assert len(records(jsonl([["Hi", "Hello"]] * 3))) == 3


def test_a_table_that_cannot_be_read_names_the_fix(tmp_path):
    huge = by_column([{"question": "x" * 4_100_000, "answer": "y"}] * 2, "01")
    for table in (by_column(RECORDS, "abc"), huge):
        with pytest.raises(UserError, match='orient="records"'):
            load_file(tmp_path, [table], on_error="skip")


def arrow_bytes(table, kind="new_stream"):
    arrow = pytest.importorskip("pyarrow")
    sink = arrow.BufferOutputStream()
    table = arrow.Table.from_pylist(table) if isinstance(table, list) else table
    with getattr(arrow.ipc, kind)(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue().to_pybytes()


def save_to_disk(folder):
    shards = {"data-00000-of-00002.arrow": ROWS[:1], "data-00001-of-00002.arrow": ROWS[1:]}
    for name, rows in (shards | {"cache-0a1b.arrow": ROWS}).items():
        write(folder / name, arrow_bytes(rows))
    write(folder / "state.json", json.dumps({"_data_files": [{"filename": name} for name in shards]}))
    write(folder / "dataset_info.json", "{}")


def test_a_saved_data_set_is_its_shards_and_splits_are_not_mixed(tmp_path):
    clean = as_lists(load_file(tmp_path, ROWS))
    saved = tmp_path / "saved"
    save_to_disk(saved / "train")
    write(saved / "dataset_dict.json", '{"splits": ["train"]}')
    assert as_lists(load(tmp_path, instruct_data=str(saved))) == clean
    save_to_disk(saved / "test")
    with pytest.raises(UserError, match="(?s)several splits.*test/data.*train/data"):
        load(tmp_path, instruct_data=str(saved))
    assert as_lists(load(tmp_path, instruct_data=str(saved / "test"))) == clean
    (saved / "test/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match="data-00001"):
        load(tmp_path, instruct_data=str(saved / "test"))


def test_arrow_files(tmp_path):
    arrow = pytest.importorskip("pyarrow")
    clean = as_lists(load_file(tmp_path, ROWS))
    texts = arrow.array([[json.dumps(message) for message in row["messages"]] for row in ROWS])
    as_json = arrow.table({"messages": texts.cast(arrow.list_(arrow.json_()))})
    for content in (arrow_bytes(RECORDS, "new_file"), arrow_bytes(as_json)):
        assert as_lists(load_file(tmp_path, content, "a.arrow")) == clean
        with pytest.raises(UserError, match="Arrow file is damaged"):
            load_file(tmp_path, content[:-30], "a.arrow", on_error="skip")

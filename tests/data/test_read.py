import csv
import gzip
import io
import json
import random

import pytest

from finetune.data.read import json_rows
from finetune.data.read import records as documents
from finetune.data.read.records import MAX_ROW_CHARS, FileError, Note, ReadOptions
from finetune.data.read.sources import read_rows
from finetune.data.types import RowError
from finetune.errors import UserError
from tests.data.test_support import as_lists, chat, jsonl, load_file, samples, tokenizer, trained_texts

PAIRS = [("Is the crêperie open?", "Yes; until 9, then no."), ("Code?", "007"), ('Say "ja".', "„Ja“\nso")]
ROWS = [chat(*pair) for pair in PAIRS]
ALPHABET = [*"ab ,;|\t\n\"'\\{}[]:é語😀\u2028\x85", "null", "NA", "1e3", "\n{", '"}', "\n\n"]


def table(pairs, header=("question", "answer"), **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows([header, *pairs])
    return output.getvalue()


def records(content, suffix=".jsonl", setting="instruct_data"):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    return [
        record
        for record in read_rows(file, suffix, ReadOptions(setting))
        if not isinstance(record.value, Note)
    ]


def random_text(rng):
    return "x" + "".join(rng.choices(ALPHABET, k=rng.choice([0, 3, 12, 12, 12, 6000])))


SAVED = {
    "windows.jsonl": "\ufeff" + jsonl(ROWS).replace("\n", "\r\n\r\n").strip(),
    "joined.jsonl": "".join("\ufeff" + jsonl([row]) for row in ROWS) + "\x1a",
    "powershell.jsonl": jsonl(ROWS).encode("utf-16"),
    "unmarked.jsonl": jsonl(ROWS).encode("utf-16-be"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.jsonl": json.dumps(ROWS),
    "lists.jsonl": jsonl(row["messages"] for row in ROWS),
    "lines.json": jsonl(ROWS),
    "misnamed.csv": jsonl(ROWS),
    "misnamed.txt": table(PAIRS, delimiter="\t").encode("utf-16"),
    "misnamed.json": table(PAIRS),
    "misnamed.parquet": jsonl(ROWS),
    "zipped": gzip.compress(jsonl(ROWS).encode()),
    "zipped.csv.gz": gzip.compress(table(PAIRS).encode("utf-8-sig")),
    "ansi.csv": table(PAIRS).replace("\nso", "\r\nso").encode("cp1252"),
    "titled.csv": "\ufeffsep=;\r\nText;\r\n" + table(PAIRS, ("Question ", "ANSWER"), delimiter=";") + ";\r\n",
    "indexed.csv": table([(i, *pair, "") for i, pair in enumerate(PAIRS)], ("", "prompt", "response", "")),
    "joined.csv": table(PAIRS[:1]) + "\ufeff" + table(PAIRS[1:]),
    "messages.csv": table([(json.dumps(row["messages"]),) for row in ROWS], ("messages",)),
    "halves.csv": table([[json.dumps([message]) for message in row["messages"]] for row in ROWS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_container_gives_the_clean_files_tokens(tmp_path, name):
    clean = load_file(tmp_path, ROWS)
    assert trained_texts(clean) == [answer + "<|im_end|>" for _, answer in PAIRS]
    assert as_lists(load_file(tmp_path, SAVED[name], name)) == as_lists(clean)


def test_parquet_adds_no_null_keys(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = []
    for key in ("city", "port"):
        call = {"function": {"name": "find", "arguments": {key: "Brest"}}}
        tool = {"name": "find", "parameters": {"properties": {key: {"type": "string"}}}}
        rows.append({"messages": [*chat("Hi")["messages"], {"role": "assistant", "tool_calls": [call]}]})
        rows[-1]["tools"] = [tool]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "table")
    content = (tmp_path / "table").read_bytes()
    assert as_lists(load_file(tmp_path, content, "rows.bin")) == as_lists(load_file(tmp_path, rows))
    with pytest.raises(UserError, match="Parquet file is damaged"):
        load_file(tmp_path, content[:-20], on_error="skip")


@pytest.mark.parametrize("seed", range(20))
def test_json_rows_and_lines_survive_any_layout_and_bad_neighbours(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(json_rows, "BLOCK", rng.choice([1, 1000, 1 << 20]))
    in_array, indent = rng.random() < 0.5, rng.choice([None, 1, 4])
    text, expected = "[\n" * in_array, []
    for _ in range(rng.randint(1, 25)):
        row = chat(random_text(rng), random_text(rng))
        written = json.dumps(row, indent=indent, ensure_ascii=rng.random() < 0.5)
        if rng.random() < 0.2:
            written, row = written[: rng.randrange(3, len(written) - 8)], None
        text += "\n" * rng.randint(0, 2)
        expected.append((text.count("\n") + 1, row))
        text += written + "," * in_array + "\n"
    text = (text + "]" * in_array).replace("\n", rng.choice(["\n", "\r\n"]))
    found = records(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert [
        (r.line, None if isinstance(r.value, RowError) else json.loads(r.value)) for r in found
    ] == expected


@pytest.mark.parametrize("seed", range(20))
def test_cells_come_back_as_they_were_written(seed):
    rng = random.Random(seed)
    pairs = [
        (random_text(rng), " " * rng.randint(0, 1) + random_text(rng)) for _ in range(rng.randint(1, 20))
    ]
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    text = table(pairs, delimiter=rng.choice(",;\t|"), quoting=quoting)
    found = records(text.encode(rng.choice(["utf-8", "utf-16"])), rng.choice([".csv", ".txt"]))
    assert [record.value for record in found] == [{"question": q, "answer": a} for q, a in pairs]
    assert found[-1].line == 2 + sum(1 + "".join(pair).count("\n") for pair in pairs[:-1])


@pytest.mark.parametrize("name", SAVED)
def test_damaged_bytes_never_crash_a_reader(name):
    rng = random.Random(name)
    whole = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    for _ in range(40):
        at = rng.randrange(len(whole))
        content = whole[:at] + rng.randbytes(rng.randint(0, 2)) + whole[at + rng.choice([1, 9, 999]) :]
        lines = [record.line for record in records(content, "." + name.rpartition(".")[2])]
        assert lines == sorted(lines)


def test_tables_written_by_hand(tmp_path):
    unquoted = 'prompt\tcompletion\n"Hi" she said\tA 5" nail\n'
    assert records(unquoted, ".tsv")[0].value == {"prompt": '"Hi" she said', "completion": 'A 5" nail'}
    lone = ['"Come in, she said', "Hi", '"Go", he said', 'A 5" nail', '"Yes"']
    for texts in (lone, lone[:2]):
        found = records("text\tlabel\n" + "".join(f"{text}\tcalm\n" for text in texts), ".tsv")
        assert [record.value["text"] for record in found] == texts
    assert records('prompt, completion\nA, "b, c"\n', ".csv")[0].value == {
        "prompt": "A",
        "completion": "b, c",
    }
    assert records("text\none, two\n", ".csv")[0].value == {"text": "one, two"}
    with pytest.raises(UserError, match=r"(?s)more cells than the header.*line 3"):
        load_file(tmp_path, "prompt,completion\na,b\nc,d, and e\n", "a.csv")


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.csv", 'prompt,completion\na,b\nc,"d\ne,f\n', "quoted cell"),
        ("a.tsv", 'prompt\tcompletion\na\t"b\nc\td"\n', "swallows 1 more"),
        ("a.csv", "Frage\na\n", "(?s)data.columns.*Frage"),
        ("a.csv", "prompt,answer,answer\na,b,c\n", "same name"),
        ("a.txt", "Just some prose.\n", "data.data"),
        ("a.json", json.dumps(ROWS).replace('"007"', "007"), "same line cannot be found"),
        ("a.gz", gzip.compress(jsonl(ROWS).encode())[:-12], "cut short"),
        ("a.csv", b"PK\x03\x04 workbook", "Excel"),
        ("a.jsonl", random.Random(0).randbytes(4000), "binary"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_fault_that_hides_rows_is_never_skipped(tmp_path, name, content, cause):
    assert any(isinstance(record.value, FileError) for record in records(content, name[1:]))
    with pytest.raises(UserError, match=cause):
        load_file(tmp_path, content, name, on_error="skip")


def test_rows_past_a_limit_are_refused_and_their_neighbours_kept(tmp_path):
    nested = ['{"a": ' + "[" * depth + "]" * depth + "}\n" for depth in (70, 100_000)]
    huge = jsonl([chat("x" * MAX_ROW_CHARS, "y"), chat(*["x"] * 2002)])
    datasets = load_file(tmp_path, jsonl(ROWS) + "".join(nested) + huge + jsonl(ROWS), on_error="skip")
    assert datasets.train[0].rows["line"].tolist() == [1, 2, 3, 8, 9, 10]
    for phrase in ("2 rows skipped (first: line 4)", "64 levels", "8,000,000 characters", "2,000 messages"):
        assert phrase in datasets.summary()


def test_a_long_text_file_is_cut_at_paragraphs_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "DOCUMENT_CHARS", 100)
    text = "".join(f"[{number}] A question, an answer.\n\n" for number in range(20))
    datasets = load_file(tmp_path, text.replace("\n", "\r\n"), "book.txt", "data")
    parts = [tokenizer().decode(sample.tokens[:-1]) for sample in samples(datasets.train[0])]
    assert "".join(parts) == text and len(parts) > 5 and all(part.endswith(".\n\n") for part in parts)


@pytest.mark.parametrize(
    "text", ["Question, answer\nare words.\n", "# FAQ\n|Question|Answer|\n|a|b|\n", "[1] Notes"]
)
def test_prose_that_resembles_a_table_stays_prose(text):
    assert [record.value for record in records(text, ".txt", "data")] == [{"text": text}]


def test_reading_ends_at_an_oversized_table_row():
    *good, last = records('prompt,completion\na,b\nc,"' + ("d" * 999 + "\n") * 9000, ".csv")
    assert len(good) == 1 and last.line == 3 and "8,000,000 characters" in last.value.cause

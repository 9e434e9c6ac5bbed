"""Columns are known or asked for, and a label has one spelling. All rows are model-written."""

import json

import pytest

from finetune.args import PreferenceArgs, TrainArgs
from finetune.data.args import DataArgs
from finetune.data.dataset import load_datasets
from finetune.errors import UserError
from finetune.inference.prompts import PromptEncoder
from tests.data.test_support import as_lists, chat, load, load_file, tokenizer, trained_texts, write

END = "<|im_end|>"
FERRIES = [f"When does ferry {number} leave?" for number in range(6)]
TIMES = [f"At {number} sharp." for number in range(6)]
NOTES = [f"Ferry {number} is painted blue." for number in range(6)]
TEAMS = ["deck", "galley"] * 3
DIGITS = list("012345")
IMAGES = [f"img/r{number}.png" for number in range(6)]
LINKS = [f"https://example.com/p/{number}.jpg?w=200" for number in range(6)]
QA = {"question": FERRIES, "answer": TIMES}
QUIZ = {"A": ["Oak", "Elm"] * 3, "B": ["Tin", "Zinc"] * 3}
CHATS = [chat(*pair)["messages"] for pair in zip(FERRIES, TIMES, strict=True)]


def rows_of(columns):
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def as_csv(columns, times=1):
    return (
        ",".join(columns) + "\n" + "".join(",".join(row.values()) + "\n" for row in rows_of(columns)) * times
    )


def load_table(folder, table, times=1, **settings):
    """As CSV, if that can hold it."""
    if all(isinstance(cell, str) for cells in table.values() for cell in cells):
        return load_file(folder, as_csv(table, times), "rows.csv", **settings)
    return load_file(folder, rows_of(table) * times, **settings)


def load_pairs(folder, table, **columns):
    data = DataArgs(instruct_data=write(folder / "pairs.jsonl", rows_of(table)), columns=columns)
    args = TrainArgs(data, cache_dir=str(folder / ".cache"), preference=PreferenceArgs("dpo"))
    return load_datasets(args, tokenizer())


def assert_trains(folder, datasets, prompts, answers):
    wanted = [chat(*pair) for pair in zip(prompts, answers, strict=True)]
    assert as_lists(datasets) == as_lists(load_file(folder, wanted, "wanted.jsonl"))


AMBIGUOUS = {
    "a body": ({"Body": NOTES, **QA}, "`Body` would be left out"),
    "a shared passage": ({"passage": NOTES[:1] * 6, **QA}, "`passage` would"),
    "a passage called text": ({"text": NOTES, **QA}, "`text` would"),
    "a body without spaces": ({"本文": [f"船{n}は青く塗られている" for n in DIGITS], **QA}, "`本文` would"),
    "lettered choices": ({"question": FERRIES, **QUIZ, "answer": list("AB") * 3}, "`A`, `B` would"),
    "choices by place": ({"question": FERRIES, **QUIZ, "answer": [0, 1] * 3}, "`A`, `B` would"),
    "a list of choices": (QA | {"alternatives": [["a", "b"]] * 6}, "`alternatives` would"),
    "an unused image": ({"file": IMAGES, **QA}, "`file` would"),
    "images under an id's name": ({"url": LINKS, **QA}, "`url` would"),
    "images with long links": ({"id": [link + "&key=" + "f" * 90 for link in LINKS], **QA}, "`id` would"),
    "images beside labels": ({"url": LINKS, "text": FERRIES, "team": TEAMS}, "could be plain text"),
    "the repeating one first": ({"mr": TEAMS, "ref": TIMES}, "first row is taken for the header"),
    "two texts": ({"source": FERRIES, "target": TIMES}, "no `prompt`"),
    "two kinds of label": ({"text": FERRIES, "deck": TEAMS, "team": TEAMS[::-1]}, "could be plain text"),
    "a constant": ({"text": FERRIES, "language": ["en"] * 6}, "could be plain text"),
    "no header": ({"Where is it?": FERRIES, "deck": TEAMS}, "first row is taken for the header"),
    "a good and a bad answer": ({"question": FERRIES, "pos": TIMES, "neg": NOTES}, "no `prompt`"),
    "two answers": (QA | {"solution": NOTES}, "Both `answer` and `solution`"),
    "a user's id": ({"user": DIGITS, "message": FERRIES, "response": TIMES}, "`message` would"),
    "a dialogue": ({"dialogue": FERRIES, "summary": TIMES, "topic": NOTES}, "messages are plain text"),
    "entities": ({"text": NOTES, "entities": [[{"name": "Ferry"}]] * 6}, "could be plain text"),
    "nested articles": ({"title": TEAMS, "paragraphs": [[{"context": n}] for n in NOTES]}, "no `prompt`"),
    "a topic of 0 or 1": (QA | {"label": list("000001")}, "`label` may or may not rate"),
    "a true or false topic": (QA | {"label": [True, False] * 3}, "`label` may or may not rate"),
    "a number beside messages": ({"messages": CHATS, "label": [0, 1] * 3}, "`label` may or may not rate"),
    "unknown names and a label": ({"Q": FERRIES, "A": TIMES, "label": ["0"] * 6}, "--data.columns.label ''"),
    "images as the prompt": ({"prompt": IMAGES, "answer": TIMES}, "`prompt` holds the names of image"),
    "images with labels": ({"file": IMAGES, "team": TEAMS}, "`file` holds the names of image"),
}
# In 180 rows made of six, every column repeats.
REPEATED = [(kind, 30) for kind in ("a body", "the repeating one first", "two texts", "a constant")]


@pytest.mark.parametrize(("kind", "times"), [*((kind, 1) for kind in AMBIGUOUS), *REPEATED])
def test_ambiguous_columns_are_listed_and_no_flag_is_filled_in(tmp_path, kind, times):
    table, doubt = AMBIGUOUS[kind]
    with pytest.raises(UserError, match=doubt) as refusal:
        load_table(tmp_path, table, times, on_error="skip")
    listing, _, flags = str(refusal.value).partition("\nName the columns with ")
    assert flags.startswith("--data.columns.prompt NAME --data.columns.completion NAME")
    for name, cells in table.items():
        [line] = [line for line in listing.splitlines() if line.startswith(f"  {name} ")]
        assert not isinstance(cells[0], str) or cells[0].partition("?")[0] in line


ALPACA_TEXTS = [f"### Asked: {asked} ### Said: {said}" for asked, said in zip(FERRIES, TIMES, strict=True)]
DATES = [f"2026-01-0{day} 09:30:00" for day in range(1, 7)]


@pytest.mark.parametrize(
    ("table", "answers"),
    [
        ({"text": FERRIES, "category": TEAMS}, TEAMS),
        ({"Anfrage": FERRIES, "Abteilung": TEAMS}, TEAMS),
        ({"text": FERRIES, "label": [0, 1] * 3}, ["0", "1"] * 3),
        ({"id": DIGITS, "Body": FERRIES, "Sent": DATES, "lang": ["en"] * 6, "Team": TEAMS}, TEAMS),
        (QA | {"score": DIGITS, "topic": ["time table", "on board"] * 3, "Sent": DATES}, TIMES),
        (QA | {"text": ALPACA_TEXTS, "metadata": [{"by": "the port office"}] * 6}, TIMES),
        ({"messages": CHATS, "remark": NOTES, "tags": [["a"]] * 6, "photo": IMAGES}, TIMES),
        ({"prompt": FERRIES, "completion": TIMES, "label": ["True"] * 6}, TIMES),
    ],
)
def test_columns_that_leave_no_doubt_are_read_unasked(tmp_path, table, answers):
    assert_trains(tmp_path, load_table(tmp_path, table), FERRIES, answers)


def test_a_long_file_that_is_sorted_by_its_label_is_read_with_its_eval_file(tmp_path):
    table = {"text": [f"Ferry {number}" for number in range(1200)], "team": ["deck"] * 1190 + ["galley"] * 10}
    held_out = write(tmp_path / "eval.csv", "text,team\nFerry?,deck\n")
    datasets = load_table(tmp_path, table, eval_instruct_data=held_out)
    assert trained_texts(datasets)[-1] == "galley" + END and datasets.eval[0].targets.tolist() == [5]
    with pytest.raises(UserError, match="eval.csv does not make clear"):
        load_table(tmp_path, QA, eval_instruct_data=held_out)


ENTITIES = [[{"name": f"Ferry {n}", "role": "boat", "model": "X", "question": "?"}] for n in range(5)] + [[]]
NESTED = [{"en": asked, "de": {"text": said}} for asked, said in zip(FERRIES, TIMES, strict=True)]
LOGS = [[{"by": {"role": each["role"]}, "said": {"text": each["content"]}} for each in log] for log in CHATS]
JOINED = [f"Body: {body}\nquestion: {asked}" for body, asked in zip(NOTES, FERRIES, strict=True)]


@pytest.mark.parametrize(
    ("table", "columns", "prompts", "answers"),
    [
        ({"Body": NOTES, **QA}, {"prompt": ["Body", "question"]}, JOINED, TIMES),
        ({"Body": NOTES, **QA}, {"prompt": "question"}, FERRIES, TIMES),
        (QA | {"label": list("000001")}, {"label": ""}, FERRIES, TIMES),
        (QA | {"label": list("000001")}, {"label": "label"}, FERRIES[5:], TIMES[5:]),
        ({"pair": NESTED}, {"prompt": "pair.en", "completion": "pair.de.text"}, FERRIES, TIMES),
        ({"x": [{"log": log} for log in CHATS]}, {"messages": "x.log"}, FERRIES, TIMES),
        ({"messages": LOGS}, {"role": "by.role", "content": "said.text"}, FERRIES, TIMES),
        ({"a.b": FERRIES, "answer": TIMES}, {"prompt": "a.b"}, FERRIES, TIMES),
        (
            {"text": NOTES, "e": ENTITIES},
            {"prompt": "text", "completion": "e"},
            NOTES,
            map(json.dumps, ENTITIES),
        ),
        ({"messages": CHATS, "rejected_response": NOTES}, {"rejected": ""}, FERRIES, TIMES),
    ],
)
def test_naming_the_columns_settles_it_for_training_and_for_asking(
    tmp_path, table, columns, prompts, answers
):
    assert_trains(tmp_path, load_table(tmp_path, table, columns=columns), prompts, answers)
    encoder = PromptEncoder(tokenizer(), "", [], data=DataArgs(columns=columns))
    assert encoder.of_row(rows_of(table)[-1]).text == prompts[-1]


def test_nested_fields_are_listed_by_their_dotted_names(tmp_path):
    with pytest.raises(UserError, match=r"pair.en +.When does.*\n  pair.de.text +.At 0"):
        load_table(tmp_path, {"pair": NESTED})


@pytest.mark.parametrize(
    "settings", [{"columns": {"prompt": "image"}}, {"prompt_template": "{image} {question}"}]
)
def test_the_names_of_images_are_not_trained_even_if_asked_for(tmp_path, settings):
    with pytest.raises(UserError, match="`image` holds the names of image"):
        load_table(tmp_path, {"image": IMAGES, **QA}, **settings)


def test_the_refusals_of_an_image_column_and_of_splits_say_what_to_do(tmp_path):
    with pytest.raises(UserError, match="takes no images"):
        load_table(tmp_path, {"image": IMAGES, **QA})
    for split in ("train", "test"):
        write(tmp_path / f"set/{split}.csv", as_csv(QA))
    with pytest.raises(UserError, match="several splits.*`data.eval_instruct_data`"):
        load(tmp_path, instruct_data=str(tmp_path / "set"))


def test_other_forms_of_pairs_and_a_label_that_may_name_the_winner(tmp_path):
    clean = load_pairs(tmp_path, {"prompt": FERRIES, "chosen": TIMES, "rejected": NOTES}).fingerprint
    worse = [chat(*pair)["messages"] for pair in zip(FERRIES, NOTES, strict=True)]
    for table in (
        {"chosen_messages": CHATS, "rejected_messages": worse},
        {"messages": CHATS, "rejected_messages": worse},
        {"messages": CHATS, "rejected_response": NOTES},
        {"messages": map(json.dumps, CHATS), "rejected_response": NOTES},
    ):
        assert load_pairs(tmp_path, table).fingerprint == clean
    judged = {"input": FERRIES, "one": TIMES, "two": NOTES, "label": [1, 2] * 3}
    with pytest.raises(UserError, match="`label` may or may not"):
        load_pairs(tmp_path, judged, prompt="input", chosen="one", rejected="two")
    assert load_pairs(tmp_path, judged, chosen="one", rejected="two", label="").fingerprint == clean


SPELT = ["Lost card", "lost card", "late", "lost  card ", "lost card", "late"]
RESPELT = ["lost card", "lost card", "late"] * 2


def test_labels_are_trained_in_their_commonest_spelling_and_counted(tmp_path):
    held_out = write(tmp_path / "eval.jsonl", [chat("Why?", "LATE")])
    more = write(tmp_path / "more.jsonl", [chat("How?", "Late")])
    table = write(tmp_path / "rows.csv", as_csv({"text": FERRIES, "team": SPELT}))
    datasets = load(tmp_path, instruct_data=[table, more], eval_instruct_data=held_out)
    assert trained_texts(datasets) == [label + END for label in [*RESPELT, "late"]]
    assert tokenizer().decode(datasets.eval[0].sample(0).tokens).endswith("\nlate" + END)
    assert "1 row (line 2): the label `Lost card` is read as `lost card`" in datasets.summary()

    columns = {"completion": ["team", "note"]}
    datasets = load_table(tmp_path, {"question": FERRIES, "team": SPELT, "note": NOTES}, columns=columns)
    wanted = [json.dumps(row) for row in rows_of({"team": RESPELT, "note": NOTES})]
    assert_trains(tmp_path, datasets, FERRIES, wanted)


def test_listed_spellings_and_answers_that_are_no_labels_stay(tmp_path):
    symbols = ["CO", "Co", "Co"] * 2
    datasets = load_table(tmp_path, QA | {"answer": symbols}, spellings=["CO", "Co"])
    assert trained_texts(datasets) == [symbol + END for symbol in symbols]
    answers = [*TIMES[:5], TIMES[0].upper()]
    assert trained_texts(load_table(tmp_path, QA | {"answer": answers})) == [each + END for each in answers]


@pytest.mark.parametrize("cases", ["lower upper title", "lower lower upper title"])
def test_spellings_that_may_be_meant_stop_the_run_until_the_setting_decides(tmp_path, cases):
    asked = [(city, case) for city in ("paris", "oslo") for case in cases.split() * 2]
    answers = [getattr(city, case)() for city, case in asked]
    table = {"question": [f"{n}: {city} in {case} case" for n, (city, case) in enumerate(asked)]}
    table["answer"] = answers
    with pytest.raises(UserError, match='(?s)"oslo".*"OSLO".*data.spellings'):
        load_table(tmp_path, table)
    for spellings, wanted in [([""], answers), (["Paris", "Oslo"], map(str.title, answers))]:
        assert trained_texts(load_table(tmp_path, table, spellings=spellings)) == [a + END for a in wanted]


def test_version_1_reads_rows_as_its_runs_did(tmp_path):
    table = {"Body": NOTES, "question": FERRIES, "answer": SPELT, "label": list("111110")}
    table |= {"finish": ["length"] * 6, "rejected_messages": NOTES}
    write(tmp_path / "set/train.csv", as_csv(table))
    write(tmp_path / "set/test.csv", as_csv(table))
    datasets = load(tmp_path, instruct_data=str(tmp_path / "set"), version=1)
    assert trained_texts(datasets) == [label + END for label in SPELT[:5]] * 2

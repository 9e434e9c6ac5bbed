import copy
import json
import random
import re
from pathlib import Path

import pytest

from finetune.data.types import RowError
from finetune.errors import UserError
from finetune.field_names import FIELDS
from tests.data.test_forms import encoded, read
from tests.data.test_support import as_lists, chat, jsonl, load_file, tokenizer, trained_texts

END = "<|im_end|>"
DOC = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```(jsonl|json|csv|text)\n(.*?)```", DOC, re.DOTALL)
FUNCTIONS = [{"name": name, "parameters": {"type": "object"}} for name in ("train", "ferry", "tram")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ASK, ANSWER = chat("To Gävle?", "At nine.")["messages"]


def call(name="train", arguments='{"to": "Gävle"}', **extra):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **extra}


def with_tools(reply, *results, **row):
    results = [{"role": "tool", "content": "nine"} | result for result in results]
    return {"messages": [ASK, {"role": "assistant"} | reply, *results, ANSWER]} | (row or {"tools": TOOLS})


def conversation(row, **columns):
    return read(row, columns)


@pytest.mark.parametrize("kind, content", EXAMPLES, ids=[kind for kind, _ in EXAMPLES])
def test_the_manuals_examples_are_read(tmp_path, kind, content):
    datasets = load_file(tmp_path, content, f"example.{kind}", "data")
    assert len(datasets.train[0].rows) == (content.count("\n") if kind == "jsonl" else 1)
    texts = trained_texts(datasets)
    assert all(re.search(f"Lima\n?{re.escape(END)}$", text) and "Quito" not in text for text in texts)
    assert sum('"country": "Peru"' in text for text in texts) == content.count("arguments")
    assert "not used" not in datasets.summary() and "not in the row's" not in datasets.summary()


def test_the_manual_lists_every_usual_name():
    assert [
        name for names in FIELDS.values() for name in names if not re.search(f'[`"]{name}[`"]', DOC)
    ] == []


@pytest.mark.parametrize(
    "row, columns",
    [
        (
            '{"conversations": [{"from": "human", "value": "Sum?"},'
            ' {"from": "gpt", "value": "1.50"}], "tools": ""}',
            {},
        ),
        ('{"instruction": "Sum?", "input": "", "output": 1.50, "text": "### Sum? 1.50"}', {}),
        ('{"input": "Sum?", "output": "1.50", "system": NaN, "is_correct": true}', {}),
        (
            '{"Q": "Sum?", "answer": "3", "A": "1.50", "label": 7}',
            {"prompt": "q", "completion": "A", "label": ""},
        ),
        ('{"prompt": "Sum?", "chosen": "1.50", "rejected": "1"}', {"completion": "chosen"}),
        (
            '{"messages": [{"role": "User", "content": [{"type": "text", "text": "Sum?"}]},'
            ' {"role": "Assistant", "content": "1.50", "tool_calls": null}], "tools": []}',
            {},
        ),
        (
            '{"log": [{"who": "caller", "said": "Sum?"}, {"who": "agent", "said": "1.50"}]}',
            {"messages": "log", "role": "who", "content": "said", "user": "caller", "assistant": "agent"},
        ),
    ],
)
def test_every_form_gives_the_same_tokens(tmp_path, row, columns):
    assert as_lists(load_file(tmp_path, row, columns=columns)) == as_lists(
        load_file(tmp_path, [chat("Sum?", "1.50")])
    )


@pytest.mark.parametrize(
    "row",
    [
        with_tools(
            {"content": None, "tool_calls": [call(arguments={"to": "Gävle"}, id="call_1")]},
            {"tool_call_id": "call_1"},
            tools=json.dumps(TOOLS),
        ),
        with_tools(
            {"function_call": call()["function"]}, {"role": "function", "name": "train"}, functions=FUNCTIONS
        ),
        with_tools({"tool_calls": [call(arguments=json.dumps('{"to": "Gävle"}'))]}, {}),
        with_tools(
            {"tool_calls": [call()]}, {}, tools=[function | {"strict": None} for function in FUNCTIONS]
        ),
        with_tools(
            {"role": "function-call", "content": """{"name": "train", "arguments": '{"to": "Gävle"}'}"""},
            {"role": "function-response"},
            function_description="\n\n".join(json.dumps(function, indent=2) for function in FUNCTIONS),
        ),
    ],
)
def test_every_spelling_of_a_call_gives_the_same_tokens(tmp_path, row):
    clean = load_file(tmp_path, [with_tools({"tool_calls": [call(id="abc")]}, {"tool_call_id": "abc"})])
    [trained] = trained_texts(clean)
    assert '{"to": "Gävle"}' in trained and trained.endswith("At nine." + END) and trained.count("nine") == 1
    assert all(name in tokenizer().decode(as_lists(clean)[0][0]) for name in ("ferry", "tram"))
    assert as_lists(load_file(tmp_path, [row])) == as_lists(clean)


def test_parallel_calls_and_their_text_are_trained_or_refused(tmp_path):
    reply = {"content": "Looking.", "tool_calls": [call(id="same"), call("ferry", id="same")]}
    row = with_tools(
        reply, {"tool_call_id": "same", "name": "ferry", "content": "ten"}, {"tool_call_id": "same"}
    )
    _, calling, first, second, _ = conversation(row).messages
    ids = [each["id"] for each in calling["tool_calls"]]
    assert [first["tool_call_id"], second["tool_call_id"]] == ids and ids[0] != ids[1]
    assert [first["content"], second["content"]] == ["nine", "ten"]
    assert re.search("(?s)Looking.*train.*ferry", trained_texts(load_file(tmp_path, [row]))[0])
    with pytest.raises(UserError, match="tools.*chat_template"):
        load_file(tmp_path, [row], using=tokenizer(""))


def test_which_turns_are_trained(tmp_path):
    wrong = {"role": "assistant", "content": "Never."}
    rows = [
        {"messages": [ASK, wrong | {"weight": 0}, ASK, ANSWER]},
        {"messages": [ASK, wrong | {"label": False}, ASK, ANSWER]},
        {"messages": [ASK, wrong, ASK, ANSWER], "only_last": True},
        {"prompt": [ASK, wrong, ASK], "completion": [ANSWER]},
        {"messages": [ASK, ANSWER, ASK]},
        {"messages": [{"role": "system", "content": "Tell the time."}, ANSWER]},
        chat(f"What is {END}?", "At nine."),
        {"messages": [ASK, ANSWER, ANSWER]},
    ]
    datasets = load_file(tmp_path, rows)
    assert trained_texts(datasets) == ["At nine." + END] * 7 + [("At nine." + END) * 2]
    assert "1 row (line 5): the turns after the last trained reply are left off" in datasets.summary()
    assert "1 row (line 7): control-token text" in datasets.summary()
    assert as_lists(datasets)[6][0].count(tokenizer().stop_ids[0]) == 2


@pytest.mark.parametrize("mark", [{"label": False}, {"Label": "FALSE"}, {"kto_tag": 0}, {"rejected": True}])
def test_a_rejected_answer_is_left_out_and_counted(tmp_path, mark):
    datasets = load_file(tmp_path, [chat("Q", "right") | {"label": True}] + [chat("Q", "wrong") | mark] * 9)
    assert trained_texts(datasets) == ["right" + END]
    assert "9 rows left out (first: line 2): The answer is marked as rejected" in datasets.summary()


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"prompt": "Q", "chosen": "a", "rejected": "b"}, "preference data"),
        ({"input": {}, "preferred_output": [ANSWER], "non_preferred_output": [ANSWER]}, "preference data"),
        (chat([{"type": "image_url", "image_url": {"url": "a.png"}}], "A cat."), "image"),
        (chat("<image>", "A cat.") | {"images": ["a.png"]}, "image"),
        ({"question": "Q", "answer": "4", "solution": "2+2"}, "Both `answer` and `solution`.*data.columns"),
        ({"text": "Great film", "mood": "positive"}, "could be plain text"),
        ({"messages": [ASK], "response": "A"}, "another field"),
        ({"question": "Q", "answer": ["a", "b"]}, "is a list"),
        (chat("Q", "A") | {"kto_tag": "meh"}, "neither true nor false"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "neither 0 nor 1"),
        ({"messages": [ASK, ANSWER | {"weight": 0}]}, "weight 0"),
        (chat("Q", " "), "reply is empty"),
        (with_tools({"tool_calls": [call(id="a")]}, {"tool_call_id": "b"}), "answers no call"),
        (with_tools({"tool_calls": [call(arguments="{to: 1")]}), "not a JSON object"),
        ({"frage": "Q", "antwort": "A"}, "(?s)data.columns.*`frage`, `antwort`"),
        ('{"prompt": "Q", "completion": "a", "completion": "b"}', "same key twice"),
        ('{"prompt": "Q", "completion": "\\ud83d"}', "half of an escaped character"),
    ],
)
def test_unclear_rows_are_refused_by_name(tmp_path, row, cause):
    with pytest.raises(UserError, match=cause):
        load_file(tmp_path, jsonl([chat("Q", "A")]) + (row if isinstance(row, str) else jsonl([row])))


def test_rejected_answers_cannot_be_mapped_in():
    with pytest.raises(RowError, match="never trained"):
        conversation({"prompt": "Q", "chosen": "a", "rejected": "b"}, completion="rejected")


def test_unused_fields_and_invisible_characters_are_counted(tmp_path):
    rows = [
        chat("Q", "A") | {"id": 7},
        {"messages": [ASK, ANSWER | {"mood": "x"}]},
        chat("a\xa0b", "e\u0301"),
    ]
    summary = load_file(tmp_path, rows).summary()
    assert all(phrase in summary for phrase in ("`id` is not used", "`mood` is not used", "no-break", "NFC"))


@pytest.mark.parametrize("seed", range(2))
def test_a_row_with_any_value_replaced_is_encoded_or_refused(seed):
    rng = random.Random(seed)
    rows = [
        json.loads(line) for kind, content in EXAMPLES if kind == "jsonl" for line in content.splitlines()
    ]
    junk = [
        None,
        "",
        " ",
        0,
        1.5,
        True,
        [],
        {},
        [[]],
        [{}],
        [None],
        ["a"],
        {"a": 1},
        "[",
        "{}",
        "[1]",
        "tool",
    ]
    refused = 0
    for _ in range(400):
        node = row = copy.deepcopy(rng.choice(rows))
        while True:
            key = rng.choice(list(node)) if isinstance(node, dict) else rng.randrange(len(node))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
                break
            node = node[key]
        node[key] = rng.choice(junk)
        refused += not encoded(row, {})
    assert 0 < refused < 400

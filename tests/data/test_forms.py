"""Every form gives what OpenAI's chat form gives; nothing is lost unseen."""

import copy
import json
import random
from collections import Counter

import pytest

from finetune.args import DataArgs
from finetune.data.forms.examples import read_example
from finetune.data.forms.rows import read_row
from finetune.data.read.records import ReadOptions
from finetune.data.survey import Survey
from finetune.data.types import RowError
from finetune.errors import UserError
from finetune.inference.prompts import PromptEncoder
from tests.data.form_writers import FUNCTIONS, WRITERS, random_row
from tests.data.test_support import as_lists, chat, load_file, tokenizer, write

ASK, ANSWER = chat("How hot?", "Cone six.")["messages"]
SYSTEM = {"role": "system", "content": "You fire pots."}
PLAIN = {"messages": [ASK, ANSWER]}
FIRE = {"name": "fire", "arguments": {"type": "bisque"}}
CALLING = {"role": "assistant", "tool_calls": [FIRE]}
CALLED = {"messages": [ASK, CALLING], "tools": FUNCTIONS}
SHAREGPT = [{"from": "human", "value": "How hot?"}, {"from": "gpt", "value": "Cone six."}]


def read(row, columns=None, setting="instruct_data"):
    return read_row(copy.deepcopy(row), ReadOptions(setting, columns or {}), set())


def with_reply(**fields):
    return {"messages": [ASK, ANSWER | fields]}


def encoded(row, columns):
    """Each sample's tokens and mask. Nothing, if the row is refused."""
    try:
        example = Survey().read(json.dumps(row), ReadOptions(columns=columns), set())
        if example.answers:
            samples = tokenizer().encode_conversation(example.answers[0], set())
        else:
            samples = [tokenizer().encode_text(example.text, set())]
    except RowError:
        return []
    return [(tokens.tolist(), trained.tolist()) for tokens, trained in samples]


def test_a_random_conversation_gives_the_same_tokens_and_mask_in_every_form():
    rng = random.Random(15)
    held = Counter()
    for _ in range(50):
        row = random_row(rng)
        expected = encoded(row, {})
        assert expected
        for name, writer in WRITERS.items():
            written = writer(row)
            if written:
                held[name] += 1
                assert encoded(*written) == expected, (name, written)
    assert min(held[name] for name in WRITERS) >= 8


def damaged(row, rng):
    """With one value replaced, or one key renamed or removed."""
    junk = [
        None,
        "",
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
        "tool",
        ASK,
        [ASK],
        FIRE,
    ]
    node = row = json.loads(json.dumps(row))
    while True:
        key = rng.choice(list(node)) if isinstance(node, dict) else rng.randrange(len(node))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
            break
        node = node[key]
    if isinstance(node, dict) and rng.random() < 0.4:
        node[rng.choice(["other", "type", "parts", "text", "input", "role", "name"])] = node.pop(key)
    else:
        node[key] = rng.choice(junk)
    return row


def test_a_damaged_row_is_read_or_refused():
    rng = random.Random(16)
    outcomes = Counter()
    for _ in range(30):
        row = random_row(rng)
        for written, columns in filter(None, (writer(row) for writer in WRITERS.values())):
            outcomes[bool(encoded(damaged(written, rng), columns))] += 1
    assert len(outcomes) == 2 and min(outcomes.values()) > 10


THINKING = {"type": "thinking", "thinking": "Hm."}
REASONED = with_reply(reasoning_content="Hm.")
BLOCKS = [THINKING, {"type": "tool_use", "id": "a", "name": "fire", "input": FIRE["arguments"]}]
CITED = [{"type": "text", "text": "Cone "}, {"type": "text", "text": "six.", "citations": [{"page": 3}]}]
SAME = [
    (with_reply(content=json.dumps(BLOCKS)), with_reply(content=BLOCKS)),
    ({"prompt": "How hot?", "completion": json.dumps(BLOCKS)}, with_reply(content=BLOCKS)),
    (with_reply(content=[{"type": "text", "text": {"value": "Cone six.", "annotations": []}}]), PLAIN),
    (with_reply(content=CITED), PLAIN),
    (with_reply(thought="Hm."), REASONED),
    (with_reply(thinking_blocks=[THINKING]), REASONED),
    (with_reply(reasoning_details=[{"type": "reasoning.text", "text": "Hm."}, {"data": "x"}]), REASONED),
    (with_reply(tool_calls=[], additional_kwargs={"tool_calls": [FIRE]}), with_reply(tool_calls=[FIRE])),
    (
        {"messages": [ASK, ANSWER | {"skip": True}, ASK, ANSWER | {"exclude": False}]},
        {"messages": [ASK, ANSWER | {"weight": 0}, ASK, ANSWER]},
    ),
    ({"prompt": [SYSTEM, ASK], "completion": [ASK, ANSWER]}, {"messages": [SYSTEM, ASK, ANSWER]}),
    ({"prompt": "How hot? ", "completion": [SYSTEM, ASK, ANSWER]}, {"messages": [SYSTEM, ASK, ANSWER]}),
    ({"prompt": SHAREGPT, "completion": SHAREGPT}, {"messages": [ASK, ANSWER | {"weight": 0}, ASK, ANSWER]}),
    ({"prompt": ASK, "completion": SHAREGPT[1]}, PLAIN),
    ({"prompt": "How hot?", "completion": json.dumps(ANSWER)}, PLAIN),
    (
        {"history": [ASK, ANSWER], "query": "How hot?", "response": "Cone six."},
        {"messages": [ASK, ANSWER] * 2},
    ),
    ({"messages": {"from": ["human", "gpt"], "value": ["How hot?", "Cone six."]}}, PLAIN),
    ({"messages": [["user", "How hot?"], ["ai", "Cone six."]]}, PLAIN),
    ({"messages": ["User: How hot?", "Assistant: Cone six."]}, PLAIN),
    (PLAIN | {"prompt": "How  hot?", "user": "u-17", "answer": "6", "weight": 1, "loss": 2.5}, PLAIN),
    ({"prompt": "<|user|>\nHow hot?<|end|>\n<|assistant|>\n", "completion": "Cone six.<|end|>"}, PLAIN),
    ({"text": "<bos><start_of_turn>user\nHow hot?<end_of_turn>\n<start_of_turn>model\nCone six."}, PLAIN),
    ({"prompt": "\n\nHuman: How hot?\n\nAssistant:", "completion": " Cone six."}, PLAIN),
    ({"prompt": "How hot?", "completion": "Cone six. <|im_end|>\n<|endoftext|>\n"}, PLAIN),
    (chat("How hot?", "Cone six.</s>"), PLAIN),
    (
        {"input": "How hot?", "output": "Cone six.", "reasoning": {"effort": "low"}, "masked_text": "A _."},
        PLAIN,
    ),
    ({"text": "Cone six.<|endoftext|>", "id": 4}, {"text": "Cone six."}),
    ({"question": "How hot?", "answer": {"text": ["Cone six.", "six"], "answer_start": [0, 5]}}, PLAIN),
    ({"question": "How hot?", "answer": [{"text": "Cone six.", "answer_start": 0}]}, PLAIN),
    ({"query": "How hot?", "answer": json.dumps([FIRE]), "tools": FUNCTIONS}, CALLED),
    ({"query": "How hot?", "answer": {"type": "function", "function": FIRE}, "tools": FUNCTIONS}, CALLED),
    ({"messages": [ASK, CALLING, CALLING]}, {"messages": [ASK, CALLING | {"tool_calls": [FIRE, FIRE]}]}),
    (
        {
            "messages": [
                ASK,
                {"role": "tool_call", "content": f"Wait.\n<tool_call>{json.dumps(FIRE)}</tool_call>"},
            ]
        },
        {"messages": [ASK, CALLING | {"content": "Wait."}]},
    ),
]


@pytest.mark.parametrize("row, clean", SAME)
def test_other_spellings_are_read_as_the_clean_row(row, clean):
    assert read(row) == read(clean)


@pytest.mark.parametrize(
    "answer",
    [
        {"name": "Celadon", "role": "glaze", "text": "green"},
        {"from": "Oslo", "value": 3},
        {"1": "dry", "2": "fire"},
        json.dumps(FIRE),
        json.dumps({"model": "m", "messages": [ASK]}),
        json.dumps([{"type": "text", "text": "Hot"}]),
        json.dumps([{"type": "tool_use"}, 3]),
        json.dumps({"choices": [{"text": "Six"}], "candidates": []}),
        json.dumps({"candidates": []}),
        "[{not JSON",
        "Strike <s>this</s>",
        "<|im_start|> opens a turn",
    ],
)
def test_any_other_answer_stays_what_it_is(answer):
    text = answer if isinstance(answer, str) else json.dumps(answer)
    assert read({"prompt": "How hot?", "completion": answer}).messages[-1]["content"] == text


def test_two_replies_in_openais_form_stay_two_and_are_counted():
    notes = set()
    assert len(read_row({"messages": [ASK, ANSWER, CALLING]}, ReadOptions(), notes).messages) == 3
    assert any("stop between them" in note for note in notes)


def test_a_marker_that_the_row_is_about_stays_text():
    for row in (chat("Which ends it?", "It is </s>"), {"prompt": "Say </s>", "completion": "Here:</s>"}):
        assert read(row).messages[-1]["content"].endswith("</s>")


@pytest.mark.parametrize(
    "row, cause",
    [
        (
            with_reply(content=[{"type": "text", "text": "No.", "train": False}]),
            "part of a reply has `train`",
        ),
        (with_reply(tool_calls=[FIRE | {"weight": 0}]), "call has `weight`"),
        (with_reply(text="Or seven."), "second text in `text`"),
        (with_reply(reasoning="Hm.", content=[{"type": "thinking", "thinking": "Ah."}]), "two places"),
        (with_reply(content={"choices": [{"message": ANSWER}]}), "holds a message"),
        ({"prompt": "Q", "completion": json.dumps({"choices": [{"message": ANSWER}]})}, "whole response"),
        ({"prompt": "Q", "completion": {"step": {"tool_calls": [FIRE]}}}, "holds a call"),
        ({"prompt": {"0": "Q", "1": "R"}, "completion": {"0": "A", "1": "B"}}, "holds a table"),
        ({"prompt": "Q", "completion": json.dumps([ASK, ANSWER])}, "does not hold the prompt"),
        (
            {"prompt": [SYSTEM, ASK], "completion": [SYSTEM | {"content": "No."}, ASK, ANSWER]},
            "different system",
        ),
        (
            {"messages": [ASK, ANSWER, {"role": "tool_call", "content": FIRE, "loss": False}]},
            "differ in `weight`",
        ),
        ({"messages": ["Be brief.", "Q", "A"]}, "odd number"),
        ({"messages": [ASK, {"type": "web_search_call"}, ANSWER]}, "not a function"),
        ({"contents": [{"parts": [{"fileData": {"fileUri": "a.png"}}]}]}, "image"),
        (chat([{"video": {"format": "mp4"}}], "A pot."), "video"),
        ({"text": "<s>[INST] How hot? [/INST] Cone six.</s>"}, "already in a model's chat format"),
        ({"input_ids": [5, 6], "labels": [-100, 6]}, "token ids"),
        ({"question": "Q", "answer": {"text": [], "answer_start": []}}, "has no answer"),
        ({"prompt": "Q", "chosen": "", "rejected": "B"}, "preference data"),
    ],
)
def test_what_no_setting_reads_is_refused_by_its_cause(row, cause):
    with pytest.raises(RowError, match=cause):
        read(row)


@pytest.mark.parametrize(
    "row, columns, named",
    [
        (
            {"id": "a", "Frage 1": "How hot?", "yes": "Cone six."},
            {},
            {"prompt": "Frage 1", "completion": "yes"},
        ),
        (
            {"target_text": "Cone six.", "source_text": "How hot?"},
            {},
            {"prompt": "source_text", "completion": "target_text"},
        ),
        ({"text": "How hot?", "heat": "Cone six."}, {}, {"prompt": "text", "completion": "heat"}),
        ({"text": "How hot?", "label": "Cone six."}, {}, {"prompt": "text", "completion": "label"}),
        ({"title": "Kilns", "question": "How hot?", "answers": "Cone six."}, {}, {"completion": "answers"}),
        (
            {"Frage": "How hot?", "A": "Cone six."},
            {"prompt": "Frgae", "completion": "A"},
            {"prompt": "Frage", "completion": "A"},
        ),
        (
            {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": ANSWER},
            {},
            {"completion": "chosen"},
        ),
        (
            {"ask": "How hot?", "chosen": "Cone six.", "rejected": "No."},
            {},
            {"completion": "chosen", "prompt": "ask"},
        ),
        (
            {"chosen": "\n\nHuman: How hot?\n\nAssistant: Cone six.", "rejected": "No."},
            {},
            {"completion": "chosen"},
        ),
        (
            {"input": {"messages": [ASK]}, "preferred_output": [ANSWER]},
            {},
            {"completion": "preferred_output"},
        ),
        ({"messages": [ASK], "gold": "Cone six."}, {}, {"prompt": "messages", "completion": "gold"}),
        ({"data": ["How hot?", "Cone six."], "id": "7"}, {}, {"messages": "data"}),
        ({"chat": [{"q": "How hot?", "a": "Cone six."}]}, {}, {"user": "q", "assistant": "a"}),
        (
            {"log": [{"who": "caller", "said": "How hot?"}, {"who": "agent", "said": "Cone six."}]},
            {},
            {"messages": "log", "role": "who", "user": "caller", "content": "said", "assistant": "agent"},
        ),
        (PLAIN | {"context": "The kiln is small."}, {}, {"input": ""}),
        (PLAIN | {"history": [["Is it dry?", "It is."]]}, {}, {"history": ""}),
        (PLAIN | {"loss_mask": [0, 0]}, {}, {"mask": ""}),
        ({"question": "How hot?", "messages": [ANSWER]}, {}, {"completion": "messages"}),
        ({"input": [ASK, ANSWER]}, {}, {"messages": "input"}),
        (PLAIN | {"weight": 0}, {}, {"mask": ""}),
        (with_reply(train_detail=[{"begin_offset": 0, "end_offset": 3, "train": False}]), {}, {"mask": ""}),
        (PLAIN | {"ignore": True}, {}, {"mask": ""}),
        (with_reply(mask=True), {}, {"mask": ""}),
        (with_reply(ignoreLoss=True), {}, {"mask": ""}),
    ],
)
def test_a_refused_row_is_read_once_its_fields_are_named(row, columns, named):
    with pytest.raises(RowError, match="data.columns"):
        read(row, columns)
    assert read(row, named) == read(PLAIN)


def test_a_mistyped_column_of_rows_that_are_read_gets_the_nearest(tmp_path):
    with pytest.raises(UserError, match="no row uses. Did you mean `persona`"):
        load_file(tmp_path, [PLAIN | {"persona": "A potter."}], columns={"system": "persoan"})


def test_hermes_tags_are_written_once(tmp_path):
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}"
        "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    messages = [
        SYSTEM | {"content": f"<tools>{json.dumps(FUNCTIONS)}</tools>"},
        ASK,
        ANSWER | {"content": f"<tool_call>{json.dumps(FIRE)}</tool_call>"},
        {"role": "tool", "content": "<tool_response>\nhot\n</tool_response>"},
        ANSWER,
    ]
    for using in (tokenizer(write(tmp_path / "wraps.jinja", template)), tokenizer()):
        [[tokens, _]] = as_lists(
            load_file(tmp_path, [{"messages": messages, "tools": FUNCTIONS}], using=using)
        )
        text = using.decode(tokens)
        assert text.count("<tool_response>") == text.count("To weigh.") == 1


def test_prompts_need_no_answer_in_the_other_forms(tmp_path):
    rows = [
        {"contents": [{"parts": [{"text": "How hot?"}]}]},
        {"chat": ["How hot?"]},
        {"input": {"messages": [ASK]}},
    ]
    write(tmp_path / "asks.jsonl", rows)
    prompts = PromptEncoder(tokenizer(), "", []).of_source(str(tmp_path / "asks.jsonl"), DataArgs())
    assert [prompt.tokens for prompt in prompts] == [tokenizer().encode_prompt([ASK])] * 3


def test_an_example_has_no_answer_or_one_or_two_and_keeps_its_row():
    answered = {"id": 7, "prompt": "How hot?", "completion": "Cone six."}
    pair = {"prompt": "How hot?", "chosen": "Cone six.", "rejected": "No."}
    for row, options, answers in [
        ({"prompt": "How hot?"}, ReadOptions(needs_answer=False), []),
        ({"messages": [ASK, ANSWER | {"content": ""}]}, ReadOptions(needs_answer=False), []),
        (pair, ReadOptions(needs_answer=False), []),
        (answered, ReadOptions(), ["Cone six."]),
        (pair, ReadOptions(has_pairs=True), ["Cone six.", "No."]),
    ]:
        example = read_example(row, options, set())
        assert (example.messages, example.fields) == ([ASK], row)
        assert [answer.messages[-1]["content"] for answer in example.answers] == answers

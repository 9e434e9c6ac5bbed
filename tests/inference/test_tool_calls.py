"""Calls and reasoning in each family's format: written by its real template, and read back."""

import io
import json

import pytest
import torch

from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.engine.sampler import answer_all
from finetune.tasks.graders import grade_calls
from finetune.tasks.replies import parse_calls, split_thoughts, text_beside_calls
from tests.data.test_tokenize_templates import encode
from tests.family_tokenizers import write_family_model, write_family_tokenizer
from tests.inference.test_eval import calling, scores, tagged
from tests.inference.test_generate import finetune, read_lines
from tests.tiny_chats import RAIN, TOOLS, reply, trained_turns, user

TYPED = {
    "text": ("string", 'Line: "one",\n{two}\\n <b> ☔'),
    "digits": ("string", "12"),
    "word": ("string", "True"),
    "empty": ("string", ""),
    "padded": ("string", " a\n"),
    "maybe": (["string", "null"], None),
    "count": ("integer", -3),
    "small": ("number", 1e-7),
    "flag": ("boolean", False),
    "list": ("array", [1, "2", None, [True], {"a b": "c:d"}]),
    "nested": ("object", {"inner": {"none": None}, "nothing": []}),
}
BOOK = {"name": "shop.book-it", "arguments": {key: value for key, (_, value) in TYPED.items()}}
TIME = {"name": "time", "arguments": {}}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, (kind, _) in TYPED.items()}}
BOOKING = [{"type": "function", "function": {"name": BOOK["name"], "description": "B", "parameters": SCHEMA}}]


def last_turn(tokenizer, messages, tools):
    """The last reply's prompt, and the reply with its stop token."""
    history = [message | {"weight": 0} for message in messages[:-1]]
    ((prompt, answer),) = trained_turns(encode(tokenizer, [*history, messages[-1]], tools))
    return prompt, answer


@pytest.mark.parametrize(
    "name, kwargs, reasons",
    [
        ("qwen3_5_think", {}, True),
        ("qwen3_8", {"enable_thinking": False}, False),
        ("gemma4_v9", {}, False),
        ("gemma4_v10", {"enable_thinking": True}, True),
        ("gptoss", {}, True),
        ("phi4_mini", {}, False),
        ("mistral_small_3_2", {}, False),
        ("mistral_ministral_3", {}, True),
    ],
)
def test_what_a_template_writes_is_read_back(tmp_path, name, kwargs, reasons):
    tokenizer = load_tokenizer(write_family_tokenizer(tmp_path, name), chat_template_kwargs=kwargs)
    thought = "Maybe <tool_call>{}</tool_call>?" if reasons else ""
    fields = {"reasoning_content": thought} if reasons else {}
    is_harmony = name == "gptoss"  # one call to a reply, and no text beside reasoning

    def write(message):
        prompt, answer = last_turn(tokenizer, [user("Go"), message | fields], BOOKING)
        return tokenizer.decode(prompt), tokenizer.decode(answer[:-1])

    functions = [BOOK] if is_harmony else [BOOK, TIME]
    remark = "" if is_harmony else "One moment."
    prompt, text = write(calling(*functions) | {"content": remark})
    assert json.dumps(parse_calls(text, prompt), sort_keys=True) == json.dumps(functions, sort_keys=True)
    reasoning, rest = split_thoughts(text)
    assert (reasoning, text_beside_calls(rest)) == (thought, remark)
    assert split_thoughts(write(reply("Done."))[1]) == (thought, "Done.")

    def is_right_with(**changes):
        arguments = dict(reversed(BOOK["arguments"].items())) | changes
        _, answer = write(calling(*functions[1:], BOOK | {"arguments": arguments}))
        return not grade_calls(answer, text, prompt).mistake

    assert is_right_with(count=-3.0)
    assert not any([is_right_with(digits="12.0"), is_right_with(flag=0), is_right_with(extra=1)])
    assert grade_calls(tagged(*functions), text, prompt).mistake  # right, but not in this server's format
    assert parse_calls(text.partition("☔")[0], prompt) == []  # cut off


def xml(**texts):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    "text, arguments",
    [
        (
            xml(a="1", b="1.10", c="None", d="007", e="[1,"),
            {"a": 1, "b": "1.10", "c": None, "d": "007", "e": "[1,"},
        ),
        (xml(a="1").replace("</parameter>", ""), None),
        (xml(a="1", b="2").replace("=b", "=a"), None),
        (xml(a="[" * 900 + "]" * 900), None),
        ('<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}', {"a": 1}),
        ('<|channel|>analysis to=functions.f<|message|>{"a":1}', None),
        ('<|channel|>commentary to=f<|message|>{"a":1}', None),
        ('<|channel|>analysis<|message|>{"name": "f", "arguments": {"a": 1}}', None),
        ('<|tool_call>call:f{a: [1, 2], <|"|>b<|"|>: true}<tool_call|>', {"a": [1, 2], "b": True}),
        ('<|tool_call>call:f{a:<|"|>open}<tool_call|>', None),
        ("<|tool_call>call:f{a:bare}<tool_call|>", None),
        ('functools[{"name": "f", "arguments": {"a": 1}}]', {"a": 1}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_a_model_may_write_and_no_template_does(text, arguments):
    assert parse_calls(text) == ([{"name": "f", "arguments": arguments}] if arguments else [])


def script(monkeypatch, tokenizer, texts):
    """Makes the model say these texts, stop tokens included. Gives the list that collects its prompts."""
    prompts = []
    tokens = iter([token for text in texts for token in tokenizer.vocabulary.encode(text)])
    monkeypatch.setattr("finetune.engine.sampler.choose", lambda *_: torch.tensor([next(tokens)]))
    monkeypatch.setattr(
        "finetune.inference.session.answer_all",
        lambda *args: prompts.append(tokenizer.decode(args[1][0])) or answer_all(*args),
    )
    return prompts


@pytest.mark.parametrize("name", ["qwen3_8", "gemma4_v5", "gptoss"])
def test_a_chat_is_given_the_prompts_that_training_has(tmp_path, monkeypatch, name):
    model = write_family_model(tmp_path / "model", name)
    tokenizer = load_tokenizer(model)
    said = [*RAIN, user("Thanks"), reply("Bye.")]
    messages = [
        message | {"reasoning_content": "Hm."} if "weight" in message else message for message in said
    ]
    turns = [last_turn(tokenizer, messages[:end], TOOLS) for end in (2, 4, 6)]

    prompts = script(monkeypatch, tokenizer, [tokenizer.decode(answer) for _, answer in turns])
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    monkeypatch.setattr("sys.stdin", io.StringIO("Rain?\nwet outside\nThanks\n"))
    finetune("chat", model, "--tools", tmp_path / "tools.json")
    assert prompts == [tokenizer.decode(prompt) for prompt, _ in turns]


def test_generate_and_eval_type_xml_by_the_rows_tools(tmp_path, monkeypatch):
    model = write_family_model(tmp_path / "model", "qwen3_5_nothink")
    call = {"name": BOOK["name"], "arguments": {"digits": "12"}}
    (tmp_path / "data.jsonl").write_text(
        json.dumps({"messages": [user("Go"), calling(call)], "tools": BOOKING})
    )
    answers = [xml(digits=text).replace("=f>", f"={BOOK['name']}>") + "<|im_end|>" for text in ("12", "12.0")]
    script(monkeypatch, load_tokenizer(model), answers)
    finetune("generate", model, "--prompts", tmp_path / "data.jsonl", "--out", tmp_path / "out.jsonl")
    assert read_lines(tmp_path / "out.jsonl")[0]["tool_calls"] == [call]
    got = scores(tmp_path, model, "--data", tmp_path / "data.jsonl", "--generate")
    assert got["tuned"]["right_calls"] == {"count": 0, "of": 1}


def test_calls_in_an_unknown_format_are_counted_apart_and_warned_of(tmp_path, monkeypatch, caplog):
    model = write_family_model(tmp_path / "model", "qwen2_5")
    mine = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:"
        "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}<run>{{ c.function.name }} {{ c.function.arguments }}{% endfor %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    (model / "chat_template.jinja").write_text(mine)
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": RAIN, "tools": TOOLS}))
    call = "<run>weather {'city': 'Zürich'}<|im_end|>"
    script(monkeypatch, load_tokenizer(model), [call, "No.<|im_end|>", call])
    got = scores(tmp_path, model, "--data", tmp_path / "data.jsonl", "--generate", "--batch_size", 1)["tuned"]
    assert got["exact_calls"] == {"count": 1, "of": 1} and got["exact_answers"] == {"count": 0, "of": 1}
    assert "right_calls" not in got
    finetune("generate", model, "--prompt", "Rain?", "--out", tmp_path / "out.jsonl")
    for warning in ("in 1 of the replies cannot be read", "reasoning cannot be told", "not in `tool_calls`"):
        assert warning in caplog.text

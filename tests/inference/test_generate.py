"""`finetune generate` and `chat`, against transformers and PEFT."""

import functools
import io
import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from finetune import load
from finetune.args import DataArgs
from finetune.commands.cli import run_command
from finetune.data.forms.examples import read_example
from finetune.data.read.records import ReadOptions
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.data.types import RowError
from finetune.engine.sampler import answer_all
from finetune.errors import UserError
from finetune.inference.prompts import PromptEncoder
from finetune.inference.saved import open_saved
from finetune.tuning.choose import choose
from tests.test_utils import MODEL_PATH, last_checkpoint, run_training, tiny_args
from tests.tiny_models import family_folder, their_model

RUNS = {
    "lora": ("qwen3", {"lora.scaling": 3.0, "lora.train_tokens": ["<|im_end|>"], "chat_template": "chatml"}),
    "experts": ("qwen3_moe", {}),
    "full": ("smollm3", {"lora.enable": False}),
}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@functools.cache
def trained(kind):
    """A run with checkpoints at steps 2 and 3, shared by all tests, which leave it as it is."""
    family, overrides = RUNS[kind]
    folder = Path(MODEL_PATH).parent / f"inference-{kind}"
    return run_training(tiny_args(folder, overrides, model_id_or_path=family_folder(family), ckpt_freq=2))


def finetune(name, *argv):
    """Runs a command line. A refusal is raised as the error that the user was shown."""
    try:
        run_command(getattr(import_module(f"finetune.commands.{name}"), name), name, list(map(str, argv)))
    except SystemExit as exit:
        raise exit.__context__ from None


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def tuned_in_peft(kind, checkpoint=None):
    adapter = (checkpoint or last_checkpoint(trained(kind))) / "peft"
    return PeftModel.from_pretrained(their_model(family_folder(RUNS[kind][0])), adapter)


def their_tokens(model, prompt, count, stops=(2,)):
    ids = torch.tensor([prompt])
    output = model.generate(input_ids=ids, max_new_tokens=count, do_sample=False, eos_token_id=list(stops))
    return [token for token in output[0, len(prompt) :].tolist() if token not in stops]


def their_answer(model, messages, tools=None):
    tokenizer = AutoTokenizer.from_pretrained(last_checkpoint(trained("lora")) / "peft")
    prompt = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(their_tokens(model, prompt, 8))


def user(text):
    return {"role": "user", "content": text}


def test_every_kind_of_path_and_the_best_checkpoint(tmp_path, capsys):
    def answer(path, *more):
        capsys.readouterr()
        finetune("generate", path, "--prompt", "[1]", "--max_tokens", 8, "--param_dtype", "float32", *more)
        return capsys.readouterr().out

    def weight(path):
        return open_saved(str(path)).tuned_weights().read("layers.0.attention.wq.weight")

    run = shutil.copytree(trained("lora"), tmp_path / "run")
    last = last_checkpoint(run)
    assert len({answer(path) for path in (run, last, last / "peft", last / "consolidated")}) == 1
    assert answer(run, "--compare").endswith(f"Tuned:    {answer(run)}")
    (run / "checkpoints/best.json").write_text('{"version": 1, "step": 2}')
    assert weight(run).equal(weight(run / "checkpoints/checkpoint_000002"))
    assert not weight(run).equal(weight(last))

    config = last / "peft/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/moved"}))
    with pytest.raises(UserError, match="give --base"):
        answer(last)
    with pytest.raises(UserError, match="does not fit"):
        answer(last, "--base", MODEL_PATH)
    assert answer(last, "--base", family_folder("qwen3")) == answer(trained("lora"))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_rslora": True}))
    with pytest.raises(UserError, match="use_rslora"):
        answer(last, "--base", family_folder("qwen3"))
    weights = last / "peft/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UserError, match="is damaged"):
        answer(last)


def test_a_file_with_tools_matches_peft_and_the_base(tmp_path):
    rows = [{"messages": [user("Rain?")], "tools": [TOOL]}, {"messages": [user("Count 2 from 5.")]}]
    (tmp_path / "in.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    argv = ["--compare", trained("lora"), "--prompts", tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl"]
    finetune("generate", *argv, "--max_tokens", 8, "--param_dtype", "float32")
    got = read_lines(tmp_path / "out.jsonl")
    tuned, base = tuned_in_peft("lora"), their_model(family_folder("qwen3"))
    assert [row["answer"] for row in got] == [their_answer(tuned, **row) for row in rows]
    assert [row["base"]["answer"] for row in got] == [their_answer(base, **row) for row in rows]
    assert [(row["line"], row["prompt"]) for row in got] == [(1, "Rain?"), (3, "Count 2 from 5.")]
    with pytest.raises(UserError, match="Nothing is overwritten"):
        finetune("generate", *argv)


TURNS = [user("A"), {"role": "assistant", "content": "B"}, user("C")]


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("a.txt", "One, two\r\n\r\n42\r\n", [[user("One, two")], [user("42")]]),
        ("a.json", '["One", "Two"]', [[user("One")], [user("Two")]]),
        ("a.csv", "prompt\nOne\nTwo\n", [[user("One")], [user("Two")]]),
        ("a.csv", "question,answer\nOne,1\nTwo,\n", [[user("One")], [user("Two")]]),
        (
            "a.jsonl",
            '{"instruction": "One"}\n{"prompt": "Two", "output": "2"}',
            [[user("One")], [user("Two")]],
        ),
        ("a.jsonl", json.dumps({"messages": TURNS}), [TURNS]),
        ("a.jsonl", json.dumps({"messages": [*TURNS, {"role": "assistant", "content": "D"}]}), [TURNS]),
        ("a.jsonl", '{"conversations": [{"from": "human", "value": "One"}]}', [[user("One")]]),
    ],
)
def test_forms_of_prompt_files(tmp_path, name, text, wanted):
    tokenizer = load_tokenizer(MODEL_PATH)
    (tmp_path / name).write_bytes(text.encode())
    prompts = PromptEncoder(tokenizer, "", []).of_source(str(tmp_path / name), DataArgs())
    assert [prompt.tokens for prompt in prompts] == [tokenizer.encode_prompt(turns) for turns in wanted]


def test_prompts_under_another_name_or_none_at_all(tmp_path):
    encoder = PromptEncoder(load_tokenizer(MODEL_PATH), "", [])
    (tmp_path / "a.csv").write_text("Nachricht\nWo?\n")
    with pytest.raises(
        UserError, match="line 1: .* no column `text`.* --data.columns.prompt NAME .*Nachricht"
    ):
        encoder.of_source(str(tmp_path / "a.csv"), DataArgs(columns={"prompt": "text"}))
    assert [
        each.text
        for each in encoder.of_source(str(tmp_path / "a.csv"), DataArgs(columns={"prompt": "Nachricht"}))
    ] == ["Wo?"]
    with pytest.raises(UserError, match="The prompt is empty"):
        PromptEncoder(encoder.tokenizer, "", [], data=DataArgs(prompt_template="{text}")).of_row(None)


def script_answers(monkeypatch, texts):
    """Makes the model say these texts. Gives the list that collects its prompts."""
    tokenizer, prompts = load_tokenizer(MODEL_PATH), []
    tokens = iter([token for text in texts for token in tokenizer.vocabulary.encode(text + "<|im_end|>")])
    monkeypatch.setattr("finetune.engine.sampler.choose", lambda *_: torch.tensor([next(tokens)]))
    monkeypatch.setattr(
        "finetune.inference.session.answer_all",
        lambda *args: prompts.append(tokenizer.decode(args[1][0])) or answer_all(*args),
    )
    return prompts


def test_chat_streams_keeps_history_and_takes_tool_results(tmp_path, monkeypatch, capsys):
    call = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
    (tmp_path / "tools.json").write_text(json.dumps([TOOL]))
    run = trained("lora")
    prompts = script_answers(monkeypatch, [call, "It is ☔\x1b", "Hi"])
    monkeypatch.setattr("sys.stdin", io.StringIO("Rain?\nwet\n/reset\n\nHello\n"))
    capsys.readouterr()
    finetune("chat", run, "--tools", tmp_path / "tools.json", "--system", "Be brief.")
    assert capsys.readouterr().out == f"{call}\nIt is ☔\\x1b\nHi\n"
    assert (
        prompts[1]
        == f"{prompts[0]}{call}<|im_end|>\n<|im_start|>tool\nwet<|im_end|>\n<|im_start|>assistant\n"
    )
    assert prompts[2] == prompts[0].replace("Rain?", "Hello") and "Be brief." in prompts[0]


@pytest.mark.parametrize(("answer", "is_empty"), [("", True), (" \n", True), ("Hi", False)])
def test_an_empty_answer_is_said_to_be_the_models(monkeypatch, caplog, answer, is_empty):
    script_answers(monkeypatch, [answer])
    finetune("generate", MODEL_PATH, "--prompt", "Hello")
    assert ("stopped without an answer" in caplog.text) == is_empty


def sheet_lines(path):
    """The lines of a CSV file without their quotes, and with P for each probability."""
    return re.sub(r'"\d(\.\d+|e-)[^"]*"', "P", path.read_text("utf-8-sig")).replace('"', "").splitlines()


def test_answers_go_to_a_csv_file_as_text(tmp_path, monkeypatch):
    script_answers(monkeypatch, ["=1+1"])
    finetune("generate", MODEL_PATH, "--prompt", "Sum?", "--out", tmp_path / "a.csv")
    assert sheet_lines(tmp_path / "a.csv") == ["prompt,answer,confidence,finish,line", "Sum?,'=1+1,P,stop,1"]
    with pytest.raises(UserError, match="The prompt is empty"):
        PromptEncoder(load_tokenizer(MODEL_PATH), "", []).of_row({"prompt": ""})


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("<think>\n\n</think>\n\nlost", "lost"),
        ("\n</think>\n\nlost", "lost"),
        ("<|channel|>final<|message|>lost", "lost"),
        ("<think>\nHmm\n</think>\n\nlost", "<think>\nHmm\n</think>\n\nlost"),
        (" lost ", " lost "),
    ],
)
def test_an_empty_thought_is_left_out_of_tables_and_of_pythons_answers(tmp_path, monkeypatch, written, shown):
    script_answers(monkeypatch, [written] * 2)
    finetune("generate", MODEL_PATH, "--prompt", "Hi", "--out", tmp_path / "a.csv")
    assert f'"Hi","{shown}",' in (tmp_path / "a.csv").read_text("utf-8-sig")
    assert load(MODEL_PATH).generate("Hi") == [shown]


def test_the_prompts_of_a_folder_name_their_files(tmp_path):
    files = [tmp_path / "in" / name for name in ("a.csv", "b.csv")]
    files[0].parent.mkdir()
    for file in files:
        file.write_text("prompt\nHi\n")
    for out in (tmp_path / "out.jsonl", tmp_path / "out.csv"):
        finetune("generate", MODEL_PATH, "--prompts", tmp_path / "in", "--max_tokens", 1, "--out", out)
        assert all(out.read_text().count(str(file)) == 1 for file in files)


def test_a_table_of_prompts_keeps_its_other_columns(tmp_path, monkeypatch):
    (tmp_path / "new.csv").write_text("id,question,finish\n007,Sum?,=A1\n8,Why?,\n")
    script_answers(monkeypatch, ["2", "So"])
    options = ["--prompts", tmp_path / "new.csv", "--batch_size", 1, "--out", tmp_path / "a.csv"]
    finetune("generate", MODEL_PATH, *options)
    assert sheet_lines(tmp_path / "a.csv") == [
        "id,question,finish,model_answer,model_confidence,model_finish,model_line",
        "007,Sum?,'=A1,2,P,stop,2",
        "8,Why?,,So,P,stop,3",
    ]


@pytest.mark.parametrize("text", ["None", "007", "1e3", "{a: b}", "[1,2]", "-x", "'q'"])
def test_a_prompt_stays_the_text_that_was_typed(monkeypatch, text):
    prompts = script_answers(monkeypatch, [""])
    finetune("generate", MODEL_PATH, "--raw", "--prompt", text)
    assert prompts == [text]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("", "is needed"),
        ("--prompt", "needs a value"),
        ("--prompt two words", "too many positional"),
        ("--prompt a --max_tokens 2.5", "`--max_tokens` must be a whole number"),
        ("--prompt a --temperature nan", "must be a number"),
        ("--prompt a --top_p 0", "above 0"),
        ("--prompt a --temprature 1", "Did you mean `temperature`"),
        ("--prompt a --pp_degree 2", "must divide the number of ranks"),
        ("--prompt a --compare", "Name that with --base"),
        ("--prompt a --base b", "has no use here"),
        ("--prompt a --out a.ods", "Name a .csv, .xlsx or .json file"),
        ("--prompt a --prompt b", "given twice"),
        ("--prompts missing.txt", "There is no file"),
        ("--prompts bad.jsonl", "bad.jsonl, line 2"),
    ],
)
def test_refusals(tmp_path, monkeypatch, argv, message):
    monkeypatch.chdir(tmp_path)
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{"colour": "red"}\n')
    with pytest.raises(UserError, match=message):
        finetune("generate", MODEL_PATH, *argv.split())


def test_answered_conversations_train_with_their_earlier_turns_and_tools(tmp_path, monkeypatch):
    call = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": TURNS, "tools": [TOOL]}))
    script_answers(monkeypatch, [call])
    finetune("generate", trained("lora"), "--prompts", tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl")
    (row,) = read_lines(tmp_path / "out.jsonl")
    options = ReadOptions("instruct_data")
    (trained_on,) = read_example(row, options, set()).answers
    assert [each["content"] for each in trained_on.messages] == ["A", "B", "C", ""]
    assert trained_on.messages[-1]["tool_calls"][0]["function"]["name"] == "weather"
    assert trained_on.tools[0]["function"]["name"] == "weather"
    assert f"Train {tmp_path}" in choose(str(tmp_path / "out.jsonl"), MODEL_PATH, {})[2]
    with pytest.raises(RowError, match="cut off"):
        read_example(row | {"finish": "length"}, options, set())

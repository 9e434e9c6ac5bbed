"""A model is asked as it was trained: by our commands, by its exports, and by a run that starts from it."""

import shutil

import pytest
from transformers import AutoTokenizer

from finetune import load
from finetune.args import TrainArgs
from finetune.errors import UserError
from tests.data.test_support import write
from tests.inference.test_generate import finetune, script_answers
from tests.test_utils import read_metrics, run_training, tiny_args
from tests.tiny_chats import reply, user
from tests.tiny_models import family_folder
from tests.tiny_tokenizer import TEMPLATE

SYSTEM = {"role": "system", "content": "It's {% raw %}\nshort."}
ROWS = [{"text": f"Item {number}", "completion": "A"} for number in range(6)]
WORDING = {"data.system": SYSTEM["content"], "data.prompt_template": "Sort {{this}}: {text}!"}


def on_rows(folder, name, rows, settings):
    data = {"data.instruct_data": write(folder / f"{name}.jsonl", rows[:4])}
    data["data.eval_instruct_data"] = write(folder / f"{name}-eval.jsonl", rows[4:])
    return tiny_args(
        folder / name, data | {"model_id_or_path": family_folder("llama"), "max_steps": 1} | settings
    )


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """Its template's file has gone since. Its two exports lie beside it."""
    folder = tmp_path_factory.mktemp("parent")
    (folder / "own.jinja").write_text("{{ mood }}" + TEMPLATE)
    template = {"chat_template": folder / "own.jinja", "chat_template_kwargs.mood": "Calm"}
    run = run_training(on_rows(folder, "run", ROWS, WORDING | template))
    (folder / "own.jinja").unlink()
    for format in ("hf", "peft"):
        finetune("export", run, folder / format, "--format", format)
    return run


def prompt_of(system, text):
    opening = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
    return f"{opening}<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("format", ["hf", "peft"])
def test_an_export_words_a_bare_question(parent, monkeypatch, format):
    trained = "Calm" + prompt_of(SYSTEM["content"], "Sort {this}: Hi!")
    theirs = AutoTokenizer.from_pretrained(parent.parent / format)

    def served(*messages):
        return theirs.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)

    assert served(user("Hi")) == served(user([{"type": "text", "text": "Hi"}])) == trained
    assert served(SYSTEM, user("Sort {this}: Hi!")) == trained  # and not twice
    assert served(SYSTEM | {"content": "Mine"}, user("Hi")) == trained.replace(SYSTEM["content"], "Mine")

    prompts = script_answers(monkeypatch, [""] * 2)
    finetune("generate", parent.parent / format, "--prompt", "Hi")
    finetune(
        "generate", parent.parent / format, "--prompt", "Hi", "--system", "", "--data.prompt_template", ""
    )
    assert prompts == [trained, "Calm" + prompt_of("", "Hi")]


def test_the_run_s_template_and_system_prompt_can_be_turned_off(parent, monkeypatch):
    prompts = script_answers(monkeypatch, [""])
    load(parent, chat_template="").generate("Hi", system="")
    assert prompts == [prompt_of("", "Sort {this}: Hi!")]


@pytest.mark.parametrize("start", ["run", "peft", "hf"])
def test_a_second_run_takes_the_wording_over_and_resumes_without_the_first(parent, tmp_path, start):
    first = shutil.copytree(parent.parent / start, tmp_path / "first")
    settings = (
        {"model_id_or_path": first} if start == "hf" else {"resume.path": first, "resume.load": "weights"}
    )
    run = run_training(on_rows(tmp_path, "second", ROWS, settings))
    scored = read_metrics(parent, "eval_loss", "eval")[-1]
    assert read_metrics(run, "eval_loss", "eval")[0] == pytest.approx(scored, abs=1e-4)

    if start != "hf":
        shutil.rmtree(first)
    run_training(on_rows(tmp_path, "second", ROWS, settings | {"max_steps": 2, "num_ckpt_keep": 1}))
    run_training(TrainArgs.load(run / "args.yaml", {"max_steps": 3}))
    assert read_metrics(run, "step") == [1, 2, 3]


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ({}, "Calm" + prompt_of(SYSTEM["content"], "Sort {this}: Hi!")),
        (
            {"data.system": "Mine", "chat_template_kwargs.mood": "Sad"},
            "Sad" + prompt_of("Mine", "Sort {this}: Hi!"),
        ),
        ({"data.system": "", "data.prompt_template": "", "chat_template": ""}, prompt_of("", "Hi")),
    ],
    ids=["left out", "replaced", "off"],
)
def test_a_second_run_on_conversations_is_asked_as_its_settings_say(
    parent, tmp_path, monkeypatch, given, asked
):
    chats = [{"messages": [user(f"Chat {number}"), reply("B")]} for number in range(6)]
    run = run_training(
        on_rows(tmp_path, "second", chats, {"resume.path": parent, "resume.load": "weights"} | given)
    )
    prompts = script_answers(monkeypatch, [""])
    finetune("generate", run, "--prompt", "Hi")
    assert prompts == [asked]


def test_a_template_that_does_not_fit_the_new_columns_is_refused(parent, tmp_path):
    settings = {"resume.path": parent, "resume.load": "weights", "data.columns.prompt": "Body"}
    with pytest.raises(UserError, match="`data.prompt_template` of the starting model"):
        run_training(tiny_args(tmp_path, settings))


@pytest.mark.parametrize("last", [SYSTEM["content"], "Another."])
def test_a_system_prompt_that_all_rows_share_is_the_model_s(tmp_path, monkeypatch, last):
    systems = [SYSTEM] * 3 + [SYSTEM | {"content": last}]
    rows = [{"messages": [system, user(f"Q{number}"), reply("B")]} for number, system in enumerate(systems)]
    rows.append({"messages": [user("Unseen"), reply("B")]})
    run_training(on_rows(tmp_path, "run", rows, {"data.system": ""}))
    run = run_training(on_rows(tmp_path, "run", rows, {"data.system": "", "max_steps": 2}))
    assert load(run).evaluate(generate=False)["loss"] == pytest.approx(
        read_metrics(run, "eval_loss", "eval")[-1], abs=1e-4
    )

    (tmp_path / "run.jsonl").unlink()
    prompts = script_answers(monkeypatch, [""])
    finetune("generate", run, "--prompt", "Hi")
    assert prompts == [prompt_of(last if last == SYSTEM["content"] else "", "Hi")]

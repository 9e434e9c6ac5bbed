"""The model card, read by the Hub's client and a Markdown parser, and its code run in transformers."""

import functools
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from finetune import load
from finetune.args import TrainArgs
from finetune.export.usage import quoted
from tests.data.test_support import write
from tests.family_tokenizers import write_family_tokenizer
from tests.inference.test_generate import finetune, script_answers
from tests.test_utils import MODEL_PATH, last_checkpoint, read_metrics, run_training, tiny_args
from tests.tiny_models import family_folder, write_model

SYSTEM = 'Say "hi"\n```\n---\n# <b>{x}</b> \\n\u2028MODEL = "😀"'
TEMPLATE = "{{{a.b}}} ```\n{0}"


@functools.cache
def worded_run():
    folder = Path(MODEL_PATH).parent / "worded"
    base = shutil.copytree(family_folder("mixtral"), folder / "base")
    write(
        base / "README.md",
        "---\nlicense: other\nlicense_name: own-1.0\nlicense_link: /home/me/LICENSE\n---\n",
    )
    rows = [{"a.b": f"canary {n}", "0": "x", "kind": "finch"} for n in range(12)]
    settings = {
        **{"model_id_or_path": str(base), "data.instruct_data": write(folder / "rows.jsonl", rows[:9])},
        **{"data.eval_instruct_data": write(folder / "eval.jsonl", rows[9:]), "max_steps": 2},
        **{"data.system": SYSTEM, "data.prompt_template": TEMPLATE, "data.columns.completion": "[kind]"},
    }
    return run_training(tiny_args(folder / "run", settings))


def blocks(card, language):
    return [token.content for token in MarkdownIt().parse(card.text) if token.info == language]


def run_code(card):
    names = {}
    exec(blocks(card, "python")[0].replace("max_new_tokens=256", "max_new_tokens=6"), names)
    return names


@pytest.mark.parametrize("format", ["hf", "peft"])
def test_the_code_answers_as_the_run_does(tmp_path, monkeypatch, format):
    run, out = worded_run(), tmp_path / "out"
    finetune("export", run, out, "--format", format)
    row = json.dumps({"a.b": "...", "0": "..."})
    finetune("generate", run, "--prompt", row, "--max_tokens", 6, "--out", tmp_path / "ours.jsonl")
    monkeypatch.chdir(out)
    names = run_code(ModelCard.load("README.md"))
    prompt = names["inputs"]["input_ids"][0]
    answer = names["tokenizer"].decode(names["output"][0, len(prompt) :])
    assert answer == json.loads((tmp_path / "ours.jsonl").read_text())["answer"]

    prompts = script_answers(monkeypatch, ["", ""])
    for path in (run, out):
        finetune("generate", path, "--prompt", row)
    assert prompts == [names["tokenizer"].decode(prompt)] * 2
    assert [message["content"] for message in names["messages"]] == [SYSTEM, "{...} ```\n..."]


def test_what_a_card_tells_and_what_it_keeps_back(tmp_path):
    run, out = worded_run(), tmp_path / "<i>[a](b)"
    finetune("export", shutil.copytree(last_checkpoint(run), tmp_path / "moved"), out)
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.license_name, card.data.base_model) == ("other", "own-1.0", None)
    assert not re.search(f"canary|finch|/home|{run.parent}|{tmp_path}", card.content)
    assert set(re.findall(r"<(\w+)", MarkdownIt().render(card.text))) == {"h1", "h2", "p", "pre", "code"}
    tokens = re.search(r"9 rows, ([\d,]+) tokens", (run / "summary.txt").read_text())[1]
    assert f"9 rows of {tokens} tokens" in card.text and "Held out: 3 rows" in card.text
    assert f"{read_metrics(run, 'eval_loss', 'eval')[-1]:.4f}" in card.text
    told = TrainArgs.load(write(tmp_path / "told.yaml", blocks(card, "yaml")[0]))
    trained = TrainArgs.load(run / "args.yaml")
    assert (told.data.wording, told.lora, told.optim) == (trained.data.wording, trained.lora, trained.optim)


def test_scores_are_told_without_their_labels(tmp_path):
    run = shutil.copytree(worded_run(), tmp_path / "run")
    rows = [{"a.b": str(n), "0": "", "kind": ("finch", "wren")[n % 3 == 0]} for n in range(9)]
    options = ["--data", write(tmp_path / "new.jsonl", rows), "--data.columns.completion", "kind"]
    finetune("eval", run, *options, "--generate", "--max_tokens", 2, "--out", tmp_path / "scores.json")
    finetune("export", run, tmp_path / "out", "--format", "mistral")
    card = ModelCard.load(tmp_path / "out/README.md")
    loss = json.loads((tmp_path / "scores.json").read_text())["tuned"]["loss"]
    assert f"<td>{loss:.4f}</td>" in MarkdownIt().enable("table").render(card.text)
    assert "Majority baseline" in card.text and not re.search(f"finch|wren|new.jsonl|{tmp_path}", card.text)
    assert "on 9 rows of other data than the run's own held-out rows" in card.text
    assert run_code(card)["messages"][0]["content"] == SYSTEM


def test_the_figures_are_the_exported_weights_own(tmp_path):
    run = run_training(tiny_args(tmp_path / "run", {"base_dtype": "float8", "max_steps": 1}))
    other = shutil.copytree(MODEL_PATH, tmp_path / "other")
    params = json.loads((other / "params.json").read_text())
    (other / "params.json").write_text(json.dumps(params | {"norm_eps": 0.1}))

    def figures(name, *options):
        finetune("export", run, tmp_path / name, *options)
        scores = (tmp_path / name / "README.md").read_text().partition("## Scores")[2].partition("##")[0]
        return re.findall(r"(?:Held-out loss:|Loss \|) (\d\.\d{4})", scores)

    assert figures("unscored") == []
    load(run, base_dtype="float8").evaluate()
    assert figures("quantised") == []
    load(run, base=other).evaluate()
    assert figures("scored on another base") == []
    load(run).evaluate()
    assert figures("put on another base", "--base", other) == []
    [told] = figures("scored")
    assert "rows of eval data" in (tmp_path / "scored/README.md").read_text()
    data = TrainArgs.load(run / "args.yaml")
    own = load(tmp_path / "scored", seq_len=data.seq_len).evaluate(data.data.eval_instruct_data)["loss"]
    assert float(told) == pytest.approx(own, abs=1e-4)
    assert float(told) != pytest.approx(read_metrics(run, "eval_loss", "eval")[-1], abs=1e-4)


@pytest.mark.parametrize(("family", "template"), [("gpt_oss", "gptoss"), ("gemma4", "gemma4")])
def test_the_code_prints_the_bare_answer_of_a_newer_family(tmp_path, monkeypatch, capsys, family, template):
    """gpt-oss names a channel before it, and Gemma 4 does not run without a padding id."""
    sizes = {"vocab_size": 512} | ({"vocab_size_per_layer_input": 512} if family == "gemma4" else {})
    model = write_model(tmp_path / "model", family, max_position_embeddings=1024, **sizes)
    shutil.copytree(write_family_tokenizer(tmp_path / "tokenizer", template), model, dirs_exist_ok=True)
    finetune("export", model, tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    card = ModelCard.load("README.md")
    names = run_code(card)
    said = "<|channel|>final<|message|>lost<|return|>" if family == "gpt_oss" else "lost<turn|>"
    names["answer"] = names["tokenizer"].encode(said, add_special_tokens=False)
    capsys.readouterr()
    exec(blocks(card, "python")[0].partition(".tolist()")[2], names)
    assert capsys.readouterr().out == "lost\n"


def test_a_model_without_a_run(tmp_path, monkeypatch):
    finetune("export", family_folder("mixtral"), tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    card = ModelCard.load("README.md")
    assert "converted from the local model" in card.text and "licence is not known" in card.text
    assert run_code(card)["output"].shape[0] == 1


def test_any_text_stays_itself_in_python_and_yaml():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("a \"'\\`\n\r\t\0\x7f\x85\xa0\u2028\ufeff\U000e0001😀{}#:", k=8))
        literal = quoted(text)
        assert eval(literal) == yaml.safe_load(literal) == text
        assert "``" not in literal and literal.isprintable()

"""Images in `generate`, `chat`, `eval`, `classify` and the report, against transformers and PEFT."""

import base64
import io
import json
import math
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image

from finetune import UserError, fit, load
from finetune.run.folder import SCORES_FILE
from finetune.tuning.choose import choose
from finetune.vision.tower import Tower
from tests.inference.test_generate import finetune, read_lines
from tests.inference.test_scores import answer_with, read_csv, write_csv
from tests.test_utils import MODEL_PATH
from tests.tiny_models import their_model
from tests.vision.models import asking, noise, seeing_folder, their_inputs, their_processor

LABELS = ["a", "bc"]
NEW = [noise(8, 8, seed) for seed in (100, 101)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Tuned at less than the model's own size, on Pillow images and on a path from the current folder."""
    folder = tmp_path_factory.mktemp("seeing")
    noise(8, 8, 50).save(folder / "0.png")
    rows = [{"image": noise(8, 8, seed), "question": "Hm?", "answer": LABELS[seed % 2]} for seed in range(12)]
    rows[0]["image"] = "0.png"
    options = {"max_steps": 2, "optim": {"lr": 1e-3}, "cache_dir": folder / "cache", "eval_data": rows[10:]}
    with chdir(folder):
        return fit(rows[:10], model=seeing_folder("smolvlm"), run_dir="run", **options)


@pytest.fixture(scope="module")
def oracle(tuned, tmp_path_factory):
    """Gives the log-probability of a reply, with the processor that the export has."""
    folder = tuned.export(tmp_path_factory.mktemp("seeing") / "out", dtype="float32")
    model = PeftModel.from_pretrained(their_model(seeing_folder("smolvlm")), f"{tuned.path}/peft")
    tokenizer = their_processor(folder).tokenizer

    def log_prob(messages, reply):
        inputs = their_inputs(folder, messages)
        ending = tokenizer.encode(
            f" {reply}<end_of_utterance>", add_special_tokens=False, return_tensors="pt"
        )
        inputs |= {"input_ids": torch.cat([inputs["input_ids"], ending], 1), "attention_mask": None}
        log_probs = model(**inputs).logits[0, -ending.size(1) - 1 : -1].log_softmax(-1)
        return log_probs.gather(1, ending.T).sum().item()

    log_prob.folder = folder
    return log_prob


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """`0.png` here has the name of a training image."""
    monkeypatch.chdir(tmp_path)
    Path("new").mkdir()
    for number, image in enumerate(NEW):
        image.save(f"new/{number}.png")
    write_csv(
        Path("new/rows.csv"), [("image", "question", "answer"), ("0.png", "Hm?", "a"), ("1.png", "Hm?", "a")]
    )


def logs(results):
    return np.array([[math.log(chances[label]) for label in LABELS] for chances in results])


def test_classify_sees_each_form_of_image_as_transformers_does(tuned, oracle, photos):
    asked = [[asking(image, "Hm?")] for image in NEW]
    wanted = np.array([[oracle(messages, label) for label in LABELS] for messages in asked])
    assert np.abs(wanted[0] - wanted[1]).min() > 1e-2
    rows = [{"image": image, "question": "Hm?"} for image in (NEW[0], "new/1.png")]
    for model, prompts in [(tuned, rows), (tuned, Path("new/rows.csv")), (load(oracle.folder), rows)]:
        np.testing.assert_allclose(logs(model.classify(prompts)), wanted, atol=1e-3)
    alone = [[oracle([asking(NEW[1])], label) for label in LABELS]]
    for prompts in (NEW[1], [NEW[1]], {"image": NEW[1]}, Path("new/1.png"), [Path("new/1.png")]):
        np.testing.assert_allclose(logs(tuned.classify(prompts)), alone, atol=1e-3)
    assert len(tuned._session.tokenizer.vision.pictures) == 1

    scores = tuned.evaluate([row | {"answer": "a"} for row in rows], compare=True, max_tokens=1)
    assert scores["loss"] * 2 == pytest.approx(-wanted[:, 0].mean(), abs=1e-3)  # ` a` and the stop
    assert [(reply["prompt"], reply["expected"]) for reply in scores["replies"]] == [("<image>Hm?", "a")] * 2


def test_generate_and_chat_answer_as_transformers_does(tuned, oracle, photos, monkeypatch, capsys, caplog):
    inputs = their_inputs(oracle.folder, [asking("Is ", NEW[0], " like ", NEW[1], "?")])
    tokens = their_model(oracle.folder).generate(**inputs, max_new_tokens=6, do_sample=False)[0, -6:]
    wanted = their_processor(oracle.folder).tokenizer.decode(tokens).removeprefix(" ")
    text, options = "Is <image> like <image>?", [tuned.run_dir, "--max_tokens", 6]
    images = ["--image", "new/0.png", "--image", "new/1.png"]
    finetune("generate", *options, "--prompt", text, *images, "--out", "new/a.jsonl")
    (row,) = read_lines("new/a.jsonl")
    assert (row["prompt"], row["answer"], row["images"]) == (text, wanted, ["0.png", "1.png"])

    capsys.readouterr()
    finetune("generate", *options, "--prompt", text, *images)
    finetune("generate", *options, *images[:2])
    printed = capsys.readouterr().out
    lines = ["/image gone.png", "/image 'new/0.png' ", "/image new/1.png", text, "/image new/0.png", "", ""]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    finetune("chat", *options)
    assert capsys.readouterr().out == printed and "no such image file" in caplog.text
    assert "no prompt has one" not in caplog.text
    finetune("generate", *options, "--prompt", "new/0.png")
    assert "no prompt has one" in caplog.text


def test_a_folder_of_images_becomes_a_sheet_or_training_data(tuned, photos, monkeypatch):
    Path("new/rows.csv").unlink()
    monkeypatch.setattr("finetune.engine.sampler.choose", lambda logits, *_: torch.full([len(logits)], 0))
    finetune("generate", tuned.run_dir, "--prompts", "new", "--out", "a.csv")
    rows = read_csv(Path("a.csv"))
    assert [Path(row["image"]).name for row in rows] == ["0.png", "1.png"]
    assert list(rows[0]) == ["image", "answer", "confidence", "finish", "line"]
    finetune("generate", tuned.run_dir, "--prompts", "new", "--out", "a.jsonl")
    Path("b.jsonl").write_text(Path("a.jsonl").read_text().replace('"answer": ""', '"answer": "a"'))
    assert choose("b.jsonl", str(seeing_folder("smolvlm")), {})[0].data.image_size == 8


def test_the_report_shows_the_pictures_that_were_got_wrong(tuned, photos, monkeypatch):
    run = shutil.copytree(tuned.run_dir, Path("run"))
    encoded = []
    encode = Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda *args: encoded.append(1) or encode(*args))
    answer_with(monkeypatch, ["a", "bc"])
    finetune("eval", run, "--compare", "false", "--cache_dir", "cache")
    assert len(encoded) == 2  # the run's own eval rows, and not its training rows
    Image.new("RGB", (8, 8), "red").save("new/1.png")
    finetune("eval", run, "--data", "new/rows.csv", "--compare", "false")

    finetune("report", run)
    (shown,) = re.findall(
        r'<img alt="" src="data:image/jpeg;base64,([^"]*)"', (run / "report.html").read_text()
    )
    assert Image.open(io.BytesIO(base64.b64decode(shown))).getpixel((0, 0)) == pytest.approx(
        (255, 0, 0), abs=3
    )
    stored = json.loads((run / SCORES_FILE).read_text())
    (run / SCORES_FILE).write_text(json.dumps(stored | {"pictures": [["other.png"]]}))
    finetune("report", run)
    assert "<img" not in (run / "report.html").read_text()


def test_eval_does_not_score_blind_if_the_images_column_has_another_name(photos):
    Path("new/named.csv").write_text(Path("new/rows.csv").read_text().replace("image", "file_name"))
    with pytest.raises(UserError, match="file_name"):
        finetune("eval", seeing_folder("smolvlm"), "--data", "new/named.csv")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--image new/0.png", "takes no images"),
        ("--prompts new/rows.csv", "rows.csv, line 2: .*takes no images"),
        ("--image gone.png", "no such image file"),
        ("--image new/0.png --raw", "holds no images"),
        ("--image new/0.png --prompts new", "goes with --prompt"),
    ],
)
def test_refusals(photos, argv, message):
    with pytest.raises(UserError, match=message):
        finetune("generate", MODEL_PATH, *argv.split())


def test_a_sheet_with_an_unnamed_column_of_images_is_not_answered_blind(tuned, tmp_path):
    NEW[0].save(tmp_path / "a.png")
    write_csv(tmp_path / "new.csv", [("scan", "question"), ("a.png", "Hm?")])
    argv = [tuned.path, "--prompts", tmp_path / "new.csv", "--max_tokens", 1, "--cache_dir", tmp_path]
    with pytest.raises(UserError, match="line 2: `scan` may hold images"):
        finetune("generate", *argv)
    finetune("generate", *argv, "--data.columns.images", "")

"""Whole runs on images, the cache of the tower's rows, and exports in transformers."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from peft import PeftModel
from PIL import Image

from finetune.data.packing import Packer
from finetune.errors import UserError
from finetune.model.formats.reader import WeightReader
from finetune.run.record import RECORD, read_record
from finetune.tasks.inputs import datasets_of, open_inputs
from finetune.vision import tower
from finetune.vision.pictures import read_picture
from tests.inference.test_generate import finetune
from tests.test_utils import (
    MODEL_PATH,
    assert_same_run,
    last_checkpoint,
    read_metrics,
    run_training,
    tiny_args,
    train_on_ranks,
)
from tests.tiny_models import their_model
from tests.vision.models import asking, noise, seeing_folder, seeing_tokenizer, their_inputs

COLOURS = {"r": (250, 0, 0), "b": (0, 0, 250)}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@functools.cache
def data_folder():
    """Only the pixels reveal an answer. `swapped` has the eval rows' answers, with the other colour."""
    folder = Path(MODEL_PATH).parent / "colours"
    folder.mkdir(exist_ok=True)
    rows = []
    for number in range(12):
        name = "rb"[number % 2]
        tinted = Image.blend(Image.new("RGB", (12, 9), COLOURS[name]), noise(12, 9, number), 0.2)
        tinted.save(folder / f"{number}.png")
        rows.append({"image": f"{number}.png", "question": "Hue?", "answer": name})
    write_rows(folder / "train.jsonl", rows[:8])
    write_rows(folder / "eval.jsonl", rows[8:])
    write_rows(
        folder / "swapped.jsonl", [row | {"image": f"{(8 + i) ^ 1}.png"} for i, row in enumerate(rows[8:])]
    )
    words = [{"question": f"{number}? " * 25, "answer": "x"} for number in range(8)]
    write_rows(folder / "mixed.jsonl", [*rows[:3], *words])
    pairs = [
        {"image": row["image"], "prompt": "Hue?", "chosen": row["answer"], "rejected": "x"} for row in rows
    ]
    write_rows(folder / "pairs.jsonl", pairs)
    return folder


def image_args(run_dir, overrides=None, name="smolvlm", train="train.jsonl"):
    files = {
        "data.instruct_data": data_folder() / train,
        "data.eval_instruct_data": data_folder() / "eval.jsonl",
    }
    settings = {
        "model_id_or_path": seeing_folder(name),
        "cache_dir": run_dir.with_name(f"{run_dir.name}_cache"),
    }
    settings |= {"data.image_size": 8} if name == "smolvlm" else {}
    return tiny_args(
        run_dir, {key: str(value) for key, value in (files | settings).items()} | (overrides or {})
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    wording = {"data.system": "Look.", "data.prompt_template": "Q: {question}", "seq_len": 192}
    return run_training(image_args(tmp_path_factory.mktemp("images") / "run", wording | {"max_steps": 30}))


def test_labels_that_only_pixels_reveal_are_learnt(run, tmp_path):
    for name, right in (("eval", "rbrb"), ("swapped", "brbr")):
        out = tmp_path / f"{name}.jsonl"
        finetune("generate", run, "--prompts", data_folder() / f"{name}.jsonl", "--out", out)
        assert "".join(json.loads(line)["answer"] for line in out.read_text().splitlines()) == right


@pytest.mark.parametrize("kind", ["hf", "peft"])
def test_an_export_sees_as_the_run_did(run, tmp_path, capsys, kind):
    out = tmp_path / "out"
    finetune("export", run, out, "--format", kind, "--verify")
    assert "the same prompt tokens in 4/4 rows, the same answer in 4\n" in capsys.readouterr().out
    if kind == "peft":
        return

    chat = [asking(noise(12, 9), "Hue?")]
    inputs = their_inputs(out, chat)
    vision = seeing_tokenizer(seeing_folder("smolvlm"), 8).vision
    ours = tower.Tower(vision, WeightReader(seeing_folder("smolvlm")), torch.float32)
    assert torch.equal(inputs["pixel_values"], ours.prepare(chat[0]["images"][0])["pixel_values"])
    base = their_model(seeing_folder("smolvlm"))
    before = base(**inputs).logits
    tuned = PeftModel.from_pretrained(base, last_checkpoint(run) / "peft")(**inputs).logits
    torch.testing.assert_close(their_model(out)(**inputs).logits, tuned, atol=1e-4, rtol=0)
    assert (tuned - before).abs().max() > 0.1


def test_a_run_stores_the_models_own_size_and_can_be_read_again(tmp_path):
    run = run_training(image_args(tmp_path / "run", {"data.image_size": 0, "max_steps": 1}))
    assert read_record(last_checkpoint(run) / RECORD).settings["data.image_size"] == 16
    assert len(datasets_of(last_checkpoint(run), {"cache_dir": str(tmp_path)}).pictures) == 12


def test_eval_does_not_leave_out_images_under_an_unknown_name(run):
    rows = [{"file_name": "8.png", "question": "Hue?", "answer": "r"}]
    with pytest.raises(UserError, match="`file_name`"):
        finetune("eval", run, "--data", write_rows(data_folder() / "renamed.jsonl", rows))


def test_a_run_on_text_loads_no_tower(tmp_path, monkeypatch):
    monkeypatch.setattr(tower, "tower_tensors", None)
    run_training(
        tiny_args(tmp_path / "run", model_id_or_path=str(seeing_folder("gemma3")), cache_dir=str(tmp_path))
    )
    assert not (tmp_path / "images").exists()


def test_encoding_carries_on_and_follows_the_tower(tmp_path, monkeypatch):
    folder = shutil.copytree(seeing_folder("smolvlm"), tmp_path / "model")
    pictures = [read_picture(noise(9, 9, seed)) for seed in range(5)]
    encode, calls = tower.Tower.encode, []

    def encode_all(image_size=0, stop_at=None):
        def counted(self, prepared):
            if len(calls) == stop_at:
                raise KeyboardInterrupt
            calls.append(prepared)
            return encode(self, prepared)

        calls.clear()
        monkeypatch.setattr(tower.Tower, "encode", counted)
        vision = seeing_tokenizer(folder, image_size).vision
        vision.add(pictures * 2)
        images = tower.ImageRows(vision, WeightReader(folder), torch.float32, tmp_path)
        images.encode_all()
        assert images._tower is None
        return len(calls)

    with pytest.raises(KeyboardInterrupt):
        encode_all(stop_at=3)
    assert [encode_all(), encode_all()] == [2, 0]
    damaged = next(tmp_path.glob("images/*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-4])
    assert [encode_all(), encode_all(image_size=8)] == [1, 5]

    weights = safetensors.torch.load_file(folder / "model.safetensors")
    name = next(name for name in weights if "connector" in name)
    safetensors.torch.save_file(weights | {name: 2 * weights[name]}, folder / "model.safetensors")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="which has 0.0 GB free"):
        patch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage("."): usage._replace(free=99))  # noqa: B008
        encode_all()
    assert encode_all() == 5

    del weights[name]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match="lacks connector.*cannot see"):
        encode_all()


def test_a_row_that_is_cut_inside_its_image_is_dropped(tmp_path, caplog):
    cut = {"data.too_long": "truncate", "seq_len": 60, "no_eval": True, "max_steps": 1}
    rows = [{"image": "0.png", "question": "Hue?", "answer": "r"}, {"question": "Hue?", "answer": "b"}]
    write_rows(data_folder() / "long.jsonl", rows)
    run_training(image_args(tmp_path / "run", cut, "gemma4", "long.jsonl"))
    assert "before its first trained token" in caplog.text
    assert not list(tmp_path.glob("run_cache/images/*/*"))


@pytest.mark.slow
def test_two_ranks_equal_one(tmp_path):
    """Most packs of the mixed rows have no image. Each run has a cache of its own, which the ranks fill."""
    same = {"packs_per_step": 2, "max_steps": 4}
    cases = {
        "shards": ("smolvlm", "mixed.jsonl", {}, {}),
        "tp": ("smolvlm", "mixed.jsonl", {}, {"parallel.tp_degree": 2}),
        "cp": ("gemma3", "mixed.jsonl", {}, {"parallel.cp_degree": 2}),
        "pairs": (
            "qwen3_5",
            "pairs.jsonl",
            {"preference.loss": "dpo", "data.eval_instruct_data": "", "data.eval_fraction": 0.2},
            {},
        ),
    }
    train_on_ranks(
        2,
        [
            image_args(tmp_path / key, same | both | own, name, rows)
            for key, (name, rows, both, own) in cases.items()
        ],
    )
    for key, (name, rows, both, _) in cases.items():
        alone = run_training(image_args(tmp_path / f"{key}_alone", same | both, name, rows))
        assert_same_run(tmp_path / key, alone, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "qwen3_5"])
def test_a_compiled_run_on_a_quantised_base(tmp_path, name):
    small = {"base_dtype": "float8", "param_dtype": "bfloat16", "data.eval_instruct_data": ""}
    runs = [
        run_training(image_args(tmp_path / str(on), small | {"compile": on}, name)) for on in (False, True)
    ]
    assert read_metrics(runs[1], "loss") == pytest.approx(read_metrics(runs[0], "loss"), rel=3e-2)


def test_packing_keeps_the_questions_of_an_image_together(tmp_path):
    """A pack has room for both rows of one image, and for a little more, which a swap would use."""
    rows = [
        {"image": f"{number}.png", "question": "?" * size, "answer": "r"}
        for number in range(6)
        for size in (1, 4)
    ]
    write_rows(data_folder() / "twice.jsonl", rows)
    sources = open_inputs(image_args(tmp_path / "run", {"no_eval": True}, train="twice.jsonl")).datasets.train
    packs = Packer(sources, int(sources[0].sizes[:2].sum()) + 3, seed=0, epochs=1)
    assert [len({row // 2 for _, row in pack}) for pack in packs] == [1] * 6

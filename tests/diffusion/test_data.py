"""Datasets, the cache, refusals, and the commands."""

import json
import shutil
from functools import cache

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from finetune.args import TrainArgs
from finetune.commands.check import check
from finetune.commands.generate import generate
from finetune.data.args import DataArgs
from finetune.diffusion.data import load_dataset
from finetune.diffusion.families import Size, choose_size
from finetune.diffusion.media import measure, read_pixels, write_video
from finetune.diffusion.pipeline import Pipeline
from finetune.diffusion.task import DiffusionTask
from finetune.errors import UserError
from finetune.ranks.mesh import Parallel
from tests.commands.test_full_disk import room_for
from tests.test_utils import last_checkpoint, read_metrics, run_training, tiny_args
from tests.tiny_pipelines import ROOT, blotches, diffusion_args, load_pipeline, mixed_dataset, pipeline_folder


@cache
def family(name):
    return Pipeline(str(pipeline_folder(name))).family


def dataset_of(folder, files, name="wan", **entry):
    (folder / "data").mkdir(exist_ok=True)
    for seed, (file, content) in enumerate(files.items()):
        (path := folder / "data" / file).parent.mkdir(exist_ok=True)
        if isinstance(content, tuple):
            blotches(seed, *content).save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    (folder / "sets.json").write_text(
        json.dumps({"datasets": [{"data_root": str(folder / "data"), **entry}]})
    )
    config = folder / ("sets.json" if entry else "data")
    return load_dataset(TrainArgs(data=DataArgs(dataset_config=str(config))), family(name))


def pixels_of(path, size=None, mode="bicubic"):
    """(frames, height, width, 3), from 0 to 255."""
    own = measure(path)
    return ((read_pixels(path, own.frames, size or own, mode) + 1) * 127.5).round().permute(1, 2, 3, 0)


PICTURES = {"a.png": (32, 32), "sub/b.JPG": (32, 32)}
ROWS = [{"file_name": "a.png", "caption": "café, 1"}, {"file_name": "sub/b.JPG", "caption": "007"}]


@pytest.mark.parametrize(
    "captions",
    [
        {"a.txt": "café, 1\r\n".encode("cp1252"), "sub/b.txt": "007".encode("utf-16")},
        {"metadata.csv": 'file_name,caption\na.png,"café, 1"\nsub/b.JPG,007\n'},
        {"metadata.csv": "\ufeffText;File Name\r\ncafé, 1;a.png\r\n;\r\n007;sub\\b.JPG\r\n"},
        {"metadata.jsonl": "\n".join(map(json.dumps, ROWS))},
        {"metadata.json": json.dumps(ROWS, indent=1)},
        {"prompts.txt": "café, 1\r\n007\r\n\r\n", "images.txt": "a.png\nsub/b.JPG"},
    ],
)
def test_captions_in_every_layout(captions, tmp_path):
    dataset = dataset_of(tmp_path, PICTURES | captions, id_token="TOK")
    assert [(s.path.name, s.caption) for s in dataset.train] == [
        ("a.png", "TOK café, 1"),
        ("b.JPG", "TOK 007"),
    ]
    assert all("data.encoding" in notice and "a.txt" in notice for notice in dataset.notices)


def test_a_captioners_opening_can_be_removed(tmp_path):
    files = {"a.png": (32, 32), "a.txt": "The image shows a cat. The image shows a dog."}
    (sample,) = dataset_of(tmp_path, files, remove_common_llm_caption_prefixes=True).train
    assert sample.caption == "a cat. The image shows a dog."


def test_every_faulty_file_is_named_at_once(tmp_path):
    blotches(0, 64, 64).save(tmp_path / "whole.jpg")
    files = {
        "cut.jpg": (tmp_path / "whole.jpg").read_bytes()[:-200],
        "text.mp4": "text",
        "fine.png": (32, 32),
    }
    files["metadata.csv"] = "file_name,caption\ncut.jpg,a\ntext.mp4,b\ngone.png,c\nfine.png,\nfine.png,a,b\n"
    with pytest.raises(UserError) as error:
        dataset_of(tmp_path, files)
    for part in (
        "cut.jpg: ",
        "text.mp4 (",
        "line 4: there is no",
        "line 5: the caption",
        "line 6: The row has",
    ):
        assert part in str(error.value)


@pytest.mark.parametrize(
    ("files", "entry", "message"),
    [
        ({"b.png": (32, 32)}, {}, "b.png has no caption"),
        ({"prompts.txt": "x\ny", "images.txt": "a.png"}, {}, "has 1 lines, but .* has 2"),
        ({"metadata.csv": "a.png,x\n"}, {}, "needs `file_name` and `caption`"),
        ({"metadata.csv": "", "metadata.json": ""}, {}, "Keep one"),
        ({}, {"dataset_type": "video"}, "no captioned video files"),
        ({}, {"id_tokn": "x"}, "dataset 1: .*Did you mean `id_token`"),
        ({}, {"reshape_mode": "squash"}, "must be bicubic or"),
        ({}, {"video_resolution_buckets": [[32, 32]]}, r"Write \[frames, height, width\]"),
        ({}, {"image_resolution_buckets": [[32, 10**6]]}, "up to"),
        ({}, {"dataset_type": "image", "video_resolution_buckets": [[1, 32, 32]]}, "has no use"),
        (
            {},
            {"reshape_mode": "center_crop", "image_resolution_buckets": [[64, 64]]},
            "a.png is .* too small",
        ),
    ],
)
def test_a_faulty_dataset_is_refused(files, entry, message, tmp_path):
    with pytest.raises(UserError, match=message):
        dataset_of(tmp_path, {"a.png": (32, 32), "a.txt": "x"} | files, **entry)


def test_images_come_upright_and_in_rgb(tmp_path):
    halves = Image.fromarray(np.repeat([[0] * 8 + [200] * 8], 8, axis=0).astype(np.uint8))
    (exif := Image.Exif())[0x0112] = 6  # to be turned clockwise
    halves.save(tmp_path / "turned.png", exif=exif)
    assert pixels_of(tmp_path / "turned.png")[0, :, 0].tolist() == [[0] * 3] * 8 + [[200] * 3] * 8

    Image.new("RGBA", (1, 1), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("P", (1, 1), 0).save(tmp_path / "palette.png", transparency=0)
    Image.new("I;16", (1, 1), 2**15).save(tmp_path / "deep.png")
    Image.new("CMYK", (1, 1), (0, 255, 255, 0)).save(tmp_path / "print.tif")
    wanted = {
        "clear.png": [255] * 3,
        "palette.png": [255] * 3,
        "deep.png": [128] * 3,
        "print.tif": [255, 0, 0],
    }
    assert {name: pixels_of(tmp_path / name).flatten().tolist() for name in wanted} == wanted


def test_the_reshape_modes(tmp_path):
    ramp = np.tile(np.arange(0, 256, 2, np.uint8), (32, 1))  # 32 x 128, brighter to the right
    Image.fromarray(ramp).save(tmp_path / "ramp.png")
    for mode, ends in {"bicubic": [7, 247], "resize_crop": [97, 157], "center_crop": [112, 142]}.items():
        row = pixels_of(tmp_path / "ramp.png", Size(1, 16, 16), mode)[0, 8, :, 0]
        assert row[[0, -1]].tolist() == pytest.approx(ends, abs=1.5)


def test_frames_are_spread_over_the_clip_and_turned_upright(tmp_path):
    write_video(tmp_path / "a.mp4", [Image.new("RGB", (32, 16), (20 * i,) * 3) for i in range(9)], fps=8)
    brightness = pixels_of(tmp_path / "a.mp4", Size(5, 16, 32)).mean((1, 2, 3))
    assert brightness.tolist() == pytest.approx([0, 40, 80, 120, 160], abs=3)

    halves = Image.fromarray(np.repeat([[0] * 16 + [200] * 16], 16, axis=0).astype(np.uint8))
    write_video(tmp_path / "b.mp4", [halves.convert("RGB")], fps=8)
    content = bytearray((tmp_path / "b.mp4").read_bytes())
    matrix = content.index(b"tkhd") + 44  # as a phone held upright writes it: turn clockwise
    content[matrix : matrix + 20] = np.array([0, 2**16, 0, -(2**16), 0], ">i4").tobytes()
    (tmp_path / "b.mp4").write_bytes(content)
    assert pixels_of(tmp_path / "b.mp4")[0, [0, -1], 0, 0].tolist() == pytest.approx([0, 200], abs=3)


def test_the_choice_of_bucket():
    buckets = [Size(9, 64, 64), Size(17, 32, 32), Size(17, 32, 64), Size(17, 64, 128), Size(33, 32, 32)]
    wanted = {Size(20, 90, 200): 3, Size(20, 90, 100): 1, Size(99, 90, 200): 4, Size(3, 90, 200): 0}
    assert {own: buckets.index(choose_size(own, buckets, family("wan"))) for own in wanted} == wanted
    assert choose_size(Size(1, 2048, 8192), [], family("flux")) == Size(1, 512, 2048)


@pytest.mark.parametrize(
    ("name", "bucket", "size", "notice"),
    [
        ("wan", [4, 40, 70], Size(5, 48, 64), "4x40x70 becomes 5x48x64"),
        ("ltx", [4, 40, 70], Size(1, 32, 64), "4x40x70 becomes 1x32x64"),
        ("flux", [5, 32, 32], Size(1, 32, 32), "only the first frame"),
        ("wan", [49, 32, 32], Size(5, 32, 32), "stays short"),
    ],
)
def test_sizes_move_to_the_models_grid_with_a_notice(name, bucket, size, notice, tmp_path):
    mixed_dataset()
    files = {"a.mp4": (ROOT / "clips/0.mp4").read_bytes(), "a.txt": "x"}
    dataset = dataset_of(tmp_path, files, name, video_resolution_buckets=[bucket])
    assert dataset.train[0].size == size and notice in dataset.notices[0]


def test_batches_keep_to_a_bucket_and_noise_is_new_except_in_eval(tmp_path):
    args = diffusion_args("flux", tmp_path, batch_size=2, packs_per_step=12)
    task = DiffusionTask(args, None, Parallel())
    steps = task.train_steps()
    first, second = next(steps).batches, next(steps).batches
    assert {len(batch.level) for batch in first} <= {1, 2} and len(first) < 12
    assert {batch.size for batch in first} == {sample.size for sample in task.dataset.train}
    assert len({level for batch in first + second for level in batch.level.tolist()}) == 24
    assert torch.equal(*(next(task.eval_steps()).batches[0].noise for _ in range(2)))


def test_the_cache_is_reused_but_never_stale(tmp_path, monkeypatch):
    mixed_dataset()
    data, model = (shutil.copytree(ROOT / "stills", tmp_path / "data"), tmp_path / "model")
    shutil.copytree(pipeline_folder("cogview4"), model)
    settings = {"data.dataset_config": data, "cache_dir": tmp_path / "cache", "model_id_or_path": model}
    loads, load = [], Pipeline.load
    monkeypatch.setattr(Pipeline, "load", lambda *a, **given: loads.append(given) or load(*a, **given))

    def encoders_needed():
        loads.clear()
        DiffusionTask(diffusion_args("cogview4", tmp_path / "run", settings), None, Parallel())
        return ["text" if "vae" in given else "vae" for given in loads]

    assert [encoders_needed(), encoders_needed()] == [["text", "vae"], []]
    (data / "0.txt").write_text("a cat")
    assert encoders_needed() == ["text"]
    blotches(7, 40, 80).save(data / "0.png")
    assert encoders_needed() == ["vae"]
    config = model / "vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"scaling_factor": 2}))
    assert encoders_needed() == ["vae"]
    for path in (tmp_path / "cache").rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1])
    assert encoders_needed() == ["text", "vae"]


def check_with(name, tmp_path, **settings):
    diffusion_args(name, tmp_path)
    given = {"model_id_or_path": pipeline_folder(name), "data.dataset_config": mixed_dataset()}
    check(str(ROOT / "tiny.yaml"), run_dir=tmp_path, **given | settings)


def test_check_reports_without_weights(tmp_path, capsys):
    model = shutil.copytree(pipeline_folder("wan"), tmp_path / "m", ignore=shutil.ignore_patterns("*.safet*"))
    check_with("wan", tmp_path, model_id_or_path=model, **{"lora.target_modules": "to_q,to_out.0"})
    shown = capsys.readouterr().out
    for part in (
        "4x32x64 becomes 5x32x64",
        "adapters on 8 layers",
        "3 steps of 3 samples",
        "TEST a ",
        "Ready",
    ):
        assert part in shown


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("wan", "seq_len", "99", "does not apply"),
        ("wan", "data.instruct_data", "x.jsonl", "does not apply"),
        ("wan", "data.prompt_template", "{caption}", "does not apply"),
        ("wan", "chat_template_kwargs.x", "null", "does not apply"),
        ("wan", "checkpoint", "offload", "Use true"),
        ("wan", "lora.target_modules", "wq", "Choose among .*attn1.to_q"),
        ("wan", "parallel.tp_degree", "3", "must divide the 32 feed-forward"),
        ("flux", "parallel.cp_degree", "4", "must divide the 2 heads, 512 text tokens"),
        ("ltx", "parallel.cp_degree", "2", "Flux and Wan only"),
    ],
)
def test_what_does_not_apply_is_refused(name, key, value, message, tmp_path):
    with pytest.raises(UserError, match=f"`{key}`.*{message}"):
        check_with(name, tmp_path, **{key: value})


def test_a_language_run_refuses_these_settings(tmp_path):
    for key, value in (("data.dataset_config", "x"), ("data.precompute", False)):
        with pytest.raises(UserError, match=f"`{key}` is for diffusion"):
            run_training(tiny_args(tmp_path, {key: value}))


def test_a_hub_pipeline_is_fetched_part_by_part_at_one_commit(tmp_path, monkeypatch):
    source, snapshot, revisions = pipeline_folder("cogview4"), tmp_path / "c0ffee", []

    def snapshot_download(repo_id, revision, allow_patterns, **_):
        for path in (path for pattern in allow_patterns for path in source.glob(pattern)):
            (copy := snapshot / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        revisions.append(revision)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    check_with("cogview4", tmp_path / "run", model_id_or_path="team/model")
    assert not any(snapshot.rglob("*.safetensors"))
    run = run_training(
        diffusion_args("cogview4", tmp_path / "run", model_id_or_path="team/model", max_steps=1)
    )
    revisions.clear()
    generate(str(run), prompt="a cat", out=str(tmp_path / "out"), height="32", width="32", steps="1")
    assert set(revisions) == {"c0ffee"} and (tmp_path / "out/0001.png").is_file()


def test_an_adapter_is_merged_taken_up_and_sampled(tmp_path, capsys):
    run = run_training(diffusion_args("wan", tmp_path / "run", ckpt_only_lora=False, max_steps=2))
    folder, pipe = last_checkpoint(run) / "diffusers", load_pipeline("wan")
    pipe.load_lora_weights(folder)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    merged = load_file(folder / "transformer/diffusion_pytorch_model.safetensors")
    torch.testing.assert_close(merged, pipe.transformer.state_dict())

    start = {"resume.path": folder, "resume.load": "weights", "lora.scaling": 5, "max_steps": 1}
    later = run_training(diffusion_args("wan", tmp_path / "later", start))
    before, after = read_metrics(run, "eval_loss", "eval")
    assert read_metrics(later, "eval_loss", "eval")[0] == pytest.approx(after, abs=1e-5) != before
    with pytest.raises(UserError, match="does not fit this run"):
        run_training(diffusion_args("wan", tmp_path / "other", start | {"lora.rank": 2}))

    options = {"prompt": "a cat", "height": "30", "width": "48", "frames": "4", "steps": "2", "fps": "8"}
    with room_for(100), pytest.raises(UserError, match="Cannot write .*out.*File too large"):
        generate(str(run), out=str(tmp_path / "out"), **options)
    assert not any(tmp_path.glob("*out*"))
    generate(str(run), out=str(tmp_path / "out"), **options)
    assert measure(tmp_path / "out/0001.mp4") == Size(5, 32, 48)
    with av.open(tmp_path / "out/0001.mp4") as video:
        assert video.streams.video[0].average_rate == 8
    with pytest.raises(UserError, match="Nothing is overwritten"):
        generate(str(run), out=str(tmp_path / "out"), **options)
    with pytest.raises(UserError, match="--temperature is not an option"):
        generate(str(run), out=str(tmp_path / "new"), temperature=0.5, **options)


@pytest.mark.parametrize("lora", [True, False])
def test_generate_gives_what_diffusers_gives(lora, tmp_path):
    run = run_training(diffusion_args("cogview4", tmp_path / "run", {"lora.enable": lora}, max_steps=2))
    options = {"height": "32", "width": "48", "steps": "2", "guidance": "2", "param_dtype": "float32"}
    generate(str(run), prompt="a cat", seed=5, out=str(tmp_path / "out"), **options)

    def picture(pipe):
        generator = torch.Generator().manual_seed(5)
        options = {"height": 32, "width": 48, "num_inference_steps": 2, "guidance_scale": 2}
        return pipe("a cat", generator=generator, **options).images[0].tobytes()

    pipe, folder = load_pipeline("cogview4"), last_checkpoint(run) / "diffusers"
    untuned = picture(pipe)
    if lora:
        pipe.load_lora_weights(folder)
    else:
        pipe.transformer = type(pipe.transformer).from_pretrained(folder / "transformer")
    assert Image.open(tmp_path / "out/0001.png").tobytes() == picture(pipe) != untuned

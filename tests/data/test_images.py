"""Rows with images: their forms, their files, and how the cache, the split and the order know them."""

import base64
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from finetune.args import TrainArgs
from finetune.data.dataset import load_datasets
from finetune.data.image_files import user_message
from finetune.data.in_memory import Rows
from finetune.data.packing import Packer
from finetune.data.source import repeats, split_keys
from finetune.errors import UserError
from finetune.vision.pictures import read_picture
from tests.data.test_support import as_lists, chat, tokenizer, write
from tests.vision.models import asking, file_bytes, noise, seeing_folder, seeing_tokenizer, their_inputs

IMAGES = [noise(12, 8, seed) for seed in range(40)]
PNG = file_bytes(IMAGES[0])
BASE64 = base64.b64encode(PNG).decode()
ASK = {"type": "text", "text": "What?"}
QA = {"question": "What?", "answer": "Noise"}


@pytest.fixture(scope="module")
def seeing():
    return seeing_tokenizer(seeing_folder("smolvlm"))


@pytest.fixture
def load(tmp_path, monkeypatch, seeing):
    """Loads rows, or a path, from `set/`, which also holds 0.png, 1.png and so on."""
    monkeypatch.chdir(tmp_path)
    for number, image in enumerate(IMAGES):
        write(tmp_path / f"set/{number}.png", file_bytes(image))

    def load(content, name="rows.jsonl", using=seeing, settings=(), **data):
        path = str(content) if isinstance(content, Path) else write(Path("set", name), content)
        given = {f"data.{key}": value for key, value in data.items()} | dict(settings)
        return load_datasets(
            TrainArgs.load(None, {"data.instruct_data": path, "cache_dir": "c"} | given), using
        )

    return load


def digests(seeing, datasets):
    """For each training row, the numbers of the images in its tokens."""
    numbers = {read_picture(file_bytes(image)): number for number, image in enumerate(IMAGES)}
    return [[numbers[each] for each in seeing.vision.pictures_in(tokens)] for tokens, _ in as_lists(datasets)]


def test_every_form_gives_the_tokens_of_transformers(load, seeing):
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}", "detail": "low"}},
        {"type": "image_url", "image_url": {"url": "0.png"}},
        {"type": "input_image", "image_url": Path("set/0.png").absolute().as_uri()},
        *({"type": "image", key: "0.png"} for key in ("image", "path", "url")),
        {"type": "image", "base64": BASE64},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
        {"inlineData": {"mimeType": "image/png", "data": BASE64}},
        {"image": {"format": "png", "source": {"bytes": BASE64}}},
    ]
    llava = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "Noise"}]
    rows = [chat([part, ASK], "Noise") for part in parts] + [
        chat([{"type": "image", "text": None}, ASK], "Noise") | {"images": ["0.png"]},
        chat("<image>What?", "Noise") | {"images": ["./0.png"]},
        chat("What?", "Noise") | {"image": {"bytes": None, "path": "0.png"}},
        {"conversations": llava, "image": "0.png"},
        QA | {"Image": '["0.png"]'},
        QA | {"image": "caf\u00e9\\0.png"},
    ]
    write(Path("set/cafe\u0301/0.png"), PNG)
    table = pyarrow.Table.from_pylist([QA | {"image": {"bytes": PNG, "path": "gone.png"}}])
    pyarrow.parquet.write_table(table, "set/rows.parquet")
    tables = [
        load("file_name,question,answer\n0.png,What?,Noise\n", "metadata.csv"),
        load(Path("set/rows.parquet")),
    ]
    first, *others = [sample for datasets in [load(rows), *tables] for sample in as_lists(datasets)]
    assert others == [first] * (len(rows) + 1)

    tokens, trained = np.array(first)
    theirs = their_inputs(seeing_folder("smolvlm"), [asking(IMAGES[0], "What?")])["input_ids"][0]
    assert seeing.decode(tokens[trained == 0]) == seeing.decode(theirs)
    assert tokens[trained == 0].tolist() == seeing.encode_prompt([user_message("What?", ["set/0.png"])])
    assert seeing.decode(tokens[trained == 1]).strip() == "Noise<end_of_utterance>"


def test_several_images_and_none_mix_and_keep_their_order(load, seeing):
    own = {"type": "image", "path": "5.png"}
    rows = [
        chat("<image> or <image>?", "A", "And <image>?", "B") | {"images": ["2.png", "1.png", "3.png"]},
        chat("No image", "C") | {"images": []},
        chat([{"type": "image"}, own, {"type": "text", "text": "<image>"}], "D")
        | {"images": ["4.png", "6.png"]},
        {"images": ["7.png", "8.png"], "answer": "E"},
    ]
    assert digests(seeing, load(rows)) == [[2, 1, 3], [], [4, 5, 6], [7, 8]]


def test_pairs_and_prompts_for_rewards_have_their_images(load, seeing):
    pair = {"prompt": chat([{"type": "image"}, ASK])["messages"], "chosen": "A", "rejected": "B"}
    group = load([pair | {"images": ["0.png"]}], settings={"preference.loss": "dpo"}).train[0].group(0)
    assert [seeing.vision.pictures_in(each.tokens) for each in group.samples] == [[read_picture(PNG)]] * 2
    rows = [{"prompt": "What?", "image": "0.png", "level": 1}]
    row = load(rows, settings={"reinforcement.rewards": ["rewards.py:f"]}).train[0].prompt(0)
    assert row.tokens == seeing.encode_prompt([user_message("What?", ["set/0.png"])])
    assert row.columns == {"prompt": "What?", "level": 1}


def test_a_folder_for_each_label_equals_its_table(load):
    labels = ["cat", "cat", "test card"]
    for number, label in enumerate(labels):
        write(Path(f"photos/train/{label}/{number}.PNG"), file_bytes(IMAGES[number]))
    table = "image,label\n" + "".join(f"{number}.png,{label}\n" for number, label in enumerate(labels))
    assert as_lists(load(Path("photos/train"))) == as_lists(load(table, "labels.csv"))
    for unlabelled in ("photos", "photos/train/cat", "set/0.png"):
        with pytest.raises(UserError, match="has no label"):
            load(Path(unlabelled))


def test_pillow_images_in_memory(load, seeing):
    rows = [QA | {"photo": IMAGES[1]}, QA | {"photo": "set/2.png"}]
    Path("run").mkdir()
    with Rows(rows, "data").in_file(Path("run")) as path:
        source = load(path, image_folder=".").train[0]
    pictures = [seeing.vision.pictures_in(source.sample(index).tokens)[0] for index in range(2)]
    assert [each.open().tobytes() for each in pictures] == [IMAGES[1].tobytes(), IMAGES[2].tobytes()]


def test_bad_images_are_bad_rows_with_their_lines(load, tmp_path):
    write(tmp_path / "private.png", PNG)
    write(Path("set/cut.png"), PNG[:80])
    os.symlink(tmp_path / "private.png", "set/link.png")
    outside = [
        "../private.png",
        str(tmp_path / "private.png"),
        (tmp_path / "private.png").as_uri(),
        "link.png",
    ]
    cases = [
        (QA | {"image": "gone.png"}, "no such image"),
        (QA | {"image": "cut.png"}, "cannot be decoded"),
        (QA | {"image": "https://example.invalid/a.png"}, "not fetched"),
        (QA | {"image": "nginx:latest"}, 'images: ""'),
        (QA | {"image": "a\0.png"}, "no path can hold"),
        (QA | {"image": 7}, "must be a file's path"),
        *((QA | {"image": path}, "outside the data file's folder") for path in outside),
        (chat("<image><image>", "A") | {"image": "0.png"}, "one image for each"),
        (chat([{"type": "image"}], "A"), "one image for each"),
        (chat([{"type": "image", "path": "0.png"}], "A") | {"image": "0.png"}, "one image for each"),
        (chat("<image> What?", "A"), "no image for it"),
        (chat("\ufdd0", "A") | {"image": "0.png"}, "U+FDD0"),
        (chat("Draw", [{"type": "image", "path": "0.png"}]), "not in a user's content"),
        ({"text": "A caption", "image": "0.png"}, "could be plain text"),
    ]
    good = [QA | {"image": "0.png"}] * len(cases)
    datasets = load([row for row, _ in cases] + good, on_error="skip")
    causes = {line: each.cause for each in datasets.findings if each.kind == "bad" for _, line in each.places}
    for line, (_, cause) in enumerate(cases, 1):
        assert cause in causes[line]
    assert (
        len(load([QA | {"image": path} for path in outside[1:]], image_folder=str(tmp_path)).train[0].rows)
        == 3
    )


def test_a_path_that_fits_two_images_is_refused(load, seeing):
    write(Path("media/1.png"), PNG)
    write(Path("media/only.png"), PNG)
    rows = [QA | {"image": name} for name in ("only.png", "2.png", "1.png")]
    assert digests(seeing, load(rows[:2], image_folder="media")) == [[0], [2]]
    with pytest.raises(UserError, match=r"(?s)fits two different images.*line 3"):
        load(rows, image_folder="media")


def test_text_keeps_its_meaning(load):
    tagged, with_column = chat("Is <image> a tag?", "Yes"), QA | {"image": "0.png"}
    as_text = as_lists(load([tagged, QA], version=2))
    assert as_lists(load([tagged, with_column], columns={"images": ""})) == as_text
    assert as_lists(load([tagged, QA, with_column], version=2, on_error="skip")) == as_text
    assert "<image>" in tokenizer().decode(as_lists(load([tagged], using=tokenizer()))[0][0])
    with pytest.raises(UserError, match=r"(?s)takes no images.*line 1"):
        load([with_column], using=tokenizer())
    with pytest.raises(UserError, match="`file` would be left out"):
        load([QA | {"file": "0.png"}], version=2)


def test_no_column_of_images_is_left_out_unasked(load):
    for more in ({"photo": "https://example.invalid/a.png"}, {"image": "0.png", "photo": "1.png"}):
        with pytest.raises(UserError, match="`photo` may hold images"):
            load([chat("What?", "Noise") | more])
    assert len(load([chat("What?", "Noise") | more], columns={"images": "photo"}).pictures) == 1
    hinted = [{"image": "0.png", "hint": "It is only some noise", "answer": "Noise"}]
    with pytest.raises(UserError, match="`hint` would be left out"):
        load(hinted)
    assert len(load(hinted, columns={"completion": "answer"}).pictures) == 1


def test_an_image_is_known_by_its_bytes(load, seeing):
    rows = [QA | {"image": name} for name in ("0.png", "1.png", "copy.png", "late.png")]
    shutil.copy("set/0.png", "set/copy.png")
    before = load(rows, on_error="skip")
    assert repeats(before.train[0].rows["content"]).tolist() == [False, False, True]
    shutil.copytree("set", "moved")
    assert load(Path("moved/rows.jsonl"), on_error="skip").fingerprint == before.fingerprint

    shutil.copy("set/2.png", "set/1.png")
    changed = load(rows, on_error="skip")
    assert digests(seeing, changed) == [[0], [2], [0]] and changed.fingerprint != before.fingerprint
    shutil.copy("set/3.png", "set/late.png")
    assert digests(seeing, load(rows)) == [[0], [2], [0], [3]]
    assert digests(seeing, load(Path("moved/rows.jsonl"), on_error="skip")) == [[0], [1], [0]]


def test_the_rows_of_an_image_stay_on_one_side_and_are_drawn_together(load):
    def row(number, *others):
        return {"images": ["39.png", *(f"{n}.png" for n in (number, *others))], "answer": "A"}

    rows = [row(n % 24) | {"question": f"Question {n}"} for n in range(72)]
    rows += [row(n, n + 1) for n in range(24, 36)]  # a chain, which links twelve rows
    for fold in (1, 2, 3):
        datasets = load(rows, eval_fraction=1 / 3, settings={"eval_fold": fold})
        trained, scored = set(datasets.train[0].pictures), set(datasets.eval[0].pictures)
        assert trained & scored == {read_picture("set/39.png")}
        assert len(datasets.train[0].rows) + len(datasets.eval[0].rows) == len(rows)

    rows = [QA | {"image": f"{n % 24}.png", "question": f"Question {n}"} for n in range(72)]
    unseen = write(Path("set/eval.jsonl"), [QA | {"image": name} for name in ("0.png", "30.png")])
    datasets = load(rows, eval_instruct_data=unseen)
    assert datasets.eval[0].rows["line"].tolist() == [2]
    (order,) = [[row for _, row in pack] for pack in Packer(datasets.train, 10**6, seed=0, epochs=1)]
    images = np.reshape(order, (24, 3)) % 24
    assert sorted(order) == list(range(72)) and (images == images[:, :1]).all()
    assert images[:, 0].tolist() != sorted(images[:, 0])


def test_rows_with_several_images_are_not_held_out_more_often(load):
    for number in range(240):
        noise(8, 8, number).save(f"set/{number}.bmp")
    rows = [{"images": [f"{4 * row + n}.bmp" for n in range(4)], "answer": "A"} for row in range(60)]
    (keys,) = split_keys(load(rows).train)
    assert 20 <= (keys < 2**63).sum() <= 40  # the lowest of four hashes is in the lower half 15 times in 16


def test_truncating_drops_a_row_that_would_lose_any_of_an_image(load, seeing):
    rows = [chat("<image>", "A", "<image>", "B") | {"images": ["0.png", "1.png"]}]
    rows.append(chat("<image>", "Long " * 99) | {"image": "2.png"})
    last = np.flatnonzero(load(rows).train[0].sample(0).tokens >= 2**30)[-1]
    assert digests(seeing, load(rows, too_long="truncate", settings={"seq_len": int(last) - 1})) == [[2]]
    assert digests(seeing, load(rows, too_long="truncate", settings={"seq_len": int(last)})) == [[0, 1], [2]]

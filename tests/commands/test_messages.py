"""`check` refuses what `train` refuses, and neither shows a traceback or a secret."""

import itertools
import os
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from finetune.args import TrainArgs
from finetune.commands.check import check
from finetune.commands.cli import run_command
from finetune.commands.eval import eval as evaluate
from finetune.commands.export import export
from finetune.commands.generate import generate
from finetune.config import setting_types
from finetune.errors import UserError
from finetune.run import store
from finetune.run.folder import RunDir
from tests.lowest import PROJECT, floors
from tests.test_utils import (
    DATA_PATH,
    EVAL_DATA_PATH,
    MODEL_PATH,
    REPO,
    TINY_CONFIG,
    run_training,
    tiny_args,
    write_native_model,
)
from train import train

CONFIG = str(TINY_CONFIG)
SECRET = "0pen5esame"
UNBOUNDED = ["eval_freq", "ckpt_freq", "log_freq", "ckpt_minutes", "num_ckpt_keep", "max_norm", "profile.top"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_training(tiny_args(tmp_path_factory.mktemp("messages") / "run"))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, finished):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, "done")
    Path("rows").mkdir()
    shutil.copy(DATA_PATH, "rows")


def error_of(command, *words):
    with pytest.raises(SystemExit) as stop:
        run_command(command, "finetune", words)
    assert str(stop.value).startswith("Error: ")
    return str(stop.value)


def files_here():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


def assert_both_refuse(words, phrase):
    words = [CONFIG, *words.split()]
    before = files_here()
    said = error_of(check, *words)
    assert files_here() == before
    assert phrase in said
    assert error_of(train, *words) == said


PEFT = "done/checkpoints/checkpoint_000003/peft"


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--run_dir s3://bucket/run", "`ckpt_store`"),
        ("--run_dir new --cache_dir s3://bucket/cache", "`cache_dir`"),
        ("--run_dir rows/run --data.instruct_data rows:2", "`run_dir` is inside rows"),
        ("--run_dir rows --data.eval_instruct_data rows", "`run_dir` is inside rows"),
        ("--run_dir new --ckpt_store rows/copy --data.instruct_data rows", "`ckpt_store` is inside rows"),
        ("--run_dir new --cache_dir rows/cache --data.instruct_data rows", "`cache_dir` is inside rows"),
        ("--run_dir rows/train.jsonl/run", "cannot be written"),
        ("--run_dir " + "x" * 300, "cannot be written"),
        ("--run_dir done --seed 1", "`seed` was 0"),
        (f"--run_dir done --data.instruct_data {EVAL_DATA_PATH}", "training data"),
        ("--run_dir done --resume.strict false --lora.rank 2", "does not fit"),
        ("--run_dir done --resume.strict false --optim.name schedule_free", "`optim.name` changed"),
        ("--run_dir done --resume.path rows", "asks for another start"),
        ("--run_dir new --resume.path nowhere", "does not exist"),
        ("--run_dir new --resume.path rows", "holds no checkpoint"),
        ("--run_dir new --resume.path rows --resume.load weights", "neither a checkpoint nor an adapter"),
        (f"--run_dir new --resume.path {PEFT} --resume.load weights --lora.rank 2", "does not fit"),
        ("--run_dir new --resume.path done", "no step is left"),
        ("--run_dir new --resume.path file://done --seed 1", "`seed` was 0"),
        ("--run_dir new --ckpt_store new", "is `run_dir` itself"),
        ("--run_dir new --ckpt_store nothing://here", "cannot be opened"),
        ("--run_dir new --profile.steps 4", "past step 3"),
        ("--run_dir new --early_stopping.patience 1 --eval_freq 1 --data.eval_instruct_data=", "eval data"),
    ],
    ids=itertools.count(),  # some words hold a temporary folder, which differs among workers
)
def test_check_and_train_refuse_in_the_same_words(words, phrase):
    assert_both_refuse(words, phrase)


def test_both_refuse_a_missing_extra_a_live_run_and_another_base(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert_both_refuse("--run_dir new --tensorboard", "`tensorboard` extra")
    with ExitStack() as stack:
        RunDir("done", stack, must_be_shared=True)
        assert_both_refuse("--run_dir done", "a live run")
    write_native_model(Path("other"), std=0.2)
    assert_both_refuse("--run_dir done --model_id_or_path other", "base weights")
    monkeypatch.setattr(os, "access", lambda path, mode, **_: not mode & os.W_OK)  # root may write anywhere
    assert_both_refuse("--run_dir done", "cannot be written")


@pytest.mark.parametrize(
    "words",
    [
        "--run_dir done --max_steps 4",
        "--run_dir rows/.hidden/run --data.instruct_data rows --max_steps 1",
        "--run_dir new --resume.path file://done --max_steps 4",
        f"--run_dir new --resume.path {PEFT} --resume.load weights --max_steps 1",
    ],
)
def test_what_check_passes_trains_and_check_writes_nothing(words, capsys):
    before = files_here()
    run_command(check, "check", [CONFIG, *words.split()])
    assert capsys.readouterr().out.endswith("Ready to train.\n") and files_here() == before
    run_command(train, "train", [CONFIG, *words.split()])
    assert files_here() != before


def test_check_neither_fetches_from_a_store_nor_fills_one():
    check(CONFIG, run_dir="new", ckpt_store="done")
    assert not Path("new").exists()
    check(CONFIG, run_dir="done", ckpt_store="rows")
    assert os.listdir("rows") == ["train.jsonl"]


def test_the_largest_numbers_train():
    settings = dict.fromkeys(UNBOUNDED, "1e300") | {"seed": 2**64 - 1, "profile.steps": [1], "max_steps": 1}
    assert (run_training(tiny_args("new", settings)) / "checkpoints/checkpoint_000001").is_dir()


def test_every_other_number_is_bounded():
    accepted = set()
    for key in setting_types(TrainArgs):
        for value in ("nan", "inf", "-inf", "-1e300", "1e300"):
            try:
                args = TrainArgs.load(None, {key: value})
            except UserError:
                continue
            for part in key.split("."):
                args = getattr(args, part)
            if isinstance(args, int | float):
                accepted.add((key, value))
    assert accepted == {(key, "1e300") for key in UNBOUNDED}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (train, f"{CONFIG} --run_dir new --seq_len 1e6 --packs_per_step 1e4"),
        (train, f"{CONFIG} --run_dir new --optim.eps 1e-320"),
        (train, f"{CONFIG} --run_dir new --max_norm 1e-320"),
        (check, f"{CONFIG} --run_dir new --data.instruct_data {DATA_PATH}:1e308,{EVAL_DATA_PATH}:1e308"),
        (check, f"{CONFIG} --run_dir new --gpus 1e18"),
        (check, f"{CONFIG} --run_dir new --gpu_gib 1e308"),
        (evaluate, "done --generate --limit 1e30"),
        (generate, "done --prompt Hi --batch_size 1e30"),
        (export, "done --out s3://bucket/model"),
    ],
    ids=itertools.count(),
)
def test_an_extreme_value_is_named(command, words):
    *_, flag, _ = words.split()
    assert flag.lstrip("-") in error_of(command, *words.split())


def test_a_setting_without_its_dashes_is_not_taken_for_a_file_to_write():
    message = error_of(check, str(CONFIG), "wandb.key=SECRET", "--run_dir", "new")
    assert "--key value" in message and "SECRET" not in message


@pytest.mark.parametrize(
    "lines",
    [
        "wandb:\n  key: [SECRET]",
        "wandb: {key:SECRET}",
        "wandb: {key SECRET}",
        "wandb:\n  offline: SECRET",
        "wandb:\n  project:\n    key: SECRET",
        "wandb:\n  key: *SECRET",
        "wandb:\n  key: !SECRET!x y",
        "seed: 1\n  token:SECRET",
        "model_id_or_path:\n  token: SECRET",
        "model_id_or_path: https://me:SECRET@127.0.0.1/model",
        "chat_template: https://me:SECRET@127.0.0.1/chat.jinja",
        "chat_template: https://127.0.0.1/chat.jinja?token=SECRET",
        "ckpt_store: nothing://me:SECRET/with/slashes@bucket/run",
        "run_dir: sftp://me:SECRET@127.0.0.1/run",
        "no_eval: true\ndata.eval_instruct_data: https://me:SECRET@127.0.0.1/rows",
    ],
)
def test_no_error_or_file_repeats_a_secret(lines, capsys, caplog):
    usual = {"model_id_or_path": MODEL_PATH, "run_dir": "new", "data.instruct_data": DATA_PATH}
    text = "".join(f"{key}: {value}\n" for key, value in usual.items() if key not in lines)
    Path("config.yaml").write_text(text + lines.replace("SECRET", SECRET))
    for command in (check, train):
        said = error_of(command, "config.yaml", "--max_steps", "1", "--seq_len", "128")
        assert SECRET not in said + "".join(capsys.readouterr()) + caplog.text
    assert not any(SECRET.encode() in path.read_bytes() for path in Path().glob("new/*.*"))


def test_no_mistyped_flag_or_failed_request_repeats_a_secret(caplog):
    url = f"http://me:{SECRET}@127.0.0.1/rows?signature={SECRET}"
    for command, *words in (
        (train, CONFIG, f"--wandb.key:{SECRET}"),
        (generate, "done", f"--token {SECRET}"),
        (export, "done", "out", f"--token:{SECRET}"),
        (export, url, "out"),
        (check, url),
    ):
        assert SECRET not in error_of(command, *words)

    def fail():
        raise OSError(f"Could not connect to {url}")

    place = store.Store("rows")
    place.waits = (0,)
    with pytest.raises(UserError, match="Could not connect") as caught:
        place._try(fail)
    assert "Trying again" in caplog.text and SECRET not in str(caught.value) + caplog.text


def test_the_floors_and_launch_lines_suit_each_other():
    assert tuple(map(int, floors()["safetensors"].split("."))) >= (0, 6, 1)
    assert "protobuf" in PROJECT["optional-dependencies"]["diffusion"]
    for page in (REPO / "README.md", *REPO.glob("docs/*.md"), *REPO.glob("example/*.sh")):
        assert not re.search(r"--shutdown.timeout \d", page.read_text()), "torchrun 2.11 refuses it"


def test_an_empty_default_is_not_offered_as_a_choice():
    with pytest.raises(UserError, match="`base_dtype` must be bfloat16 or"):
        check(str(CONFIG), base_dtype="fp8")

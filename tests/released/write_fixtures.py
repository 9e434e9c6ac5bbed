"""Has the released code write `project/` and `expected/`, the two folders beside this file.

They record what users already hold, so never write them again to make a test pass.
This script imports the released commit's own modules. From the repository's root:

    git worktree add ../released e1d9eae
    PYTHONPATH=../released python tests/released/write_fixtures.py
"""

import inspect
import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, chdir, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
import yaml

from finetune.args import TrainArgs
from finetune.checkpointing.record import dotted_settings
from finetune.commands.eval import eval as score
from finetune.commands.export import export
from finetune.commands.generate import generate
from finetune.monitoring.monitor import Monitor
from finetune.optimizer import Optimizer
from finetune.signals import Stopped
from tests import test_utils, tiny_models, tiny_pipelines

RELEASE = "e1d9eae"
HERE = Path(__file__).resolve().parent
# A run stores its base model's absolute path, so the work is done where that says nothing of a machine.
NEUTRAL = Path("/tmp/lean-finetune-release")
PROJECT, ENDED, EXPECTED = NEUTRAL / "project", NEUTRAL / "ended", NEUTRAL / "expected"
HALF_WAY = 4
PROBE_TOKENS = [1, 40, 75, 76, 223, 20, 2, 201]

# A larger epsilon keeps Adam from magnifying the rounding in gradients that are nearly zero.
OPTIM = {"lr": 1e-2, "eps": 1e-4}
COMMON = {"max_steps": 2 * HALF_WAY, "eval_freq": HALF_WAY, "param_dtype": "float32", "compile": False}
CHATS = {"instruct_data": "data/train.jsonl", "eval_instruct_data": "data/eval.jsonl"}
LANGUAGE = COMMON | {"model_id_or_path": "./models/llama", "data": CHATS, "seq_len": 128, "optim": OPTIM}
SMALL_LORA = {"rank": 2, "target_modules": ["wq", "w2"]}  # each stored tensor costs 2 KB
RUNS = {
    "lora": LANGUAGE | {"lora": {"rank": 2, "train_tokens": ["<|im_end|>"]}},
    "full": LANGUAGE | {"lora": {"enable": False}, "optim": OPTIM | {"lr": 3e-3}},
    "fp16": LANGUAGE | {"lora": SMALL_LORA, "param_dtype": "float16", "model_id_or_path": "./models/native"},
    "schedule_free": LANGUAGE
    | {
        "lora": SMALL_LORA,
        "optim": OPTIM | {"name": "schedule_free", "pct_start": 0.75},
        "data": {"instruct_data": "data/train.jsonl:3,data/eval.jsonl:1", "eval_fraction": 0.2},
    },
    "quantised": LANGUAGE | {"lora": SMALL_LORA, "base_dtype": "nf4"},
    "diffusion": COMMON
    | {
        "model_id_or_path": "./models/cogview4",
        "data": {"dataset_config": "data/images", "eval_fraction": 0.15},
        "batch_size": 2,
        "lora": {"rank": 2, "target_modules": ["to_q", "to_v", "to_out.0"]},
        "optim": OPTIM | {"lr": 5e-2},
    },
}


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


def write_models():
    shape = {"vocab_size": 288, "head_dim": 16}
    sizes = {"num_hidden_layers": 2, "intermediate_size": 32, "num_attention_heads": 2}
    llama = tiny_models.write_model(Path("models/llama"), "smollm2", **shape, **sizes, num_key_value_heads=1)
    tiny_models.their_model(llama).bfloat16().save_pretrained(llama)  # as published models are stored
    test_utils.write_native_model(Path("models/native"), **shape, dim=16, n_heads=2, n_kv_heads=1)

    torch.manual_seed(0)
    vae = tiny_pipelines.image_vae(block_out_channels=(2, 2, 2, 2), norm_num_groups=1)
    pipeline = tiny_pipelines.cogview4(vae, num_layers=1, attention_head_dim=8)
    pipeline.save_pretrained("models/cogview4")


def write_data():
    images = Path("data/images")
    images.mkdir(parents=True)
    # Few enough rows that each run crosses an epoch's end after it is resumed.
    test_utils.write_chats("data/train.jsonl", test_utils._counting_pairs(18, seed=0))
    test_utils.write_chats("data/eval.jsonl", test_utils._counting_pairs(5, seed=1))
    for index in range(8):
        tiny_pipelines.blotches(index, 32, 32).save(images / f"{index}.png")
        (images / f"{index}.txt").write_text(f"a {tiny_pipelines.WORDS[index + 1]}")


def train_half_way(name):
    record, step = Monitor.record, Optimizer.step

    def record_and_signal(monitor, number, *args, **kwargs):
        record(monitor, number, *args, **kwargs)
        if number == HALF_WAY:
            signal.raise_signal(signal.SIGTERM)

    def overflow_once(optimizer, lr):
        """Otherwise the stored loss scale would equal a new run's, and losing it would not show."""
        if optimizer.good_steps == 1 and optimizer.loss_scale == 2**14:
            optimizer.params[0].grad.fill_(torch.inf)
        return step(optimizer, lr)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Monitor, "record", record_and_signal))
        if name == "fp16":
            stack.enter_context(patch.object(Optimizer, "step", overflow_once))
        with suppress(Stopped):
            train_to_the_end(name)


def train_to_the_end(name):
    test_utils.run_training(TrainArgs.load(f"{name}.yaml"))


def train_on_rank(rank, world_size, filename, filename_rpc, train, name):
    test_utils.setup_mp_test_dist(rank, world_size, filename)
    train(name)


def launch(train, name):
    if name == "full":
        test_utils.spawn_for_all_world_sizes(train_on_rank, [2], [train, name])
    else:
        train(name)


def keep_ending(name):
    """The metrics and the last weights, without the state, which is most of a checkpoint's size."""
    run = ENDED / "runs" / name
    last = test_utils.last_checkpoint(run)
    for path in run.glob("metrics.*.jsonl"):
        shutil.copy(path, EXPECTED / name)
    for path in last.glob("*/*.safetensors"):
        kept = EXPECTED / name / path.relative_to(last)
        kept.parent.mkdir()
        shutil.copy(path, kept)


def keep_results_half_way(name):
    run, expected = f"runs/{name}", EXPECTED / name
    if name == "diffusion":
        sampling = {"height": "32", "width": "32", "steps": "2", "guidance": "1", "param_dtype": "float32"}
        generate(run, prompt="a red", out=str(NEUTRAL / "images"), **sampling)
        shutil.copy(NEUTRAL / "images/0001.png", expected / "generated.png")
        return
    score(run, out=str(expected / "scores.json"), param_dtype="float32")
    exported = NEUTRAL / "exports" / name
    export(run, str(exported), dtype="float32")
    logits = tiny_models.their_logits(tiny_models.their_model(exported), torch.tensor(PROBE_TOKENS))
    rounded = [round(logit, 6) for logit in logits[-1].tolist()]
    write_json(expected / "export.json", {"tokens": PROBE_TOKENS, "last_logits": rounded})


def keep_interface():
    examples = EXPECTED / "examples"
    examples.mkdir()
    defaults = dotted_settings(TrainArgs())
    changes = {}
    for path in sorted(test_utils.REPO.glob("example/*.yaml")):
        shutil.copy(path, examples)
        settings = dotted_settings(TrainArgs.load(path))
        changes[path.name] = {key: value for key, value in settings.items() if value != defaults[key]}

    options = {}
    for name in ("check", "eval", "generate", "chat", "export", "report"):
        command = getattr(import_module(f"finetune.commands.{name}"), name)
        parameters = inspect.signature(command).parameters.values()
        options[name] = {each.name: each.default for each in parameters if each.default is not each.empty}
    write_json(EXPECTED / "interface.json", {"settings": defaults, "examples": changes, "options": options})


def write_all():
    with chdir(PROJECT):
        write_models()
        write_data()
        for name, settings in RUNS.items():
            (EXPECTED / name).mkdir(parents=True)
            Path(f"{name}.yaml").write_text(yaml.safe_dump({"run_dir": f"runs/{name}"} | settings))
            launch(train_half_way, name)
            keep_results_half_way(name)
    shutil.copytree(PROJECT, ENDED)
    with chdir(ENDED):
        for name in RUNS:
            launch(train_to_the_end, name)
            keep_ending(name)
    keep_interface()


def main():
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=test_utils.REPO, text=True)
    if not commit.startswith(RELEASE):
        raise SystemExit(f"{test_utils.REPO} is not at {RELEASE}. Set PYTHONPATH to a checkout that is")
    NEUTRAL.mkdir()
    try:
        PROJECT.mkdir()
        os.environ["XDG_CACHE_HOME"] = str(NEUTRAL / "cache")
        write_all()
        for folder in (PROJECT, EXPECTED):
            shutil.rmtree(HERE / folder.name, ignore_errors=True)
            shutil.copytree(folder, HERE / folder.name)
    finally:
        shutil.rmtree(NEUTRAL)  # the tests must find that the runs have moved


if __name__ == "__main__":
    main()

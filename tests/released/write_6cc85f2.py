"""Has commit 6cc85f2 write `6cc85f2/project/` and `6cc85f2/expected/`, beside this file.

They record what users already hold, so never write them again to make a test pass.
The runs lean on that commit's defaults, and use the models of `project/`. From the repository's root:

    git worktree add ../released 6cc85f2
    PYTHONPATH=../released python tests/released/write_6cc85f2.py
"""

import csv
import json
import os
import shutil
import signal
import subprocess
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import torch
import yaml

import finetune
from finetune.__main__ import main as run_command
from finetune.monitoring.monitor import Monitor
from tests import test_utils, tiny_models

RELEASE = "6cc85f2"
HERE = Path(__file__).resolve().parent
# A run stores absolute paths, so the work is done where those say nothing of a machine.
NEUTRAL = Path("/tmp/lean-finetune-release")
PROJECT, ENDED, EXPECTED = NEUTRAL / "project", NEUTRAL / "ended", NEUTRAL / "expected"
PROBE_TOKENS = [1, 40, 75, 76, 223, 20, 2, 201]

# A larger epsilon keeps Adam from magnifying the rounding in gradients that are nearly zero.
OPTIM = {"lr": 1e-2, "eps": 1e-4}
SMALL = {"param_dtype": "float32", "compile": False, "lora": {"rank": 2, "target_modules": ["wv"]}}
COMMON = SMALL | {"model_id_or_path": "./models/llama", "optim": OPTIM}
SHORT = COMMON | {"seq_len": 128, "max_steps": 4}
LABELS = {"instruct_data": "data/labels.jsonl", "eval_fraction": 0.25}
CONFIGS = {
    # 100 steps of 2,048 tokens. It leaves out a long row, the column `Body`, and the rows whose `label` is 0.
    "defaults": COMMON
    | {
        "data": {"instruct_data": "data/tickets.csv", "eval_fraction": 0.3, "system": "Sort.\\n Be brief."},
        "optim": OPTIM | {"schedule": "constant"},  # so that the last steps still move the weights
        "num_ckpt_keep": None,
        "log_freq": 25,
    },
    # It has no system prompt, though the run that it starts from has one.
    "dpo": SHORT
    | {
        "data": {"instruct_data": "data/pairs.jsonl", "eval_fraction": 0.25},
        "preference": {"loss": "dpo"},
        "resume": {"path": "runs/defaults", "load": "weights"},
    },
    # Its checkpoints' params.json holds a whole config.json.
    "early_stopping": SHORT
    | {
        "model_id_or_path": "./models/gemma",
        "data": LABELS,
        "max_steps": 8,
        "eval_freq": 1,
        "early_stopping": {"patience": 3, "min_delta": 0.5},
        "num_ckpt_keep": 1,
    },
    "transformers": SHORT
    | {"backend": "transformers", "data": LABELS, "lora": {"rank": 2, "target_modules": ["v_proj"]}},
    "sweep": SHORT | {"data": LABELS},
    "cv": SHORT | {"data": {"instruct_data": "data/labels.jsonl"}, "max_steps": 2},
}
THINGS = ["card", "app", "loan", "bill", "fee", "pin", "cash", "rate"]
STATES = {"is late": "Delay", "is gone": "Loss", "is wrong": "Fault", "is slow": "Delay", "broke": "Fault"}
# Every fourth label is in lower case.
TICKETS = [
    (f"My {thing} {state}", label.lower() if (row + column) % 4 == 0 else label)
    for row, thing in enumerate(THINGS)
    for column, (state, label) in enumerate(STATES.items())
]
# `fit` maps these columns unasked, and names its folder after the call.
FIT_ROWS = [{"Ticket": text, "Queue": label} for text, label in TICKETS]
FIT_OPTIONS = SMALL | {"model": "./models/llama", "optim": {"eps": 1e-4}, "epochs": 1, "log_freq": 2}
GRID = "0.01,1e30,0.02"  # the second point diverges


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs():
    shutil.copytree(HERE / "project/models/llama", "models/llama")
    sizes = {"vocab_size": 288, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    gemma = tiny_models.write_model(Path("models/gemma"), "gemma3", wrapper=None, **sizes, **heads)
    tiny_models.their_model(gemma).bfloat16().save_pretrained(gemma)

    Path("data").mkdir()
    with open("data/tickets.csv", "w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["Body", "Question", "Answer", "label"])
        for number, (text, label) in enumerate(TICKETS):
            table.writerow([f"I wrote to you {number} days ago.", text, label, int(number % 10 > 0)])
        table.writerow(["I wrote a lot.", "My card " + "really " * 320 + "broke", "Fault", 1])
    write_rows("data/labels.jsonl", [{"prompt": text, "completion": label} for text, label in TICKETS])
    pairs = [{"prompt": f"Your {thing}?", "chosen": "Gladly.", "rejected": "No."} for thing in THINGS]
    write_rows("data/pairs.jsonl", pairs)
    unseen = [{"prompt": f"My tax {state}", "completion": label} for state, label in STATES.items()]
    write_rows("data/unseen.jsonl", unseen)

    for name, settings in CONFIGS.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump({"run_dir": f"runs/{name}"} | settings))
    write_rows("fit_call.json", [{"examples": FIT_ROWS, "options": FIT_OPTIONS}])


def command(*words):
    with patch("sys.argv", ["finetune", *map(str, words)]):
        run_command()


def fit():
    return finetune.fit(FIT_ROWS, **FIT_OPTIONS)


def stop_at(step, start, *words):
    record = Monitor.record

    def record_and_signal(monitor, number, *args, **kwargs):
        record(monitor, number, *args, **kwargs)
        if number == step:
            signal.raise_signal(signal.SIGTERM)

    with patch.object(Monitor, "record", record_and_signal), suppress(SystemExit, KeyboardInterrupt):
        start(*words)


def write_runs():
    stop_at(96, command, "train", "defaults.yaml")
    for name in ("dpo", "early_stopping", "transformers"):
        stop_at(2, command, "train", f"{name}.yaml")
    stop_at(2, fit)
    command("cv", "cv.yaml", "--folds", 2)
    # A finished sweep, whose grid then gains a point.
    command("sweep", "sweep.yaml", "--optim.lr", GRID.rpartition(",")[0])
    stop_at(2, command, "sweep", "sweep.yaml", "--optim.lr", GRID)


def stopped_runs():
    runs = {name: Path("runs", name) for name in ("defaults", "dpo", "early_stopping", "transformers")}
    (fit_run,) = Path("runs").glob("fit-*")
    return runs | {"fit": fit_run, "sweep": Path("runs/sweep/optim.lr=0.02")}


def keep_scores(name, path, *options):
    (EXPECTED / name).mkdir(parents=True)
    command("eval", path, "--out", EXPECTED / name / "scores.json", "--param_dtype", "float32", *options)


def keep_logits(name, path):
    exported = NEUTRAL / "exports" / name
    command("export", path, exported, "--dtype", "float32")
    logits = tiny_models.their_logits(tiny_models.their_model(exported), torch.tensor(PROBE_TOKENS))
    rounded = [round(logit, 6) for logit in logits[-1].tolist()]
    write_json(EXPECTED / name / "export.json", {"tokens": PROBE_TOKENS, "last_logits": rounded})


def keep_results_half_way():
    for name, run in stopped_runs().items():
        keep_scores(name, run, "--generate", name == "defaults")
        keep_logits(name, run)
    for name, options in (("merged", []), ("adapter", ["--format", "peft"])):
        command("export", "runs/defaults", f"exports/{name}", *options)
        keep_scores(name, f"exports/{name}", "--data", "data/unseen.jsonl")
        keep_logits(name, f"exports/{name}")


def keep_endings():
    for name in ("defaults", "dpo", "early_stopping", "transformers"):
        command("train", f"{name}.yaml")
    fit()
    command("sweep", "sweep.yaml", "--optim.lr", GRID)
    shutil.copy("runs/sweep/sweep.json", EXPECTED / "sweep")
    for name, run in stopped_runs().items():
        for path in run.glob("metrics.*.jsonl"):
            shutil.copy(path, EXPECTED / name)
        last = test_utils.last_checkpoint(run)
        (EXPECTED / name / last.name).mkdir()
        shutil.copy(last / "peft/adapter_model.safetensors", EXPECTED / name / last.name)


def main():
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=test_utils.REPO, text=True)
    if not commit.startswith(RELEASE) or not Path(finetune.__file__).is_relative_to(test_utils.REPO):
        raise SystemExit(f"{finetune.__file__} is not of {RELEASE}. Set PYTHONPATH to a checkout that is")
    NEUTRAL.mkdir()
    try:
        PROJECT.mkdir()
        os.environ["XDG_CACHE_HOME"] = str(NEUTRAL / "cache")
        with chdir(PROJECT):
            write_inputs()
            write_runs()
            keep_results_half_way()
        shutil.copytree(PROJECT, ENDED)
        with chdir(ENDED):
            keep_endings()
        shutil.rmtree(PROJECT / "models/llama")
        shutil.rmtree(HERE / RELEASE, ignore_errors=True)
        for folder in (PROJECT, EXPECTED):
            shutil.copytree(folder, HERE / RELEASE / folder.name)
    finally:
        shutil.rmtree(NEUTRAL)  # the tests must find that the runs have moved


if __name__ == "__main__":
    main()

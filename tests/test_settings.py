"""YAML, overrides and the schedule."""

import pickle
import re
from dataclasses import asdict

import pytest
import torch

from finetune.args import OptimArgs, TrainArgs
from finetune.config import setting_types
from finetune.errors import UserError
from finetune.optimizer import learning_rate
from finetune.ranks.hardware import resolve_dtype
from tests.test_utils import REPO, read_metrics, run_training, tiny_args

# The keys that mistral-finetune's users have, with the empty strings that they leave in.
MISTRAL_FINETUNE_STYLE = """
data:
  instruct_data: "chats.jsonl:5.,more.jsonl:1"
  data: ""
  eval_instruct_data: ""
model_id_or_path: "models/7B"
lora:
  rank: 64
seq_len: 32768
optim:
  lr: 6.e-5
no_eval: False
save_adapters: True
run_dir: ""
wandb:
  project: ""
  run_name: ""
  key: ""
  offline: False
mlflow:
"""


def load(tmp_path, text, encoding="utf-8", **overrides):
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    return TrainArgs.load(tmp_path / "run.yaml", overrides)


def test_a_mistral_finetune_file_however_it_was_saved(tmp_path):
    args = load(tmp_path, MISTRAL_FINETUNE_STYLE)
    assert (args.optim.lr, args.lora.rank, args.saves_adapter_only, args.max_steps) == (6e-5, 64, True, None)
    for encoding in ("utf-8-sig", "utf-16"):
        assert load(tmp_path, MISTRAL_FINETUNE_STYLE.replace("\n", "\r\n"), encoding) == args
    assert (
        TrainArgs.load(tmp_path / "run.yaml")
        == pickle.loads(pickle.dumps(args))
        == args.checked_copy()
        == args
    )


def test_the_setting_decides_a_value_s_type(tmp_path):
    args = load(
        tmp_path,
        "run_dir: no\nseed: 010\nmax_steps: 1e3\noptim.lr: 1e-4\noptim:\n  betas: [0.8, 0.9]\n"
        "lora:\n  train_tokens: [7, '7']\nchat_template_kwargs: {think: false, level: low, n: 2, s: '2'}",
    )
    assert (args.run_dir, args.seed, args.max_steps, args.optim.lr) == ("no", 10, 1000, 1e-4)
    assert TrainArgs.load(None, {"data.spellings": '[""]'}).data.spellings == [""]
    assert args.lora.train_tokens == [7, "7"] and args.optim.betas == [0.8, 0.9]
    assert args.chat_template_kwargs == {"think": False, "level": "low", "n": 2, "s": "2"}


def test_a_group_that_is_built_in_python_is_checked():
    with pytest.raises(UserError, match="`optim.lr` must be at least 0, not -1"):
        OptimArgs(lr=-1)


def test_a_number_is_never_rounded(tmp_path):
    for text, seed in (("1234567890123456789", 1234567890123456789), ("9007199254740993.0", 2**53 + 1)):
        assert load(tmp_path, f"seed: {text}").seed == TrainArgs.load(None, {"seed": text}).seed == seed
    for value in ("2.7", 2.7, "2.0000000000000001", "1e-400", "1e400"):
        with pytest.raises(UserError, match="command line: `seed` must be a whole number"):
            TrainArgs.load(None, {"seed": value})


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(UserError, match="Cannot read the settings file .*absent.yaml"):
        TrainArgs.load(tmp_path / "absent.yaml")
    with pytest.raises(UserError, match="run.yaml, line 2: this is not UTF-8"):
        load(tmp_path, "seed: 1\nrun_dir: caf\xe9", "latin-1")


def test_overrides_keep_their_siblings(tmp_path):
    overrides = {"optim.lr": "3e-4", "lora.target_modules": "[wq, wv]", "epochs": "2", "checkpoint": "false"}
    args = load(tmp_path, "max_steps: 5\noptim: {lr: 1, weight_decay: 0}", **overrides)
    assert (args.optim.lr, args.optim.weight_decay, args.lora.target_modules) == (3e-4, 0, ["wq", "wv"])
    assert (args.epochs, args.max_steps, args.checkpoint) == (2, None, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\noptim:\n  lrr: 1", r"line 3: `optim.lrr` is not a setting. Did you mean `optim.lr`"),
        ("rank: 8", "Use `lora.rank`"),
        ("seq_len: 2.7", "line 1: `seq_len` must be a whole number"),
        ("seq_len: true", "must be a whole number"),
        ("optim:\n  lr: 0,001", "line 2: `optim.lr` must be a number"),
        ("optim:\n  lr: nan", "must be a number"),
        ("\nlora:\n  rank: 0", "line 3: `lora.rank` must be at least 1"),
        ("lora: true", "is a group of settings"),
        ("param_dtype: bf16", "auto or bfloat16 or float16 or float32"),
        ("seed: 1\nseed: 2", "line 2: `seed` is given twice"),
        ("max_steps: 3\nepochs: 1", "Keep one"),
        ("lora: {enable: false}\nsave_adapters: true", "no adapter"),
        ("data:\n\tshuffle: true", "line 2: not valid YAML"),
        ("seed: 1\nseq_len:\xa08", "line 2: this has a no-break space"),
        ("```yaml\nseed: 1\n```", "line 1: not valid YAML"),
        ("data:\n  columns: {promt: text}", "line 2: `data.columns` has the unknown key `promt`"),
        ("wandb: {key: abc}", "WANDB_API_KEY"),
        ("seed: " + "[" * 50 + "]" * 50, "limit"),
        ("a: &a [*a]", "limit"),
        ("#" * 2**21, "limit"),
        ("", "must hold settings"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named_with_their_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def test_settings_changed_in_python_are_checked_and_left_as_given(tmp_path):
    args = tiny_args(tmp_path / "run", max_steps=1, num_microbatches=2)
    before = asdict(args)
    stored = TrainArgs.load(run_training(args) / "args.yaml")
    assert asdict(args) == before and stored.packs_per_step == 2
    stored.run_dir = tmp_path / "again"
    assert read_metrics(run_training(stored), "loss") == read_metrics(args.run_dir, "loss")
    args.optim.lr = "fast"
    with pytest.raises(UserError, match="optim.lr"):
        run_training(args)


def test_every_example_loads_and_every_setting_is_documented(tmp_path):
    assert all(TrainArgs.load(path).model_id_or_path for path in (REPO / "example").glob("*.yaml"))
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", (REPO / "docs/settings.md").read_text(), re.MULTILINE)
    assert sorted(key for key, _ in rows) == sorted(setting_types(TrainArgs))
    defaults = {key: default.strip("`") for key, default in rows if re.fullmatch("`[^`]*`", default)}
    assert len(defaults) > 30 and load(tmp_path, "{}", **defaults) == TrainArgs()


@pytest.mark.parametrize("schedule", ["one_cycle", "linear", "constant"])
def test_schedules_are_valid_at_any_length(schedule):
    for total in (1, 2, 3, 19, 20, 21, 100):
        for pct_start in (0, 0.05, 0.5, 1):
            optim = OptimArgs(lr=1, pct_start=pct_start, schedule=schedule)
            rates = [learning_rate(optim, step, total) for step in range(1, total + 1)]
            peak = rates.index(max(rates))
            assert all(0 < rate <= 1 for rate in rates) and abs(peak + 1 - pct_start * total) <= 1
            assert (
                rates[: peak + 1] == sorted(rates[: peak + 1]) and rates[peak:] == sorted(rates[peak:])[::-1]
            )
    rates = [
        learning_rate(OptimArgs(lr=1, pct_start=0.4, schedule=schedule), step, 5) for step in range(1, 6)
    ]
    wanted = {
        "one_cycle": [0.04, 1, 0.75, 0.25, 0],
        "linear": [0.5, 1, 0.75, 0.5, 0.25],
        "constant": [0.5, 1, 1, 1, 1],
    }
    assert rates == pytest.approx(wanted[schedule], abs=1e-5)


@pytest.mark.parametrize(
    ("device", "bf16", "wanted"),
    [
        ("cuda", True, "bfloat16"),
        ("cuda", False, "float16"),
        ("cpu", True, "bfloat16"),
        ("cpu", False, "float32"),
    ],
)
def test_auto_precision(monkeypatch, device, bf16, wanted):
    monkeypatch.setattr("finetune.ranks.hardware.has_bfloat16", lambda device: bf16)
    assert resolve_dtype("auto", torch.device(device), fits_float16=True) == getattr(torch, wanted)

"""Seeded sequences of what befalls a run. Each ends in the unbroken run's result or a refusal.

For more of them: SEQUENCES=200 pytest tests/run/test_sequences.py
"""

import functools
import json
import os
import random
import shutil
import signal
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from finetune.errors import UserError
from finetune.run.record import checkpoint_name, verify
from tests.inference.test_generate import finetune
from tests.inference.test_stored_inputs import (
    FOLD,
    RELATIVE,
    change_weights,
    lines_of,
    losses,
    make_project,
    train_in,
)
from tests.run.test_resume import after_step, snapshot, steps_saved
from tests.test_utils import DATA_PATH, EVAL_DATA_PATH, MODEL_PATH, read_metrics, run_training, tiny_args

MOST_STEPS = 8
# A constant rate makes a step's weights the same at any length. So high a one makes the eval loss rise too.
FIXED = {"optim.schedule": "constant", "optim.pct_start": 0, "optim.lr": 0.1, "eval_freq": 1}
SPLITS = {"fold": FOLD, "fraction and file": {"data.eval_fraction": 0.2}}
FREE = {
    "ckpt_freq": [0, 1, 2],
    "num_ckpt_keep": [1, 2],
    "early_stopping.patience": [0, 1, 3],
    "ckpt_only_lora": [True, False],
}
BINDING = [{"optim.lr": 0.01}, {"seq_len": 48}, {"seed": 1}, {"data.eval_fraction": 0.5}]
ROWS = lines_of(DATA_PATH)
DATA = {"same": ROWS, "longer": lines_of(EVAL_DATA_PATH) + ROWS, "reversed": ROWS[::-1], "cut": ROWS[:4]}
KILL_POINTS = [
    "finetune.run.checkpoint.publish",
    "finetune.run.checkpoint.mark_best",
    "finetune.run.checkpoint.prune",
    "finetune.run.folder.RunDir.restore_metrics",
    "finetune.run.folder.RunDir.tidy",
    "train.evaluate",
]


class Killed(Exception):
    pass


@functools.cache
def unbroken(split):
    settings = FIXED | SPLITS[split] | {"max_steps": MOST_STEPS, "ckpt_freq": 1, "num_ckpt_keep": MOST_STEPS}
    return train_in(Path(MODEL_PATH).parent / f"unbroken {split}", settings)


def adapter_of(run, step):
    return load_file(run / "checkpoints" / checkpoint_name(step) / "peft/adapter_model.safetensors")


class History:
    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        split = list(SPLITS)[seed % len(SPLITS)]
        self.reference = unbroken(split)
        self.eval_losses = read_metrics(self.reference, "eval_loss", "eval")
        self.settings = RELATIVE | FIXED | SPLITS[split]
        self.settings |= {key: self.random.choice(values) for key, values in FREE.items()}
        self.project = folder / "project"
        self.run = train_in(self.project, self.settings)
        self.elsewhere = folder / "elsewhere"  # it has other files of the same names
        make_project(self.elsewhere)
        change_weights(self.elsewhere / "models/base")
        for name in ("train.jsonl", "eval.jsonl"):
            (self.elsewhere / name).write_text("".join(DATA["cut"]))
        self.data = "same"
        self.has_own_base = True
        self.best = None
        self.newest = 1

    def start(self, changes=None):
        with chdir(self.project):
            run_training(tiny_args("runs/one", self.settings | (changes or {})))

    def assert_refused(self, command, *arguments):
        before = snapshot(self.run)
        with pytest.raises(UserError, match="differs|--data|--base"):
            command(*arguments)
        assert snapshot(self.run) == before

    def train(self):
        if self.data != "same" or not self.has_own_base:
            return self.assert_refused(self.start)
        self.start()
        newest = steps_saved(self.run)[-1]
        assert newest == self.settings["max_steps"] or self.settings["early_stopping.patience"]
        assert read_metrics(self.run, "eval_loss", "eval") == self.eval_losses[: newest + 1]

    def lengthen(self):
        self.settings["max_steps"] = min(self.settings["max_steps"] + self.random.randint(1, 2), MOST_STEPS)

    def extend(self):
        self.lengthen()
        self.train()

    def kill(self):
        self.lengthen()
        self.restore()
        point = self.random.choice([*KILL_POINTS, "signal"])
        if point == "signal":
            fault = after_step(self.newest + 1, lambda: signal.raise_signal(signal.SIGTERM))
        else:
            fault = patch(point, side_effect=Killed)
        with fault, suppress(Killed, KeyboardInterrupt):
            self.start()

    def change_a_free_setting(self):
        key = self.random.choice(list(FREE))
        self.settings[key] = self.random.choice(FREE[key])
        self.extend()

    def change_a_binding_setting(self):
        self.assert_refused(self.start, self.random.choice(BINDING))

    def change_the_data(self):
        self.data = self.random.choice(list(DATA)[1:])
        (self.project / "train.jsonl").write_text("".join(DATA[self.data]))

    def change_the_base(self):
        change_weights(self.project / "models/base", in_place=self.random.random() < 0.5)
        self.has_own_base = False

    def restore(self):
        shutil.rmtree(self.project / "models")
        make_project(self.project)
        self.data = "same"
        self.has_own_base = True

    def eval(self):
        with chdir(self.random.choice([self.project, self.elsewhere])):
            if self.data == "cut" or not self.has_own_base:
                return self.assert_refused(losses, self.run)
            wanted = [self.eval_losses[0], self.eval_losses[self.best or self.newest]]
            assert losses(self.run) == pytest.approx(wanted, abs=1e-4)

    def export(self):
        checkpoint = Path("checkpoints", checkpoint_name(self.best or self.newest))
        ours, theirs = self.elsewhere / "ours", self.elsewhere / "theirs"
        is_whole = (self.run / checkpoint / "consolidated/consolidated.safetensors").exists()
        if not (self.has_own_base or is_whole):
            self.assert_refused(finetune, "export", self.run, ours)
            assert not ours.exists()
            return
        with chdir(self.elsewhere):
            finetune("export", self.run, ours)
        finetune("export", self.reference / checkpoint, theirs)
        torch.testing.assert_close(*(load_file(out / "model.safetensors") for out in (ours, theirs)))
        shutil.rmtree(ours)
        shutil.rmtree(theirs)

    def assert_undamaged(self):
        steps = steps_saved(self.run)
        for step in steps:
            verify(self.run / "checkpoints" / checkpoint_name(step))
            got, wanted = adapter_of(self.run, step), adapter_of(self.reference, step)
            torch.testing.assert_close(got, wanted, atol=0, rtol=0)
        assert steps[-1] >= self.newest
        self.newest = steps[-1]

        marker = self.run / "checkpoints/best.json"
        if self.best or marker.exists():
            best = json.loads(marker.read_text())["step"]
            assert best in steps and self.eval_losses[best] <= self.eval_losses[self.best or best]
            self.best = best


ACTIONS = ["train", "extend", "kill", "kill", "change_a_free_setting", "change_a_binding_setting"]
ACTIONS += ["change_the_data", "change_the_base", "restore", "eval", "eval", "export"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEQUENCES", 2))))
def test_any_sequence_ends_right_or_refused(tmp_path, seed):
    history = History(tmp_path, seed)
    history.assert_undamaged()
    actions = history.random.sample(ACTIONS, len(ACTIONS))
    for action in [*actions, "restore", "train", "eval"]:
        print(action, history.settings, history.data)  # shown if it fails
        getattr(history, action)()
        history.assert_undamaged()

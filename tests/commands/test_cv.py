"""The command around cross-validation. tests/run/test_pick.py trains real folds."""

import shutil
import signal
from pathlib import Path

import pytest

from finetune.commands.check import Checked
from finetune.commands.cv import cv
from finetune.commands.sweep import sweep
from finetune.data.read.sources import parse_sources
from finetune.errors import UserError
from finetune.run.stopping import Stopped
from tests.data.test_hub import REPO, hub  # noqa: F401
from tests.test_utils import DATA_PATH, TINY_CONFIG
from train import _train


def test_a_signal_ends_the_folds_with_its_exit_status(tmp_path, monkeypatch):
    closed = []

    def train(args, exit_stack):
        exit_stack.callback(closed.append, args.eval_fold)
        if args.eval_fold == 2:
            raise Stopped(signal.SIGTERM)

    monkeypatch.setattr("train._train", train)
    with pytest.raises(SystemExit) as stop:
        cv(TINY_CONFIG, run_dir=str(tmp_path))
    assert stop.value.code == 143 and closed == [1, 2]


def test_all_folds_read_one_commit(hub, tmp_path, monkeypatch):  # noqa: F811
    first = hub.push({"a.jsonl": "a"})
    read = []

    def train(fold, exit_stack):
        read.append(parse_sources(REPO, "instruct_data", fold.data.hub_commits)[0].files[0].parent.name)
        hub.push({"a.jsonl": "changed"})

    monkeypatch.setattr("train._train", train)
    monkeypatch.setattr("finetune.commands.series.dry_run", lambda args, _: Checked(args, None, "rows", None))
    monkeypatch.setattr("finetune.commands.cv._summarise", lambda _: None)
    cv(TINY_CONFIG, folds=2, run_dir=str(tmp_path / "cv"), **{"data.instruct_data": REPO})
    assert read == [first, first]


@pytest.mark.parametrize(
    ("run", "flags"), [(cv, {"folds": 2}), (sweep, {"seed": "0,1"})], ids=["cv", "sweep"]
)
def test_runs_with_other_data_or_settings_are_not_compared(tmp_path, monkeypatch, run, flags):
    data = Path(shutil.copy(DATA_PATH, tmp_path))
    rows = data.read_text()
    flags = flags | {"run_dir": str(tmp_path / "runs"), "data.instruct_data": str(data), "max_steps": "1"}
    trained = []

    def train_and_edit(args, exit_stack):
        trained.append(args.run_dir)
        _train(args, exit_stack)
        data.write_text(rows.replace("Count", "Tally", 1))

    monkeypatch.setattr("train._train", train_and_edit)
    with pytest.raises(UserError, match="data.* changed"):
        run(TINY_CONFIG, **flags)
    with pytest.raises(UserError, match="`resume.strict` must be true"):
        run(TINY_CONFIG, **flags, **{"resume.strict": "false"})
    data.write_text(rows)
    with pytest.raises(UserError, match="`max_steps` was 1 and is now 2"):
        run(TINY_CONFIG, **flags | {"max_steps": "2"})
    assert len(trained) == 1 and not list(tmp_path.glob("runs/*.json"))

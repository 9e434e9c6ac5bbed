"""OpenMP reads its settings when PyTorch loads, so each way in must set them first."""

import os
import subprocess
import sys

import pytest

from benchmarks.measuring import Contender
from finetune import SPINS, shorten_spinning
from finetune.args import TrainArgs
from finetune.data.args import DataArgs
from tests.test_utils import REPO

STOP_AT_TORCH = """
import os, sys
def stop(event, args):
    if event == "import" and args[0] == "torch":
        print(os.environ.get("GOMP_SPINCOUNT"), flush=True)
        os._exit(0)
sys.addaudithook(stop)
"""


@pytest.mark.parametrize("module", ["train", "finetune.wrapped_model"])
def test_spinning_is_shortened_before_pytorch_loads(module):
    environment = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    words = [sys.executable, "-c", f"{STOP_AT_TORCH}import {module}"]
    assert subprocess.check_output(words, cwd=REPO, env=environment, text=True) == f"{SPINS}\n"


@pytest.mark.parametrize("own", [{"OMP_WAIT_POLICY": "ACTIVE"}, {"GOMP_SPINCOUNT": "7"}])
def test_a_user_s_choice_stands(monkeypatch, own):
    monkeypatch.setattr(os, "environ", dict(own))
    shorten_spinning()
    assert os.environ == own


@pytest.mark.parametrize(
    ("name", "own", "wanted"),
    [
        ("ours", SPINS, SPINS),
        ("transformers + PEFT", SPINS, 300_000),
        ("TRL", SPINS, 300_000),
        ("TRL", 7, 7),
    ],
)
def test_a_benchmark_s_peer_does_not_inherit_our_spinning(tmp_path, monkeypatch, name, own, wanted):
    environments = []
    monkeypatch.setenv("GOMP_SPINCOUNT", str(own))
    monkeypatch.setattr(subprocess, "Popen", lambda *_, env, **__: environments.append(env))
    Contender(name, TrainArgs(DataArgs(data="rows.jsonl"), "model", str(tmp_path)))
    assert environments[0]["GOMP_SPINCOUNT"] == str(wanted)

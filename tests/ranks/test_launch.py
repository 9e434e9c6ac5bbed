"""Real launchers, and what a user sees when one rank fails."""

import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch

import finetune.ranks.group
import train
from finetune.commands.cli import run_command
from finetune.tasks.supervised import LanguageTask
from tests.test_utils import REPO, TINY_CONFIG, assert_same_run, run_training, tiny_args


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return str(held.getsockname()[1])


def _bug():
    return 1 / 0


def _run_out_of_memory():
    raise torch.OutOfMemoryError


FAULTS = {  # where, on which ranks, what happens, and what the user must see exactly once
    "bug": ("backward", [1], _bug, "division by zero"),
    "bug while loading": ("_describe", [1], _bug, "division by zero"),
    "out of memory everywhere": ("backward", [0, 1], _run_out_of_memory, "Out of memory"),
    "kill": ("backward", [1], lambda: signal.raise_signal(signal.SIGKILL), "A rank was killed"),
    "silence": ("backward", [1], lambda: signal.raise_signal(signal.SIGSTOP), "cannot be reached"),
}


def _rank_with_fault(rank, port, folder, fault):
    """As a launcher would start it, but nothing ends this rank from outside."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", CUDA_VISIBLE_DEVICES="")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    torch.set_num_threads(1)
    finetune.ranks.group.BEAT_SECONDS = finetune.ranks.group.GRACE_SECONDS = 0.2
    if fault == "silence":
        finetune.ranks.group.SILENCE = timedelta(seconds=3)
    method, ranks, happen, _ = FAULTS[fault]
    if rank in ranks:
        setattr(LanguageTask, method, lambda *_: happen())
    elif fault == "bug":
        LanguageTask.backward = lambda *_: time.sleep(600)  # as in NCCL, which does not notice a lost rank
    run_command(train.train, "train.py", [str(TINY_CONFIG), "--run_dir", str(folder / "run"), "--no_eval"])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_ends_all_and_is_shown_once(tmp_path, fault):
    context, port = multiprocessing.get_context("forkserver"), free_port()
    ranks = [context.Process(target=_rank_with_fault, args=(rank, port, tmp_path, fault)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks[: 1 if fault == "silence" else 2]:
        process.join(60)
    codes = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    errors = (tmp_path / "errors").read_text()
    assert codes == [1, {"kill": -signal.SIGKILL, "silence": None}.get(fault, 1)], errors
    assert errors.count(FAULTS[fault][-1]) == 1 and len(re.findall(r"\bError: ", errors)) == 1, errors
    assert errors.count("Traceback") == ("bug" in fault), errors


@pytest.mark.slow
def test_accelerate_launches_two_ranks(tmp_path):
    pytest.importorskip("accelerate")
    launcher = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1"
    command = [sys.executable, *launcher.split(), "--main_process_port", free_port(), REPO / "train.py"]
    done = subprocess.run(
        [*command, TINY_CONFIG, "--run_dir", tmp_path / "run"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "HF_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert_same_run(tmp_path / "run", run_training(tiny_args(tmp_path / "alone", packs_per_step=2)), 1e-3)

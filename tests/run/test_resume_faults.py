"""Damage, full disks, slow ranks and kills. No whole checkpoint may be lost."""

import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import train
from benchmarks.kill_and_resume import CASES, kill_and_resume
from finetune.errors import UserError
from finetune.run.checkpoint import Checkpointer
from finetune.run.record import MANIFEST, Manifest, checksum, decode_manifest
from finetune.run.state import StateReader
from tests.run.test_resume import after_step, assert_identical, snapshot, steps_saved, stop_at
from tests.test_utils import (
    REPO,
    TINY_CONFIG,
    last_checkpoint,
    read_metrics,
    run_training,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_training(tiny_args(tmp_path_factory.mktemp("finished"), ckpt_freq=1))


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    "damage, name",
    [
        (flip_a_byte, "state/__0_0.distcp"),
        (truncate, "state/.metadata"),
        (truncate, MANIFEST),
        (os.remove, "peft/adapter_model.safetensors"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, finished, caplog, damage, name):
    damage(last_checkpoint(run) / name)
    assert_identical(run_training(tiny_args(run)), finished)
    assert "checkpoint_000003 is damaged" in caplog.text and "Resuming after step 2" in caplog.text
    assert steps_saved(run) == [1, 2, 3] and (run / "checkpoints/damaged_000003").is_dir()


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_over(run):
    for path in run.glob("checkpoints/*/state/run.json"):
        flip_a_byte(path)
    before = snapshot(run)
    with pytest.raises(UserError, match="each is damaged"):
        run_training(tiny_args(run))
    assert snapshot(run) == before


def test_a_newer_format_is_refused(run):
    path = last_checkpoint(run) / MANIFEST
    path.write_text(json.dumps({"version": 99}))
    with pytest.raises(UserError, match="version 99.*Upgrade"):
        run_training(tiny_args(run))


@pytest.mark.parametrize("name", ["../outside", "state/../../outside", "/outside"])
def test_a_manifest_cannot_lead_out_of_its_folder(name):
    with pytest.raises(UserError, match="not valid"):
        decode_manifest(Manifest("id", {name: "0"}).encode(), "there")


class _MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["state/.metadata", "state/__0_0.distcp"])
def test_a_checkpoint_runs_no_code(run, tmp_path, name):
    folder, trap = last_checkpoint(run), _MakesAFolder(tmp_path / "ran")
    metadata = StateReader(folder / "state").metadata
    torch.save(trap, folder / "state/__0_0.distcp")
    for piece in metadata.storage_data.values():
        piece.offset, piece.length = 0, (folder / "state/__0_0.distcp").stat().st_size
    (folder / "state/.metadata").write_bytes(pickle.dumps(trap if "metadata" in name else metadata))
    manifest = json.loads((folder / MANIFEST).read_text())
    manifest["files"] = {name: checksum(folder / name) for name in manifest["files"]}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="not written by lean-finetune"):
        run_training(tiny_args(run, max_steps=4))
    assert not (tmp_path / "ran").exists()


def test_an_adapters_state_holds_no_frozen_weights(finished):
    keys = StateReader(last_checkpoint(finished) / "state").stored
    assert keys and all(".lora_" in key for key in keys)


def test_room_is_checked_at_the_start(tmp_path, finished, caplog):
    with (
        patch("shutil.disk_usage", return_value=SimpleNamespace(free=1000)),
        pytest.raises(UserError, match="GB free"),
    ):
        run_training(tiny_args(tmp_path))
    assert not (tmp_path / "metrics.train.jsonl").exists()
    with patch("finetune.run.checkpoint.free_host_memory", return_value=1000):
        stop_at(1, tiny_args(tmp_path))
    assert "training waits for each save" in caplog.text
    assert_identical(run_training(tiny_args(tmp_path)), finished)


def test_training_goes_on_during_a_very_slow_save(tmp_path, finished):
    """In fp32 the master is the weight, so this also shows that the save has a copy of its own."""
    plain = Checkpointer._write

    def slow(*args):
        deadline = time.monotonic() + 60
        while len(read_metrics(tmp_path, "step")) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        plain(*args)

    with patch.object(Checkpointer, "_write", slow):
        run_training(tiny_args(tmp_path, ckpt_freq=2))
    assert steps_saved(tmp_path) == [2, 3]
    shutil.rmtree(last_checkpoint(tmp_path))
    assert_identical(run_training(tiny_args(tmp_path)), finished)


def test_the_command_exits_as_a_signal_would_have_made_it(tmp_path):
    with after_step(1, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(SystemExit) as exit:
        train.train(str(TINY_CONFIG), run_dir=str(tmp_path))
    assert exit.value.code == 143 and steps_saved(tmp_path) == [1]
    with (
        after_step(2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]),
        pytest.raises(SystemExit) as exit,
    ):
        train.train(str(TINY_CONFIG), run_dir=str(tmp_path))
    assert exit.value.code == 130 and steps_saved(tmp_path) == [1]


def _one_rank_has_trouble(rank, world_size, filename, _, tmp_path):
    setup_mp_test_dist(rank, world_size, filename)
    settings = {"lora.enable": False, "ckpt_freq": 1, "num_ckpt_keep": 1}
    unbroken, args = (
        run_training(tiny_args(tmp_path / "unbroken", settings)),
        tiny_args(tmp_path / "run", settings),
    )
    stop_at(1, args)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == 1:  # its writes now fail part of the way, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    with pytest.raises(UserError, match="Could not save .*checkpoint_000002.*File too large"):
        run_training(args)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps_saved(tmp_path / "run") == [1]

    plain = train.open_inputs

    def slow_to_tokenise(*given):
        time.sleep(rank)
        return plain(*given)

    with patch.object(train, "open_inputs", slow_to_tokenise):
        assert_identical(run_training(args), unbroken)


def test_a_full_disk_and_a_slow_tokeniser_on_one_rank(tmp_path):
    spawn_for_all_world_sizes(_one_rank_has_trouble, [2], [tmp_path])


def _kill_some(rank, world_size, filename, _, tmp_path):
    counts = kill_and_resume(tmp_path, faults=4, seed=0, cases=CASES[:1])
    assert counts["faults"] == 4 and counts["runs that differ from the unbroken one"] == 0


def test_faults_at_random_moments(tmp_path):
    spawn_for_all_world_sizes(_kill_some, [1], [tmp_path])


DIES_ONCE = """
import os, signal, time, train
from finetune.commands.cli import run_command
from finetune.run.checkpoint import Checkpointer

plain = Checkpointer._write_files
def write_files(checkpointer, folder, record, *rest):
    if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"], record.step) == ("0", "1", 2):
        os.kill(os.getpid(), signal.SIGKILL)
    return plain(checkpointer, folder, record, *rest)

Checkpointer._write_files = write_files
if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]) == ("1", "1"):
    time.sleep(0.5)  # rank 0 looks for this rank while only the dead one's address is known
run_command(train.train, "train.py")
"""


@pytest.mark.slow
def test_torchrun_restarts_a_run_that_lost_a_rank_in_mid_save(tmp_path):
    (tmp_path / "dies_once.py").write_text(DIES_ONCE)
    launcher = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --monitor-interval 0.1"
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    command = [tmp_path / "dies_once.py", TINY_CONFIG, "--run_dir", tmp_path / "run", "--ckpt_freq", "1"]
    done = subprocess.run(
        [sys.executable, *launcher.split(), *meeting.split(), *command],
        env=os.environ | {"PYTHONPATH": str(REPO), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0 and "Resuming after step 1" in done.stdout, done.stdout + done.stderr
    unbroken = run_training(tiny_args(tmp_path / "unbroken", packs_per_step=2))
    assert read_metrics(tmp_path / "run", "loss") == pytest.approx(read_metrics(unbroken, "loss"), abs=1e-4)

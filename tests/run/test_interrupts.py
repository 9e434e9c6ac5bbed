"""Signals, closed terminals and closed pipes, dealt to whole commands in processes of their own."""

import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import time
from functools import partial
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

from finetune.__main__ import main
from finetune.commands.cli import run_command
from finetune.commands.cv import cv
from finetune.ranks.group import get_world_size
from finetune.run.checkpoint import Checkpointer
from finetune.run_dir import read_metrics
from finetune.tasks.supervised import LanguageTask
from tests.run.test_resume import after_step, assert_identical, steps_saved
from tests.test_utils import REPO, TINY_CONFIG, as_launched, run_training, tiny_args


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_training(tiny_args(tmp_path_factory.mktemp("unbroken")))


def _rank(rank, ranks, folder, words, trouble):
    """As a launcher would start it, but nothing ends this rank from outside."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    for stream in (1, 2):
        os.dup2(os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    sys.argv = ["finetune", *map(str, words)]
    with as_launched(rank, ranks, folder / "meeting"), trouble(rank):
        main()


def run_with(trouble, folder, words=None, ranks=1):
    """Gives each rank's exit code, and all that they printed. `trouble(rank)` is a context manager."""
    context = multiprocessing.get_context("forkserver")
    words = words or ["train", TINY_CONFIG, "--run_dir", folder / "run"]
    processes = [
        context.Process(target=_rank, args=(rank, ranks, folder, words, trouble)) for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(40)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes, (folder / "output").read_text()


def _terminal_closes(rank):
    """The system itself sends the SIGHUP, and fails every later write."""
    os.setsid()
    window, terminal = pty.openpty()
    os.login_tty(terminal)
    return after_step(1, lambda: os.close(window))


def test_a_closed_terminal_saves_and_stops(tmp_path, unbroken):
    codes, _ = run_with(_terminal_closes, tmp_path)
    assert codes == [128 + signal.SIGHUP] and steps_saved(tmp_path / "run") == [1]
    assert_identical(run_training(tiny_args(tmp_path / "run")), unbroken)


def _terminal_closes_under_nohup(rank):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return _terminal_closes(rank)


def _log_is_on_a_full_disk(rank):
    log = os.dup(1)
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
    return after_step(2, lambda: os.dup2(log, 1))


@pytest.mark.parametrize("trouble", [_terminal_closes_under_nohup, _log_is_on_a_full_disk])
def test_training_goes_on_unseen(tmp_path, unbroken, trouble):
    codes, output = run_with(trouble, tmp_path)
    assert codes == [0], output
    assert_identical(tmp_path / "run", unbroken)
    assert ("step 3/3" in output) == (trouble is _log_is_on_a_full_disk)


def _pipe_closes(rank):
    reader, writer = os.pipe()
    for stream in (1, 2):
        os.dup2(writer, stream)
    os.close(reader)
    return after_step(2, lambda: rank == 1 and signal.raise_signal(signal.SIGHUP))


def test_two_ranks_outlive_their_pipe_and_save_when_one_is_hung_up_on(tmp_path):
    codes, _ = run_with(_pipe_closes, tmp_path, ranks=2)
    assert codes == [128 + signal.SIGHUP] * 2 and steps_saved(tmp_path / "run") == [2]


def _torchrun(words):
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    meeting = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    with _pipe_closes(rank=0):
        import_module("torch.distributed.run").main([*meeting.split(), *map(str, words)])


@pytest.mark.slow
def test_torchrun_with_a_closed_pipe_passes_a_hang_up_on(tmp_path):
    words = [REPO / "train.py", TINY_CONFIG, "--run_dir", tmp_path, "--max_steps", 1000, "--no_eval"]
    launcher = multiprocessing.get_context("forkserver").Process(target=_torchrun, args=(words,))
    launcher.start()
    while launcher.is_alive() and not read_metrics(tmp_path, "train"):
        launcher.join(0.05)
    assert launcher.is_alive()
    os.kill(launcher.pid, signal.SIGHUP)
    launcher.join()
    last_step = read_metrics(tmp_path, "train")[-1]["step"]
    assert last_step < 1000 and steps_saved(tmp_path) == [last_step]


def test_a_closed_pipe_does_not_cost_eval_its_file(tmp_path, unbroken):
    codes, _ = run_with(_pipe_closes, tmp_path, ["eval", unbroken, "--out", tmp_path / "scores.json"])
    assert codes == [0] and '"perplexity"' in (tmp_path / "scores.json").read_text()


def _signal_in_a_long_wait(method, number, rank):
    def wait(*_):
        if rank == get_world_size() - 1:
            os.kill(os.getpid(), number)
        time.sleep(600)  # as a compiler whose helpers the signal has killed, or a rank in NCCL

    return patch.object(LanguageTask, method, wait)


@pytest.mark.parametrize(
    ("method", "number", "ranks"),
    [("eval_steps", signal.SIGTERM, 1), ("backward", signal.SIGTERM, 2), ("warm_up", signal.SIGINT, 2)],
)
def test_before_the_first_update_a_signal_ends_every_rank_at_once(tmp_path, method, number, ranks):
    codes, output = run_with(partial(_signal_in_a_long_wait, method, number), tmp_path, ranks=ranks)
    assert codes == [1] * (ranks - 1) + [-number] and "Traceback" not in output, output


def _ctrl_c_twice(rank):
    def press():
        if rank == 1:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        time.sleep(600)

    return after_step(1, press)


def test_a_second_ctrl_c_to_one_rank_leaves_no_other_waiting(tmp_path):
    codes, output = run_with(_ctrl_c_twice, tmp_path, ranks=2)
    assert codes == [130, 130] and output.count("Interrupted") == 1 and "Traceback" not in output, output


@pytest.mark.parametrize("moment", ["last step", "last save"])
def test_cv_starts_no_fold_after_a_signal(tmp_path, moment):
    plain = Checkpointer.__exit__

    def wait_for_the_save(*given):
        signal.raise_signal(signal.SIGTERM)
        plain(*given)

    trouble = {
        "last step": after_step(3, lambda: signal.raise_signal(signal.SIGTERM)),
        "last save": patch.object(Checkpointer, "__exit__", wait_for_the_save),
    }
    with trouble[moment], pytest.raises(SystemExit) as stop:
        cv(TINY_CONFIG, folds=2, run_dir=str(tmp_path))
    assert stop.value.code == 143
    assert os.listdir(tmp_path) == ["fold_1"] and steps_saved(tmp_path / "fold_1") == [3]


def test_an_interrupted_command_says_so_in_a_word(capsys):
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises((SystemExit, KeyboardInterrupt)) as stop:
        run_command(interrupted, "interrupted", [])
    assert stop.value.args == (130,) and capsys.readouterr().err == "Interrupted\n"


@pytest.mark.parametrize("command", ["train.py", "-m finetune train"])
def test_ctrl_c_while_pytorch_is_imported(tmp_path, command):
    (tmp_path / "torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    done = subprocess.run(
        [sys.executable, *command.split(), TINY_CONFIG],
        cwd=REPO,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


def _signal_in_mid_export(number, rank):
    module = import_module("finetune.export.targets")
    return patch.object(module, "write_hf_model", lambda *_: signal.raise_signal(number))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_export_leaves_nothing_past_its_retry(tmp_path, unbroken, number):
    words = ["export", str(unbroken), str(tmp_path / "exports/model")]
    codes, output = run_with(partial(_signal_in_mid_export, number), tmp_path, words)
    assert "Traceback" not in output
    if number != signal.SIGKILL:
        assert codes == [128 + number] and not os.listdir(tmp_path / "exports")
    with patch.object(sys, "argv", ["finetune", *words]):
        main()
    assert os.listdir(tmp_path / "exports") == ["model"]

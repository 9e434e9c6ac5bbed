"""Deals faults to runs at random moments, starts them again, and compares with unbroken runs.

python -m benchmarks.kill_and_resume [--faults 300] [--seed 0]

The faults are signals, a full disk (a limit on the size of one rank's files), and errors from an S3 server
on loopback, which `.ci/install-seaweedfs` installs. Linux only.
"""

import argparse
import faulthandler
import gc
import importlib
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

import finetune.run.store
import train
from finetune.commands.cli import run_command
from finetune.run.record import read_manifest, steps_on_disk
from finetune.run.store import Store
from tests.s3_server import FlakyProxy, Server, find_weed
from tests.test_utils import TINY_CONFIG, as_launched, last_checkpoint, read_metrics, run_training, tiny_args

COMMON = {"max_steps": 16, "packs_per_step": 2, "ckpt_freq": 2, "num_ckpt_keep": 2, "eval_freq": 7}
CASES: list[tuple[int, bool, dict[str, Any]]] = [  # ranks, whether there is a store, settings
    (1, False, {"lora.dropout": 0.1, "param_dtype": "bfloat16"}),
    (2, False, {"lora.enable": False}),
    (1, True, {"lora.enable": False, "param_dtype": "bfloat16"}),
    (2, True, {"lora.dropout": 0.1}),
]
LOCAL_FAULTS = ["SIGKILL", "SIGTERM", "SIGHUP", "full disk"]
STORE_FAULTS = ["store errors", "store outage"]
HANG_SECONDS = 120
IMPORTED = "imported.txt"
DIFFER = "runs that differ from the unbroken one"


class StoreFaults:
    """What the proxy does with each request."""

    def __init__(self) -> None:
        self.coming: deque[int | str | None] = deque()
        self.is_down = False

    def __call__(self) -> int | str | None:
        if self.is_down:
            return 500
        with suppress(IndexError):
            return self.coming.popleft()
        return None


def _rank(rank: int, ranks: int, meeting: Path, words: list[str], pipe: int) -> None:
    os.dup2(pipe, 1)
    os.dup2(pipe, 2)
    sys.stdout = sys.stderr = os.fdopen(pipe, "w", buffering=1)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the benchmark itself may run under nohup
    finetune.run.store.RETRY_SECONDS = (0, 0)  # so that an outage is given up in seconds
    tqdm.set_lock(threading.RLock())  # all forks share its own, and a killed one would keep it
    faulthandler.dump_traceback_later(HANG_SECONDS - 5)
    with as_launched(rank, ranks, meeting):
        if rank == 0:
            print("Joined")
        run_command(train.train, "train.py", words)
    if rank == 0:
        with suppress(OSError):  # the disk may be "full"
            meeting.with_name(IMPORTED).write_text(" ".join(sys.modules))


class Start:
    """One start of the command. Its log is the clock, which holds on a busy machine too."""

    def __init__(self, ranks: int, settings: dict[str, Any]) -> None:
        self.run_dir = Path(settings["run_dir"])
        words = [str(TINY_CONFIG), *(f"--{key}={value}" for key, value in settings.items())]
        meeting = self.run_dir.with_name(uuid.uuid4().hex)
        reader, writer = os.pipe()
        fork = multiprocessing.get_context("fork")
        self.ranks = [
            fork.Process(target=_rank, args=(rank, ranks, meeting, words, writer)) for rank in range(ranks)
        ]
        for process in self.ranks:
            process.start()
        os.close(writer)
        self.pipe = os.fdopen(reader)
        self.log = ""
        self.has_hung = False
        self.watchdog = threading.Timer(HANG_SECONDS, self._end_hung_ranks)
        self.watchdog.daemon = True
        self.watchdog.start()

    def _end_hung_ranks(self) -> None:
        self.has_hung = True
        for process in self.ranks:
            process.kill()

    def read_until(self, pattern: str) -> None:
        for line in iter(self.pipe.readline, ""):
            self.log += line
            if re.match(pattern, line):
                return

    def last_step(self) -> int:
        return max(map(int, re.findall(r"step (\d+)/", self.log)), default=0)

    def wait(self) -> list[int | None]:
        """Gives the ranks' exit codes."""
        with self.pipe:
            self.log += self.pipe.read()
        self.watchdog.cancel()
        for process in self.ranks:
            process.join()
        self.require(not self.has_hung, "It hung")
        self.require("Traceback" not in self.log, "It showed a traceback")
        return [process.exitcode for process in self.ranks]

    def require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise RuntimeError(f"{problem}. Exit codes {[each.exitcode for each in self.ranks]}:\n{self.log}")


def deal(fault: str, start: Start, draw: random.Random, store: StoreFaults) -> bool:
    """Returns once the start has ended, as this fault should end it. Says whether the fault struck."""
    if fault in STORE_FAULTS:
        return _break_store(fault, start, draw, store)
    if fault == "full disk":
        size = draw.choice([0, 1000, 10_000])
        with suppress(ProcessLookupError):
            resource.prlimit(draw.choice(start.ranks).pid, resource.RLIMIT_FSIZE, (size, size))
        has_failed = any(start.wait())
        start.require(has_failed == ("File too large" in start.log), "The cause was not shown")
        return has_failed

    has_updated = start.last_step() > 0
    for process in draw.sample(start.ranks, draw.randint(1, len(start.ranks))):
        os.kill(process.pid, signal.Signals[fault])  # not yet reaped, so the id is still ours
    has_failed = any(start.wait())
    if has_updated and fault != "SIGKILL":
        start.require(start.last_step() in steps_on_disk(start.run_dir / "checkpoints"), "It did not save")
    return has_failed


def _break_store(fault: str, start: Start, draw: random.Random, store: StoreFaults) -> bool:
    if fault == "store outage":
        store.is_down = True
        has_failed = any(start.wait())
        store.is_down = False
        start.require(has_failed == ("Cannot use `ckpt_store`" in start.log), "The cause was not shown")
        return has_failed

    # One request in ten fails, three times over. The start must live through that, and is then stopped.
    for _ in range(3):
        store.coming.extend([draw.choice([500, 503, "drop"]), *[None] * 9])
    while store.coming and any(process.is_alive() for process in start.ranks):
        start.read_until("")
    has_struck = len(store.coming) < 30
    store.coming.clear()
    if start.ranks[0].is_alive():
        start.ranks[0].terminate()
    start.wait()
    start.require("ckpt_store" not in start.log and "Trying again" not in start.log, "The client gave up")
    return has_struck


def outcome(run_dir: Path) -> list[Any]:
    files = sorted(last_checkpoint(run_dir).glob("*/*"))
    tensors = [path.read_bytes() for path in files if path.suffix in (".safetensors", ".distcp")]
    columns = (("step", "train"), ("loss", "train"), ("step", "eval"), ("eval_loss", "eval"))
    return [tensors, *(read_metrics(run_dir, key, kind) for key, kind in columns)]


def finish(ranks: int, settings: dict[str, Any]) -> list[Any]:
    """Runs the command undisturbed, and gives its outcome."""
    start = Start(ranks, settings)
    start.require(not any(start.wait()), "It failed by itself")
    if "ckpt_store" in settings:
        stored = Store(settings["ckpt_store"]).manifest(settings["max_steps"])
        start.require(stored == read_manifest(last_checkpoint(start.run_dir)), "The store has another end")
    result = outcome(start.run_dir)
    shutil.rmtree(start.run_dir)
    return result


def break_one_run(
    ranks: int, settings: dict[str, Any], most: int, draw: random.Random, store: StoreFaults
) -> Counter[str]:
    """Deals a fault to each start, until the run is finished or has had `most`."""
    counts = Counter[str]()
    checkpoints = settings["run_dir"] / "checkpoints"
    has_store = "ckpt_store" in settings
    while counts["faults"] < most and settings["max_steps"] not in steps_on_disk(checkpoints):
        fault = draw.choice(LOCAL_FAULTS + STORE_FAULTS if has_store else LOCAL_FAULTS)
        start = Start(ranks, settings)
        start.read_until("Joined")
        for _ in range(draw.randrange(4)):
            start.read_until("Training|step")
        time.sleep(draw.uniform(0, 0.1))
        if not deal(fault, start, draw, store):
            break
        counts.update(["faults", fault, f"on {ranks} rank(s)"])
        counts["that left a save unfinished"] += any(checkpoints.glob(".checkpoint_*"))
        counts["before the start's first update"] += not start.last_step()
        if has_store and draw.random() < 0.2:
            shutil.rmtree(settings["run_dir"], ignore_errors=True)
            counts["followed by an empty disk"] += 1
    return counts


def _import_what_the_forks_did(folder: Path) -> None:
    """Or imports would take most of each start's time."""
    for name in [*(folder / IMPORTED).read_text().split(), "finetune.run.resume", "finetune.run.store"]:
        with suppress(ImportError):  # some modules are made at run time
            importlib.import_module(name)
    gc.freeze()


def kill_and_resume(
    folder: Path, faults: int, seed: int, cases: list = CASES, store: StoreFaults | None = None
) -> Counter[str]:
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")  # CUDA does not survive a fork
    torch.set_num_threads(1)
    run_training(tiny_args(folder / "warm", max_steps=1))

    draw, counts, unbroken = random.Random(seed), Counter[str](), {}
    while counts["faults"] < faults:
        index = counts["runs"] % len(cases)
        ranks, has_store, settings = cases[index]
        settings = COMMON | settings | {"run_dir": folder / "run"}
        if index not in unbroken:
            unbroken[index] = finish(ranks, settings)
            _import_what_the_forks_did(folder)
        if has_store:
            settings["ckpt_store"] = f"s3://runs/{counts['runs']}"
        counts.update(break_one_run(ranks, settings, faults - counts["faults"], draw, store or StoreFaults()))
        counts["runs"] += 1
        counts[DIFFER] += finish(ranks, settings) != unbroken[index]
        print(", ".join(f"{what}: {count}" for what, count in sorted(counts.items())), flush=True)
    return counts


def with_a_store(folder: Path, faults: int, seed: int) -> Counter[str]:
    weed = find_weed()
    if not weed:
        sys.exit("No S3 server: run .ci/install-seaweedfs")
    (folder / "s3").mkdir()
    server, store = Server(weed, folder / "s3"), StoreFaults()
    server.start()
    try:
        with FlakyProxy(server, store) as proxy:
            os.environ.update(proxy.environment, AWS_MAX_ATTEMPTS="2")  # each further one doubles the wait
            Store("s3://runs").fs.mkdir("runs")
            return kill_and_resume(folder, faults, seed, CASES, store)
    finally:
        server.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        result = with_a_store(Path(scratch), options.faults, options.seed)
    raise SystemExit(bool(result[DIFFER]))

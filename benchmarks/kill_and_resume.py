"""Kills runs with SIGKILL at random moments, starts them again, and compares with unbroken runs.

python -m benchmarks.kill_and_resume [--kills 100] [--seed 0]
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import shutil
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from finetune.args import TrainArgs
from tests.test_utils import last_checkpoint, read_metrics, run_training, setup_mp_test_dist, tiny_args

COMMON = {"max_steps": 12, "packs_per_step": 2, "ckpt_freq": 2, "num_ckpt_keep": 2, "eval_freq": 5}
CASES: list[tuple[int, dict[str, Any]]] = [
    (1, {"lora.dropout": 0.1, "param_dtype": "bfloat16"}),
    (2, {"lora.enable": False}),
    (2, {"lora.dropout": 0.1}),
    (1, {"lora.enable": False, "param_dtype": "bfloat16"}),
]


def _rank(rank: int, ranks: int, meeting: Path, args: TrainArgs) -> None:
    if ranks > 1:
        setup_mp_test_dist(rank, ranks, meeting)
    run_training(args)


def was_killed(ranks: int, args: TrainArgs, seconds: float) -> bool:
    """Starts the run, and kills every rank if it lasts longer than `seconds`."""
    meeting, fork = Path(args.run_dir).with_name(uuid.uuid4().hex), multiprocessing.get_context("fork")
    processes = [fork.Process(target=_rank, args=(rank, ranks, meeting, args)) for rank in range(ranks)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    failed = [process.exitcode for process in processes if process.exitcode]
    if failed:
        raise RuntimeError(f"A start in {args.run_dir} failed by itself, with {failed}")
    alive = [process for process in processes if process.is_alive()]
    for process in alive:
        process.kill()
    for process in alive:
        process.join()
    return bool(alive)


def outcome(run_dir: str) -> list[Any]:
    weights = [path.read_bytes() for path in sorted(last_checkpoint(run_dir).glob("*/*.safetensors"))]
    columns = (("step", "train"), ("loss", "train"), ("step", "eval"), ("eval_loss", "eval"))
    return [weights, *(read_metrics(run_dir, key, kind) for key, kind in columns)]


def kill_and_resume(folder: Path, kills: int, seed: int, cases: list = CASES) -> Counter[str]:
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")  # CUDA does not survive a fork
    torch.set_num_threads(1)
    logging.getLogger("finetune").setLevel(logging.ERROR)
    run_training(tiny_args(folder / "warm"))  # so that no fork has anything left to import
    draw, counts, unbroken = random.Random(seed), Counter[str](), {}
    for index, (ranks, settings) in itertools.cycle(enumerate(cases)):
        if counts["kills"] >= kills:
            break
        args = tiny_args(folder / "run", COMMON | settings)
        if index not in unbroken:
            began = time.monotonic()
            assert not was_killed(ranks, args, 300)
            unbroken[index] = time.monotonic() - began, outcome(args.run_dir)
            shutil.rmtree(args.run_dir)
        seconds, wanted = unbroken[index]
        for _ in range(min(4, kills - counts["kills"])):
            if not was_killed(ranks, args, draw.uniform(0, 0.7 * seconds)):
                break
            counts["kills"] += 1
            counts["that left a save unfinished"] += any(folder.glob("run/checkpoints/.checkpoint_*"))
            counts["before any checkpoint"] += not any(folder.glob("run/checkpoints/checkpoint_*"))
        assert not was_killed(ranks, args, 300)
        counts["runs"] += 1
        counts["runs that differ from the unbroken one"] += outcome(args.run_dir) != wanted
        shutil.rmtree(args.run_dir)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        result = kill_and_resume(Path(scratch), options.kills, options.seed)
    print("\n".join(f"{count:4} {what}" for what, count in result.items()))
    raise SystemExit(bool(result["runs that differ from the unbroken one"]))

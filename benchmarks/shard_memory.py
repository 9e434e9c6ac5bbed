"""Peak memory of a rank while loading, training and saving, as the shards grow. Linux with glibc, on the CPU.

python -m benchmarks.shard_memory [--shards 1 2 4] [--layers 24] [--lora]

"Allocated" is what malloc has handed out, which is what a GPU would have to hold. "Resident" adds the
gaps that malloc keeps. Both are sampled, and counted from where they stood before the run.
"""

import argparse
import ctypes
import tempfile
import threading
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import train
from finetune.ranks.group import from_all_ranks
from finetune.ranks.memory import memory_in_use
from finetune.run.checkpoint import Checkpointer
from tests.test_utils import (
    run_training,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
    write_native_model,
)

SHAPE = {"dim": 512, "head_dim": 64, "n_heads": 8, "n_kv_heads": 2, "hidden_dim": 1536, "vocab_size": 2048}


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in NAMES.split()]


class Sampler(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.mallinfo = ctypes.CDLL(None).mallinfo2
        self.mallinfo.restype = MallocInfo
        self.phase, self.before = "loading", self.read()
        self.peaks: dict[str, torch.Tensor] = {}

    def read(self) -> torch.Tensor:
        info = self.mallinfo()
        return torch.tensor([info.uordblks + info.hblkhd, memory_in_use(torch.device("cpu"))[0]])

    def run(self) -> None:
        while True:
            phase, now = self.phase, self.read() - self.before
            self.peaks[phase] = now.maximum(self.peaks.get(phase, now))
            time.sleep(0.01)

    def begins(self, phase: str, owner: Any, name: str) -> Any:
        plain = getattr(owner, name)

        def wrapper(*args: Any) -> Any:
            self.phase = phase
            return plain(*args)

        return patch.object(owner, name, wrapper)


def measure(rank: int, ranks: int, store: str, _: str, folder: Path, settings: dict[str, Any]) -> None:
    setup_mp_test_dist(rank, ranks, store)
    run_training(tiny_args(folder / f"warm-up {ranks}", max_steps=1))  # so that imports are not counted
    sampler = Sampler()
    sampler.start()
    with sampler.begins("training", train, "_loop"), sampler.begins("saving", Checkpointer, "save"):
        run_training(tiny_args(folder / f"run {ranks}", settings))
    peaks = torch.stack(from_all_ranks(torch.stack(list(sampler.peaks.values())))).amax(0) // 2**20
    if rank == 0:
        print(f"| {ranks} |", " | ".join(f"{used:,} ({held:,})" for used, held in peaks.tolist()), "|")


def main(shards: list[int], layers: int, lora: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_native_model(Path(folder, "model"), n_layers=layers, **SHAPE)
        settings = {"model_id_or_path": model, "lora.enable": lora, "seq_len": 64, "max_steps": 2}
        print("MiB allocated (resident), on the rank with the most")
        print("| Shards | Loading | Training | Saving |", flush=True)
        spawn_for_all_world_sizes(measure, shards, [Path(folder), settings | {"no_eval": True}])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--lora", action="store_true")
    main(**vars(parser.parse_args()))

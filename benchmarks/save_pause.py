"""How long a LoRA save holds the loop up, against the time of ten steps.

python -m benchmarks.save_pause [--model FOLDER_OR_HUB_ID] [--seq_len 256] [--saves 2]
"""

import argparse
import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest.mock import patch

from finetune.args import TrainArgs
from finetune.data.args import DataArgs
from finetune.run.checkpoint import Checkpointer
from finetune.run_dir import read_metrics
from train import _train


def timed(method: str, seconds: list[float]) -> Any:
    plain = getattr(Checkpointer, method)

    def wrapper(*args: Any) -> None:
        began = time.perf_counter()
        plain(*args)
        seconds.append(time.perf_counter() - began)

    return patch.object(Checkpointer, method, wrapper)


def step_seconds(rows: list[dict[str, Any]]) -> list[float]:
    """A step that compiled or recorded has no speed."""
    return [row["tokens"] / row["wps"] for row in rows if row["wps"] is not None]


def main(model: str, seq_len: int, saves: int) -> None:
    pauses: list[float] = []
    writes: list[float] = []
    with tempfile.TemporaryDirectory() as folder, timed("save", pauses), timed("_write", writes):
        texts = ({"text": " ".join(map(str, range(start, start + 12)))} for start in range(200))
        text = Path(folder, "counting.jsonl")
        text.write_text("".join(json.dumps(row) + "\n" for row in texts))
        data = DataArgs(data=str(text))
        args = TrainArgs(data, model, folder, seq_len=seq_len, max_steps=10 * saves, ckpt_freq=10)
        with ExitStack() as exit_stack:
            _train(args, exit_stack)
        rows = read_metrics(Path(folder), "train")
    ten_steps = 10 * median(step_seconds(rows[1:10]))  # before any save
    print(f"Ten steps: {ten_steps:.2f} s. Longest pause: {max(pauses):.3f} s, {max(pauses) / ten_steps:.2%}")
    print(f"Longest write in the background: {max(writes):.2f} s")
    if saves > 1:
        print(f"The ten steps that followed the first save: {10 * mean(step_seconds(rows[10:20])):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq_len", type=int, default=256)
    parser.add_argument("--saves", type=int, default=2)
    main(**vars(parser.parse_args()))

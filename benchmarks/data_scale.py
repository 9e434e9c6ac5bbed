"""Time and memory of the first and second start on generated chat data.

    python benchmarks/data_scale.py 100 1000    # sizes in MB

Memory is the resident size of all processes added up, sampled ten times a second, so pages that
they share count once for each. It needs psutil, and free disk of about three times the data's size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import snapshot_download

sys.path.insert(0, str(Path(__file__).parents[1]))

from finetune.args import TrainArgs
from finetune.data.args import DataArgs
from finetune.data.dataset import load_datasets
from finetune.data.tokenize.tokenizer import TOKENIZER_FILES, load_tokenizer


def write_chats(path: Path, megabytes: float, model: Path) -> None:
    """One to three exchanges a row, of words from the vocabulary at Zipf's frequencies. No text recurs."""
    vocabulary = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]
    words = np.array([word[1:] for word in vocabulary if word[1:].isalpha() and word[0] in "Ġ▁"], object)
    odds = 1 / np.arange(1, len(words) + 1)
    random = np.random.default_rng(0)
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 1e6:
            pool, used = random.choice(words, 100_000, p=odds / odds.sum()).tolist(), 0
            while used < len(pool) - 1_200:
                messages = []
                for role, most in [("user", 80), ("assistant", 320)] * random.integers(1, 4):
                    count = int(random.integers(5, most))
                    messages.append({"role": role, "content": " ".join(pool[used : used + count]) + "."})
                    used += count
                print(json.dumps({"messages": messages}), file=file)


def start(model: Path, data: Path) -> None:
    args = TrainArgs(DataArgs(instruct_data=[str(data)]), cache_dir=str(data.parent / "cache"))
    source = load_datasets(args, load_tokenizer(model)).train[0]
    print(json.dumps([len(source.rows), int(source.sizes.sum())]))


def measure(model: Path, data: Path) -> tuple[float, float, list[int]]:
    """Seconds, peak MB, and the rows and tokens, for a fresh process."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, __file__, "--model", str(model), "--start", str(data)], stdout=subprocess.PIPE
    )
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(True)]))
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.perf_counter() - began, peak / 1e6, json.loads(process.stdout.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("megabytes", type=float, nargs="*", default=[100])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--start", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    model = Path(options.model)
    if options.start:
        return start(model, options.start)
    if not model.is_dir():
        model = Path(snapshot_download(options.model, allow_patterns=TOKENIZER_FILES))

    print(f"{options.model}, {os.cpu_count()} cores\n")
    print("| Data | Rows | Tokens | First start | Peak memory | Second start | Peak memory | Cache |")
    print("|---" * 8 + "|")
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "chats.jsonl")
            write_chats(data, megabytes, model)
            first, first_peak, (rows, tokens) = measure(model, data)
            second, second_peak, _ = measure(model, data)
            cache = sum(file.stat().st_size for file in Path(folder, "cache").rglob("*")) / 1e6
            print(
                f"| {data.stat().st_size / 1e6:,.0f} MB | {rows:,} | {tokens:,} | {first:.1f} s "
                f"| {first_peak:,.0f} MB | {second:.1f} s | {second_peak:,.0f} MB | {cache:,.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()

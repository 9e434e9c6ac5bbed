"""A few pairs of unlike lengths, and runs on them."""

import json
import random
from pathlib import Path

from safetensors.torch import load_file

from tests.test_utils import MODEL_PATH, last_checkpoint, tiny_args

RATE = 0.02
# With these, Adam takes plain steps of RATE times the gradient.
PLAIN_STEPS = {
    "optim.betas": "0,0",
    "optim.eps": 1e8,
    "optim.lr": RATE * 1e8,
    "optim.weight_decay": 0,
    "optim.schedule": "constant",
    "optim.pct_start": 0,
    "max_norm": 1e9,
}


def counting_pairs(count, seed):
    """Some answers begin alike, and some pairs have the same prompt. Each seed has its own prompts."""
    draw = random.Random(seed).randint
    rows = []
    for _ in range(count):
        first, length = 10 * seed + draw(0, 3), draw(2, 9)
        right = " ".join(map(str, range(first, first + length)))
        wrong = right[: draw(0, 4)] + "no" * draw(1, 6)
        rows.append(
            {
                "prompt": [{"role": "user", "content": f"Count from {first}."}],
                "chosen": [{"role": "assistant", "content": right}],
                "rejected": [{"role": "assistant", "content": wrong}],
            }
        )
    return rows


def write_pairs(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


TRAIN_ROWS, EVAL_ROWS = counting_pairs(20, seed=0), counting_pairs(9, seed=1)


def pair_args(run_dir, settings=None, **top_level):
    """A DPO run, unless the settings say otherwise."""
    files = {"data.instruct_data": TRAIN_ROWS, "data.eval_instruct_data": EVAL_ROWS}
    paths = {key: Path(MODEL_PATH).parent / f"pairs-{len(rows)}.jsonl" for key, rows in files.items()}
    for key, path in paths.items():
        if not path.exists():
            write_pairs(path, files[key])
    defaults = paths | {"preference.loss": "dpo", "seq_len": 160, "packs_per_step": 2}
    return tiny_args(run_dir, defaults | (settings or {}), **top_level)


def adapter_of(run_dir):
    return load_file(last_checkpoint(run_dir) / "peft/adapter_model.safetensors")

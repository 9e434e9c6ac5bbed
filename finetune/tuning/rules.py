"""The numbers that `init` chooses. docs/first-run.md states these rules, and what they rest on."""

import math

import numpy as np

from finetune.args import LoraArgs
from finetune.data.run_length import longest_but_outliers

UPDATES = 100  # a small file's steps are made small enough for this many
FEWEST_UPDATES = 50  # if long rows allow fewer, there are more epochs
MOST_EPOCHS = 10
ENOUGH_TRAINED_TOKENS = 60_000  # a file with fewer is seen again
LABEL_TOKENS = 12  # an answer this short says little, and bears more epochs
PACK_TOKENS = 2048  # keeps a card busy. A larger step is several packs
LARGEST_STEP = 16_384
FEWEST_ROWS_IN_A_STEP = 4  # fewer leave gaps in a pack, and have no prefix to share
MOST_ROWS_IN_A_STEP = 16  # unless they are too short to fill a pack
MULTIPLE = 128  # of `seq_len`
FEWEST_ROWS_TO_SPARE = 20
MOST_HELD_OUT = 500
FEWEST_ROWS_TO_JUDGE = 10  # the loss of fewer is too noisy to pick a checkpoint by


def learning_rate(width: int, lora: LoraArgs, on_pairs: bool = False) -> float:
    narrowness = min(576 / width, 1)  # SmolLM2-135M's is 1
    rate = max(5e-4 * narrowness**2, 1e-5) if on_pairs else 1e-3 * narrowness**0.6
    if lora.enable:
        rate *= math.sqrt(32 / (lora.rank * lora.scaling))
    else:
        rate /= 10
    return float(f"{rate:.0e}")


def held_out_share(rows: int) -> float:
    if rows < FEWEST_ROWS_TO_SPARE:
        return 0.0
    return min(0.1, float(f"{MOST_HELD_OUT / rows:.0e}"))


def epochs_for(targets: np.ndarray) -> int:
    """`targets` has each sample's trained tokens."""
    most = 5 if targets.mean() <= LABEL_TOKENS else 3
    return int(np.clip(round(ENOUGH_TRAINED_TOKENS / targets.sum()), 1, most))


def step_tokens(chat_sizes: np.ndarray, tokens_an_update: float) -> int:
    """Plain text has no `chat_sizes`, as it can be cut anywhere."""
    row = chat_sizes.mean() if len(chat_sizes) else 0
    fewest_rows = min(FEWEST_ROWS_IN_A_STEP, len(chat_sizes) * MOST_EPOCHS // FEWEST_UPDATES)
    smallest = min(fewest_rows * row, PACK_TOKENS)
    largest = np.clip(MOST_ROWS_IN_A_STEP * row, PACK_TOKENS, LARGEST_STEP)
    wanted = np.clip(tokens_an_update, smallest, largest)
    return MULTIPLE * max(round(wanted / MULTIPLE), math.ceil(smallest / MULTIPLE), 1)


def seq_len_for(chat_sizes: np.ndarray, step: int, packs: int) -> int:
    pack = min(MULTIPLE * math.ceil(step / packs / MULTIPLE), PACK_TOKENS)
    return max(pack, MULTIPLE * math.ceil(longest_but_outliers(chat_sizes, step) / MULTIPLE))


def eval_freq_for(updates: int, eval_rows: int) -> int:
    """Among many scores of a few rows, the best is mostly luck."""
    evaluations = 5 if eval_rows < 100 else 10
    return math.ceil(updates / evaluations)

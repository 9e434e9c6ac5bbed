"""The numbers that `init` chooses. docs/first-run.md states these rules, and what they rest on."""

import math

import numpy as np

from finetune.args import LoraArgs
from finetune.data.run_length import FEWEST_UPDATES, MOST_EPOCHS
from finetune.data.too_long import MULTIPLE

UPDATES = 100  # a small file's steps are made small enough for this many
PACK_TOKENS = 2048  # keeps a card busy. A larger step is several packs
LARGEST_STEP = 16_384
FEWEST_ROWS_IN_A_STEP = 4  # fewer leave gaps in a pack, and have no prefix to share
MOST_ROWS_IN_A_STEP = 16  # unless they are too short to fill a pack
FEWEST_ROWS_FOR_AN_OUTLIER = 20
FEWEST_ROWS_TO_SPARE = 20
MOST_HELD_OUT = 500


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


def most_outliers(rows: int) -> int:
    return max(rows // 100, 1) if rows >= FEWEST_ROWS_FOR_AN_OUTLIER else 0


def longest_but_outliers(chat_sizes: np.ndarray, step_tokens: float) -> int:
    """An outlier would make every step over four times as large."""
    if not len(chat_sizes):
        return 0
    usual = np.sort(chat_sizes)[-1 - most_outliers(len(chat_sizes))]
    return int(chat_sizes[chat_sizes <= 4 * max(usual, step_tokens)].max())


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

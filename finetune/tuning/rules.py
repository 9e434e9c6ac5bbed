"""The numbers that `init` chooses. docs/first-run.md states these rules, and what they rest on."""

import math

import numpy as np

from finetune.args import LoraArgs

UPDATES = 100  # a small file's steps are made small enough for this many
FEWEST_UPDATES = 50  # if long rows allow fewer, there are more epochs
MOST_EPOCHS = 10
EPOCHS_BELOW = {500: MOST_EPOCHS, 10_000: 5, 30_000: 3, 1_000_000: 2}  # by trained tokens; then 1
PACK_TOKENS = 2048  # keeps a card busy. A larger step is several packs
LARGEST_STEP = 16_384
ROWS_IN_A_STEP = 16
MULTIPLE = 128  # of `seq_len`
FEWEST_ROWS_TO_SPARE = 20
MOST_HELD_OUT = 500
FEWEST_ROWS_TO_JUDGE = 10  # the loss of fewer is too noisy to pick a checkpoint by


def learning_rate(width: int, lora: LoraArgs) -> float:
    rate = min(1e-3 * (576 / width) ** 0.6, 1e-3)
    if lora.enable:
        rate *= math.sqrt(32 / (lora.rank * lora.scaling))
    else:
        rate /= 10
    return float(f"{rate:.0e}")


def held_out_share(rows: int) -> float:
    if rows < FEWEST_ROWS_TO_SPARE:
        return 0.0
    return min(0.1, float(f"{MOST_HELD_OUT / rows:.0e}"))


def epochs_for(trained_tokens: int) -> int:
    return next((epochs for limit, epochs in EPOCHS_BELOW.items() if trained_tokens < limit), 1)


def step_tokens(sizes: np.ndarray, epochs: float, updates: int) -> int:
    largest = np.clip(ROWS_IN_A_STEP * sizes.mean(), PACK_TOKENS, LARGEST_STEP)
    wanted = min(sizes.sum() * epochs / updates, largest)
    return MULTIPLE * max(round(wanted / MULTIPLE), 1)


def seq_len_for(chat_sizes: np.ndarray, step: int, packs: int) -> int:
    """Every conversation fits, unless one in a hundred would make all steps over four times as large."""
    pack = min(MULTIPLE * math.ceil(step / packs / MULTIPLE), PACK_TOKENS)
    longest = chat_sizes.max(initial=0)
    if len(chat_sizes) >= 100:
        usual = np.sort(chat_sizes)[-1 - len(chat_sizes) // 100]
        longest = chat_sizes[chat_sizes <= 4 * max(usual, step)].max()
    return max(pack, MULTIPLE * math.ceil(longest / MULTIPLE))


def eval_freq_for(updates: int, eval_rows: int) -> int:
    """Among many scores of a few rows, the best is mostly luck."""
    evaluations = 5 if eval_rows < 100 else 10
    return math.ceil(updates / evaluations)

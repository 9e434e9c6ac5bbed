"""The progress bar, or a log line for each step where no bar can be drawn."""

import logging
import math
import os
import sys
from datetime import timedelta
from typing import TextIO

import torch
from torch import nn
from tqdm.auto import tqdm

from finetune.ranks.distributed import get_rank

logger = logging.getLogger(__name__)


def announce_training(params: list[nn.Parameter], dtype: torch.dtype, device: torch.device) -> None:
    count = sum(param.numel() for param in params)
    dtype_name = str(dtype).removeprefix("torch.")
    logger.info(f"Training {count:,} parameters in {dtype_name} on {device.type}")


def _has_no_size(stream: TextIO) -> bool:
    """Some terminals, such as those of containers, report no rows. tqdm then draws nothing."""
    try:
        return os.get_terminal_size(stream.fileno()).lines == 0
    except (OSError, ValueError):
        return False


def progress_bar(steps_done: int, total_steps: int) -> tqdm:
    return tqdm(
        initial=steps_done,
        total=total_steps,
        # Not tqdm's own rate and time left, which would count compiling and evaluating.
        bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]",
        dynamic_ncols=True,
        disable=True if get_rank() > 0 or _has_no_size(sys.stderr) else None,
    )


def describe_rewards(row: dict[str, float]) -> str:
    """Empty, unless the run learns from pairs."""
    if "rewards/margins" not in row:
        return ""
    return f", margin {row['rewards/margins']:.3f}, {row['rewards/accuracies']:.0%} ranked rightly"


def show_step(bar: tqdm, row: dict[str, float]) -> None:
    speed = "prepared kernels" if math.isnan(row["wps"]) else f"{row['wps']:,.0f} tokens/s"
    status = (
        f"loss {row['loss']:.4f}{describe_rewards(row)}, {speed}, peak {row['peak_allocated_mem']:.1f} GiB"
    )
    if row.get("mfu", 0) > 0:
        status += f", {row['mfu']:.0%} of the card's peak"
    if row["tokens"] > 1.05 * row["computed_tokens"]:
        status += f", {row['tokens'] / row['computed_tokens']:.1f}x from shared prefixes"
    if not math.isnan(row["eta_in_seconds"]):
        status += f", {timedelta(seconds=round(row['eta_in_seconds']))} left"
    if bar.disable:
        logger.info(f"step {row['step']}/{bar.total}: {status}")
    else:
        bar.set_postfix_str(status, refresh=False)

"""Traces the steps that `profile.steps` names."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from finetune.ranks.distributed import get_device, get_rank

logger = logging.getLogger(__name__)


@contextmanager
def profiled(run_dir: Path, number: int, top: int) -> Iterator[None]:
    with torch.profiler.profile(acc_events=True) as profiler:
        yield
    path = run_dir / "profile" / f"step_{number:06d}.rank_{get_rank()}.json"
    if get_rank() == 0:
        order = "self_device_time_total" if get_device().type == "cuda" else "self_cpu_time_total"
        table = profiler.key_averages().table(sort_by=order, row_limit=top)
        logger.info(f"The top operations of step {number}, whose trace goes to {path}:\n{table}")
    try:
        path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        logger.warning(f"Cannot write {path}: {error}")

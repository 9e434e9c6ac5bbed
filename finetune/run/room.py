"""Whether a checkpoint fits on the disk, and a copy of the state in the host's memory."""

import logging
import os
import re
import shutil
import socket
from pathlib import Path

from finetune.errors import SettingError
from finetune.ranks.distributed import from_all_ranks, get_rank, together
from finetune.run.folder import RunDir
from finetune.run.manifest import steps_on_disk

logger = logging.getLogger(__name__)

# A container's limit, and the line of its statistics that counts what cannot be dropped: cgroup v2, then v1.
CGROUPS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"),
)


def require_disk(run_dir: RunDir, own_bytes: int, keep: int | None) -> None:
    sizes = zip(from_all_ranks(own_bytes), run_dir.keepers, strict=True)
    size = sum(size for size, keeper in sizes if keeper == get_rank())
    with together():
        free = shutil.disk_usage(run_dir.path).free
        said = f"has {free / 1e9:,.3f} GB free, and a checkpoint takes {size / 1e9:,.3f} GB"
        if size > free:
            raise SettingError("run_dir", f"{said}. Free some space, or choose another disk")
        # An old checkpoint goes only once the new one is whole.
        if keep and size * (keep + 1 - len(steps_on_disk(run_dir.checkpoints))) > free:
            logger.warning(f"`run_dir` {said}. With `num_ckpt_keep: {keep}`, up to {keep + 1} exist at once")


def can_stage(own_bytes: int) -> bool:
    """On every host, with as much again left for training."""
    host = socket.gethostname()
    needed = sum(size for other, size in from_all_ranks((host, own_bytes)) if other == host)
    return all(from_all_ranks(2 * needed <= available_memory()))


def available_memory() -> int:
    meminfo = Path("/proc/meminfo")
    if not (meminfo.exists() and (line := re.search(r"MemAvailable: +(\d+)", meminfo.read_text()))):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    available = int(line[1]) * 1024
    for limit_file, statistics_file, held in CGROUPS:
        try:
            limit = int(Path("/sys/fs/cgroup", limit_file).read_text())
            words = Path("/sys/fs/cgroup", statistics_file).read_text().split()
            available = min(available, limit - int(words[words.index(held) + 1]))
        except (OSError, ValueError):  # no such cgroup, or no limit
            continue
    return available

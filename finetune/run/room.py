"""Whether a checkpoint fits on the disk, and a copy of the state in the host's memory."""

import logging
import shutil
import socket

from finetune.errors import SettingError
from finetune.ranks.distributed import from_all_ranks, get_rank, together
from finetune.ranks.host_memory import available_memory
from finetune.run.folder import RunDir
from finetune.run.manifest import steps_on_disk

logger = logging.getLogger(__name__)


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
            logger.warning(f"`run_dir` {said}. It needs room for {keep + 1} of them, and for the best")


def can_stage(own_bytes: int) -> bool:
    """On every host, with as much again left for training."""
    host = socket.gethostname()
    needed = sum(size for other, size in from_all_ranks((host, own_bytes)) if other == host)
    return all(from_all_ranks(2 * needed <= available_memory()))

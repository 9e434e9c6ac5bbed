"""Joining the other ranks, and agreeing with them. Everything here also works in a lone process."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune.errors import SharedError, UserError

Value = TypeVar("Value")


def join_ranks() -> None:
    """Uses the process group that exists, or starts the one that the launcher describes."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    if torch.cuda.is_available():
        local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if local_rank >= gpus:
            raise UserError(f"This machine has {gpus} GPUs. Launch with `--nproc-per-node {gpus}`")
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    # Kept until exit, because a second group in the same process would meet the first one's stale keys.
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_device() -> torch.device:
    if torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo"):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@lru_cache(maxsize=1)
def _host_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    """Decisions travel between hosts, so that no GPU is waited for.

    The wait may be long while one rank downloads or tokenises. A rank that dies is still noticed
    at once, by its closed connection.
    """
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


def from_all_ranks(value: Value) -> list[Value]:
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD))
    return values


@contextmanager
def together() -> Iterator[None]:
    """If the body fails on one rank, it fails on all. The body must not wait for other ranks."""
    from_all_ranks(None)  # sets the group up while no rank is busy
    try:
        yield
    except (UserError, OSError) as error:
        raise SharedError(next(filter(None, from_all_ranks(str(error))))) from error
    except Exception as error:
        from_all_ranks(f"Rank {get_rank()} failed: {error!r}")
        raise
    if failure := next(filter(None, from_all_ranks("")), None):
        raise SharedError(failure)

"""Messages between ranks. They travel between hosts, so that no GPU is waited for."""

import threading
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from finetune.errors import UserError
from finetune.ranks.background import BackgroundThread


@lru_cache(maxsize=1)
def _host_groups(world: dist.ProcessGroup) -> list[dist.ProcessGroup]:
    """The loop's, and a background job's.

    The wait may be long while one rank downloads, tokenises or saves. A rank that dies is still
    noticed at once, by its closed connection.
    """
    return [dist.new_group(backend="gloo", timeout=timedelta(days=1)) for _ in range(2)]


def _host_group() -> dist.ProcessGroup:
    for_loop, for_background = _host_groups(dist.group.WORLD)
    return for_background if isinstance(threading.current_thread(), BackgroundThread) else for_loop


def gather_values(own: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    try:
        dist.all_gather_object(values, own, group=_host_group())
    except RuntimeError as error:
        raise UserError(
            f"Rank {dist.get_rank()} lost another rank. Run the same command to resume. ({error})"
        ) from error
    return values


def send(tensor: torch.Tensor, to_rank: int) -> None:
    dist.send(tensor, to_rank, _host_group())


def receive(shape: torch.Size, dtype: torch.dtype, from_rank: int) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    dist.recv(tensor, from_rank, _host_group())
    return tensor

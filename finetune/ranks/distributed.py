"""Joining the other ranks, and agreeing with them. Everything here also works in a lone process."""

import os
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune.errors import SharedError, UserError
from finetune.ranks.unusable_gpu import can_use_gpu, warn_of_unusable_gpu

Value = TypeVar("Value")


def join_ranks() -> None:
    """Uses the process group that exists, or starts the one that the launcher describes."""
    warn_of_unusable_gpu()
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) != 1:
        from finetune.ranks.launcher import start_process_group

        start_process_group()


def end_ranks(error: str) -> None:
    """Given an error, shows it once and ends every rank. Returns if no launcher's ranks are running."""
    if dist.is_initialized():
        from finetune.ranks.heartbeat import end_heartbeat

        end_heartbeat(error)


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_device() -> torch.device:
    if can_use_gpu() and not (dist.is_initialized() and dist.get_backend() == "gloo"):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@lru_cache(maxsize=1)
def _host_groups(world: dist.ProcessGroup) -> list[dist.ProcessGroup]:
    """Decisions travel between hosts, so that no GPU is waited for: the loop's, and a background job's.

    The wait may be long while one rank downloads, tokenises or saves. A rank that dies is still
    noticed at once, by its closed connection.
    """
    return [dist.new_group(backend="gloo", timeout=timedelta(days=1)) for _ in range(2)]


def _host_group() -> dist.ProcessGroup:
    for_loop, for_background = _host_groups(dist.group.WORLD)
    return for_background if isinstance(threading.current_thread(), _Background) else for_loop


class _Background(threading.Thread):
    """Its messages have a group of their own, so they cannot cross the loop's."""


def in_background(job: Callable[[], None]) -> Future[None]:
    """Every rank starts the same job, one job at a time. It may use the functions below."""
    outcome: Future[None] = Future()
    device = get_device()

    def run() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # a new thread starts on GPU 0
            job()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    _Background(target=run, daemon=True).start()
    return outcome


def from_all_ranks(value: Value) -> list[Value]:
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    try:
        dist.all_gather_object(values, value, group=_host_group())
    except RuntimeError as error:
        raise UserError(
            f"Rank {get_rank()} lost another rank. Run the same command to resume. ({error})"
        ) from error
    return values


def require_same_inputs(seen: object) -> None:
    """`seen` stands for what this rank read."""
    if any(other != seen for other in from_all_ranks(seen)):
        raise SharedError("The machines read different data or models. Give each the same files")


def send(tensor: torch.Tensor, to_rank: int) -> None:
    dist.send(tensor, to_rank, _host_group())


def receive(shape: torch.Size, dtype: torch.dtype, from_rank: int) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    dist.recv(tensor, from_rank, _host_group())
    return tensor


def describe_failure() -> str:
    return f"Rank {get_rank()} failed:\n{traceback.format_exc().rstrip()}"


def _first_failure(own: str) -> str:
    return next(filter(None, from_all_ranks(own)), "")


@contextmanager
def together() -> Iterator[None]:
    """If the body fails on one rank, it fails on all. The body must not wait for other ranks."""
    from_all_ranks(None)  # sets the group up while no rank is busy
    try:
        yield
    except (UserError, OSError) as error:
        raise SharedError(_first_failure(str(error))) from error
    except Exception:
        _first_failure(describe_failure())
        raise
    failure = _first_failure("")
    if failure:
        raise SharedError(failure)

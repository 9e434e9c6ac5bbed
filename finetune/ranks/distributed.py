"""Joining the other ranks, and agreeing with them. Everything here also works in a lone process."""

import atexit
import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune.errors import SharedError, UserError
from finetune.ranks.heartbeat import Heartbeat
from finetune.ranks.unusable_gpu import can_use_gpu, warn_of_unusable_gpu

Value = TypeVar("Value")


def join_ranks() -> None:
    """Uses the process group that exists, or starts the one that the launcher describes."""
    warn_of_unusable_gpu()
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    if can_use_gpu():
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local_rank >= gpus:
            raise UserError(f"This machine has {gpus} GPUs. Launch with `--nproc-per-node {gpus}`")
        torch.cuda.set_device(local_rank)
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(_agree_on_a_new_name(store, rank, world_size), store)
    backend = "nccl" if can_use_gpu() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    Heartbeat().start()
    atexit.register(_leave)


def _leave() -> None:
    # Python sets `last_value` once it has shown an exception that nobody caught.
    end_ranks(f"Error: Rank {get_rank()} failed, as shown above" if hasattr(sys, "last_value") else "")
    if dist.is_initialized():
        dist.destroy_process_group()


def end_ranks(error: str) -> None:
    """Given an error, shows it once and ends every rank. Returns if no launcher's ranks are running."""
    for thread in threading.enumerate():
        if isinstance(thread, Heartbeat):
            thread.end(error)


def _agree_on_a_new_name(store: dist.Store, rank: int, world_size: int) -> str:
    """After a restart, torchrun's store still holds the dead ranks' addresses, so each start needs keys
    of its own. torchrun's count of restarts will not do as a name: it differs between machines.
    """
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"asks/{rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.set(f"{name}/heard/{rank}", "yes")
        return name
    for other in range(1, world_size):
        while not store.check([f"{own}/heard/{other}"]):  # the question may still be a dead rank's
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
            time.sleep(0.005)
    return own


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
    return _host_groups(dist.group.WORLD)[isinstance(threading.current_thread(), _Background)]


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


def send(tensor: torch.Tensor, to_rank: int) -> None:
    dist.send(tensor, to_rank, _host_group())


def receive(shape: torch.Size, dtype: torch.dtype, from_rank: int) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    dist.recv(tensor, from_rank, _host_group())
    return tensor


def describe_failure() -> str:
    return f"Rank {get_rank()} failed:\n{traceback.format_exc().rstrip()}"


@contextmanager
def together() -> Iterator[None]:
    """If the body fails on one rank, it fails on all. The body must not wait for other ranks."""
    from_all_ranks(None)  # sets the group up while no rank is busy
    try:
        yield
    except (UserError, OSError) as error:
        raise SharedError(next(filter(None, from_all_ranks(str(error))))) from error
    except Exception:
        from_all_ranks(describe_failure())
        raise
    if failure := next(filter(None, from_all_ranks("")), None):
        raise SharedError(failure)

"""Which rank this is, and agreeing with the others. Everything here also works in a lone process."""

import os
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

from finetune.errors import SharedError, UserError
from finetune.ranks.unusable_gpu import can_use_gpu, warn_of_unusable_gpu

Value = TypeVar("Value")

_is_alone = False
_chosen_device: torch.device | None = None


def join_ranks() -> None:
    """Uses the process group that exists, or starts the one that the launcher describes."""
    warn_of_unusable_gpu()
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) != 1:
        from finetune.ranks.joining import start_process_group

        start_process_group()


def end_ranks(error: str) -> None:
    """Given an error, shows it once and ends every rank. Returns if no launcher's ranks are running."""
    if dist.is_initialized():
        from finetune.ranks.heartbeat import end_heartbeat

        end_heartbeat(error)


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() and not _is_alone else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_alone else 1


@contextmanager
def alone() -> Iterator[None]:
    """The body runs as in a lone process, so it waits for no other rank."""
    global _is_alone
    _is_alone = True
    try:
        yield
    finally:
        _is_alone = False


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """In the body, `get_device` gives this one."""
    global _chosen_device
    _chosen_device = device
    try:
        yield
    finally:
        _chosen_device = None


def get_device() -> torch.device:
    if _chosen_device:
        return _chosen_device
    if can_use_gpu() and not (dist.is_initialized() and dist.get_backend() == "gloo"):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def keeping_random_state() -> AbstractContextManager[None]:
    device = get_device()
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def from_all_ranks(value: Value) -> list[Value]:
    if get_world_size() == 1:
        return [value]
    from finetune.ranks.messages import gather_values

    return gather_values(value)


def require_same_inputs(seen: object) -> None:
    """`seen` stands for what this rank read."""
    if any(other != seen for other in from_all_ranks(seen)):
        raise SharedError("The machines read different data or models. Give each the same files")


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

"""The processes of a run: joining them, agreeing with them, and ending them all if one fails.

Everything here also works in a lone process.
"""

import atexit
import os
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from finetune.errors import SharedError, UserError
from finetune.interrupts import INTERRUPTED
from finetune.ranks.hardware import can_use_gpu, warn_of_unusable_gpu

BEAT_SECONDS = 1.0
GRACE_SECONDS = 2.0  # the wait before exiting on an error, so that failing ranks can close their files
SILENCE = timedelta(minutes=5)  # heartbeat timeout, for a lost machine. A dead process is noticed at once
LOST = (
    "Error: A rank was killed, or its machine cannot be reached. Its launcher's output names the signal; "
    "SIGKILL often means that the machine ran out of memory. The same command resumes the run"
)
BACKGROUND = "finetune-background"  # the name of a thread that `in_background` starts

Value = TypeVar("Value")

_is_alone = False
_chosen_device: torch.device | None = None


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() and not _is_alone else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_alone else 1


def get_device() -> torch.device:
    if _chosen_device:
        return _chosen_device
    if can_use_gpu() and not (dist.is_initialized() and dist.get_backend() == "gloo"):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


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
    """Makes `get_device` return `device` inside the `with` block."""
    global _chosen_device
    _chosen_device = device
    try:
        yield
    finally:
        _chosen_device = None


def keeping_random_state() -> AbstractContextManager[None]:
    device = get_device()
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


# --- Messages between ranks. They travel over gloo, so that no GPU is waited for.


@lru_cache(maxsize=1)
def _host_groups(world: dist.ProcessGroup) -> list[dist.ProcessGroup]:
    """Two gloo groups, for the main thread and the background job, so that their messages cannot mix."""
    # One rank may download, tokenise or save for hours. A dead one is still noticed at once, by its socket.
    return [dist.new_group(backend="gloo", timeout=timedelta(days=1)) for _ in range(2)]


def host_group() -> dist.ProcessGroup:
    for_loop, for_background = _host_groups(dist.group.WORLD)
    return for_background if threading.current_thread().name == BACKGROUND else for_loop


def from_all_ranks(value: Value) -> list[Value]:
    values = [value] * get_world_size()
    if len(values) > 1:
        try:
            dist.all_gather_object(values, value, group=host_group())
        except RuntimeError as error:
            problem = f"Rank {get_rank()} lost another rank. Run the same command to resume. ({error})"
            raise UserError(problem) from error
    return values


def require_same_inputs(fingerprint: object) -> None:
    if any(other != fingerprint for other in from_all_ranks(fingerprint)):
        raise SharedError("The machines read different data or models. Give each the same files")


@contextmanager
def fail_on_all_ranks() -> Iterator[None]:
    """If the body fails on one rank, it fails on all. The body must not wait for other ranks."""
    from_all_ranks(None)  # creates the gloo group now, before a slow body can keep some rank from joining
    try:
        yield
    except (UserError, OSError) as error:
        raise SharedError(_first_failure(str(error))) from error
    except Exception:
        _first_failure(describe_failure())
        raise
    if failure := _first_failure(""):
        raise SharedError(failure)


def describe_failure() -> str:
    return f"Rank {get_rank()} failed:\n{traceback.format_exc().rstrip()}"


def _first_failure(own: str) -> str:
    return next(filter(None, from_all_ranks(own)), "")


def in_background(job: Callable[[], None]) -> Future[None]:
    """Runs `job` on a thread. It may use collectives, so all ranks start the same job, one at a time."""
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

    threading.Thread(target=run, name=BACKGROUND, daemon=True).start()
    return outcome


# --- Joining and leaving.


def join_ranks() -> None:
    """Uses the process group that exists, or starts the one that a launcher such as torchrun describes."""
    warn_of_unusable_gpu()
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    if can_use_gpu():
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local_rank >= gpus:
            raise UserError(f"This machine has {gpus} GPUs. Launch with `--nproc-per-node {gpus}`")
        torch.cuda.set_device(local_rank)
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(_agree_on_a_new_prefix(store, rank, world_size), store)
    backend = "nccl" if can_use_gpu() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    Heartbeat().start()
    atexit.register(_leave, rank)


def _agree_on_a_new_prefix(store: dist.Store, rank: int, world_size: int) -> str:
    """After a restart, torchrun's store still holds the dead ranks' addresses, so each start needs keys
    of its own. torchrun's count of restarts will not do as a prefix: it differs between machines.
    """
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"asks/{rank}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.set(f"{prefix}/heard/{rank}", "yes")
        return prefix
    for other in range(1, world_size):
        while not store.check([f"{own}/heard/{other}"]):  # `asks/{other}` may be left by a dead rank
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
            time.sleep(0.005)
    return own


def _leave(rank: int) -> None:
    has_failed = hasattr(sys, "last_value")  # Python sets this after printing an uncaught exception
    end_ranks(f"Error: Rank {rank} failed, as shown above" if has_failed else "")
    if dist.is_initialized():
        dist.destroy_process_group()


def end_ranks(error: str) -> None:
    """Stops the heartbeat. An `error` is shown once and ends every rank. A no-op in a user's own group."""
    for thread in threading.enumerate():
        if isinstance(thread, Heartbeat) and dist.is_initialized():
            thread.status = error
            thread.has_status.set()
            thread.join()  # if any rank reported an error, the thread exits the process instead of returning


class Heartbeat(threading.Thread):
    """Exchanges each rank's status with the others, and ends the process when any has failed.

    A rank that waits for a dead one hangs in NCCL, or prints a traceback that hides the real one.
    So a failed rank stays alive until all have heard of it.
    """

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.group = dist.new_group(backend="gloo", timeout=SILENCE)
        self.status: str | None = None  # None while this rank works; then its error, or "" for none
        self.has_status = threading.Event()

    def run(self) -> None:
        try:
            while set(statuses := self._exchange()) == {None}:
                self.has_status.wait(BEAT_SECONDS)
        except (RuntimeError, ValueError):
            if not dist.is_initialized():  # the program destroyed the process group, so no rank was lost
                return
            _exit(LOST if os.environ.get("LOCAL_RANK", "0") == "0" else "")
        error = next(filter(None, statuses), "")
        if not error:
            return
        try:
            if dist.get_rank() == 0:
                print(error, file=sys.stderr, flush=True)
            elif os.environ.get("LOCAL_RANK") == "0":
                print("Error: The run failed. Rank 0's output shows why", file=sys.stderr, flush=True)
            self.has_status.wait(GRACE_SECONDS)
            self._exchange()  # a barrier, as a launcher kills all ranks when the first exits
        finally:
            _exit("", 128 + signal.SIGINT if error == INTERRUPTED else 1)

    def _exchange(self) -> list[Any]:
        statuses = [None] * self.group.size()
        dist.all_gather_object(statuses, self.status, group=self.group)
        return statuses


def _exit(message: str, status: int = 1) -> NoReturn:
    """Skips Python's clean-up, which would wait for collectives that can never finish."""
    try:
        sys.stdout.flush()
        if message:
            print(message, file=sys.stderr, flush=True)
    finally:
        os._exit(status)

"""The processes of a run: joining them, agreeing with them, and ending them all if one fails."""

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

# --- A job, such as writing a checkpoint, that every rank runs beside the loop.


class BackgroundThread(threading.Thread):
    """Its messages have a group of their own, so they cannot cross the loop's."""


def in_background(job: Callable[[], None], device: torch.device) -> Future[None]:
    """Every rank starts the same job, one job at a time. It may talk to the other ranks."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # a new thread starts on GPU 0
            job()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    BackgroundThread(target=run, daemon=True).start()
    return outcome


# --- Messages between ranks. They travel between hosts, so that no GPU is waited for.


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


# --- Ends every rank when one fails, and shows the cause once.
#
# A rank that waits for a dead one hangs in NCCL, or prints a traceback that hides the real one. So a
# thread on each rank trades news with the others. A failed rank stays alive until all have heard.

BEAT_SECONDS = 1.0
GRACE_SECONDS = 2.0  # for ranks that met the same error and are still closing their files
SILENCE = timedelta(minutes=5)  # a dead process is noticed at once; this is for a machine that vanishes
LOST = (
    "Error: A rank was killed, or its machine cannot be reached. Its launcher's output names the signal; "
    "SIGKILL often means that the machine ran out of memory. The same command resumes the run"
)


class Heartbeat(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.group = dist.new_group(backend="gloo", timeout=SILENCE)
        self.news: str | None = None  # None while this rank works; then its error, or "" for none
        self.has_news = threading.Event()

    def end(self, error: str = "") -> None:
        """Returns only if some rank has ended well. Otherwise the thread ends the process."""
        self.news = error
        self.has_news.set()
        self.join()

    def run(self) -> None:
        try:
            news = self._wait_for_news()
        except (RuntimeError, ValueError):
            if not dist.is_initialized():  # the program has left the group by itself
                return
            _exit(LOST if os.environ.get("LOCAL_RANK", "0") == "0" else "")
        error = next(filter(None, news), "")
        if not error:
            return
        try:
            if dist.get_rank() == 0:
                print(error, file=sys.stderr, flush=True)
            elif os.environ.get("LOCAL_RANK") == "0":
                print("Error: The run failed. Rank 0's output shows why", file=sys.stderr, flush=True)
            self.has_news.wait(GRACE_SECONDS)
            self._trade()  # a launcher ends all ranks when the first exits
        finally:
            _exit("", 128 + signal.SIGINT if error == INTERRUPTED else 1)

    def _wait_for_news(self) -> list[Any]:
        while True:
            news = self._trade()
            if set(news) != {None}:
                return news
            self.has_news.wait(BEAT_SECONDS)

    def _trade(self) -> list[Any]:
        news = [None] * self.group.size()
        dist.all_gather_object(news, self.news, group=self.group)
        return news


def end_heartbeat(error: str) -> None:
    """A process group that the caller started has none."""
    for thread in threading.enumerate():
        if isinstance(thread, Heartbeat):
            thread.end(error)


def _exit(message: str, status: int = 1) -> NoReturn:
    """Without Python's clean-up, which would wait for collectives that can never finish."""
    try:
        sys.stdout.flush()
        if message:
            print(message, file=sys.stderr, flush=True)
    finally:
        os._exit(status)


# --- Joins the process group that a launcher such as torchrun describes, and leaves it at exit.


def start_process_group() -> None:
    if can_use_gpu():
        _take_own_gpu()
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(_agree_on_a_new_name(store, rank, world_size), store)
    backend = "nccl" if can_use_gpu() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    Heartbeat().start()
    atexit.register(_leave, rank)


def _take_own_gpu() -> None:
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    gpus = torch.cuda.device_count()
    if local_rank >= gpus:
        raise UserError(f"This machine has {gpus} GPUs. Launch with `--nproc-per-node {gpus}`")
    torch.cuda.set_device(local_rank)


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


def _leave(rank: int) -> None:
    # Python sets `last_value` once it has shown an exception that nobody caught.
    has_failed = hasattr(sys, "last_value")
    end_heartbeat(f"Error: Rank {rank} failed, as shown above" if has_failed else "")
    if dist.is_initialized():
        dist.destroy_process_group()


# --- Which rank this is, and agreeing with the others. Everything here also works in a lone process.

Value = TypeVar("Value")

_is_alone = False
_chosen_device: torch.device | None = None


def join_ranks() -> None:
    """Uses the process group that exists, or starts the one that the launcher describes."""
    warn_of_unusable_gpu()
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) != 1:
        start_process_group()


def end_ranks(error: str) -> None:
    """Given an error, shows it once and ends every rank. Returns if no launcher's ranks are running."""
    if dist.is_initialized():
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
def fail_on_all_ranks() -> Iterator[None]:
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

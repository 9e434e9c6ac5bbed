"""An ordered parallel map over plain subprocesses.

multiprocessing will not do here: fork is unsafe once CUDA or threads have started, spawn runs an unguarded
script again, and a daemonic rank may use neither. A worker ends when its input closes, so none outlives us.
"""

import os
import pickle
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import cycle
from subprocess import PIPE, Popen
from typing import Any

from finetune.errors import UserError

MAX_WORKERS = 8  # limits memory, as each worker holds its own tokenizer


def parallel_map(function: Callable, tasks: Iterable) -> Generator:
    """Yields results in order. Tasks go to workers round-robin, one at a time, so should be alike in size."""
    count = min(MAX_WORKERS, _count_cores())
    if count == 1:
        yield from map(function, tasks)
        return

    workers = [_start_worker() for _ in range(count)]
    try:
        pickled = pickle.dumps(function)  # sent as bytes, so workers receive it fast and unpickle in parallel
        for worker in workers:
            _send(worker, pickled)
        busy: deque[Popen] = deque()
        for worker, task in zip(cycle(workers), tasks):
            finished = [_receive(busy.popleft())] if len(busy) == count else []
            _send(worker, task)
            busy.append(worker)
            yield from finished
        yield from map(_receive, busy)
    finally:
        for worker in workers:
            with suppress(BrokenPipeError), worker:  # closes its pipes and reaps it
                worker.kill()


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start_worker() -> Popen:
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    environment = os.environ | {"PYTHONPATH": path, "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    return Popen([sys.executable, "-P", "-m", __name__], stdin=PIPE, stdout=PIPE, env=environment)


def _send(worker: Popen, message: Any) -> None:
    assert worker.stdin
    with suppress(BrokenPipeError):  # `_receive` reports a dead worker
        pickle.dump(message, worker.stdin)
        worker.stdin.flush()


def _receive(worker: Popen) -> Any:
    assert worker.stdout
    try:
        result = pickle.load(worker.stdout)
    except (EOFError, pickle.UnpicklingError):
        raise RuntimeError(
            f"A tokenising process ended with code {worker.wait()}. "
            "Its error is above; if there is none, the system killed it, probably for lack of memory."
        ) from None
    if isinstance(result, UserError):
        raise result
    return result


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land among the results
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        function = pickle.loads(pickle.load(sys.stdin.buffer))
        while True:
            try:
                result = function(pickle.load(sys.stdin.buffer))
            except UserError as error:  # the parent reports it
                result = error
            pickle.dump(result, results)
            results.flush()


if __name__ == "__main__":
    _serve()

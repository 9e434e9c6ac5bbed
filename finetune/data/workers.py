"""An ordered parallel map over plain subprocesses.

multiprocessing will not do here: fork is unsafe once CUDA or threads have started, spawn runs an unguarded
script again, and a daemonic rank may use neither. A worker ends when its input closes, so none outlives us.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from finetune.errors import UserError

MAX_WORKERS = 8  # each holds a tokenizer

Task = TypeVar("Task")
Result = TypeVar("Result")


def parallel_map(function: Callable[[Task], Result], tasks: Iterable[Task]) -> Generator[Result]:
    count = min(MAX_WORKERS, _count_cores())
    if count == 1:
        yield from map(function, tasks)
        return

    workers = [_start_worker() for _ in range(count)]
    idle: SimpleQueue[subprocess.Popen] = SimpleQueue()
    threads = ThreadPoolExecutor(count)

    def run(task: Task) -> Result:
        worker = idle.get()
        try:
            return _ask(worker, task)
        finally:
            idle.put(worker)

    try:
        list(threads.map(_ask, workers, [function] * count))  # a worker's first message is its function
        for worker in workers:
            idle.put(worker)
        pending: deque[Future[Result]] = deque()
        for task in tasks:
            pending.append(threads.submit(run, task))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for worker in workers:
            worker.kill()
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            with suppress(BrokenPipeError), worker:  # closes its pipes and reaps it
                pass


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _start_worker() -> subprocess.Popen:
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    environment = os.environ | {"PYTHONPATH": path, "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _ask(worker: subprocess.Popen, message: Any) -> Any:
    assert worker.stdin and worker.stdout
    try:
        pickle.dump(message, worker.stdin)
        worker.stdin.flush()
        answer = pickle.load(worker.stdout)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        raise RuntimeError(
            f"A tokenising process ended with code {worker.wait()}. "
            "Its error is above; if there is none, the system killed it, probably for lack of memory."
        ) from None
    if isinstance(answer, UserError):
        raise answer
    return answer


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land among the answers
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        function = pickle.load(sys.stdin.buffer)
        answer = None  # says that the function has arrived
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            try:
                answer = function(pickle.load(sys.stdin.buffer))
            except UserError as error:  # the parent reports it
                answer = error


if __name__ == "__main__":
    _serve()

"""Scores answers with the built-in rewards and the user's functions, which are called as TRL calls them."""

import asyncio
import hashlib
import inspect
import re
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from finetune.args import LARGEST
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Message, PromptRow
from finetune.engine.base import in_groups
from finetune.engine.sampler import Answer
from finetune.errors import Halted, UserError, in_brief
from finetune.interrupts import handling
from finetune.ranks.group import from_all_ranks, get_rank, get_world_size
from finetune.tasks.graders import REWARDS
from finetune.tasks.replies import parse_calls
from finetune.tasks.reward_code import load_functions
from finetune.vision.pictures import IMAGE_MARK

CALLERS = (__file__, "/contextlib.py", "/futures/_base.py")  # the files above a reward in a traceback
REMINDER_SECONDS = 0.25
WITHHELD = ("prompt", "completion")  # columns that TRL does not pass


class _Case(NamedTuple):
    """An answer to score."""

    answer: Answer
    row: PromptRow
    place: str
    tokenizer: Tokenizer


class _Failed(Exception):
    """A reward gave no usable result. `args` are the problem and the reward's name."""


def short_name(name: str) -> str:
    """A reward's name without its file, module or hash."""
    return name.rpartition(":")[2].partition("#")[0]


class Rewards:
    def __init__(
        self, names: Sequence[str], weights: Sequence[float] = (), timeout: float = 60, at_once: int = 64
    ) -> None:
        """Imports the user's code. A call gets about `at_once` answers, and `timeout` seconds."""
        self.functions, files = load_functions(names)
        self.full_names = list(names)
        self.weights = np.array(weights or [1.0] * len(names))
        self.timeout, self.at_once = timeout, at_once
        described = repr((self.full_names, self.weights.tolist(), files))
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()
        self.columns: Iterable[str] = ()  # names to pass even if none of the scored rows has them
        self.max_steps = 0
        self.logged: dict[str, list[float]] = {}  # what the latest `score` gave to `log_metric`, on all ranks

        self.names: list[str] = []  # short and distinct, for metrics
        for number, name in enumerate(names, 1):
            short = short_name(name)
            self.names.append(f"{short}_{number}" if short in self.names else short)

    def total(self, scores: np.ndarray) -> np.ndarray:
        """Each answer's weighted sum of its rewards. NaN if every function gave it None."""
        return np.where(np.isnan(scores).all(axis=1), np.nan, np.nansum(scores * self.weights, axis=1))

    def score(
        self,
        rows: list[PromptRow],
        answers: list[Answer],
        tokenizer: Tokenizer,
        places: list[str],
        step: int = 0,
    ) -> np.ndarray:
        """[answers, rewards], with NaN for None. Call it on every rank: each scores a share of the rows.

        `answers` are in the order of their rows, and `places` names each row's file and line.
        """
        columns = dict.fromkeys([*self.columns, *(name for row in rows for name in row.columns)])
        rows = [row._replace(columns=columns | row.columns) for row in rows]
        groups = [
            [_Case(answer, rows[number], places[number], tokenizer) for answer in group]
            for number, group in groupby(answers, key=lambda answer: answer.number)
        ]
        start, end = (len(groups) * rank // get_world_size() for rank in (get_rank(), get_rank() + 1))
        logged: list[tuple[str, float]] = []
        extras = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self.max_steps),
            "log_metric": lambda name, value: logged.append((str(name), float(value))),
            "log_extra": lambda column, values: None,
        }

        scores, problem = [np.empty((0, len(self.names)))], ""
        for part in in_groups(groups[start:end], max(self.at_once // len(groups[0]), 1)):
            try:
                scores.append(self._call(self.full_names, sum(part, []), extras))
            except _Failed as failure:
                problem = self._explain(failure, part, extras)
                break

        all_scores, problems, all_logged = zip(*from_all_ranks((scores, problem, logged)), strict=True)
        if any(problems):
            raise Halted(next(filter(None, problems)))
        self.logged = {}
        for name, value in chain(*all_logged):
            self.logged.setdefault(name, []).append(value)
        return np.concatenate(list(chain(*all_scores)))

    def _call(self, names: list[str], cases: list[_Case], extras: dict[str, Any]) -> np.ndarray:
        """[cases, names]. All async functions are started before any is waited for."""
        results: dict[str, Any] = {}
        scores = []
        try:
            for name in names:
                with _guarded(name, self.timeout):
                    if name in REWARDS:
                        results[name] = [_built_in(name, case) for case in cases]
                    else:
                        results[name] = _start(self.functions[name], _arguments(cases) | extras)
            for name, result in results.items():
                with _guarded(name, self.timeout):
                    values = result.result() if isinstance(result, Future) else result
                    scores.append(_numbers(values, len(cases)))
        finally:
            for result in results.values():
                if isinstance(result, Future):
                    result.cancel()
        return np.array(scores).T

    def _explain(self, failure: _Failed, groups: list[list[_Case]], extras: dict[str, Any]) -> str:
        """Names the failing function, and its row, which is found by giving it one row at a time."""
        problem, name = failure.args
        start = f"The reward `{self.names[self.full_names.index(name)]}` failed on"
        if len(groups) == 1:
            return f"{start} {groups[0][0].place}: {problem}"
        for group in groups:
            try:
                self._call([name], group, extras)
            except _Failed as alone:
                return f"{start} {group[0].place}: {alone.args[0]}"
        return f"{start} {len(groups)} rows together, the first of which is {groups[0][0].place}: {problem}"


# --- One call of one reward.


def _built_in(name: str, case: _Case) -> float:
    answer, row, _, tokenizer = case
    if row.expected is None:
        raise UserError("the row has no expected reply")
    score = REWARDS[name](tokenizer.decode(answer.tokens), row.expected, tokenizer.decode(row.tokens))
    return score if answer.finish == "stop" else 0.0


def _arguments(cases: list[_Case]) -> dict[str, Any]:
    """A list for each name, with a value for each answer. They are copies, as a function may change them."""
    given: dict[str, list[Any]] = {"expected": [case.row.expected for case in cases]}
    for name in cases[0].row.columns:
        if name not in WITHHELD:
            given[name] = [deepcopy(case.row.columns[name]) for case in cases]
    pictures = [case.tokenizer.vision.pictures_in(case.row.tokens) for case in cases]
    if any(pictures):
        opened = {picture: picture.open() for picture in set(chain(*pictures))}
        given["images"] = [[opened[picture] for picture in own] for own in pictures]
        given["image"] = [opened[own[0]] if own else None for own in pictures]
    return given | {
        "prompts": [_prompt_of(case.row) for case in cases],
        "completions": [_completion_of(case) for case in cases],
        "completion_ids": [case.answer.ids for case in cases],
    }


def _prompt_of(row: PromptRow) -> str | list[Message]:
    if row.is_text:
        return row.messages[-1]["content"].replace(IMAGE_MARK, "")
    messages = deepcopy(row.messages)
    for message in messages:
        message.pop("weight", None)
        if message.pop("images", None):
            pieces = filter(None, re.split(f"({IMAGE_MARK})", message["content"]))
            message["content"] = [
                {"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece}
                for piece in pieces
            ]
    return messages


def _completion_of(case: _Case) -> str | list[Message]:
    answer, row, _, tokenizer = case
    text = tokenizer.decode(answer.tokens, special=False)
    if row.is_text:
        return text
    message: Message = {"role": "assistant", "content": text}
    if row.tools and (calls := parse_calls(tokenizer.decode(answer.tokens), tokenizer.decode(row.tokens))):
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return [message]


def _start(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls a function with the arguments that it takes. An async one gives a `Future`."""
    taken = inspect.signature(function, follow_wrapped=False).parameters
    for name, each in taken.items():
        if name not in arguments and each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD:
            raise UserError(f"it takes `{name}`, which is not among {', '.join(arguments)}")
    if not any(each.kind == each.VAR_KEYWORD for each in taken.values()):
        arguments = {name: value for name, value in arguments.items() if name in taken}
    result = function(**arguments)
    if not inspect.isawaitable(result):
        return result

    async def wait(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(wait(result), _event_loop())


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all steps, as a client is bound to its loop. On a thread, as a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _numbers(result: Any, count: int) -> list[float]:
    if not isinstance(result, Iterable) or isinstance(result, str | dict):
        raise UserError(f"it gave {result!r:.80}, and not a list with a number for each answer")
    values = list(result)
    if len(values) != count:
        raise UserError(f"it gave {len(values)} values for {count} answers")
    for value in values:
        if value is not None and not (hasattr(value, "__float__") and abs(float(value)) <= LARGEST):
            raise UserError(f"it gave {value!r:.80}. Give a finite number, or None to skip an answer")
    return [np.nan if value is None else float(value) for value in values]


class _TimeIsUp(BaseException):
    """Not an `Exception`, so that a reward's `except Exception` lets it through."""


@contextmanager
def _guarded(name: str, seconds: float) -> Iterator[None]:
    """Turns an error in the body, or its running past the time limit, into `_Failed`."""
    try:
        with _time_limit(seconds):
            yield
    except _TimeIsUp:
        _event_loop.cache_clear()  # an async function may be blocking its loop
        raise _Failed(
            f"it took over {seconds:g} s. Make it faster, or raise `reinforcement.timeout`", name
        ) from None
    except UserError as error:
        raise _Failed(str(error), name) from error
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.endswith(CALLERS)]
        line = f", from line {theirs[0].lineno} of {Path(theirs[0].filename).name}" if theirs else ""
        raise _Failed(f"it raised {in_brief(error)}{line}", name) from error


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupts the body by a signal, so it can stay on the main thread, which Math-Verify and others need.

    SIGALRM is left to them. A thread sends SIGPROF to a body that waits, and the kernel to one that computes,
    as a regular expression lets no thread run. Off the main thread, the body is only judged once it returns.
    """
    deadline = time.monotonic() + seconds

    def check(*_: object) -> None:
        if time.monotonic() >= deadline:
            raise _TimeIsUp

    if threading.current_thread() is not threading.main_thread():
        yield
        return check()
    body, is_over = threading.get_ident(), threading.Event()

    def remind() -> None:
        # More than once, as the body may catch the first, or wait again while it cleans up.
        while not is_over.wait(max(deadline - time.monotonic(), REMINDER_SECONDS)):
            signal.pthread_kill(body, signal.SIGPROF)

    timer = threading.Thread(target=remind, daemon=True)
    with handling([signal.SIGPROF], check):
        try:
            timer.start()
            signal.setitimer(signal.ITIMER_PROF, seconds, REMINDER_SECONDS)
            yield
        finally:
            signal.signal(signal.SIGPROF, signal.SIG_IGN)  # first, so that a late signal cannot skip the rest
            signal.setitimer(signal.ITIMER_PROF, 0)
            is_over.set()
            timer.join()
    check()

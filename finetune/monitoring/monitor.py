"""Turns steps into rows of metrics, a progress bar and profiles."""

import json
import logging
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from finetune.errors import UserError
from finetune.ranks.group import get_device, get_rank
from finetune.ranks.hardware import peak_flops
from finetune.ranks.memory import memory_in_use
from finetune.records import Step
from finetune.run.folder import RunDir
from finetune.run.record import Record, checkpoint_name, chosen_step, first_comparable_step, steps_on_disk
from finetune.run_dir import read_metrics
from finetune.task import Task

if TYPE_CHECKING:
    from finetune.monitoring.trackers import Trackers

logger = logging.getLogger(__name__)

# --- Brings a step's numbers, and the time at which it ended, to the host without making it wait.


class Moment:
    """When the device gets to the end of the work queued so far. On a GPU, the host is ahead of that."""

    def __init__(self, device: torch.device) -> None:
        self._on_host = time.monotonic()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        if self._event and earlier._event:
            self.wait()
            return earlier._event.elapsed_time(self._event) / 1000
        return self._on_host - earlier._on_host


class Readback:
    def __init__(self, scalars: dict[str, Tensor]) -> None:
        on_device = torch.stack([scalar.detach().float() for scalar in scalars.values()])
        self._names = list(scalars)
        self._values = on_device.to("cpu", non_blocking=on_device.is_cuda)  # `Moment` waits for no other
        # `.item()` would wait for all the work queued since; this waits only for the copy.
        self.moment = Moment(on_device.device)

    def wait(self) -> dict[str, float]:
        self.moment.wait()
        return dict(zip(self._names, self._values.tolist(), strict=True))


# --- Tokens per second and the time left, from the steps that only trained.


class Speed:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps, self.seconds = 0, 0.0  # of all steps since this start
        self.timed_steps, self.timed_tokens, self.timed_seconds = 0, 0, 0.0  # of those that only trained

    def add(self, step: Step, seconds: float, is_timed: bool, steps_left: int) -> dict[str, float]:
        """Returns the figures after this step. Those that are not known yet are NaN."""
        self.steps += 1
        self.seconds += seconds
        if is_timed:
            self.timed_steps += 1
            self.timed_tokens += step.tokens
            self.timed_seconds += seconds
        else:
            seconds = math.nan
        timed_seconds = self.timed_seconds if self.timed_seconds else math.nan
        speeds = {
            "wps": step.tokens / seconds,
            "avg_wps": self.timed_tokens / timed_seconds,
            "eta_in_seconds": steps_left * timed_seconds / max(self.timed_steps, 1),
        }
        if self.device.type == "cuda":
            peak_rate = peak_flops(self.device)
            if peak_rate:
                speeds["mfu"] = step.flops / seconds / peak_rate
        return speeds

    def summary(self) -> str:
        line = f"{self.steps} step(s) took {timedelta(seconds=round(self.seconds))}"
        if self.timed_steps:
            line += f", at {self.timed_tokens / self.timed_seconds:,.0f} tokens/s"
        if self.timed_steps < self.steps:
            line += f". {self.steps - self.timed_steps} also prepared kernels, and are not in the speed"
        return line


# --- The progress bar, or a log line for each step where no bar can be drawn.


def announce_training(params: list[nn.Parameter], dtype: torch.dtype, device: torch.device) -> None:
    count = sum(param.numel() for param in params)
    dtype_name = str(dtype).removeprefix("torch.")
    logger.info(f"Training {count:,} parameters in {dtype_name} on {device.type}")


def _has_no_size(stream: TextIO) -> bool:
    """Some terminals, such as those of containers, report no rows. tqdm then draws nothing."""
    try:
        return os.get_terminal_size(stream.fileno()).lines == 0
    except (OSError, ValueError):
        return False


def progress_bar(steps_done: int, total_steps: int) -> tqdm:
    return tqdm(
        initial=steps_done,
        total=total_steps,
        # Not tqdm's own rate and time left, which would count compiling and evaluating.
        bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]",
        dynamic_ncols=True,
        disable=True if get_rank() > 0 or _has_no_size(sys.stderr) else None,
    )


def describe_rewards(row: dict[str, float]) -> str:
    """Empty, unless the run learns from pairs."""
    if "rewards/margins" not in row:
        return ""
    return f", margin {row['rewards/margins']:.3f}, {row['rewards/accuracies']:.0%} ranked rightly"


def show_step(bar: tqdm, row: dict[str, float]) -> None:
    speed = "prepared kernels" if math.isnan(row["wps"]) else f"{row['wps']:,.0f} tokens/s"
    status = (
        f"loss {row['loss']:.4f}{describe_rewards(row)}, {speed}, peak {row['peak_allocated_mem']:.1f} GiB"
    )
    if row.get("mfu", 0) > 0:
        status += f", {row['mfu']:.0%} of the card's peak"
    if row["tokens"] > 1.05 * row["computed_tokens"]:
        status += f", {row['tokens'] / row['computed_tokens']:.1f}x from shared prefixes"
    if not math.isnan(row["eta_in_seconds"]):
        status += f", {timedelta(seconds=round(row['eta_in_seconds']))} left"
    if bar.disable:
        logger.info(f"step {row['step']}/{bar.total}: {status}")
    else:
        bar.set_postfix_str(status, refresh=False)


# --- Traces the steps that `profile.steps` names.


@contextmanager
def profiled(run_dir: Path, number: int, top: int) -> Iterator[None]:
    with torch.profiler.profile(acc_events=True) as profiler:
        yield
    path = run_dir / "profile" / f"step_{number:06d}.rank_{get_rank()}.json"
    if get_rank() == 0:
        order = "self_device_time_total" if get_device().type == "cuda" else "self_cpu_time_total"
        table = profiler.key_averages().table(sort_by=order, row_limit=top)
        logger.info(f"The top operations of step {number}, whose trace goes to {path}:\n{table}")
    try:
        path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        logger.warning(f"Cannot write {path}: {error}")


# --- Turns steps into rows of metrics, for the files, the progress bar and whoever else listens.


def name_result(run_dir: RunDir, record: Record) -> None:
    """A run's last line: the checkpoint that its folder means, and that checkpoint's score."""
    if get_rank() > 0:
        return
    first_step = first_comparable_step(record.extra)
    rows = [row for row in read_metrics(run_dir.path, "eval") if row["step"] >= first_step]
    losses = {row["step"]: math.nan if row["eval_loss"] is None else row["eval_loss"] for row in rows}
    saved = steps_on_disk(run_dir.checkpoints)
    step = chosen_step(record) or max(saved or losses, default=0)
    line = (
        f"The run's model is {run_dir.checkpoints / checkpoint_name(step)}" if saved else "The run has ended"
    )
    if step in losses:
        line += f", with eval loss {losses[step]:.4f}"
    if step in losses and not first_step:
        before = losses[min(losses)]
        line += f" ({before:.4f} before training)"
        if losses[step] > before:
            logger.warning("The eval loss rose, so the model got worse. Lower `optim.lr` or `epochs`")
    logger.info(line)


class Monitor:
    def __init__(
        self,
        folder: Path,
        log_freq: int,
        record: Record,
        task: Task,
        trackers: "Trackers | None",
        on_step: Callable[[dict[str, float]], None],
    ) -> None:
        """`on_step` is given each step's row, on every rank, once the host has read it."""
        self.folder, self.log_freq, self.task = folder, log_freq, task
        self.trackers, self.on_step = trackers, on_step
        self.total_steps = task.plan.total_steps
        self.unread: deque[tuple[int, float, Step, Readback, bool]] = deque()
        self.speed = Speed(task.device)
        self.clock = Moment(task.device)
        self.graphs = self._count_graphs()
        self.bar = progress_bar(record.step, self.total_steps)

    @property
    def lag(self) -> int:
        """A GPU's results are read a step late, so that its queue never runs dry. Every rank lags alike."""
        return 1 if self.task.device.type == "cuda" else 0

    def record(self, number: int, lr: float, step: Step, **scalars: Tensor) -> None:
        graphs = self._count_graphs()
        is_timed = graphs == self.graphs
        self.graphs = graphs
        self.unread.append((number, lr, step, Readback(scalars), is_timed))
        self._catch_up(leave_unread=self.lag)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Reads every step so far before the body runs, and keeps the body out of the speeds."""
        self._catch_up()
        yield
        self.clock = Moment(self.task.device)
        self.graphs = self._count_graphs()

    def _catch_up(self, leave_unread: int = 0) -> None:
        while len(self.unread) > leave_unread:
            self._report(*self.unread.popleft())

    def _count_graphs(self) -> int:
        """Compiled or recorded so far. A step that makes one says nothing of the speed."""
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] + self.task.recordings

    def record_eval(self, number: int, means: dict[str, float]) -> None:
        loss = means["loss"]
        row = {"step": number} | {f"eval_{name}": mean for name, mean in means.items()}
        line = f"step {number}: eval loss {loss:.4f}{describe_rewards(means)}"
        if self.task.has_perplexity:
            row["perplexity"] = math.inf if loss > 700 else math.exp(loss)
            line += f", perplexity {row['perplexity']:#.4g}"
        self._write("eval", row)
        logger.info(line)

    def summarise(self) -> None:
        self._catch_up()
        self.bar.close()
        if self.speed.steps:
            logger.info(self.speed.summary())

    def _report(self, number: int, lr: float, step: Step, readback: Readback, is_timed: bool) -> None:
        scalars = readback.wait()
        seconds = readback.moment.seconds_since(self.clock)
        self.clock = readback.moment
        allocated, peak = memory_in_use(self.task.device)
        row = {
            "step": number,
            **scalars,
            "lr": lr,
            "epoch": step.epochs_done,
            "tokens": step.tokens,
            "computed_tokens": step.computed_tokens,
            "pairs" if step.chosen_tokens else "trained_tokens": step.count,
            **self.speed.add(step, seconds, is_timed, steps_left=self.total_steps - number),
            "percent_done": 100 * number / self.total_steps,
            "allocated_mem": allocated / 2**30,
            "peak_allocated_mem": peak / 2**30,
        }
        is_bad = not math.isfinite(row["grad_norm"])
        if number % self.log_freq == 0 or number == self.total_steps or is_bad:
            self._write("train", row)
            show_step(self.bar, row)
        self.bar.update()
        self.on_step(row)

    def _write(self, kind: str, row: dict[str, Any]) -> None:
        if get_rank() > 0:
            return
        row = {key: value if math.isfinite(value) else None for key, value in row.items()}  # JSON has no NaN
        path = self.folder / f"metrics.{kind}.jsonl"
        try:
            with path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error}. Fix that, and run the same command") from error
        if self.trackers:
            self.trackers.log(kind, row)

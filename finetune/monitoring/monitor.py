"""Turns steps into rows of metrics, for the metrics files, the trackers and the progress bar."""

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
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from finetune.args import ProfileArgs
from finetune.errors import UserError
from finetune.monitoring.trackers import Row, SendRow
from finetune.ranks.group import get_device, get_rank
from finetune.ranks.hardware import peak_flops
from finetune.ranks.memory import memory_in_use
from finetune.records import Step
from finetune.run.folder import RunDir
from finetune.run.record import Record, checkpoint_name, chosen_step, first_comparable_step, steps_on_disk
from finetune.run_dir import read_metrics
from finetune.task import Task

logger = logging.getLogger(__name__)

SCORES = {  # the metrics that a line of the log shows, if the task has them
    "loss": "loss {:.4f}",
    "rewards/margins": "margin {:.3f}",
    "rewards/accuracies": "{:.0%} ranked rightly",
    "reward": "reward {:.3f}",
    "teacher_kl": "KL to the teacher {:.4f}",
    "answer_tokens": "{:.1f} tokens an answer",
    "flat_groups": "{:.0%} flat",
    "cut_off": "{:.0%} cut off",
}


class Moment:
    """A timestamp for when the device finishes the work queued so far. The host runs ahead of a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._on_host = time.monotonic()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def seconds_since(self, earlier: "Moment") -> float:
        """The device's time from `earlier` to this moment. Blocks until the device has reached it."""
        if self._event and earlier._event:
            self._event.synchronize()
            return earlier._event.elapsed_time(self._event) / 1000
        return self._on_host - earlier._on_host


class _PendingStep(NamedTuple):
    number: int
    lr: float
    step: Step
    names: list[str]
    values: Tensor  # on the host, and valid once the device has reached `end`
    end: Moment
    is_timed: bool


class Monitor:
    def __init__(
        self,
        folder: Path,
        log_freq: int,
        record: Record,
        task: Task,
        send_row: SendRow,
        on_step: Callable[[Row], None],
    ) -> None:
        """`on_step` is given each step's row, on every rank, once the host has read it."""
        self.folder, self.log_freq, self.task = folder, log_freq, task
        self.send_row, self.on_step = send_row, on_step
        self.total_steps = task.plan.total_steps
        self.pending: deque[_PendingStep] = deque()
        self.steps, self.seconds = 0, 0.0  # totals since this process started or resumed the run
        self.timed_steps, self.timed_tokens, self.timed_seconds = 0, 0, 0.0  # omit steps that compiled
        self.clock = Moment(task.device)
        self.graphs = self._count_graphs()
        self.bar = progress_bar(record.step, self.total_steps)

    @property
    def lag(self) -> int:
        """A GPU's results are read a step late, so that its queue never runs dry."""
        return 1 if self.task.device.type == "cuda" else 0

    def record(self, number: int, lr: float, step: Step, **scalars: Tensor) -> None:
        graphs_before, self.graphs = self.graphs, self._count_graphs()
        is_timed = self.graphs == graphs_before
        on_device = torch.stack([scalar.detach().float() for scalar in scalars.values()])
        # Copies now: a later `.item()` would wait for all work queued by then; `end` waits only up to here.
        values = on_device.to("cpu", non_blocking=on_device.is_cuda)
        end = Moment(self.task.device)
        self.pending.append(_PendingStep(number, lr, step, list(scalars), values, end, is_timed))
        self._catch_up(leave=self.lag)

    def record_eval(self, number: int, means: dict[str, float]) -> None:
        loss = means["loss"]
        row = {"step": number} | {f"eval_{name}": mean for name, mean in means.items()}
        line = f"step {number}: eval {_describe_score(means)}"
        if self.task.has_perplexity:
            row["perplexity"] = math.inf if loss > 700 else math.exp(loss)
            line += f", perplexity {row['perplexity']:#.4g}"
        self._write("eval", row)
        logger.info(line)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Reports all pending steps before the body runs, and leaves the body's time out of the speeds."""
        self._catch_up()
        yield
        self.clock = Moment(self.task.device)
        self.graphs = self._count_graphs()

    def summarise(self) -> None:
        self._catch_up()
        self.bar.close()
        line = f"{self.steps} step(s) took {timedelta(seconds=round(self.seconds))}"
        if self.timed_steps:
            line += f", at {self.timed_tokens / self.timed_seconds:,.0f} tokens/s"
        if self.timed_steps < self.steps:
            line += f". {self.steps - self.timed_steps} also prepared kernels, and are not in the speed"
        if self.steps:
            logger.info(line)

    def _count_graphs(self) -> int:
        """Counts compiled graphs and CUDA graphs. A step that adds one is left out of the speeds."""
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] + self.task.recordings

    def _catch_up(self, leave: int = 0) -> None:
        while len(self.pending) > leave:
            self._report(self.pending.popleft())

    def _report(self, pending: _PendingStep) -> None:
        number, step = pending.number, pending.step
        seconds = pending.end.seconds_since(self.clock)
        self.clock = pending.end
        allocated, peak = memory_in_use(self.task.device)
        row = {
            "step": number,
            **step.measured,
            **dict(zip(pending.names, pending.values.tolist(), strict=True)),
            "lr": pending.lr,
            "epoch": step.epochs_done,
            "tokens": step.tokens,
            "computed_tokens": step.computed_tokens,
            step.count_name: step.count,
            **self._speeds(pending, seconds),
            "percent_done": 100 * number / self.total_steps,
            "allocated_mem": allocated / 2**30,
            "peak_allocated_mem": peak / 2**30,
        }
        is_last = number == self.total_steps or step.is_last or not math.isfinite(row["grad_norm"])
        if number % self.log_freq == 0 or is_last:
            self._write("train", row)
            for answer in step.answers:
                self._append("answers", {"step": number} | answer)
            if self.bar.disable:
                logger.info(f"step {number}/{self.total_steps}: {_describe_step(row)}")
            else:
                self.bar.set_postfix_str(_describe_step(row), refresh=False)
        self.bar.update()
        self.on_step(row)

    def _speeds(self, pending: _PendingStep, seconds: float) -> Row:
        """Adds the step to the totals, and returns its speed metrics. Those not yet known are NaN."""
        self.steps += 1
        self.seconds += seconds
        if pending.is_timed:
            self.timed_steps += 1
            self.timed_tokens += pending.step.tokens
            self.timed_seconds += seconds
        else:
            seconds = math.nan
        timed_seconds = self.timed_seconds or math.nan
        speeds = {
            "wps": pending.step.tokens / seconds,
            "avg_wps": self.timed_tokens / timed_seconds,
            "eta_in_seconds": (self.total_steps - pending.number) * timed_seconds / max(self.timed_steps, 1),
        }
        if self.task.device.type == "cuda" and (peak_rate := peak_flops(self.task.device)):
            speeds["mfu"] = pending.step.flops / seconds / peak_rate
        return speeds

    def _write(self, kind: str, row: Row) -> None:
        finite = {key: value for key, value in row.items() if math.isfinite(value)}
        self._append(kind, {key: finite.get(key) for key in row})  # JSON has no NaN
        if get_rank() == 0:
            self.send_row(kind, finite)

    def _append(self, kind: str, row: dict[str, Any]) -> None:
        if get_rank() > 0:
            return
        path = self.folder / f"metrics.{kind}.jsonl"
        try:
            with path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error}. Fix that, and run the same command") from error


def progress_bar(steps_done: int, total_steps: int) -> tqdm:
    try:
        has_no_rows = os.get_terminal_size(sys.stderr.fileno()).lines == 0  # true in some containers
    except (OSError, ValueError):
        has_no_rows = False
    return tqdm(
        initial=steps_done,
        total=total_steps,
        # Omits tqdm's own rate and time left, which would count compiling and evaluating.
        bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]",
        dynamic_ncols=True,
        disable=True if get_rank() > 0 or has_no_rows else None,  # None: shown only on a terminal
    )


def _describe_step(row: Row) -> str:
    parts = [
        _describe_score(row),
        "prepared kernels" if math.isnan(row["wps"]) else f"{row['wps']:,.0f} tokens/s",
        f"peak {row['peak_allocated_mem']:.1f} GiB",
    ]
    if row.get("mfu", 0) > 0:
        parts.append(f"{row['mfu']:.0%} of the card's peak")
    if row["tokens"] > 1.05 * row["computed_tokens"] and "entropy" not in row:  # flat groups are skipped too
        parts.append(f"{row['tokens'] / row['computed_tokens']:.1f}x from shared prefixes")
    if not math.isnan(row["eta_in_seconds"]):
        parts.append(f"{timedelta(seconds=round(row['eta_in_seconds']))} left")
    return ", ".join(parts)


def _describe_score(row: Row) -> str:
    shown = [text.format(row[name]) for name, text in SCORES.items() if name in row]
    return ", ".join(shown[1:] if "entropy" in row else shown)  # a reward or a KL says more than its loss


def announce_training(params: list[nn.Parameter], dtype: torch.dtype, device: torch.device) -> None:
    count = sum(param.numel() for param in params)
    logger.info(f"Training {count:,} parameters in {str(dtype).removeprefix('torch.')} on {device.type}")


def name_result(run_dir: RunDir, record: Record) -> None:
    """Logs a run's last line: the checkpoint that is the run's model, and its eval loss or reward."""
    if get_rank() > 0:
        return
    first_step = first_comparable_step(record.extra)
    rows = [row for row in read_metrics(run_dir.path, "eval") if row["step"] >= first_step]
    name, sign = ("reward", -1) if rows and "eval_reward" in rows[-1] else ("loss", 1)
    key = f"eval_{name}"
    scores = {row["step"]: math.nan if row.get(key) is None else row[key] for row in rows}
    saved = steps_on_disk(run_dir.checkpoints)
    step = chosen_step(record) or max(saved or scores, default=0)
    checkpoint = run_dir.checkpoints / checkpoint_name(step)
    line = f"The run's model is {checkpoint}" if saved else "The run has ended"
    if step in scores:
        line += f", with eval {name} {scores[step]:.4f}"
    if step in scores and not first_step:
        before = scores[min(scores)]
        line += f" ({before:.4f} before training)"
        if sign * scores[step] > sign * before:
            change = "loss rose" if name == "loss" else "reward fell"
            logger.warning(f"The eval {change}, so the model got worse. Lower `optim.lr` or `epochs`")
    logger.info(line)


@contextmanager
def profile_step(args: ProfileArgs, run_dir: Path, number: int) -> Iterator[None]:
    """Traces the body, if `profile.steps` names this step."""
    if number not in args.steps:
        yield
        return
    with torch.profiler.profile(acc_events=True) as profiler:
        yield
    path = run_dir / "profile" / f"step_{number:06d}.rank_{get_rank()}.json"
    if get_rank() == 0:
        order = "self_device_time_total" if get_device().type == "cuda" else "self_cpu_time_total"
        table = profiler.key_averages().table(sort_by=order, row_limit=args.top)
        logger.info(f"The top operations of step {number}, whose trace goes to {path}:\n{table}")
    try:
        path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        logger.warning(f"Cannot write {path}: {error}")

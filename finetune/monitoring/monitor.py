"""Turns steps into metrics files and a progress bar, and stops a run whose gradients are not finite."""

import json
import logging
import math
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor
from tqdm.auto import tqdm

from finetune.args import TrainArgs
from finetune.errors import SharedError, UserError
from finetune.monitoring.readback import Moment, Readback
from finetune.monitoring.trackers import Trackers
from finetune.ranks.device_memory import memory_in_use
from finetune.ranks.distributed import get_rank
from finetune.ranks.peak_flops import peak_flops
from finetune.records import Step
from finetune.run.folder import read_metrics
from finetune.task import Task

logger = logging.getLogger(__name__)


def _has_no_size(stream: TextIO) -> bool:
    """Some terminals, such as those of containers, report no rows. tqdm then draws nothing."""
    try:
        return os.get_terminal_size(stream.fileno()).lines == 0
    except (OSError, ValueError):
        return False


class Monitor:
    def __init__(
        self, args: TrainArgs, steps_done: int, task: Task, scales_loss: bool, trackers: Trackers
    ) -> None:
        self.args, self.task, self.scales_loss = args, task, scales_loss
        self.total_steps = task.plan.total_steps
        self.device, self.trackers = task.device, trackers
        self.unread: deque[tuple[int, float, Step, Readback, bool]] = deque()
        self.steps, self.seconds = 0, 0.0  # of all steps since this start
        self.timed_steps, self.timed_tokens, self.timed_seconds = 0, 0, 0.0  # of those that only trained
        self.clock, self.graphs = Moment(self.device), self._count_graphs()
        self.folder = Path(args.run_dir).expanduser()
        earlier = read_metrics(self.folder, "eval") if get_rank() == 0 else []
        self.eval_losses = [math.nan if row["eval_loss"] is None else row["eval_loss"] for row in earlier]
        self.bar = tqdm(
            initial=steps_done,
            total=self.total_steps,
            # Not tqdm's own rate and time left, which would count compiling and evaluating.
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]",
            dynamic_ncols=True,
            disable=True if get_rank() or _has_no_size(sys.stderr) else None,
        )

    @property
    def lag(self) -> int:
        """A GPU's results are read a step late, so that its queue never runs dry. Every rank lags alike."""
        return int(self.device.type == "cuda")

    def record(self, number: int, lr: float, step: Step, **scalars: Tensor) -> None:
        graphs_before, self.graphs = self.graphs, self._count_graphs()
        self.unread.append((number, lr, step, Readback(scalars), self.graphs == graphs_before))
        while len(self.unread) > self.lag:
            self._report(*self.unread.popleft())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Reports every step so far, so that a bad one raises here, and keeps the body out of the speeds."""
        while self.unread:
            self._report(*self.unread.popleft())
        yield
        self.clock, self.graphs = Moment(self.device), self._count_graphs()

    def _count_graphs(self) -> int:
        """Compiled or recorded so far. A step that makes one says nothing of the speed."""
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] + self.task.recordings

    def record_eval(self, number: int, loss: float, has_perplexity: bool) -> None:
        self.eval_losses.append(loss)
        row, line = {"step": number, "eval_loss": loss}, f"step {number}: eval loss {loss:.4f}"
        if has_perplexity:
            row["perplexity"] = math.inf if loss > 700 else math.exp(loss)
            line += f", perplexity {row['perplexity']:#.4g}"
        self._write("eval", row)
        logger.info(line)

    def summarise(self) -> None:
        self.bar.close()
        if self.steps:
            line = f"{self.steps} step(s) took {timedelta(seconds=round(self.seconds))}"
            if self.timed_steps:
                line += f", at {self.timed_tokens / self.timed_seconds:,.0f} tokens/s"
            if self.timed_steps < self.steps:
                line += f". {self.steps - self.timed_steps} also prepared kernels, and are not in the speed"
            logger.info(line)
        if len(self.eval_losses) > 1:
            logger.info(f"Eval loss: {self.eval_losses[0]:.4f} before, {self.eval_losses[-1]:.4f} after")

    def _speeds(self, number: int, step: Step, seconds: float, is_timed: bool) -> dict[str, float]:
        """Those that are not known yet are NaN."""
        self.steps += 1
        self.seconds += seconds
        if is_timed:
            self.timed_steps += 1
            self.timed_tokens += step.tokens
            self.timed_seconds += seconds
        else:
            seconds = math.nan
        timed_seconds = self.timed_seconds or math.nan
        speeds = {
            "wps": step.tokens / seconds,
            "avg_wps": self.timed_tokens / timed_seconds,
            "eta_in_seconds": (self.total_steps - number) * timed_seconds / max(self.timed_steps, 1),
        }
        peak_rate = peak_flops(self.device)
        return speeds | {"mfu": step.flops / seconds / peak_rate} if peak_rate else speeds

    def _report(self, number: int, lr: float, step: Step, readback: Readback, is_timed: bool) -> None:
        scalars = readback.wait()
        seconds, self.clock = readback.moment.seconds_since(self.clock), readback.moment
        allocated, peak = memory_in_use(self.device)
        row = {
            "step": number,
            **scalars,
            "lr": lr,
            "epoch": step.epochs_done,
            "tokens": step.tokens,
            "computed_tokens": step.computed_tokens,
            "trained_tokens": step.count,
            **self._speeds(number, step, seconds, is_timed),
            "percent_done": 100 * number / self.total_steps,
            "allocated_mem": allocated / 2**30,
            "peak_allocated_mem": peak / 2**30,
        }
        is_bad = not math.isfinite(row["grad_norm"])
        if number % self.args.log_freq == 0 or number == self.total_steps or is_bad:
            self._write("train", row)
            self._show(row)
        self.bar.update()
        if is_bad:
            self._stop_unless_scale_can_fall(row)

    def _stop_unless_scale_can_fall(self, row: dict[str, Any]) -> None:
        if self.scales_loss and row["loss_scale"] >= 1:
            logger.info(f"step {row['step']}: fp16 overflowed; skipped, loss scale now {row['loss_scale']:g}")
            return
        mend = "Use `param_dtype: float32` or `bfloat16`" if self.scales_loss else "Try a lower `optim.lr`"
        raise SharedError(
            f"The gradient of step {row['step']} is not finite (loss {row['loss']:g}). It was not applied, "
            f"and saved checkpoints are unharmed. {mend}, and check that the base weights are sound"
        )

    def _show(self, row: dict[str, Any]) -> None:
        speed = "prepared kernels" if math.isnan(row["wps"]) else f"{row['wps']:,.0f} tokens/s"
        status = f"loss {row['loss']:.4f}, {speed}, peak {row['peak_allocated_mem']:.1f} GiB"
        if row.get("mfu", 0) > 0:
            status += f", {row['mfu']:.0%} of the card's peak"
        if row["tokens"] > 1.05 * row["computed_tokens"]:
            status += f", {row['tokens'] / row['computed_tokens']:.1f}x from shared prefixes"
        if not math.isnan(row["eta_in_seconds"]):
            status += f", {timedelta(seconds=round(row['eta_in_seconds']))} left"
        if self.bar.disable:
            logger.info(f"step {row['step']}/{self.total_steps}: {status}")
        else:
            self.bar.set_postfix_str(status, refresh=False)

    def _write(self, kind: str, row: dict[str, Any]) -> None:
        if get_rank() > 0:
            return
        row = {key: value if math.isfinite(value) else None for key, value in row.items()}  # JSON has no NaN
        path = self.folder / f"metrics.{kind}.jsonl"
        try:
            with path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error}. Mend that, and run the same command") from error
        self.trackers.log(kind, row)

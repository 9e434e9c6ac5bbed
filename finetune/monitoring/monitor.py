"""Turns steps into rows of metrics, for the files, the progress bar and whoever else listens."""

import json
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.monitoring.progress import describe_rewards, progress_bar, show_step
from finetune.monitoring.readback import Moment, Readback
from finetune.monitoring.speed import Speed
from finetune.ranks.device_memory import memory_in_use
from finetune.ranks.distributed import get_rank
from finetune.records import Step
from finetune.run.best import chosen_step
from finetune.run.eval_history import first_comparable_step
from finetune.run.folder import RunDir, read_metrics
from finetune.run.manifest import checkpoint_name, steps_on_disk
from finetune.run.record import Record
from finetune.task import Task

if TYPE_CHECKING:
    from finetune.monitoring.trackers import Trackers

logger = logging.getLogger(__name__)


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

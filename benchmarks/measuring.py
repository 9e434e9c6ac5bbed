"""Starts a contender's process, lets it train when its turn comes, and turns its metrics into a table row."""

import math
import os
import re
import statistics
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
import yaml

from benchmarks.contenders import PEERS, TRL_WAYS
from benchmarks.jobs import Job
from finetune import SPINS
from finetune.args import TrainArgs
from finetune.run_dir import read_metrics

COLUMNS = ["Contender", "Tokens/s", "Ratio", "Peak GiB", "Ratio", "Loss", "Gradient norm", "Estimated GiB"]
Row = dict[str, float]  # of one step: tokens, wps, loss, grad_norm, peak_allocated_mem
OPENMP_SPINS = 300_000  # its default


@dataclass
class Measured:
    rows: list[Row]
    speed: float  # tokens a second
    peak: float  # GiB
    estimate: str  # of the peak, from our log


def speed_of(rows: list[Row]) -> float:
    if not torch.cuda.is_available():
        return statistics.median(row["wps"] for row in rows)  # other programs share a CPU
    seconds = sum(row["tokens"] / row["wps"] for row in rows)
    return sum(row["tokens"] for row in rows) / seconds


class Contender(Job):
    """Does its imports at once, and then waits to be told to go on. `args.run_dir` is a folder of its own.

    With `row_tokens`, every row must have that length and every pack must be full.
    """

    def __init__(self, name: str, args: TrainArgs, gib: float = 0, row_tokens: int = 0) -> None:
        self.folder = Path(args.run_dir)
        self.steps = (args.max_steps or 0) - len(args.profile.steps)  # profiled steps come last
        self.full_step = args.seq_len * args.batch_size * args.num_microbatches if row_tokens else None
        self.has_begun = False
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = asdict(replace(args, run_dir=str(self.folder / "run")))
        (self.folder / "config.yaml").write_text(yaml.safe_dump(settings))
        arguments = ["-m", "benchmarks.contenders", name, str(self.folder), str(row_tokens), str(gib)]
        env = {"HF_HUB_OFFLINE": "1"} if Path(args.model_id_or_path).is_absolute() else {}
        is_peer = name in PEERS or name in TRL_WAYS
        if is_peer and os.environ.get("GOMP_SPINCOUNT") == str(SPINS):
            env["GOMP_SPINCOUNT"] = str(OPENMP_SPINS)  # ours, inherited from this process, would slow it
        super().__init__(name, arguments, self.folder / "log", env)

    def begin(self) -> None:
        """It loads, compiles, and waits again at its first update."""
        if not self.has_begun:
            self.send_line()
        self.has_begun = True

    def wait_until_idle(self, deadline: float) -> None:
        """A process that is late is ended, or it would disturb the others' timing."""
        sign = self.folder / ("warm" if self.has_begun else "imported")
        while self.process.poll() is None and not sign.exists():
            if time.time() > deadline:
                self.finish(timeout=0)
            time.sleep(0.1)

    def train(self, timeout: float | None) -> str:
        """To the end. Returns what went wrong, if anything."""
        self.begin()
        self.send_line()
        return self.finish(timeout)

    def rows(self) -> list[Row]:
        return read_metrics(self.folder / "run", "train")

    def measure(self, warm_up: int, timeout: float | None = None) -> Measured | str:
        """The measurement, or why there is none."""
        problem = self.train(timeout)
        if problem:
            return problem
        rows = self.rows()[: self.steps]
        timed = [row for row in rows[warm_up:] if row["wps"] is not None]  # None: it compiled or recorded
        if not timed:
            return "failed: no step was timed"
        if not all(0 < row["grad_norm"] < math.inf for row in timed):
            return "failed: a gradient was zero or not finite"
        step_sizes = {row[key] for row in rows for key in ("tokens", "computed_tokens") if key in row}
        if self.full_step and step_sizes != {self.full_step}:
            return f"failed: steps of {sorted(step_sizes)} tokens, not {self.full_step}"
        # On a CPU the peak is the whole process's, which the estimate of tensors does not describe.
        estimate = re.search(r"will peak near (\S+)", self.output()) if torch.cuda.is_available() else None
        return Measured(
            rows, speed_of(timed), rows[-1]["peak_allocated_mem"], estimate[1] if estimate else ""
        )


def measure(name: str, args: TrainArgs, warm_up: int, gib: float = 0, row_tokens: int = 0) -> Measured | str:
    with Contender(name, args, gib, row_tokens) as contender:
        return contender.measure(warm_up)


def hardware() -> str:
    on_gpu = torch.cuda.is_available()
    device = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    return f"{device}, torch {torch.__version__}"


def table_line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(columns: list[str]) -> str:
    return table_line(columns) + "\n" + "|---" * len(columns) + "|"


def result_cells(result: Measured | str, reference: Measured | None) -> list[str]:
    """For the columns after the contender's name."""
    if isinstance(result, str):
        return [result, "", "", "", "", "", ""]
    first, last = result.rows[0], result.rows[-1]
    return [
        f"{result.speed:,.0f}",
        f"{result.speed / reference.speed:.2f}" if reference else "",
        f"{result.peak:.2f}",
        f"{result.peak / reference.peak:.2f}" if reference else "",
        f"{first['loss']:.3f} to {last['loss']:.3f}",
        f"{last['grad_norm']:.3f}",
        result.estimate,
    ]

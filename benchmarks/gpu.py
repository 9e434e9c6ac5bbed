"""Every GPU test, and then our speed against its targets: `python -m benchmarks.gpu`.

Loading and compiling take most of the time, and need no quiet. So as many contenders as the card holds
do that side by side, while the tests run. Then the tests are paused, and those contenders are timed in turn.
A missed target is shown. Only a test or a contender that fails makes the command fail.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import preference
from benchmarks.cases import GPU_CASES, MAIN_GPU_CASES, Case, Settings, Target
from benchmarks.contenders import PEERS, installed_peers
from benchmarks.jobs import ROOT, Job
from benchmarks.measuring import COLUMNS, Contender, Measured, hardware, result_cells, table_head, table_line
from benchmarks.workloads import QWEN3_0_6B, SMOLLM2
from finetune.args import ProfileArgs

PAIRS_MODEL = Case("", QWEN3_0_6B, seq_len=0)  # for its model
TESTS_GIB = 12  # what they may yet take of the card
REHEARSAL_GIB = 78  # an H100's


class Turn(NamedTuple):
    case: Case
    name: str
    contender: Contender

    @property
    def room(self) -> float:
        return (self.name in PEERS and self.case.peer_room) or self.case.room


def free_gib() -> float:
    return torch.cuda.mem_get_info()[0] / 2**30 if torch.cuda.is_available() else REHEARSAL_GIB


def how_many_fit(turns: list[Turn], gib: float) -> int:
    return sum(total <= gib for total in accumulate(turn.room for turn in turns))


def verdict(target: Target, result: Measured | str, unsloth: Measured | None) -> str:
    wanted = f"{target.ratio:.2f}" + (f" in {target.gib} GiB" if target.gib else "")
    if isinstance(result, str) or unsloth is None:
        return wanted
    is_fast = result.speed >= target.ratio * unsloth.speed
    is_small = not target.gib or result.peak <= target.gib
    return f"{wanted}: {'met' if is_fast and is_small else 'MISSED'}"


class Benchmark:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self.options = options
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.began = time.time()
        self.failures: list[str] = []
        self.tests: Job | None = None  # until their result has been shown
        self.tests_result = "not run"
        self.references: dict[str, Measured] = {}  # the peer's result, by the case's name

    def chosen(self, case: Case) -> dict[str, Settings]:
        contenders = case.contenders(installed_peers()[-1:])
        return {name: how for name, how in contenders.items() if re.search(self.options.contenders, name)}

    def keep(self, job: Job, title: str, rows: list[dict] | None = None) -> None:
        """Adds a job's output and metrics to the log of that title."""
        if self.options.logs:
            self.options.logs.mkdir(parents=True, exist_ok=True)
            name = re.sub(r"[^\w.]+", "_", title.replace(",", ""))
            with (self.options.logs / f"{name}.log").open("a") as file:
                print(
                    f"===== {job.name} =====", job.output(), *map(json.dumps, rows or []), sep="\n", file=file
                )

    def start_tests(self) -> Job:
        # Collecting the other files would be slow, and would need every extra to be installed.
        paths = sorted(ROOT.glob("tests/**/test_*.py"))
        files = [str(path) for path in paths if "gpu" in path.name or "mark.gpu" in path.read_text()]
        # With -v, the log names what failed even if time runs out.
        arguments = ["-m", "pytest", "-v", "-m", "gpu", "--tb=short", "--durations=10", *files]
        if find_spec("xdist"):
            arguments += ["-n", str(self.options.test_workers)]
        job = Job("the tests", arguments, self.folder / "tests.log", {"OMP_NUM_THREADS": "2"})
        return self.stack.enter_context(job)

    def start_models(self, cases: list[Case]) -> list[Job]:
        """In other processes, which leave nothing on the card."""
        jobs = []
        for path, case in {case.model_folder(self.folder): case for case in cases}.items():
            tokenizer = "" if case.rows_per_pack else self.options.tokenizer
            arguments = ["-m", "benchmarks.workloads", str(path), json.dumps(case.model), tokenizer]
            job = Job(f"writing {path.name}", arguments, self.folder / f"{path.name}.log")
            jobs.append(self.stack.enter_context(job))
        return jobs

    def start_contender(self, case: Case, name: str) -> Turn:
        args = case.train_args(self.folder, self.chosen(case)[name], self.options.tools)
        args = replace(args, run_dir=tempfile.mkdtemp(dir=self.folder))
        if self.options.profile and name not in PEERS:
            extra_step = case.steps + 1
            args = replace(args, max_steps=extra_step, profile=ProfileArgs(steps=[extra_step], top=45))
        contender = Contender(name, args, case.gib, case.row_tokens)
        contender.name = f"{case.name}: {name}"
        return Turn(case, name, self.stack.enter_context(contender))

    def await_tests(self) -> None:
        if not self.tests:
            return
        problem = self.tests.finish(self.options.timeout)
        self.keep(self.tests, "tests")
        if problem:
            self.failures.append(self.tests.name)
        self.tests_result = problem or self.tests.output().splitlines()[-1]
        self.tests = None

    def next_group(self, turns: list[Turn]) -> list[Turn]:
        """Those at the head of the queue that the card holds together."""
        if self.tests and self.tests.process.poll() is None:
            count = how_many_fit(turns, free_gib() - TESTS_GIB)
            if count:
                return turns[:count]
        self.await_tests()
        return turns[: how_many_fit(turns, free_gib()) or 1]

    def time_in_groups(self, turns: list[Turn], others: list[Contender]) -> None:
        """`others` come later, but their imports must not disturb the timing."""
        while turns:
            group = self.next_group(turns)
            began = time.time()
            for turn in group:
                turn.contender.begin()
            for contender in [turn.contender for turn in turns] + others:
                contender.wait_until_idle(deadline=began + self.options.timeout)
            warming_seconds = time.time() - began
            with self.tests.paused() if self.tests else nullcontext():
                for turn in group:
                    self.time_turn(turn, warming_seconds if turn is group[0] else 0)
            turns = turns[len(group) :]

    def time_turn(self, turn: Turn, warming_seconds: float) -> None:
        case, name, contender = turn
        began = time.time()
        result = contender.measure(case.warm_up, self.options.timeout)
        seconds = (f"{warming_seconds:.0f} + " if warming_seconds else "") + f"{time.time() - began:.0f}"
        self.keep(contender, case.name, contender.rows())
        if isinstance(result, str):
            self.failures.append(contender.name)
        elif name in PEERS:
            self.references[case.name] = result
        reference = self.references.get(case.name)
        unsloth = reference if "Unsloth" in self.chosen(case) else None  # the targets are ratios to no other
        target = verdict(case.targets[name], result, unsloth) if name in case.targets else ""
        print(table_line([case.name, name, *result_cells(result, reference), target, seconds]))

    def start_pair_case(self, case: preference.PairCase, model: Case) -> dict[str, Contender]:
        device = preference.device_kind()
        rows = preference.generated_pairs(case, case.pairs[device])
        names = [preference.FASTEST_WAY[device], "ours"] if find_spec("trl") else ["ours"]
        path = str(model.model_folder(self.folder))
        return {
            name: self.stack.enter_context(preference.start(name, case, rows, path, self.folder))
            for name in names
            if re.search(self.options.contenders, name)
        }

    def time_pair_case(self, case: preference.PairCase, contenders: dict[str, Contender]) -> None:
        results = {}
        for name, contender in contenders.items():
            results[name] = preference.finish(contender, self.options.timeout)
            self.keep(contender, case.name, contender.rows())
            if isinstance(results[name], str):
                self.failures.append(f"{case.name}: {name}")
        preference.show(case, results)

    def run(self, cases: list[Case], pair_cases: list[preference.PairCase]) -> None:
        cases = [case for case in cases if self.chosen(case) and (case.rows_per_pack or self.options.tools)]
        model = PAIRS_MODEL.as_toy() if self.options.rehearse else PAIRS_MODEL
        self.tests = None if self.options.no_tests else self.start_tests()
        writers = self.start_models(cases + ([model] if pair_cases else []))
        turns = [self.start_contender(case, name) for case in cases for name in self.chosen(case)]
        with_pairs = [self.start_pair_case(case, model) for case in pair_cases]
        pair_contenders = [contender for named in with_pairs for contender in named.values()]
        for writer in writers:  # a failure is shown here, and fails the command through a contender
            writer.finish(self.options.timeout)
            self.keep(writer, "models")
        print(f"Writing the models took {time.time() - self.began:.0f} s\n")

        print(table_head(["Case", *COLUMNS, "Target", "Seconds"]))
        self.time_in_groups(turns, pair_contenders)
        self.await_tests()
        if pair_cases:
            print(f"\n{table_head(preference.COLUMNS)}")
        for contender in pair_contenders:
            contender.wait_until_idle(deadline=time.time() + self.options.timeout)
        for pair_case, contenders in zip(pair_cases, with_pairs, strict=True):
            self.time_pair_case(pair_case, contenders)
        print(f"\nTests: {self.tests_result}\nEverything took {time.time() - self.began:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", help="a regular expression. By default, the main cases")
    parser.add_argument("--tools", help="conversations with tools. Without them, their case is left out")
    parser.add_argument("--tokenizer", default=SMOLLM2, help="for them: a model's name or folder")
    parser.add_argument("--contenders", default="", help="a regular expression, such as `ours`")
    parser.add_argument("--no_tests", action="store_true")
    parser.add_argument("--test_workers", type=int, default=6, help="if pytest-xdist is installed")
    parser.add_argument("--logs", type=Path, help="a folder for all output and metrics, a file for each case")
    parser.add_argument("--profile", action="store_true", help="log the profile of an extra, untimed step")
    parser.add_argument("--timeout", type=float, default=240, help="seconds for each wait")
    parser.add_argument("--rehearse", action="store_true", help="at a toy size, on any device")
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.rehearse):
        parser.error("there is no GPU. Add --rehearse to try the command without one")
    cases, pair_cases = MAIN_GPU_CASES, []
    if options.cases is not None:
        cases = [case for case in GPU_CASES if re.search(options.cases, case.name)]
        pair_cases = [case for case in preference.CASES if re.search(options.cases, case.name)]
    if options.rehearse:
        cases = [case.as_toy() for case in cases]

    sys.stdout.reconfigure(line_buffering=True)  # each row shows at once, even through a pipe
    print(hardware())
    with ExitStack() as stack:
        benchmark = Benchmark(options, stack)
        benchmark.run(cases, pair_cases)
    if benchmark.failures:
        sys.exit(f"Failed: {'; '.join(benchmark.failures)}")


if __name__ == "__main__":
    main()

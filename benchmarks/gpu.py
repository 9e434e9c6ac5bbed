"""Every GPU test, and then our speed against its targets: `python -m benchmarks.gpu`.

All that needs no quiet comes first, side by side: the tests, the random models, the contenders' imports,
and short runs that fill the compile caches. Then the contenders are timed one at a time.
A missed target is shown. Only a test or a contender that fails makes the command fail.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import preference
from benchmarks.cases import GPU_CASES, Case, Settings, Target
from benchmarks.contenders import PEERS, installed_peers
from benchmarks.jobs import ROOT, Job
from benchmarks.measuring import COLUMNS, Contender, Measured, hardware, result_cells, table_head, table_line
from benchmarks.workloads import QWEN3_0_6B, weights_gib, with_fewest_layers
from finetune.args import ProfileArgs

PAIRS_MODEL = Case("", QWEN3_0_6B, seq_len=0)  # for its model


def few_layers_of(case: Case) -> Case:
    """It compiles the same kernels, if it is left the same room beside its weights."""
    assert case.model is not None
    model = with_fewest_layers(case.model)
    gib = case.gib - weights_gib(case.model) + weights_gib(model) if case.gib else 0
    return replace(case, model=model, gib=gib, steps=3)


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

    def start_models(self, cases: list[Case]) -> dict[Path, Job]:
        """In other processes, which leave nothing on the card."""
        configs = {case.model_folder(self.folder): case.model for case in cases}
        jobs = {}
        for path, config in configs.items():
            arguments = ["-m", "benchmarks.workloads", str(path), json.dumps(config)]
            job = Job(f"writing {path.name}", arguments, self.folder / f"{path.name}.log")
            jobs[path] = self.stack.enter_context(job)
        return jobs

    def start_contender(self, case: Case, name: str, profile: bool = False) -> Contender:
        args = case.train_args(self.folder, self.chosen(case)[name])
        args = replace(args, run_dir=tempfile.mkdtemp(dir=self.folder))
        if profile and name not in PEERS:
            extra_step = case.steps + 1
            args = replace(args, max_steps=extra_step, profile=ProfileArgs(steps=[extra_step], top=45))
        contender = Contender(name, args, case.gib, case.row_tokens)
        contender.name = f"{case.name}: {name}"
        return self.stack.enter_context(contender)

    def start_cache_fillers(self, small_cases: list[Case]) -> list[Contender]:
        """A peer gets one for each model only: its kernels serve any batch, and the card is crowded."""
        fillers = {}
        for case in small_cases:
            for name in self.chosen(case):
                key = (name, case.model_folder(self.folder) if name in PEERS else case.name)
                if key not in fillers:
                    fillers[key] = self.start_contender(case, name)
                    fillers[key].name += ", on a few layers"
        return list(fillers.values())

    def time_to_prepare(self) -> float:
        return self.began + self.options.prepare_timeout - time.time()

    def await_job(self, job: Job, title: str = "preparing") -> str:
        problem = job.finish(self.time_to_prepare())
        self.keep(job, title)
        print(f"{job.name}: {problem or 'done'} after {job.seconds():.0f} s")
        return problem

    def prepare(self, cases: list[Case], more_models: list[Case]) -> list[dict[str, Contender]]:
        """Returns each case's contenders, idle, once nothing else is running."""
        small_cases = [few_layers_of(case) for case in cases]
        tests = None if self.options.no_tests else self.start_tests()
        models = self.start_models(small_cases + cases + more_models)
        fillers = self.start_cache_fillers(small_cases)
        waiting = [
            {name: self.start_contender(case, name, self.options.profile) for name in self.chosen(case)}
            for case in cases
        ]

        # A model or a filler that fails here is shown. It fails the command only through a contender.
        for path in dict.fromkeys(case.model_folder(self.folder) for case in small_cases):
            self.await_job(models.pop(path))
        for filler in fillers:
            filler.send_line()
        for job in [*models.values(), *fillers]:
            self.await_job(job)
        if tests:
            if self.await_job(tests, "tests"):
                self.failures.append(tests.name)
            else:
                print(tests.output().splitlines()[-1])
        for contenders in waiting:
            for contender in contenders.values():
                contender.wait_for_imports(self.time_to_prepare())
        return waiting

    def time_case(self, case: Case, contenders: dict[str, Contender]) -> None:
        reference = None
        for name, contender in contenders.items():
            began = time.time()
            result = contender.measure(case.warm_up, self.options.timeout)
            seconds = time.time() - began
            self.keep(contender, case.name, contender.rows())
            if isinstance(result, str):
                self.failures.append(contender.name)
            elif name in PEERS:
                reference = result
            unsloth = reference if "Unsloth" in contenders else None  # the targets are ratios to no other
            target = verdict(case.targets[name], result, unsloth) if name in case.targets else ""
            print(table_line([case.name, name, *result_cells(result, reference), target, f"{seconds:.0f}"]))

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
        cases = [case for case in cases if self.chosen(case)]
        model = PAIRS_MODEL.as_toy() if self.options.rehearse else PAIRS_MODEL
        with_pairs = [self.start_pair_case(case, model) for case in pair_cases]
        waiting = self.prepare(cases, [model] if pair_cases else [])
        for contenders in with_pairs:
            for contender in contenders.values():
                contender.wait_for_imports(self.time_to_prepare())
        prepared = time.time()
        print(f"Preparing took {prepared - self.began:.0f} s\n")
        print(table_head(["Case", *COLUMNS, "Target", "Seconds"]))
        for case, contenders in zip(cases, waiting, strict=True):
            self.time_case(case, contenders)
        if pair_cases:
            print(f"\n{table_head(preference.COLUMNS)}")
        for pair_case, contenders in zip(pair_cases, with_pairs, strict=True):
            self.time_pair_case(pair_case, contenders)
        print(
            f"\nTiming took {time.time() - prepared:.0f} s, and everything {time.time() - self.began:.0f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", help="a regular expression. By default, the cases that have targets")
    parser.add_argument("--contenders", default="", help="a regular expression, such as `ours`")
    parser.add_argument("--no_tests", action="store_true")
    parser.add_argument("--test_workers", type=int, default=6, help="if pytest-xdist is installed")
    parser.add_argument("--logs", type=Path, help="a folder for all output and metrics, a file for each case")
    parser.add_argument("--profile", action="store_true", help="log the profile of an extra, untimed step")
    parser.add_argument(
        "--prepare_timeout", type=float, default=270, help="seconds for all before the timing"
    )
    parser.add_argument("--timeout", type=float, default=150, help="seconds for each contender's turn")
    parser.add_argument("--rehearse", action="store_true", help="at a toy size, on any device")
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.rehearse):
        parser.error("there is no GPU. Add --rehearse to try the command without one")
    if options.cases is None:
        cases = [case for case in GPU_CASES if case.targets]
    else:
        cases = [case for case in GPU_CASES if re.search(options.cases, case.name)]
    if options.rehearse:
        cases = [case.as_toy() for case in cases]
    pair_cases = [case for case in preference.CASES if re.search(options.cases or "", case.name)]

    sys.stdout.reconfigure(line_buffering=True)  # each row shows at once, even through a pipe
    print(hardware())
    with ExitStack() as stack:
        benchmark = Benchmark(options, stack)
        benchmark.run(cases, pair_cases)
    if benchmark.failures:
        sys.exit(f"Failed: {'; '.join(benchmark.failures)}")


if __name__ == "__main__":
    main()

"""Our loop beside its peers, in one run: `python -m benchmarks.speed`."""

import argparse
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.cases import CPU_CASES, GPU_CASES, Case
from benchmarks.charts import write_bars
from benchmarks.contenders import PEERS, installed_peers
from benchmarks.measuring import COLUMNS, Measured, hardware, measure, result_cells, table_head, table_line


def run_case(case: Case, folder: Path, options: argparse.Namespace) -> dict[str, Measured | str]:
    """The peers come first, the last of them being the one that ratios are taken to."""
    if case.model and not case.model_folder(folder).exists():
        workloads.write_random_model(case.model_folder(folder), case.model)
        torch.cuda.empty_cache()
    contenders = case.contenders([name for name in installed_peers() if re.search(options.peers, name)])
    rounds: dict[str, list[Measured | str]] = {name: [] for name in contenders}
    for _ in range(options.rounds):  # in turn, so that a slow spell of the machine is shared
        for name, settings in contenders.items():
            args = case.train_args(folder, settings, options.data)
            args = replace(args, run_dir=tempfile.mkdtemp(dir=folder))
            rounds[name].append(measure(name, args, case.warm_up, case.gib, case.row_tokens))
    return {
        name: sorted(results, key=lambda result: getattr(result, "speed", 0))[len(results) // 2]
        for name, results in rounds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default="", help="a regular expression for the cases to run")
    parser.add_argument("--peers", default="", help="the same, for the installed peers")
    parser.add_argument("--data", help="conversations for the CPU case, in place of generated ones")
    parser.add_argument("--rehearse", action="store_true", help="the GPU cases at a toy size, on any device")
    parser.add_argument("--rounds", type=int, default=1, help="of which the median one is shown")
    parser.add_argument("--chart", help="an SVG file for the speeds")
    options = parser.parse_args()
    cases = GPU_CASES if torch.cuda.is_available() else CPU_CASES
    if options.rehearse:
        cases = [case.as_toy() for case in GPU_CASES]
    cases = [case for case in cases if case.rows_per_pack]  # benchmarks.gpu runs the other

    print(f"{hardware()}\n")
    print(table_head(["Case", *COLUMNS]))
    speeds = {}
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            if not re.search(options.cases, case.name):
                continue
            reference = None
            results = run_case(case, Path(folder), options)
            for name, result in results.items():
                if isinstance(result, Measured):
                    speeds[f"{case.name}: {name}"] = result.speed
                    reference = result if name in PEERS else reference
            for name, result in results.items():
                print(table_line([case.name, name, *result_cells(result, reference)]), flush=True)
    if options.chart:
        write_bars(options.chart, speeds)


if __name__ == "__main__":
    main()

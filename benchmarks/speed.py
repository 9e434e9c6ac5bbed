"""Our loop beside its peers, in one run: `python -m benchmarks.speed`."""

import argparse
import re
import tempfile
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.charts import write_bars
from benchmarks.contenders import PEERS, Measured, measure, table_row
from finetune.args import TrainArgs
from finetune.data.args import DataArgs

Settings = dict[str, Any]
NO_RECOMPUTE, RECOMPUTE = {"checkpoint": False}, {"checkpoint": True}


@dataclass
class Case:
    name: str
    shape: Settings  # the step, for every contender
    ours: dict[str, Settings] = field(default_factory=lambda: {"ours": {}})
    peers: Settings | None = None  # None: there is nothing to compare with
    gib: float = 0  # what every contender is held to
    model: str = "dense"
    warm_up: int = 3


SHORT = {"batch_size": 8, "seq_len": 1024, "max_steps": 12}
LONG = {"seq_len": 32768, "max_steps": 4}
GPU_CASES = [
    Case("8 x 1,024", SHORT, {"ours": {}, "ours, float8": {"base_dtype": "float8"}}, NO_RECOMPUTE),
    Case("8 x 1,024 in 22 GiB", SHORT, peers=RECOMPUTE, gib=22),
    Case("32,768 in 78 GiB", LONG, peers=RECOMPUTE, gib=78, warm_up=1),
    Case("32,768 in 24 GiB", LONG, peers=RECOMPUTE, gib=24, warm_up=1),
    Case("2,048 in 8 GiB", {"seq_len": 2048, "max_steps": 12}, {"ours, nf4": {"base_dtype": "nf4"}}, gib=8),
    Case("262,144 in 78 GiB", {"seq_len": 262144, "max_steps": 1}, gib=78, warm_up=0),
    Case("experts, 8 x 1,024", SHORT, peers=NO_RECOMPUTE, model="experts"),
]
CPU_CASES = [
    Case(
        "SmolLM2, 896 a step",
        {"seq_len": 896, "max_steps": 8},
        {
            "ours": {},
            "ours, recomputing": RECOMPUTE,
        },
        NO_RECOMPUTE,
        model="real",
        warm_up=1,
    )
]


def run_case(case: Case, folder: Path, options: argparse.Namespace) -> dict[str, Measured | str]:
    """The peers come first, the last of them being the one that ratios are taken to."""
    shape, gib, work = dict(case.shape), case.gib, Path(tempfile.mkdtemp(dir=folder))
    if case.model == "real":
        model, chats = workloads.SMOLLM2, options.data or workloads.write_chats(work / "chats.jsonl")
        data = DataArgs(instruct_data=str(Path(chats).resolve()), share_prefixes=False)
    else:
        config = workloads.MISTRAL_7B if case.model == "dense" else workloads.QWEN3_30B_A3B
        if options.rehearse:
            config, shape["seq_len"], gib = config | workloads.TINY, min(shape["seq_len"] // 32, 256), 0
        model = str(folder / case.model)
        if not Path(model).exists():
            workloads.write_random_model(Path(model), config)
        text = workloads.write_documents(work / "text.jsonl", 16, shape["seq_len"])
        data = DataArgs(data=str(text), share_prefixes=False)

    peers = [name for name in PEERS if find_spec(PEERS[name]) and re.search(options.peers, name)]
    contenders = {name: case.peers for name in peers if case.peers is not None} | case.ours
    rounds: dict[str, list[Measured | str]] = {name: [] for name in contenders}
    for _ in range(options.rounds):  # in turn, so that a slow spell of the machine is shared
        for name, settings in contenders.items():
            places = {"run_dir": f"{tempfile.mkdtemp(dir=work)}/run", "cache_dir": str(folder)}
            args = TrainArgs(data, model, no_ckpt=True, **places | shape | settings)
            rounds[name].append(measure(name, args, case.warm_up, gib))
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
    on_gpu = torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}\n")
    print("| Case | Contender | Tokens/s | Ratio | Peak GiB | Ratio | Loss | Gradient norm | Estimated GiB |")
    print("|---" * 9 + "|")
    speeds = {}
    with tempfile.TemporaryDirectory() as folder:
        for case in GPU_CASES if on_gpu or options.rehearse else CPU_CASES:
            if re.search(options.cases, case.name):
                results = run_case(case, Path(folder), options)
                peers = [got for name, got in results.items() if name in PEERS and isinstance(got, Measured)]
                for name, result in results.items():
                    print(table_row([case.name, name], result, peers[-1] if peers else None), flush=True)
                    if isinstance(result, Measured):
                        speeds[f"{case.name}: {name}"] = result.speed
    if options.chart:
        write_bars(options.chart, speeds)


if __name__ == "__main__":
    main()

"""DPO beside TRL's DPOTrainer, over two epochs with the reference pass: `python -m benchmarks.preference`.

Loading, tokenising and compiling are not timed. Ratios are to the fastest of TRL's ways.
"""

import argparse
import json
import random
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import workloads
from benchmarks.contenders import TRL_WAYS
from benchmarks.measuring import Contender, hardware, table_head, table_line
from finetune.args import PreferenceArgs, TrainArgs
from finetune.data.args import DataArgs

COLUMNS = ["Case", "Contender", "Pairs", "Pairs/s", "Ratio", "Peak GiB", "Ratio", "Target"]
# Scoring the reference ahead saves TRL a pass, and padding costs a CPU most. `--all_ways` checks the choice.
FASTEST_WAY = {"cpu": "TRL, pair by pair", "cuda": "TRL"}


class PairCase(NamedTuple):
    name: str
    prompt_tokens: tuple[int, int]  # the least and the most
    answer_tokens: tuple[int, int]
    pairs: dict[str, int]  # by the kind of device
    target: float  # at least, of our speed to TRL's, in less memory


CASES = [
    PairCase("DPO, short pairs", (10, 40), (20, 120), {"cpu": 20, "cuda": 1024}, target=2),
    PairCase("DPO, long prompts", (500, 800), (10, 50), {"cpu": 3, "cuda": 256}, target=3),
]
STEP_TOKENS = {"cpu": 1024, "cuda": 8192}
SHORT_PACK = 320  # on a CPU, where TRL too cuts its step into small passes


class Result(NamedTuple):
    pairs: int  # over both epochs
    speed: float
    peak: float


def device_kind() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def generated_pairs(case: PairCase, count: int) -> list[dict[str, Any]]:
    """A digit is one token, for SmolLM2 and for the random models. Prompts share only the template."""
    draw = random.Random(0)

    def text(tokens: tuple[int, int]) -> str:
        return "".join(draw.choices("0123456789", k=draw.randint(*tokens)))

    sizes = {"prompt": case.prompt_tokens, "chosen": case.answer_tokens, "rejected": case.answer_tokens}
    return [{key: text(tokens) for key, tokens in sizes.items()} for _ in range(count)]


def start(name: str, case: PairCase, rows: list[dict[str, Any]], model: str, folder: Path) -> Contender:
    own_folder = Path(tempfile.mkdtemp(dir=folder))
    (own_folder / "pairs.json").write_text(json.dumps(rows))
    data = DataArgs(instruct_data=str(own_folder / "pairs.json"))
    step = STEP_TOKENS[device_kind()]
    seq_len = SHORT_PACK if case is CASES[0] and device_kind() == "cpu" else step
    settings = {"seq_len": seq_len, "num_microbatches": step // seq_len}
    settings |= {"epochs": 2, "checkpoint": False, "no_ckpt": True}
    args = TrainArgs(
        data, model, str(own_folder), 0, str(folder), preference=PreferenceArgs("dpo"), **settings
    )
    return Contender(name, args)


def finish(contender: Contender, timeout: float | None = None) -> Result | str:
    """The measurement, or why there is none."""
    problem = contender.train(timeout)
    if problem:
        return problem
    rows = contender.rows()
    if "seconds" in rows[0]:
        seconds = rows[0]["seconds"]
    elif any(row["wps"] is None for row in rows):
        return "failed: a step compiled"
    else:
        reference = re.search(r"The reference took (\S+) s", contender.output())
        seconds = float(reference[1]) + sum(row["tokens"] / row["wps"] for row in rows)
    pairs = sum(row["pairs"] for row in rows)
    return Result(pairs, pairs / seconds, rows[-1]["peak_allocated_mem"])


def show(case: PairCase, results: dict[str, Result | str]) -> None:
    of_trl = [result for name, result in results.items() if name in TRL_WAYS and isinstance(result, Result)]
    best = max(of_trl, key=lambda result: result.speed, default=None)
    for name, result in results.items():
        if isinstance(result, str):
            print(table_line([case.name, name, result, "", "", "", "", ""]), flush=True)
            continue
        faster, larger, verdict = "", "", ""
        if best:
            faster, larger = f"{result.speed / best.speed:.2f}", f"{result.peak / best.peak:.2f}"
        if best and name == "ours":
            is_met = result.speed >= case.target * best.speed and result.peak < best.peak
            verdict = f"{case.target:.2f}: {'met' if is_met else 'MISSED'}"
        figures = [str(result.pairs), f"{result.speed:.3f}", faster, f"{result.peak:.2f}", larger]
        print(table_line([case.name, name, *figures, verdict]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a JSON array of short pairs, in place of generated ones")
    parser.add_argument("--cases", default="", help="a regular expression for the cases to run")
    parser.add_argument("--pairs", type=int, help="how many to train on")
    parser.add_argument("--all_ways", action="store_true", help="of running TRL, not only the usual fastest")
    parser.add_argument("--rehearse", action="store_true", help="on a toy model")
    options = parser.parse_args()
    ways = list(TRL_WAYS) if options.all_ways else [FASTEST_WAY[device_kind()]]

    print(f"{hardware()}\n\n{table_head(COLUMNS)}")
    with tempfile.TemporaryDirectory() as place:
        folder, model = Path(place), workloads.SMOLLM2
        if options.rehearse:
            toy = workloads.with_fewest_layers(workloads.QWEN3_0_6B) | workloads.TINY
            model = str(workloads.write_random_model(folder / "toy", toy))
        for case in CASES:
            if not re.search(options.cases, case.name):
                continue
            count = options.pairs or case.pairs[device_kind()]
            rows = generated_pairs(case, count)
            if options.data and case is CASES[0]:
                rows = random.Random(0).sample(json.loads(options.data.read_bytes()), count)
            results = {}
            for name in [*ways, "ours"]:
                with start(name, case, rows, model, folder) as contender:
                    results[name] = finish(contender)
            show(case, results)


if __name__ == "__main__":
    main()

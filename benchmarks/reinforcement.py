"""Whole GRPO steps beside TRL's GRPOTrainer: `python -m benchmarks.reinforcement`.

Both run with the settings that `finetune.fit` chooses, each in a process of its own. A step is timed from one
update to the next, so it holds sampling, rewards and training. Ratios are to the fastest of TRL's ways.
"""

import argparse
import json
import os
import random
import re
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import finetune  # first, as it sets how PyTorch's threads wait

# isort: split
import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import workloads
from benchmarks.jobs import Job
from benchmarks.measuring import OPENMP_SPINS, hardware, table_head, table_line
from benchmarks.peers import load_peer
from benchmarks.preference import device_kind
from example import colours
from finetune.args import TrainArgs
from finetune.build.base_model import find_model
from finetune.ranks.group import get_device
from finetune.ranks.memory import memory_in_use

COLUMNS = [
    "Case",
    "Contender",
    "Tokens an answer",
    "Held-out reward",
    "s a step",
    "Ratio",
    "Peak GiB",
    "Ratio",
]
Rows = list[dict[str, Any]]
STOP_ID = 2  # SmolLM2's


class Case(NamedTuple):
    name: str
    device: str
    prompts: int
    max_tokens: int
    steps: int
    untimed: int = 1  # the first steps, which may compile


COLOURS = Case("Colours", "cpu", prompts=4, max_tokens=4, steps=8)
CASES = [
    COLOURS,
    Case("4 x 8 answers of 32 tokens", "cpu", prompts=4, max_tokens=32, steps=3),
    Case("0.6B, 16 x 8 answers of 256 tokens", "cuda", prompts=16, max_tokens=256, steps=8, untimed=3),
]
SAMPLES = 8
PROMPT_TOKENS = 150
# For each way of running TRL: the answers in a training pass, and its other settings.
TRL_WAYS: dict[str, tuple[int, dict[str, Any]]] = {
    "TRL": (32, {}),
    "TRL, group by group": (SAMPLES, {}),
    "TRL with vLLM": (32, {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 512}),
}


def stops_at_the_colour(completion_ids: list[list[int]], **given: Any) -> list[float]:
    rewards = colours.is_the_colour(**given)
    return [reward * (ids[-1] == STOP_ID) for reward, ids in zip(rewards, completion_ids, strict=True)]


def by_chance(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Leaves no group flat, so that we skip none."""
    return [sum(ids) % 1000 / 1000 for ids in completion_ids]


def rows_of(case: Case) -> tuple[Rows, Rows | None]:
    """The prompts to train on, and any held-out ones. Generated prompts share only the template's opening."""
    if case is COLOURS:
        new = colours.rows(colours.NEW_THINGS, colours.NEW_COLOURS)
        return colours.rows(colours.THINGS, colours.COLOURS), new
    draw = random.Random(0)
    rows = []
    for _ in range(case.prompts * case.steps):
        digits = "".join(draw.choices("0123456789", k=PROMPT_TOKENS - 40))  # a digit is one token
        rows.append(
            {"prompt": [{"role": "user", "content": f"{digits}\nWrite a long story about this number."}]}
        )
    return rows, None


def train_ours(case: Case, model: str, run_dir: Path, reward: Any, seed: int) -> dict[str, Any]:
    rows, held_out = rows_of(case)
    settings = {"prompts": case.prompts, "samples": SAMPLES, "max_tokens": case.max_tokens}
    more: dict[str, Any] = {"eval_freq": 0} if held_out else {"no_eval": True, "optim": {"lr": 1e-6}}
    more |= {"eval_data": held_out, "max_steps": case.steps, "seed": seed}
    tuned = finetune.fit(rows, model=model, run_dir=run_dir, rewards=[reward], reinforcement=settings, **more)
    return {
        "length": np.mean([row["answer_tokens"] for row in tuned.metrics["train"]]),
        "held_out": [row["eval_reward"] for row in tuned.metrics["eval"]],
    }


def train_trl(case: Case, way: str, our_run: Path, reward: Any) -> dict[str, Any]:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    args = TrainArgs.load(our_run / "args.yaml")
    folder = find_model(args.model_id_or_path).folder
    in_a_pass, more = TRL_WAYS[way]
    config = GRPOConfig(
        our_run.with_name(way),
        seed=args.seed,
        max_steps=case.steps,
        num_generations=SAMPLES,
        max_completion_length=case.max_tokens,
        per_device_train_batch_size=in_a_pass,
        per_device_eval_batch_size=32,
        gradient_accumulation_steps=case.prompts * SAMPLES // in_a_pass,
        learning_rate=args.optim.lr,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        use_cpu=device_kind() == "cpu",
        bf16=args.param_dtype == "bfloat16",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **more,
    )
    rows, held_out = rows_of(case)
    model = load_peer("TRL", args, folder, getattr(torch, args.param_dtype))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    trainer = GRPOTrainer(model, reward, config, Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()
    length = np.mean([row["completions/mean_length"] for row in trainer.state.log_history[: case.steps]])
    if held_out:
        trainer.evaluate(Dataset.from_list(held_out))
    return {"length": length, "held_out": [trainer.state.log_history[-1]["eval_reward"]] if held_out else []}


def run_one(case: Case, name: str, model: str, folder: Path, seed: int) -> None:
    """A contender's process, which leaves its figures in a file."""
    updates = []

    def note_update(*_: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        updates.append((time.monotonic(), memory_in_use(get_device())[1] / 2**30))

    register_optimizer_step_post_hook(note_update)
    reward = stops_at_the_colour if case is COLOURS else by_chance
    if name == "ours":
        result = train_ours(case, model, folder / "ours", reward, seed)
    else:
        result = train_trl(case, name, folder / "ours", reward)
    (start, _), *timed = updates[case.untimed - 1 :]
    end, peak = timed[-1]
    (folder / f"{name}.json").write_text(
        json.dumps(result | {"seconds": (end - start) / len(timed), "peak": peak})
    )


def show(case: Case, results: dict[str, Any]) -> None:
    of_trl = [result for name, result in results.items() if name != "ours" and isinstance(result, dict)]
    best = min(of_trl, key=lambda result: result["seconds"], default=None)
    for name, result in results.items():
        cells = [result, "", "", "", "", ""]
        if isinstance(result, dict):
            cells = [
                f"{result['length']:.1f}",
                " to ".join(f"{reward:.2f}" for reward in result["held_out"]),
                f"{result['seconds']:.2f}",
                f"{best['seconds'] / result['seconds']:.2f}" if best else "",
                f"{result['peak']:.2f}",
                f"{result['peak'] / best['peak']:.2f}" if best else "",
            ]
        print(table_line([case.name, name, *cells]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default="", help="a regular expression for the cases to run")
    parser.add_argument("--ways", default="", help="a regular expression for the ways of running TRL")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rehearse", action="store_true", help="every case, on a toy model")
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        number, name, model, folder = options.one
        return run_one(CASES[int(number)], name, model, Path(folder), options.seed)

    has_vllm = device_kind() == "cuda" and find_spec("vllm")
    ways = [way for way in TRL_WAYS if re.search(options.ways, way) and (has_vllm or "vLLM" not in way)]
    print(f"{hardware()}\n\n{table_head(COLUMNS)}")
    for number, case in enumerate(CASES):
        if not (re.search(options.cases, case.name) and (options.rehearse or device_kind() == case.device)):
            continue
        with tempfile.TemporaryDirectory() as place:
            folder, model, shape = Path(place), workloads.SMOLLM2, workloads.QWEN3_0_6B
            if options.rehearse:
                shape = workloads.with_fewest_layers(shape) | workloads.TINY
            if options.rehearse or device_kind() == "cuda":
                model = str(workloads.write_random_model(folder / "model", shape))
            results = {}
            for name in ["ours", *ways]:  # ours first, as TRL takes its settings
                arguments = ["-m", "benchmarks.reinforcement", "--seed", str(options.seed)]
                arguments += ["--one", str(number), name, model, place]
                is_slowed = name != "ours" and os.environ.get("GOMP_SPINCOUNT") == str(finetune.SPINS)
                env = {"GOMP_SPINCOUNT": str(OPENMP_SPINS)} if is_slowed else {}
                with Job(name, arguments, folder / "log", env) as job:
                    results[name] = job.finish(None) or json.loads((folder / f"{name}.json").read_text())
            show(case, results)


if __name__ == "__main__":
    main()

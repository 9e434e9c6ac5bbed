"""Shared prefixes on against off: `python -m benchmarks.sharing DATA.jsonl ...`.

SmolLM2 on a CPU; on a GPU, a random model of Mistral-7B's shape with SmolLM2's tokenizer.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.charts import write_curves
from benchmarks.measuring import COLUMNS, Measured, measure, result_cells, table_head, table_line
from finetune.args import TrainArgs
from finetune.build.base_model import find_model
from finetune.data.args import DataArgs
from finetune.data.packing import plan_steps
from finetune.tasks.inputs import open_inputs


def distinct_rows(path: str, copy: Path) -> str:
    """A row that meets its twin in a step would be computed once, which is not the saving to measure."""
    rows = dict.fromkeys(json.dumps(json.loads(line)) for line in Path(path).read_text().splitlines() if line)
    copy.write_text("\n".join(rows))
    return str(copy)


def without_repeats(args: TrainArgs, most_steps: int) -> TrainArgs:
    """Steps in which no row comes twice: those within the first epoch, or one whole epoch each."""
    (source,) = open_inputs(args).datasets.train
    whole_steps = plan_steps(args, [source]).total_steps - 1
    least_steps = 2 if torch.cuda.is_available() else 1  # a GPU's first step may compile, and have no speed
    if whole_steps >= least_steps:
        return replace(args, epochs=None, max_steps=min(most_steps, whole_steps))
    return replace(
        args, epochs=None, max_steps=most_steps, seq_len=int(source.sizes.sum()), num_microbatches=1
    )


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="JSONL conversations")
    parser.add_argument("--seq_len", type=int, default=32768 if on_gpu else 2048)
    parser.add_argument("--packs", type=int, default=1, help="in a step")
    parser.add_argument("--steps", type=int, default=8, help="at most")
    parser.add_argument("--curves", help="an SVG file for the last data's two loss curves")
    options = parser.parse_args()

    print(table_head(["Data", *COLUMNS]))
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), workloads.SMOLLM2
        if on_gpu:
            model = str(
                workloads.write_random_model(folder / "model", workloads.MISTRAL_7B, find_model(model).folder)
            )
        for index, path in enumerate(options.files):
            data = DataArgs(instruct_data=distinct_rows(path, folder / f"{index}.jsonl"))
            args = TrainArgs(data, model, cache_dir=name, chat_template="chatml", no_ckpt=True)
            args = replace(
                args, seq_len=options.seq_len, num_microbatches=options.packs, max_steps=None, epochs=1
            )
            args = without_repeats(args, options.steps)

            contenders = {
                "sharing off": replace(args, data=replace(data, share_prefixes=False)),
                "sharing on": args,
            }
            if find_spec("unsloth"):
                contenders["Unsloth"] = replace(args, checkpoint=True)
            results: dict[str, Measured] = {}
            for label, settings in contenders.items():
                run = replace(settings, run_dir=str(folder / f"{index} {label}"))
                result = measure(label, run, warm_up=int(args.max_steps != 1))
                if isinstance(result, Measured):
                    results[label] = result
                cells = result_cells(result, results.get("sharing off"))
                print(table_line([Path(path).name, label, *cells]), flush=True)
            if options.curves:
                losses = {
                    label: [row["loss"] for row in results[label].rows] for label in list(contenders)[:2]
                }
                write_curves(options.curves, losses)


if __name__ == "__main__":
    main()

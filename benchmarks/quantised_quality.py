"""What quantising costs in learning: `python -m benchmarks.quantised_quality TRAIN EVAL`.

Trains SmolLM2 with each `base_dtype`, then scores each adapter on the original weights. Without
FP8 hardware, the FP8 products of both passes are emulated with the same rounding.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.workloads import SMOLLM2
from finetune.args import OptimArgs, TrainArgs
from finetune.commands.eval import eval as score
from finetune.data.args import DataArgs
from train import _train


def emulated_product(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scales: torch.Tensor,
    b_scales: torch.Tensor,
    out_dtype: torch.dtype,
    **_: bool,
) -> torch.Tensor:
    return (a.float() @ b.float() * a_scales * b_scales).to(out_dtype)


def train(args: TrainArgs) -> Path:
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(patch("finetune.model.quantised.has_float8_kernel", lambda *_: True))
            stack.enter_context(patch("torch._scaled_mm", emulated_product))
        _train(args, stack)
    return Path(args.run_dir)


def tuned_loss(run: Path, data: str) -> float:
    score(str(run), data=data, compare=False, out=str(run / "scores.json"))
    return json.loads((run / "scores.json").read_text())["tuned"]["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("eval")
    options = parser.parse_args()
    data, losses = DataArgs(instruct_data=options.train, eval_instruct_data=options.eval, too_long="drop"), {}
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("", "float8", "nf4"):
            args = TrainArgs(
                data, SMOLLM2, f"{folder}/run-{kind}", seq_len=864, max_steps=20, base_dtype=kind
            )
            args.optim, args.no_eval = OptimArgs(lr=5e-4), True
            losses[kind or "unquantised"] = tuned_loss(train(args), options.eval)
    print("| base_dtype | Eval loss | Against unquantised |\n|---|---|---|")
    for name, loss in losses.items():
        print(f"| {name} | {loss:.4f} | {loss / losses['unquantised'] - 1:+.2%} |")


if __name__ == "__main__":
    main()

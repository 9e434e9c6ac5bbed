"""`finetune cv`: an ordinary run for each fold, and their scores."""

import gc
import json
import statistics
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path

from finetune.args import TrainArgs, require
from finetune.config import load_config
from finetune.inference.session import say
from finetune.ranks.distributed import get_rank, join_ranks, together
from finetune.run.early_stopping import MARKER
from finetune.run.folder import read_metrics
from finetune.run.manifest import write_atomically

MAX_FOLDS = 1000


def command(train: Callable[[TrainArgs], None]) -> Callable[..., None]:
    """`train` is handed in, because nothing in this package imports train.py."""

    def cv(config: str, *, folds: int = 5, **overrides: str) -> None:
        """Hold each fold of the data out in turn, train, and score on it. Any key can be overridden."""
        join_ranks()
        with together():
            args = load_config(config, overrides)
            require(2 <= folds <= MAX_FOLDS, "--folds", f"must be from 2 to {MAX_FOLDS}, not {folds}")
            require(bool(args.run_dir), "run_dir", "is missing. Name a folder for the folds")
            for key in ("no_eval", "eval_fold"):
                require(not getattr(args, key), key, "cannot be used with `finetune cv`. Remove it")
        if args.data.eval_instruct_data or args.data.eval_fraction:
            say("The folds take the place of `data.eval_instruct_data` and `data.eval_fraction`")
        runs = [_fold_args(args, fold, folds) for fold in range(1, folds + 1)]
        for run in runs:
            say(f"Fold {run.eval_fold} of {folds}")
            train(run)
            gc.collect()  # a sharded model refers to itself, and would still hold its memory
        with together():
            if get_rank() == 0:
                _summarise(Path(args.run_dir).expanduser(), [Path(run.run_dir).expanduser() for run in runs])

    return cv


def _fold_args(args: TrainArgs, fold: int, folds: int) -> TrainArgs:
    args, name = deepcopy(args), f"fold_{fold}"
    args.eval_fold, args.data.eval_fraction, args.data.eval_instruct_data = fold, 1 / folds, ""
    args.run_dir = str(Path(args.run_dir, name))
    args.ckpt_store = args.ckpt_store and f"{args.ckpt_store.rstrip('/')}/{name}"
    args.wandb.run_name = args.wandb.run_name and f"{args.wandb.run_name}/{name}"
    return args


def _summarise(folder: Path, runs: list[Path]) -> None:
    scores = []
    for run in runs:
        losses = {row["step"]: row["eval_loss"] for row in read_metrics(run, "eval")}
        marker = run / "checkpoints" / MARKER
        step = json.loads(marker.read_bytes())["step"] if marker.exists() else max(losses)
        before, after = losses[min(losses)], losses[step]
        require(
            None not in (before, after), run.name, "has an eval loss that is not finite. Lower `optim.lr`"
        )
        say(f"{run.name}: eval loss {after:.4f} at step {step}, from {before:.4f}")
        scores.append({"step": step, "eval_loss": after, "eval_loss_before": before})
    mean, spread = (of([s["eval_loss"] for s in scores]) for of in (statistics.mean, statistics.stdev))
    say(f"Mean {mean:.4f}, standard deviation {spread:.4f}")
    summary = {"version": 1, "mean": mean, "standard_deviation": spread, "folds": scores}
    write_atomically(folder / "cv.json", json.dumps(summary, indent=2).encode() + b"\n")

"""Cross-validation: an ordinary run for each fold, and their scores."""

import gc
import json
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs, require
from finetune.data.dataset import with_hub_commits
from finetune.inference.terminal import say
from finetune.ranks.distributed import get_rank, together
from finetune.run.best import MARKER
from finetune.run.folder import read_metrics
from finetune.run.manifest import write_atomically
from finetune.run.read_back import read_record

MAX_FOLDS = 1000

Train = Callable[[TrainArgs, ExitStack], None]  # `_train`, handed in as train.py lies a floor above


def cross_validate(args: TrainArgs, folds: int, train: Train) -> None:
    """Call it on every rank."""
    with together():
        require(2 <= folds <= MAX_FOLDS, "--folds", f"must be from 2 to {MAX_FOLDS}, not {folds}")
        require(bool(args.run_dir), "run_dir", "is missing. Name a folder for the folds")
        for key in ("no_eval", "eval_fold"):
            require(not getattr(args, key), key, "cannot be used with `finetune cv`. Remove it")
    if args.data.eval_instruct_data or args.data.eval_fraction:
        say("The folds take the place of `data.eval_instruct_data` and `data.eval_fraction`")

    with together():
        args = _with_one_commit(args)
    runs = [_fold_args(args, fold, folds) for fold in range(1, folds + 1)]
    for run in runs:
        say(f"Fold {run.eval_fold} of {folds}")
        with ExitStack() as exit_stack:
            train(run, exit_stack)
        gc.collect()  # a sharded model refers to itself, and would still hold its memory
    with together():
        if get_rank() == 0:
            _summarise(Path(args.run_dir).expanduser(), [Path(run.run_dir).expanduser() for run in runs])


def _with_one_commit(args: TrainArgs) -> TrainArgs:
    """All folds must divide the same rows, even if a data set on the Hub changes between two of them."""
    args = deepcopy(args)
    args.data.eval_instruct_data = ""
    first = Path(args.run_dir, "fold_1", "run.json").expanduser()
    if first.is_file():
        stored = read_record(first).settings.get("data.hub_commits", [])
        args.data.hub_commits = [*stored, *args.data.hub_commits]
    return with_hub_commits(args)


def _fold_args(args: TrainArgs, fold: int, folds: int) -> TrainArgs:
    name = f"fold_{fold}"
    args = deepcopy(args)
    args.eval_fold = fold
    args.data.eval_fraction = 1 / folds
    args.run_dir = str(Path(args.run_dir, name))
    if args.ckpt_store:
        args.ckpt_store = f"{args.ckpt_store.rstrip('/')}/{name}"
    if args.wandb.run_name:
        args.wandb.run_name = f"{args.wandb.run_name}/{name}"
    return args


def _summarise(folder: Path, runs: list[Path]) -> None:
    scores = [_report_fold(run) for run in runs]
    losses = [score["eval_loss"] for score in scores]
    mean = statistics.mean(losses)
    spread = statistics.stdev(losses)
    say(f"Mean {mean:.4f}, standard deviation {spread:.4f}")
    summary = {"version": 1, "mean": mean, "standard_deviation": spread, "folds": scores}
    write_atomically(folder / "cv.json", json.dumps(summary, indent=2).encode() + b"\n")


def _report_fold(run: Path) -> dict[str, Any]:
    """Shows and gives its score: at its best step if it was stopping early, or else at its last."""
    losses = {row["step"]: row["eval_loss"] for row in read_metrics(run, "eval")}
    marker = run / "checkpoints" / MARKER
    step = json.loads(marker.read_bytes())["step"] if marker.exists() else max(losses)
    before = losses[min(losses)]
    after = losses[step]
    require(None not in (before, after), run.name, "has an eval loss that is not finite. Lower `optim.lr`")
    say(f"{run.name}: eval loss {after:.4f} at step {step}, from {before:.4f}")
    return {"step": step, "eval_loss": after, "eval_loss_before": before}

"""Cross-validation: an ordinary run for each fold, and their scores."""

import statistics
from copy import deepcopy
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs, require
from finetune.data.dataset import with_hub_commits
from finetune.inference.terminal import say
from finetune.ranks.distributed import get_rank, together
from finetune.tuning import runner
from finetune.tuning.runner import Train

MAX_FOLDS = 1000


def cross_validate(args: TrainArgs, folds: int, train: Train) -> None:
    """Call it on every rank."""
    with together():
        require(2 <= folds <= MAX_FOLDS, "--folds", f"must be from 2 to {MAX_FOLDS}, not {folds}")
        require(bool(args.run_dir), "run_dir", "is missing. Name a folder for the folds")
        for key in ("no_eval", "eval_fold"):
            require(not getattr(args, key), key, "cannot be used with `finetune cv`. Remove it")
    if args.data.eval_instruct_data or args.data.eval_fraction:
        say("The folds take the place of `data.eval_instruct_data` and `data.eval_fraction`")

    args = deepcopy(args)
    args.data.eval_instruct_data = ""
    runs = []
    for fold in range(1, folds + 1):
        begun = runner.inner_records(args.run_dir, "fold_1")
        with together():
            args = with_hub_commits(runner.with_common_choices(args, begun))
        say(f"Fold {fold} of {folds}")
        runs.append(_fold_args(args, fold, folds))
        runner.train_and_free(runs[-1], train)
    with together():
        if get_rank() == 0:
            _summarise(Path(args.run_dir).expanduser(), [Path(run.run_dir).expanduser() for run in runs])


def _fold_args(args: TrainArgs, fold: int, folds: int) -> TrainArgs:
    args = runner.inner_run(args, f"fold_{fold}")
    args.eval_fold = fold
    args.data.eval_fraction = 1 / folds
    return args


def _summarise(folder: Path, runs: list[Path]) -> None:
    scores = [_report_fold(run) for run in runs]
    losses = [score["eval_loss"] for score in scores]
    mean = statistics.mean(losses)
    spread = statistics.stdev(losses)
    say(f"Mean {mean:.4f}, standard deviation {spread:.4f}")
    runner.write_json(folder / "cv.json", {"mean": mean, "standard_deviation": spread, "folds": scores})


def _report_fold(run: Path) -> dict[str, Any]:
    score = runner.score_of(run)
    before, after = score["eval_loss_before"], score["eval_loss"]
    require(None not in (before, after), run.name, "has an eval loss that is not finite. Lower `optim.lr`")
    say(f"{run.name}: eval loss {after:.4f} at step {score['step']}, from {before:.4f}")
    return score

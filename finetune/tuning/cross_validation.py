"""Cross-validation: an ordinary run for each fold, and their scores."""

import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs, require
from finetune.data.dataset import with_hub_commits
from finetune.inference.terminal import say
from finetune.ranks.distributed import get_rank, together
from finetune.run.changes import with_stored_choices
from finetune.tuning import runner

MAX_FOLDS = 1000


def cross_validate(args: TrainArgs, folds: int, vet: runner.Vet, train: runner.Train) -> None:
    """Call it on every rank."""
    with together():
        require(2 <= folds <= MAX_FOLDS, "--folds", f"must be from 2 to {MAX_FOLDS}, not {folds}")
        require(not args.eval_fold, "eval_fold", "cannot be used with `finetune cv`. Remove it")
    if args.data.eval_instruct_data or args.data.eval_fraction:
        say("The folds take the place of `data.eval_instruct_data` and `data.eval_fraction`")
    args = replace(args, data=replace(args.data, eval_instruct_data="", eval_fraction=1 / folds))

    begun = runner.begun_runs(args, "fold_*")
    with together():
        args = with_hub_commits(with_stored_choices(args, next(iter(begun.values()))) if begun else args)
    runs = [runner.inner_run(replace(args, eval_fold=fold), f"fold_{fold}") for fold in range(1, folds + 1)]
    runner.vet_all(runs, vet)
    runner.train_in_turn(runs, vet, partial(runner.train_and_free, train=train))
    with together():
        if get_rank() == 0:
            _summarise(Path(args.run_dir).expanduser(), runs)


def _summarise(folder: Path, runs: list[TrainArgs]) -> None:
    scores = [_report_fold(run) for run in runs]
    losses = [score["eval_loss"] for score in scores]
    mean = statistics.mean(losses)
    spread = statistics.stdev(losses)
    say(f"Mean {mean:.4f}, standard deviation {spread:.4f}")
    runner.write_json(folder / "cv.json", {"mean": mean, "standard_deviation": spread, "folds": scores})


def _report_fold(args: TrainArgs) -> dict[str, Any]:
    """The best of several scores is optimistic, so it counts only for a run that stops by them."""
    run = Path(args.run_dir).expanduser()
    score = runner.score_of(run, at_best=bool(args.early_stopping.patience))
    before, after = score["eval_loss_before"], score["eval_loss"]
    require(None not in (before, after), run.name, "has an eval loss that is not finite. Lower `optim.lr`")
    say(f"{run.name}: eval loss {after:.4f} at step {score['step']}, from {before:.4f}")
    return score

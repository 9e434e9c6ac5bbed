"""`finetune cv`: an ordinary run for each fold, and their scores."""

import statistics
from dataclasses import replace

from finetune.args import TrainArgs
from finetune.commands import series
from finetune.commands.series import folder_of
from finetune.console import say
from finetune.data.dataset import with_hub_commits
from finetune.errors import require
from finetune.ranks.group import fail_on_all_ranks, join_ranks
from finetune.run.settings import with_stored_choices

MAX_FOLDS = 1000


def cv(config: str, *, folds: int = 5, **overrides: str) -> None:
    """Hold each fold of the data out in turn, train, and score on it. Any key can be overridden.

    Args:
        folds: how many parts the data is split into.

    Example:
        finetune cv config.yaml --folds 5
    """
    join_ranks()
    with fail_on_all_ranks():
        args = TrainArgs.load(config, overrides)
        require(2 <= folds <= MAX_FOLDS, "--folds", f"must be from 2 to {MAX_FOLDS}, not {folds}")
        require(not args.eval_fold, "eval_fold", "cannot be used with `finetune cv`. Remove it")
    if args.data.eval_instruct_data or args.data.eval_fraction:
        say("The folds take the place of `data.eval_instruct_data` and `data.eval_fraction`")
    args = replace(args, data=replace(args.data, eval_instruct_data="", eval_fraction=1 / folds))

    begun = series.begun_runs(args, "fold_*")
    with fail_on_all_ranks():
        args = with_hub_commits(with_stored_choices(args, next(iter(begun.values()))) if begun else args)
    runs = [
        series.in_subfolder(replace(args, eval_fold=fold), f"fold_{fold}") for fold in range(1, folds + 1)
    ]
    series.run_all(runs, series.train_one, lambda: _summarise(runs), same_eval=False)


def _summarise(runs: list[TrainArgs]) -> None:
    scores = []
    for args in runs:
        run = folder_of(args)
        # The best of several evaluations is optimistic, so use it only if the run has early stopping.
        score = series.score_of(run, at_best=bool(args.early_stopping.patience))
        before, after = score["eval_loss_before"], score["eval_loss"]
        require(
            None not in (before, after), run.name, "has an eval loss that is not finite. Lower `optim.lr`"
        )
        say(f"{run.name}: eval loss {after:.4f} at step {score['step']}, from {before:.4f}")
        scores.append(score)
    losses = [score["eval_loss"] for score in scores]
    mean, spread = statistics.mean(losses), statistics.stdev(losses)
    say(f"Mean {mean:.4f}, standard deviation {spread:.4f}")
    series.write_result(run.parent / "cv.json", {"mean": mean, "standard_deviation": spread, "folds": scores})

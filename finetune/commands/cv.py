"""`finetune cv`: an ordinary run for each fold, and their scores."""

from collections.abc import Callable

from finetune.args import TrainArgs
from finetune.commands import import_train
from finetune.commands.sweep import vet
from finetune.ranks.group import fail_on_all_ranks, join_ranks
from finetune.run.stopping import exiting_when_stopped
from finetune.tuning.sweep import cross_validate


def cv(config: str, *, folds: int = 5, **overrides: str) -> None:
    """Hold each fold of the data out in turn, train, and score on it. Any key can be overridden.

    Args:
        folds: how many parts the data is dealt into.

    Example:
        finetune cv config.yaml --folds 5
    """
    join_ranks()
    with fail_on_all_ranks():
        args = TrainArgs.load(config, overrides)
    with exiting_when_stopped():
        cross_validate(args, folds, vet, import_train()._train)


def command(_: object) -> Callable[..., None]:
    return cv

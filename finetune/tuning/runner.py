"""What `cv` and `sweep` share: ordinary runs inside one folder, trained in turn, and their scores."""

import gc
import json
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs
from finetune.ranks.distributed import from_all_ranks, get_rank, together
from finetune.run.best import MARKER
from finetune.run.changes import with_stored_data_choices
from finetune.run.folder import read_metrics
from finetune.run.manifest import write_atomically
from finetune.run.read_back import read_record
from finetune.run.record import Record

ACCURACY = "eval_rewards/accuracies"  # of a run on preference pairs

Train = Callable[[TrainArgs, ExitStack], None]  # `_train`, handed in as train.py lies a floor above


def inner_run(args: TrainArgs, name: str) -> TrainArgs:
    args = deepcopy(args)
    args.run_dir = str(Path(args.run_dir, name))
    if args.ckpt_store:
        args.ckpt_store = f"{args.ckpt_store.rstrip('/')}/{name}"
    if args.wandb.run_name:
        args.wandb.run_name = f"{args.wandb.run_name}/{name}"
    return args


def inner_records(run_dir: str, pattern: str) -> dict[str, Record]:
    """By the name of each run that has begun. Call it on every rank: each gets what rank 0 finds."""
    with together():
        paths = sorted(Path(run_dir).expanduser().glob(f"{pattern}/run.json")) if get_rank() == 0 else []
        records = {path.parent.name: read_record(path) for path in paths}
    return from_all_ranks(records)[0]


def with_common_choices(args: TrainArgs, begun: dict[str, Record]) -> TrainArgs:
    """What the settings leave open, such as the Hub's commit or the length, is as the first run chose it."""
    return with_stored_data_choices(args, next(iter(begun.values()))) if begun else args


def train_and_free(args: TrainArgs, train: Train) -> None:
    gc.collect()  # the last run's sharded model refers to itself, and would still hold its memory
    with ExitStack() as exit_stack:
        train(args, exit_stack)


def score_of(run: Path) -> dict[str, Any]:
    """At its best step if it was stopping early, or else at its last. A loss that is not finite is None."""
    rows = {row["step"]: row for row in read_metrics(run, "eval")}
    marker = run / "checkpoints" / MARKER
    step = json.loads(marker.read_bytes())["step"] if marker.exists() else max(rows)
    score = {"step": step, "eval_loss": rows[step]["eval_loss"]}
    score["eval_loss_before"] = rows[min(rows)]["eval_loss"]
    if ACCURACY in rows[step]:
        score[ACCURACY] = rows[step][ACCURACY]
    return score


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"version": 1, **content}, indent=2).encode() + b"\n")

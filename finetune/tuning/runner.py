"""What `cv` and `sweep` share: runs in one folder that have the same data and settings, and their scores."""

import gc
import json
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from finetune.args import TrainArgs, require
from finetune.errors import SettingError, SharedError, UserError
from finetune.inference.terminal import say
from finetune.monitoring.console import recorded_log
from finetune.ranks.distributed import from_all_ranks, get_rank, get_world_size, together
from finetune.ranks.layouts import fit_degrees
from finetune.run import eval_history
from finetune.run.best import MARKER
from finetune.run.changes import changed_settings
from finetune.run.folder import read_metrics
from finetune.run.manifest import write_atomically
from finetune.run.places import require_sound_places
from finetune.run.read_back import read_record
from finetune.run.record import Record, dotted_settings

ACCURACY = "eval_rewards/accuracies"  # of a run on preference pairs
# One run may change these as it goes on. Its score could then not stand beside the others'.
DECIDE_THE_SCORE = (
    *("max_steps", "epochs", "packs_per_step", "resume.path", "resume.load"),
    *("eval_freq", "early_stopping.patience", "early_stopping.min_delta"),
)


class Vetted(NamedTuple):
    eval_data: str  # a digest of what the run is scored on. Empty if there is none
    earlier: Record | None  # of the run that is already there, on disk or in the store
    args: TrainArgs  # with what they left to the data filled in
    hub_commit: str | None


Vet = Callable[[TrainArgs], Vetted]  # raises what training would
Train = Callable[[TrainArgs, ExitStack], None]  # `_train`, handed in as train.py lies a floor above


def inner_run(args: TrainArgs, name: str) -> TrainArgs:
    args = deepcopy(args)
    args.run_dir = str(Path(args.run_dir, name))
    if args.ckpt_store:
        args.ckpt_store = f"{args.ckpt_store.rstrip('/')}/{name}"
    if args.wandb.run_name:
        args.wandb.run_name = f"{args.wandb.run_name}/{name}"
    return args


def begun_runs(args: TrainArgs, pattern: str) -> dict[str, Record]:
    """By the name of their folder in `run_dir`. Call it on every rank: each gets what rank 0 finds."""
    with together():
        require(bool(args.run_dir), "run_dir", "is missing. Name a folder for the runs")
        require_sound_places(args)
        paths = sorted(Path(args.run_dir).expanduser().glob(f"{pattern}/run.json")) if get_rank() == 0 else []
        records = {path.parent.name: read_record(path) for path in paths}
    return from_all_ranks(records)[0]


def differences(args: TrainArgs, record: Record) -> list[str]:
    data_ranks = fit_degrees(args.parallel, get_world_size()).data_ranks
    now = dotted_settings(args)
    now["packs_per_step"] = args.packs_per_step or args.batch_size * args.num_microbatches * data_ranks
    changes = changed_settings(args, record)
    for key in DECIDE_THE_SCORE:
        if record.settings[key] != now[key]:
            changes[key] = f"`{key}` was {json.dumps(record.settings[key])} and is now {json.dumps(now[key])}"
    return list(changes.values())


def vet_all(runs: list[TrainArgs], vet: Vet) -> list[str]:
    """Returns the digest of each run's eval data. The first settles the length and the model's commit."""
    digests = []
    with recorded_log() as log:
        for args in runs:
            vetted = _vet_one(args, vet)
            digests.append(vetted.eval_data)
            for other in runs[1:]:
                other.model_revision = vetted.hub_commit or ""
            for other in runs:
                if not (other.max_steps or other.epochs):
                    other.max_steps, other.epochs = vetted.args.max_steps, vetted.args.epochs
    for warning in dict.fromkeys(log.getvalue().splitlines()):
        say(f"Warning: {warning}")
    return digests


def train_in_turn(runs: list[TrainArgs], vet: Vet, train: Callable[[TrainArgs], None]) -> None:
    """Files may be edited meanwhile, so each run waits until the one before is found to match them still."""
    for index, args in enumerate(runs):
        if index:
            with recorded_log():
                _vet_one(runs[index - 1], vet)
        say(f"\nRun {index + 1} of {len(runs)}: {Path(args.run_dir).name}")
        train(args)


def _vet_one(args: TrainArgs, vet: Vet) -> Vetted:
    try:
        vetted = vet(args)
        with together():
            _require_comparable(args, vetted)
    except UserError as error:
        raise SharedError(f"At {Path(args.run_dir).name}: {error}") from error
    return vetted


def _require_comparable(args: TrainArgs, vetted: Vetted) -> None:
    require(not args.no_eval, "no_eval", "leaves nothing to compare. Remove it")
    require(args.resume.strict, "resume.strict", "must be true, so that the runs can be compared")
    if not vetted.eval_data:
        raise UserError("there is no eval data that is not trained on, so nothing can be compared")
    if not vetted.earlier:
        return
    changes = differences(args, vetted.earlier)
    if vetted.earlier.extra.get(eval_history.KEY, {}).get("fingerprint") not in (None, vetted.eval_data):
        changes.append("the eval data changed")
    if changes:
        problem = f"holds runs that cannot be compared with these: {'; '.join(changes)}"
        raise SettingError("run_dir", f"{problem}. Undo the change, or choose another folder")


def train_and_free(args: TrainArgs, train: Train) -> None:
    gc.collect()  # the last run's sharded model refers to itself, and would still hold its memory
    with ExitStack() as exit_stack:
        train(args, exit_stack)


def score_of(run: Path, at_best: bool = True) -> dict[str, Any]:
    """At its best step if it has one, or else at its last. A loss that is not finite is None."""
    rows = {row["step"]: row for row in read_metrics(run, "eval")}
    marker = run / "checkpoints" / MARKER
    step = json.loads(marker.read_bytes())["step"] if at_best and marker.exists() else max(rows)
    score = {"step": step, "eval_loss": rows[step]["eval_loss"]}
    score["eval_loss_before"] = rows[min(rows)]["eval_loss"]
    if ACCURACY in rows[step]:
        score[ACCURACY] = rows[step][ACCURACY]
    return score


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"version": 1, **content}, indent=2).encode() + b"\n")

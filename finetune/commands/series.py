"""The runner of `cv` and `sweep`: several ordinary runs in one folder, whose scores can be compared.

Every rank calls these functions.
"""

import gc
import json
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs
from finetune.commands import import_train
from finetune.commands.check import Checked, dry_run
from finetune.console import recorded_log, say
from finetune.errors import SharedError, UserError, require
from finetune.files import json_bytes, read_json, write_atomically
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_device, get_rank, get_world_size
from finetune.ranks.hardware import resolve_compile, resolve_dtype
from finetune.ranks.mesh import fit_degrees
from finetune.run.folder import require_sound_places
from finetune.run.record import EVAL_HISTORY_KEY, MARKER, Record, dotted_settings, read_record
from finetune.run.settings import changed_settings
from finetune.run.stopping import exiting_when_stopped
from finetune.run_dir import read_metrics

VERSION = 1  # the format version of cv.json, sweep.json and point.json
ACCURACY = "eval_rewards/accuracies"  # the metric for the share of preference pairs ranked rightly
# A lone run may change these settings on resuming, but its score would no longer compare with the others'.
DECIDE_THE_SCORE = (
    *("max_steps", "epochs", "packs_per_step", "resume.path", "resume.load"),
    *("eval_freq", "early_stopping.patience", "early_stopping.min_delta"),
)


def folder_of(args: TrainArgs) -> Path:
    return Path(args.run_dir).expanduser()


def in_subfolder(args: TrainArgs, name: str) -> TrainArgs:
    args = deepcopy(args)
    args.run_dir = str(Path(args.run_dir, name))
    if args.ckpt_store:
        args.ckpt_store = f"{args.ckpt_store.rstrip('/')}/{name}"
    if args.wandb.run_name:
        args.wandb.run_name = f"{args.wandb.run_name}/{name}"
    return args


def begun_runs(args: TrainArgs, pattern: str) -> dict[str, Record]:
    """The records of the runs already started in `run_dir`, by folder name, as rank 0 sees them."""
    with fail_on_all_ranks():
        require(bool(args.run_dir), "run_dir", "is missing. Name a folder for the runs")
        require_sound_places(args)
        paths = sorted(folder_of(args).glob(f"{pattern}/run.json")) if get_rank() == 0 else []
        records = {path.parent.name: read_record(path) for path in paths}
    return from_all_ranks(records)[0]


def differences(args: TrainArgs, record: Record) -> list[str]:
    """Describes each setting that differs between `args` and the stored run and would change the score."""
    data_ranks = fit_degrees(args.parallel, get_world_size()).data_ranks
    now = dotted_settings(args)
    now["packs_per_step"] = args.packs_per_step or args.batch_size * args.num_microbatches * data_ranks
    if args.reinforcement.is_on:  # all of a step's prompts are one pack
        now["packs_per_step"] = 1
    changes = changed_settings(args, record)
    for key in DECIDE_THE_SCORE:
        if record.settings[key] != now[key]:
            changes[key] = f"`{key}` was {json.dumps(record.settings[key])} and is now {json.dumps(now[key])}"
    return list(changes.values())


def train_one(args: TrainArgs) -> None:
    gc.collect()  # frees the previous run's sharded model, which reference cycles keep alive
    with ExitStack() as exit_stack:
        import_train()._train(args, exit_stack)


def run_all(
    runs: list[TrainArgs], train: Callable[[TrainArgs], None], summarise: Callable[[], None], same_eval: bool
) -> None:
    """Checks every run before any trains. With `same_eval`, all must be scored on the same tokens."""
    with recorded_log() as log:
        first = _check(runs[0])
        for args in runs:  # if no length was set, every run uses the one chosen for the first
            if not (args.max_steps or args.epochs):
                args.max_steps, args.epochs = first.args.max_steps, first.args.epochs
        for args in runs[1:]:
            args.model_revision = first.hub_commit or ""
            if _check(args).eval_fingerprint != first.eval_fingerprint and same_eval:
                names = f"{folder_of(runs[0]).name} and {folder_of(args).name}"
                raise SharedError(
                    f"{names} would be scored on different rows or tokens, so they cannot be compared"
                )
    for warning in dict.fromkeys(log.getvalue().splitlines()):
        say(f"Warning: {warning}")

    with exiting_when_stopped():
        for index, args in enumerate(runs):
            if index:  # catches data files that were edited while the previous run trained
                with recorded_log():
                    _check(runs[index - 1])
            say(f"\nRun {index + 1} of {len(runs)}: {folder_of(args).name}")
            train(args)
    with fail_on_all_ranks():
        if get_rank() == 0:
            summarise()


def _check(args: TrainArgs) -> Checked:
    try:
        checked = dry_run(args, get_world_size())
        with fail_on_all_ranks():
            resolve_compile(args.compile, get_device(), resolve_dtype(args.param_dtype, get_device()))
            require(not args.no_eval, "no_eval", "leaves nothing to compare. Remove it")
            require(args.resume.strict, "resume.strict", "must be true, so that the runs can be compared")
            if not checked.eval_fingerprint:
                raise UserError("there is no eval data that is not trained on, so nothing can be compared")
            if checked.earlier:
                _require_unchanged(args, checked.eval_fingerprint, checked.earlier)
    except UserError as error:
        raise SharedError(f"At {folder_of(args).name}: {error}") from error
    return checked


def _require_unchanged(args: TrainArgs, eval_fingerprint: str, earlier: Record) -> None:
    changes = differences(args, earlier)
    if earlier.extra.get(EVAL_HISTORY_KEY, {}).get("fingerprint") not in (None, eval_fingerprint):
        changes.append("the eval data changed")
    problem = f"holds runs that cannot be compared with these: {'; '.join(changes)}"
    require(not changes, "run_dir", f"{problem}. Undo the change, or choose another folder")


def score_of(run: Path, at_best: bool = True) -> dict[str, Any]:
    """The run's eval scores at its best step (if `at_best`), or else its last. A non-finite loss is None."""
    rows = {row["step"]: row for row in read_metrics(run, "eval")}
    best = read_json(run / "checkpoints" / MARKER) if at_best else {}
    step = best.get("step", max(rows))
    score = {
        "step": step,
        "eval_loss": rows[step]["eval_loss"],
        "eval_loss_before": rows[min(rows)]["eval_loss"],
    }
    if ACCURACY in rows[step]:
        score[ACCURACY] = rows[step][ACCURACY]
    return score


def write_result(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json_bytes({"version": VERSION, **content}))

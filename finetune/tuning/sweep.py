"""`sweep` and `cv`: several ordinary runs in one folder, and a table of their scores."""

import gc
import itertools
import json
import math
import re
import shlex
import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_origin

from finetune.args import TrainArgs, require
from finetune.config import choices_of, setting_types
from finetune.console import recorded_log, say
from finetune.data.dataset import with_hub_commits
from finetune.errors import SettingError, SharedError, UserError
from finetune.files import read_json, write_atomically
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank, get_world_size
from finetune.ranks.mesh import fit_degrees
from finetune.run.folder import require_sound_places
from finetune.run.record import (
    EVAL_HISTORY_KEY,
    MARKER,
    Record,
    dotted_settings,
    read_record,
)
from finetune.run.settings import changed_settings, with_stored_choices, with_stored_data_choices
from finetune.run.stopping import Diverged
from finetune.run_dir import read_metrics

# --- From flags such as `--optim.lr 1e-4,3e-4` to the settings of each point of a sweep.

MAX_POINTS = 100


@dataclass
class Point:
    values: dict[str, Any]  # of the swept settings
    args: TrainArgs

    @property
    def name(self) -> str:
        return ",".join(f"{key}={spelt(value)}" for key, value in sorted(self.values.items()))


def spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def grid_of(config: str, overrides: Mapping[str, Any]) -> list[Point]:
    axes = {key: _split(key, text) for key, text in overrides.items() if _is_swept(key, text)}
    if not axes:
        TrainArgs.load(config, overrides)  # a mistyped key is the likelier cause
        raise UserError(
            "No setting has several values. Give some, as in `--optim.lr 1e-4,3e-4`. "
            "Commas split only numbers, booleans and choices"
        )
    size = math.prod(map(len, axes.values()))
    if size > MAX_POINTS:
        raise UserError(f"The grid has {size:,} points, and the limit is {MAX_POINTS}. Give fewer values")

    points: list[Point] = []
    for texts in itertools.product(*axes.values()):
        args = TrainArgs.load(config, {**overrides, **dict(zip(axes, texts, strict=True))})
        settings = dotted_settings(args)
        point = Point({key: settings[key] for key in axes}, args)
        if point in points:
            raise UserError(f"The grid has {point.name} twice. Give each value once")
        points.append(point)
    return points


def _is_swept(key: str, text: Any) -> bool:
    """In a text, a path or a list, a comma already has a meaning."""
    kinds = choices_of(setting_types(TrainArgs).get(key, str))
    takes_one_word = any(kind in (int, float, bool) or get_origin(kind) is Literal for kind in kinds)
    return takes_one_word and str not in kinds and isinstance(text, str) and "," in text


def _split(key: str, text: str) -> list[str]:
    values = [value.strip() for value in text.split(",")]
    require(all(values), f"--{key}", "has an empty value. Put no space after a comma, and none at the end")
    for value in values:
        is_part_of_a_number = re.match(r"0\d", value)  # as in 1,024 or 0,001
        require(not is_part_of_a_number, f"--{key}", "has a comma inside a number. Write 1024, or 0.001")
        require(not value.startswith("["), f"--{key}", "takes its values without brackets")
    return values


# --- What `cv` and `sweep` share: runs in one folder that have the same data and settings, and their scores.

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
    with fail_on_all_ranks():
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
        with fail_on_all_ranks():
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
    if vetted.earlier.extra.get(EVAL_HISTORY_KEY, {}).get("fingerprint") not in (None, vetted.eval_data):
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


# --- A sweep: an ordinary run for each point of a grid, and a table of their scores.

NOTE = "point.json"  # in the folder of a point that diverged


def run_sweep(points: list[Point], vet: Vet, train: Train) -> None:
    """Call it on every rank."""
    begun = begun_runs(points[0].args, "*=*")
    with fail_on_all_ranks():
        commits = _with_common_choices(points[0].args, begun).data.hub_commits
        for point in points:
            point.args.data.hub_commits = commits
            point.args = _with_common_choices(point.args, begun)
            point.args = inner_run(point.args, _folder_name(point, begun))

    say(f"Checking {len(points)} points")
    runs = [point.args for point in points]
    digests = vet_all(runs, vet)
    for point, digest in zip(points, digests, strict=True):
        if digest != digests[0]:
            raise SharedError(
                f"{points[0].name} and {point.name} would be scored on different rows or tokens, so "
                "their eval losses cannot be compared"
            )
    train_in_turn(runs, vet, partial(_train_point, train=train))
    with fail_on_all_ranks():
        if get_rank() == 0:
            _summarise_sweep(points)


def _with_common_choices(args: TrainArgs, begun: dict[str, Record]) -> TrainArgs:
    """What the settings leave open, such as the Hub's commit or the length, is as the first run chose it."""
    return with_hub_commits(with_stored_data_choices(args, next(iter(begun.values()))) if begun else args)


def _folder_name(point: Point, begun: dict[str, Record]) -> str:
    """A grid with more or fewer axes may have trained the same settings under another name."""
    for name in sorted(begun, key=lambda name: name != point.name):
        record = begun[name]
        has_values = all(record.settings.get(key) == value for key, value in point.values.items())
        if has_values and not differences(point.args, record):
            return name
    return point.name


def _folder(args: TrainArgs) -> Path:
    return Path(args.run_dir).expanduser()


def _has_diverged(args: TrainArgs) -> bool:
    """Only rank 0 is sure to know."""
    return bool(read_json(_folder(args) / NOTE).get("diverged"))


def _train_point(args: TrainArgs, train: Train) -> None:
    with fail_on_all_ranks():
        has_diverged = _has_diverged(args)
    if from_all_ranks(has_diverged)[0]:
        say(f"It diverged in an earlier start. To try it again, delete {_folder(args)}")
        return
    try:
        train_and_free(args, train)
    except Diverged as error:
        say(f"Failed: {error}")
        with fail_on_all_ranks():
            if get_rank() == 0:
                write_json(_folder(args) / NOTE, {"diverged": True})


def _result(point: Point) -> dict[str, Any]:
    folder = _folder(point.args)
    score = {"eval_loss": None} if _has_diverged(point.args) else score_of(folder)
    return {"run": folder.name, "settings": point.values, **score}


def _summarise_sweep(points: list[Point]) -> None:
    folder = _folder(points[0].args).parent
    results = [_result(point) for point in points]
    failed = [result for result in results if result["eval_loss"] is None]
    scored = [result for result in results if result not in failed]
    swept = points[0].values
    by_accuracy = any(key.startswith("preference.") for key in swept)  # these change what the loss measures
    scored.sort(key=lambda result: -result[ACCURACY] if by_accuracy else result["eval_loss"])
    best = scored[0] if scored else {}
    write_json(folder / "sweep.json", {"best": best.get("run"), "points": scored + failed})

    rows = [[*swept, "pairs ranked rightly" if by_accuracy else "eval loss", "at step"]]
    for result in scored:
        score = f"{result[ACCURACY]:.1%}" if by_accuracy else f"{result['eval_loss']:.4f}"
        rows.append([*map(spelt, result["settings"].values()), score, str(result["step"])])
    rows += [[*map(spelt, result["settings"].values()), "failed", ""] for result in failed]
    _say_table(rows)
    if not best:
        raise UserError("Every point diverged. Try lower values of `optim.lr`")
    if "preference.loss" in swept:
        say("Warning: each loss ranks a pair by its own reward. Compare the runs' answers too")
    before = best["eval_loss_before"]
    if not by_accuracy and before is not None and best["eval_loss"] >= before:
        say(f"Warning: no point beats the model that it started from ({before:.4f})")
    say(f"Best: {shlex.quote(str(folder / best['run']))}")


def _say_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say("")
    for row in rows:
        say("  ".join(map(str.ljust, row, widths)).rstrip())
    say("")


# --- Cross-validation: an ordinary run for each fold, and their scores.

MAX_FOLDS = 1000


def cross_validate(args: TrainArgs, folds: int, vet: Vet, train: Train) -> None:
    """Call it on every rank."""
    with fail_on_all_ranks():
        require(2 <= folds <= MAX_FOLDS, "--folds", f"must be from 2 to {MAX_FOLDS}, not {folds}")
        require(not args.eval_fold, "eval_fold", "cannot be used with `finetune cv`. Remove it")
    if args.data.eval_instruct_data or args.data.eval_fraction:
        say("The folds take the place of `data.eval_instruct_data` and `data.eval_fraction`")
    args = replace(args, data=replace(args.data, eval_instruct_data="", eval_fraction=1 / folds))

    begun = begun_runs(args, "fold_*")
    with fail_on_all_ranks():
        args = with_hub_commits(with_stored_choices(args, next(iter(begun.values()))) if begun else args)
    runs = [inner_run(replace(args, eval_fold=fold), f"fold_{fold}") for fold in range(1, folds + 1)]
    vet_all(runs, vet)
    train_in_turn(runs, vet, partial(train_and_free, train=train))
    with fail_on_all_ranks():
        if get_rank() == 0:
            _summarise_folds(Path(args.run_dir).expanduser(), runs)


def _summarise_folds(folder: Path, runs: list[TrainArgs]) -> None:
    scores = [_report_fold(run) for run in runs]
    losses = [score["eval_loss"] for score in scores]
    mean = statistics.mean(losses)
    spread = statistics.stdev(losses)
    say(f"Mean {mean:.4f}, standard deviation {spread:.4f}")
    write_json(folder / "cv.json", {"mean": mean, "standard_deviation": spread, "folds": scores})


def _report_fold(args: TrainArgs) -> dict[str, Any]:
    """The best of several scores is optimistic, so it counts only for a run that stops by them."""
    run = Path(args.run_dir).expanduser()
    score = score_of(run, at_best=bool(args.early_stopping.patience))
    before, after = score["eval_loss_before"], score["eval_loss"]
    require(None not in (before, after), run.name, "has an eval loss that is not finite. Lower `optim.lr`")
    say(f"{run.name}: eval loss {after:.4f} at step {score['step']}, from {before:.4f}")
    return score

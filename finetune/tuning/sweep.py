"""A sweep: an ordinary run for each point of a grid, and a table of their scores."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from finetune.args import TrainArgs, require
from finetune.data.dataset import with_hub_commits
from finetune.errors import SettingError, SharedError, UserError
from finetune.inference.terminal import say
from finetune.monitoring.console import recorded_log
from finetune.ranks.distributed import from_all_ranks, get_rank, get_world_size, together
from finetune.ranks.layouts import fit_degrees
from finetune.run.bad_steps import Diverged
from finetune.run.changes import changed_settings
from finetune.run.places import require_sound_places
from finetune.run.record import Record, dotted_settings
from finetune.tuning import runner
from finetune.tuning.grid import Point, spelt

NOTE = "point.json"  # in each point's folder: what it is scored on, and whether it diverged
# One run may change these as it goes on. Its score could then not stand beside the others'.
DECIDE_THE_SCORE = (
    *("max_steps", "epochs", "resume.path", "resume.load"),
    *("early_stopping.patience", "early_stopping.min_delta"),
)


class Vetted(NamedTuple):
    eval_data: str  # a digest of what the run is scored on. Empty if there is none
    earlier: Record | None  # of the run that is already there, on disk or in the store
    args: TrainArgs  # with what they left to the data filled in


Vet = Callable[[TrainArgs], Vetted]  # raises what training would


def run_sweep(points: list[Point], vet: Vet, train: runner.Train) -> None:
    """Call it on every rank."""
    first = points[0].args
    with together():
        require(bool(first.run_dir), "run_dir", "is missing. Name a folder for the sweep's runs")
        require_sound_places(first)
    begun = runner.inner_records(first.run_dir, "*=*")
    with together():
        commits = with_hub_commits(runner.with_common_choices(first, begun)).data.hub_commits
        for point in points:
            point.args = runner.with_common_choices(point.args, begun)
            point.args.data.hub_commits = commits
            point.args = runner.inner_run(point.args, _folder_name(point, begun))

    say(f"Checking {len(points)} points")
    eval_data = _vet_all(points, vet)
    for number, point in enumerate(points, 1):
        say(f"\nPoint {number} of {len(points)}: {point.name}")
        _train_point(point.args, eval_data, train)
    with together():
        if get_rank() == 0:
            _summarise(points)


def _folder_name(point: Point, begun: dict[str, Record]) -> str:
    """A grid with more or fewer axes may have trained the same settings under another name."""
    for name in sorted(begun, key=lambda name: name != point.name):
        record = begun[name]
        has_values = all(record.settings.get(key) == value for key, value in point.values.items())
        if has_values and not _differences(point.args, record):
            return name
    return point.name


def _differences(args: TrainArgs, record: Record) -> list[str]:
    data_ranks = fit_degrees(args.parallel, get_world_size()).data_ranks
    now = dotted_settings(args)
    now["packs_per_step"] = args.packs_per_step or args.batch_size * args.num_microbatches * data_ranks
    keys = [*DECIDE_THE_SCORE, "packs_per_step"]
    if args.early_stopping.patience:
        keys.append("eval_freq")
    changes = changed_settings(args, record)
    for key in keys:
        if record.settings[key] != now[key]:
            changes[key] = f"`{key}` was {json.dumps(record.settings[key])} and is now {json.dumps(now[key])}"
    return list(changes.values())


def _vet_all(points: list[Point], vet: Vet) -> str:
    """Returns the digest of the eval data, which all points share."""
    digests = []
    with recorded_log() as log:
        for point in points:
            try:
                vetted = vet(point.args)
                with together():
                    _require_comparable(point.args, vetted)
            except UserError as error:
                raise SharedError(f"At {point.name}: {error}") from error
            for other in points:  # a length that is left open is the first point's
                if not (other.args.max_steps or other.args.epochs):
                    other.args.max_steps, other.args.epochs = vetted.args.max_steps, vetted.args.epochs
            digests.append(vetted.eval_data)
            if vetted.eval_data != digests[0]:
                raise SharedError(
                    f"{points[0].name} and {point.name} would be scored on different rows or tokens, so "
                    "their eval losses cannot be compared. Hold the same rows out at every point, and let "
                    "each `seq_len` fit them all"
                )
    for warning in dict.fromkeys(log.getvalue().splitlines()):
        say(f"Warning: {warning}")
    return digests[0]


def _require_comparable(args: TrainArgs, vetted: Vetted) -> None:
    require(not args.no_eval, "no_eval", "leaves a sweep nothing to compare. Remove it")
    if not vetted.eval_data:
        raise UserError("a sweep compares eval losses, and there is no eval data. Set `data.eval_fraction`")
    if not vetted.earlier:
        return
    changes = _differences(args, vetted.earlier)
    if _read_note(args).get("eval_data", vetted.eval_data) != vetted.eval_data:
        changes.append("the eval data changed")
    if changes:
        raise SettingError(
            "run_dir",
            f"holds a sweep that differs from this one: {'; '.join(changes)}. "
            "Undo the change, or choose another folder",
        )


def _folder(args: TrainArgs) -> Path:
    return Path(args.run_dir).expanduser()


def _read_note(args: TrainArgs) -> dict[str, Any]:
    """Only rank 0 is sure to have it."""
    path = _folder(args) / NOTE
    if get_rank() > 0 or not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged. Delete it") from error


def _write_note(args: TrainArgs, eval_data: str, has_diverged: bool) -> None:
    with together():
        if get_rank() == 0:
            _folder(args).mkdir(parents=True, exist_ok=True)
            runner.write_json(_folder(args) / NOTE, {"eval_data": eval_data, "diverged": has_diverged})


def _train_point(args: TrainArgs, eval_data: str, train: runner.Train) -> None:
    with together():
        note = _read_note(args)
    if from_all_ranks(note)[0].get("diverged"):
        say(f"It diverged in an earlier start. To try it again, delete {_folder(args)}")
        return
    _write_note(args, eval_data, has_diverged=False)
    try:
        runner.train_and_free(args, train)
    except Diverged as error:
        say(f"Failed: {error}")
        _write_note(args, eval_data, has_diverged=True)


def _result(point: Point) -> dict[str, Any]:
    folder = _folder(point.args)
    score = {"eval_loss": None} if _read_note(point.args)["diverged"] else runner.score_of(folder)
    return {"run": folder.name, "settings": point.values, **score}


def _summarise(points: list[Point]) -> None:
    folder = _folder(points[0].args).parent
    results = [_result(point) for point in points]
    failed = [result for result in results if result["eval_loss"] is None]
    scored = [result for result in results if result not in failed]
    swept = points[0].values
    by_accuracy = any(key.startswith("preference.") for key in swept)  # these change what the loss measures
    scored.sort(key=lambda result: -result[runner.ACCURACY] if by_accuracy else result["eval_loss"])
    best = scored[0] if scored else {}
    runner.write_json(folder / "sweep.json", {"best": best.get("run"), "points": scored + failed})

    rows = [[*swept, "pairs ranked rightly" if by_accuracy else "eval loss", "at step"]]
    for result in scored:
        score = f"{result[runner.ACCURACY]:.1%}" if by_accuracy else f"{result['eval_loss']:.4f}"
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

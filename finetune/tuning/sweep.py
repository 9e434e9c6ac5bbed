"""A sweep: an ordinary run for each point of a grid, and a table of their scores."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs
from finetune.data.dataset import with_hub_commits
from finetune.errors import SharedError, UserError
from finetune.inference.terminal import say
from finetune.json_file import read_json
from finetune.ranks.distributed import from_all_ranks, get_rank, together
from finetune.run.bad_steps import Diverged
from finetune.run.changes import with_stored_data_choices
from finetune.run.record import Record
from finetune.tuning import runner
from finetune.tuning.grid import Point, spelt

NOTE = "point.json"  # in the folder of a point that diverged


def run_sweep(points: list[Point], vet: runner.Vet, train: runner.Train) -> None:
    """Call it on every rank."""
    begun = runner.begun_runs(points[0].args, "*=*")
    with together():
        commits = _with_common_choices(points[0].args, begun).data.hub_commits
        for point in points:
            point.args.data.hub_commits = commits
            point.args = _with_common_choices(point.args, begun)
            point.args = runner.inner_run(point.args, _folder_name(point, begun))

    say(f"Checking {len(points)} points")
    runs = [point.args for point in points]
    digests = runner.vet_all(runs, vet)
    for point, digest in zip(points, digests, strict=True):
        if digest != digests[0]:
            raise SharedError(
                f"{points[0].name} and {point.name} would be scored on different rows or tokens, so "
                "their eval losses cannot be compared"
            )
    runner.train_in_turn(runs, vet, partial(_train_point, train=train))
    with together():
        if get_rank() == 0:
            _summarise(points)


def _with_common_choices(args: TrainArgs, begun: dict[str, Record]) -> TrainArgs:
    """What the settings leave open, such as the Hub's commit or the length, is as the first run chose it."""
    return with_hub_commits(with_stored_data_choices(args, next(iter(begun.values()))) if begun else args)


def _folder_name(point: Point, begun: dict[str, Record]) -> str:
    """A grid with more or fewer axes may have trained the same settings under another name."""
    for name in sorted(begun, key=lambda name: name != point.name):
        record = begun[name]
        has_values = all(record.settings.get(key) == value for key, value in point.values.items())
        if has_values and not runner.differences(point.args, record):
            return name
    return point.name


def _folder(args: TrainArgs) -> Path:
    return Path(args.run_dir).expanduser()


def _has_diverged(args: TrainArgs) -> bool:
    """Only rank 0 is sure to know."""
    return bool(read_json(_folder(args) / NOTE).get("diverged"))


def _train_point(args: TrainArgs, train: runner.Train) -> None:
    with together():
        has_diverged = _has_diverged(args)
    if from_all_ranks(has_diverged)[0]:
        say(f"It diverged in an earlier start. To try it again, delete {_folder(args)}")
        return
    try:
        runner.train_and_free(args, train)
    except Diverged as error:
        say(f"Failed: {error}")
        with together():
            if get_rank() == 0:
                runner.write_json(_folder(args) / NOTE, {"diverged": True})


def _result(point: Point) -> dict[str, Any]:
    folder = _folder(point.args)
    score = {"eval_loss": None} if _has_diverged(point.args) else runner.score_of(folder)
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

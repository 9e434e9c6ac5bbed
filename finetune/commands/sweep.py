"""`finetune sweep`: a run for each combination of settings (a "point"), and a table of their scores."""

import itertools
import json
import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_origin

from finetune.args import TrainArgs
from finetune.commands import series
from finetune.commands.series import ACCURACY, folder_of
from finetune.config import choices_of, setting_types
from finetune.console import format_table, say
from finetune.data.dataset import with_hub_commits
from finetune.errors import UserError, require
from finetune.files import read_json
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank, join_ranks
from finetune.run.record import Record, dotted_settings
from finetune.run.settings import with_stored_data_choices
from finetune.run.stopping import Diverged

MAX_POINTS = 100
DIVERGED_FILE = "point.json"  # written in a sweep run's folder if its training diverged


@dataclass
class Point:
    values: dict[str, Any]  # this run's value for each swept setting
    args: TrainArgs

    @property
    def name(self) -> str:
        return ",".join(f"{key}={_as_text(value)}" for key, value in sorted(self.values.items()))


def sweep(config: str, **overrides: str) -> None:
    """Train once for each combination of the values given with commas, and name the best run.

    Example:
        finetune sweep config.yaml --optim.lr 1e-4,3e-4,1e-3 --lora.rank 8,32
    """
    join_ranks()
    with fail_on_all_ranks():
        points = grid_of(config, overrides)
    begun = series.begun_runs(points[0].args, "*=*")
    with fail_on_all_ranks():
        for point in points:
            # Every run of the sweep reuses the first run's automatic choices, such as the data's Hub commit.
            point.args.data.hub_commits = points[0].args.data.hub_commits
            if begun:
                point.args = with_stored_data_choices(point.args, next(iter(begun.values())))
            point.args = with_hub_commits(point.args)
            point.args = series.in_subfolder(point.args, _folder_name(point, begun))
    say(f"Checking {len(points)} points")
    series.run_all([point.args for point in points], _train_point, lambda: _summarise(points), same_eval=True)


def grid_of(config: str, overrides: Mapping[str, Any]) -> list[Point]:
    axes = {key: _split(key, text) for key, text in overrides.items() if _is_swept(key, text)}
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
    if not axes:
        raise UserError(
            "No setting has several values, as in `--optim.lr 1e-4,3e-4`. Texts and lists are not split"
        )
    return points


def _is_swept(key: str, text: Any) -> bool:
    """Whether `text` lists several values. In a text, path or list setting, commas belong to the value."""
    kinds = choices_of(setting_types(TrainArgs).get(key, str))
    takes_one_word = any(kind in (int, float, bool) or get_origin(kind) is Literal for kind in kinds)
    return takes_one_word and isinstance(text, str) and "," in text


def _split(key: str, text: str) -> list[str]:
    values = [value.strip() for value in text.split(",")]
    require(all(values), f"--{key}", "has an empty value. Put no space after a comma, and none at the end")
    require(
        not re.search(r"(^|,) *0\d", text), f"--{key}", "has a comma inside a number. Write 1024, or 0.001"
    )
    require("[" not in text, f"--{key}", "takes its values without brackets")
    return values


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _folder_name(point: Point, begun: dict[str, Record]) -> str:
    """The folder name for this run. Reuses an earlier sweep's run of the same settings, under any name."""
    for name in sorted(begun, key=lambda name: name != point.name):
        record = begun[name]
        has_values = all(record.settings.get(key) == value for key, value in point.values.items())
        if has_values and not series.differences(point.args, record):
            return name
    return point.name


def _has_diverged(args: TrainArgs) -> bool:
    """Whether the run is marked as diverged. Only rank 0 is sure to see the marker file."""
    return bool(read_json(folder_of(args) / DIVERGED_FILE).get("diverged"))


def _train_point(args: TrainArgs) -> None:
    with fail_on_all_ranks():
        has_diverged = _has_diverged(args)
    if from_all_ranks(has_diverged)[0]:
        return say(f"It diverged in an earlier start. To try it again, delete {folder_of(args)}")
    try:
        series.train_one(args)
    except Diverged as error:
        say(f"Failed: {error}")
        with fail_on_all_ranks():
            if get_rank() == 0:
                series.write_result(folder_of(args) / DIVERGED_FILE, {"diverged": True})


def _summarise(points: list[Point]) -> None:
    scored: list[dict[str, Any]] = []
    failed: list[dict[str, Any]] = []
    for point in points:
        run = folder_of(point.args)
        score = {"eval_loss": None} if _has_diverged(point.args) else series.score_of(run)
        results = failed if score["eval_loss"] is None else scored
        results.append({"run": run.name, "settings": point.values, **score})
    swept = points[0].values
    by_accuracy = any(key.startswith("preference.") for key in swept)  # their losses are not comparable
    scored.sort(key=lambda result: -result[ACCURACY] if by_accuracy else result["eval_loss"])
    best = scored[0] if scored else {}
    series.write_result(run.parent / "sweep.json", {"best": best.get("run"), "points": scored + failed})

    rows = [[*swept, "pairs ranked rightly" if by_accuracy else "eval loss", "at step"]]
    for result in scored:
        shown = f"{result[ACCURACY]:.1%}" if by_accuracy else f"{result['eval_loss']:.4f}"
        rows.append([*map(_as_text, result["settings"].values()), shown, str(result["step"])])
    rows += [[*map(_as_text, result["settings"].values()), "failed", ""] for result in failed]
    say(f"\n{format_table(rows)}\n")
    if not best:
        raise UserError("Every point diverged. Try lower values of `optim.lr`")
    if "preference.loss" in swept:
        say("Warning: each loss ranks a pair by its own reward. Compare the runs' answers too")
    if swept.keys() & {"reinforcement.rewards", "reinforcement.weights", "reinforcement.teacher"}:
        say("Warning: each run's loss is by its own rewards or teacher. Compare them with `eval --rewards`")
    before = best["eval_loss_before"]
    if not by_accuracy and before is not None and best["eval_loss"] >= before:
        say(f"Warning: no point beats the model that it started from ({before:.4f})")
    say(f"Best: {shlex.quote(str(run.parent / best['run']))}")

"""From flags such as `--optim.lr 1e-4,3e-4` to the settings of each point of a sweep."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_origin

from finetune.args import TrainArgs, require
from finetune.config import choices_of, load_config
from finetune.config_errors import setting_types
from finetune.errors import UserError
from finetune.run.record import dotted_settings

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
        load_config(config, overrides)  # a mistyped key is the likelier cause
        raise UserError(
            "No setting has several values. Give some, as in `--optim.lr 1e-4,3e-4`. "
            "Commas split only numbers, booleans and choices"
        )
    size = math.prod(map(len, axes.values()))
    if size > MAX_POINTS:
        raise UserError(f"The grid has {size:,} points, and the limit is {MAX_POINTS}. Give fewer values")

    points: list[Point] = []
    for texts in itertools.product(*axes.values()):
        args = load_config(config, {**overrides, **dict(zip(axes, texts, strict=True))})
        settings = dotted_settings(args)
        point = Point({key: settings[key] for key in axes}, args)
        if point in points:
            raise UserError(f"The grid has {point.name} twice. Give each value once")
        points.append(point)
    return points


def _is_swept(key: str, text: Any) -> bool:
    """In a text, a path or a list, a comma already has a meaning."""
    kinds = choices_of(setting_types().get(key, str))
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

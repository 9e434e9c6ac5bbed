"""Settings as they are being chosen, and the commented YAML file that holds them."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import yaml

from finetune.args import TrainArgs
from finetune.config import NULLS
from finetune.run.record import dotted_settings

COMMENT_COLUMN = 30


class Draft:
    """The settings so far, each with its reason. What the user gave always wins."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.chosen: dict[str, Any] = {"eval_freq": 1}  # a placeholder, since `patience` needs an `eval_freq`
        self.reasons: dict[str, str] = {}

    @property
    def args(self) -> TrainArgs:
        return TrainArgs.load(None, self.chosen | self.given)

    def set(self, key: str, value: Any, reason: str = "") -> None:
        if key not in self.given:
            self.chosen[key] = value
            self.reasons[key] = reason

    def unset(self, key: str) -> None:
        self.chosen.pop(key, None)

    def as_yaml(self) -> str:
        """The config file's text: the model and `run_dir` first, then the rest in `TrainArgs` order."""
        tree = asdict(self.args)
        first = {key: tree.pop(key) for key in ("model_id_or_path", "run_dir")}
        return "\n".join(self._lines(first | tree, "", dotted_settings(TrainArgs()))) + "\n"

    def _lines(self, tree: dict[str, Any], prefix: str, defaults: dict[str, Any]) -> list[str]:
        lines = []
        indent = "  " * prefix.count(".")
        for name, value in tree.items():
            key = prefix + name
            if isinstance(value, dict):
                inner = self._lines(value, f"{key}.", defaults)
                lines += [f"{indent}{_inline_yaml(name)}:", *inner] if inner else []
            elif key in self.chosen or key in self.given or key not in defaults or value != defaults[key]:
                line = f"{indent}{_inline_yaml(name)}: {_inline_yaml(value)}"
                reason = self.reasons.get(key) if value == self.chosen.get(key) else ""
                lines.append(f"{line:{COMMENT_COLUMN}}  # {reason}" if reason else line)
        return lines


def _inline_yaml(value: Any) -> str:
    """`value` as one line of YAML. A string is quoted unless every YAML parser would read it as a string."""
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline_yaml, value)) + "]"
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{_inline_yaml(name)}: {_inline_yaml(item)}" for name, item in value.items())
            + "}"
        )
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e6:
        value = int(value)
    needs_quotes = isinstance(value, str) and (
        value in NULLS or not re.fullmatch(r"[A-Za-z/][\w/.-]*", value)
    )
    text = yaml.safe_dump(
        value, default_style='"' if needs_quotes else None, allow_unicode=True, width=math.inf
    )
    return text.removesuffix("...\n").strip()

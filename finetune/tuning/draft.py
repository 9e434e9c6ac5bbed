"""Settings as they are being chosen, each with its reason, and the commented file that they make."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import yaml

from finetune.args import TrainArgs
from finetune.config import NULLS, load_config
from finetune.run.record import dotted_settings

COMMENT_COLUMN = 30
PLAIN = re.compile(r"[A-Za-z/][\w/.-]*")


class Draft:
    """What the user gave always wins."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.chosen: dict[str, Any] = {"eval_freq": 1}  # for now, since a given `patience` needs one
        self.reasons: dict[str, str] = {}

    @property
    def args(self) -> TrainArgs:
        return load_config(None, self.chosen | self.given)

    def is_given(self, *keys: str) -> bool:
        return any(key in self.given for key in keys)

    def set(self, key: str, value: Any, reason: str = "") -> None:
        if not self.is_given(key):
            self.chosen[key] = value
            self.reasons[key] = reason

    def unset(self, key: str) -> None:
        self.chosen.pop(key, None)

    def as_yaml(self) -> str:
        """In the order of the settings tree, after the two that name the model and the run."""
        tree = asdict(self.args)
        named = {key: tree.pop(key) for key in ("model_id_or_path", "run_dir")}
        lines = self._lines(named | tree, "", dotted_settings(TrainArgs()))
        return "\n".join(lines) + "\n"

    def _lines(self, tree: dict[str, Any], prefix: str, defaults: dict[str, Any]) -> list[str]:
        lines = []
        indent = "  " * prefix.count(".")
        for name, value in tree.items():
            key = prefix + name
            if isinstance(value, dict):
                inner = self._lines(value, f"{key}.", defaults)
                lines += [f"{indent}{_spelt(name)}:", *inner] if inner else []
            elif key in self.chosen or key in self.given or key not in defaults or value != defaults[key]:
                line = f"{indent}{_spelt(name)}: {_spelt(value)}"
                reason = self.reasons.get(key) if value == self.chosen.get(key) else ""
                lines.append(f"{line:{COMMENT_COLUMN}}  # {reason}" if reason else line)
        return lines


def _spelt(value: Any) -> str:
    """On one line. Text is quoted unless every reader of YAML would take it for text."""
    if isinstance(value, list):
        return "[" + ", ".join(map(_spelt, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_spelt(name)}: {_spelt(item)}" for name, item in value.items()) + "}"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e6:
        value = int(value)
    is_plain = not isinstance(value, str) or (PLAIN.fullmatch(value) and value not in NULLS)
    style = None if is_plain else '"'
    spelt = yaml.safe_dump(value, default_style=style, allow_unicode=True, width=math.inf)
    return spelt.removesuffix("...\n").strip()

"""All that is wrong in a tree of settings, at once, and what to write instead."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Any

from finetune.args import TrainArgs
from finetune.config_errors import dotted_keys, setting_types
from finetune.config_peers import Advice, advice_for, why_not_needed
from finetune.errors import SettingError, UserError, key_alone

MAX_SHOWN = 200
COMMAND_LINE = "command line"
VAGUE_NAMES = ("name", "path", "key", "data", "load", "loss", "steps", "enable")  # without their group

Convert = Callable[[Any, Any, str], Any]  # config.py's, which lies a floor above


def all_mistakes(
    first: UserError, tree: dict[str, Any], places: Mapping[str, str], origin: str, convert: Convert
) -> UserError:
    """`places` has the line of each dotted key, in the order in which they were given."""
    review = _Review(tree, places, origin, convert)
    sound = review.sound_part(tree, TrainArgs, "")
    review.check_ranges(sound)
    if not review.mistakes:
        return first
    position = {key: index for index, key in enumerate(places)}
    keys = sorted(review.mistakes, key=lambda key: position.get(review.given_as(key), len(places)))
    lines = [f"{review.place_of(key)}: {review.mistakes[key]}" for key in keys[:MAX_SHOWN]]
    if len(keys) > 1:
        count = len(keys) if len(keys) < MAX_SHOWN else f"{MAX_SHOWN} or more"
        lines.insert(0, f"{count} settings need mending. docs/settings.md lists all that there are.")
    return UserError("\n  ".join(lines))


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


class _Review:
    def __init__(
        self, tree: dict[str, Any], places: Mapping[str, str], origin: str, convert: Convert
    ) -> None:
        self.places, self.origin, self.convert = places, origin, convert
        self.given = {_last_part(key): value for key, value in _leaves(tree, "")}
        self.types = setting_types()
        self.mistakes: dict[str, UserError] = {}

    def given_as(self, key: str) -> str:
        """A flag may hold a whole group."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return key

    def place_of(self, key: str) -> str:
        return self.places.get(self.given_as(key), self.origin)

    def sound_part(self, group: dict[str, Any], kind: Any, prefix: str) -> dict[str, Any]:
        """Notes each unknown key and each value of the wrong type, and returns the rest."""
        kinds: dict[str, Any] = {field.name: field.type for field in fields(kind)}
        sound = {}
        for name, value in group.items():
            key = prefix + name
            if name not in kinds:
                self._note_unknown(key, value)
            elif is_dataclass(kinds[name]) and isinstance(value, dict):
                sound[name] = self.sound_part(value, kinds[name], f"{key}.")
            else:
                try:
                    self.convert(value, kinds[name] | None, key)  # an empty value asks for the default
                    sound[name] = value
                except SettingError as error:
                    # To others, `data` and `optim` are single values.
                    advice = self._advice(key, value) if key in ("data", "optim") else ""
                    self.mistakes[key] = SettingError(key, f"{error.problem}. {advice}") if advice else error
        return sound

    def check_ranges(self, sound: dict[str, Any]) -> None:
        """A rule between two settings may fail only because one was set aside, so it counts only alone."""
        while True:
            try:
                self.convert(sound, TrainArgs, "")
                return
            except SettingError as error:
                if error.problem.startswith(("must be a", "is a share")) or not self.mistakes:
                    self.mistakes.setdefault(error.key, error)
                group = sound
                for name in error.key.split(".")[:-1]:
                    group = group.get(name, {})
                if group.pop(_last_part(error.key), None) is None:
                    return
            except UserError:
                return

    def _note_unknown(self, key: str, value: Any) -> None:
        """In a group of another tool's, each key gets its own answer."""
        room = max(MAX_SHOWN - len(self.mistakes), 0)
        answers = {leaf: self._advice(leaf, item) for leaf, item in islice(_leaves(value, key), room)}
        if not answers:
            return
        is_one_matter = why_not_needed(_last_part(key)) or not any(answers.values())
        if is_one_matter and isinstance(value, dict) and key in self.places:
            answers = {key: self._advice(key, ...)}
        for leaf, answer in answers.items():
            problem = f"is not a setting. {answer or _nearest(leaf)}".rstrip()
            self.mistakes[leaf] = SettingError(key_alone(leaf), problem)

    def _advice(self, key: str, value: Any) -> str:
        name = _last_part(key)
        advice = advice_for(name, value, self.given)
        ours = [known for known in self.types if _last_part(known) == name]
        if not advice and ours and name not in VAGUE_NAMES:  # the right name in the wrong group
            advice = Advice({max(ours, key=len): value})
        if not advice:
            return ""
        is_empty = value is None or value in ("", "null", "None")
        if advice == Advice({}) or (is_empty and name != "adapter"):
            return "Remove it."
        sign = "--{} {}" if self.place_of(key) == COMMAND_LINE else "{}: {}"
        lines = [sign.format(ours, self._spelt(ours, item)) for ours, item in advice.settings.items()]
        write = "Write " + " and ".join(f"`{line}`" for line in lines) if lines else ""
        return " ".join(f"{sentence}." for sentence in (write, advice.note) if sentence)

    def _spelt(self, key: str, value: Any) -> str:
        """As it would be typed, if it is of the right type and cannot be a secret."""
        with suppress(SettingError):
            self.convert(value, self.types.get(key, str), key)
            items = [str(item) for item in value] if isinstance(value, list | tuple) else [str(value)]
            is_plain = all(re.fullmatch(r"[\w./~+-]{1,200}", item) for item in items)
            if is_plain and not key.startswith(("wandb.key", "mlflow.")):
                return f"[{','.join(items)}]" if isinstance(value, list | tuple) else items[0]
        return "..."


def _nearest(key: str) -> str:
    """Only a slip of the fingers. A looser match names a setting that means something else."""
    groups = [field.name for field in fields(TrainArgs)]
    nearest = get_close_matches(key, [*dotted_keys(), *groups], n=1, cutoff=0.8)
    return f"Did you mean `{nearest[0]}`?" if nearest else "See docs/settings.md."

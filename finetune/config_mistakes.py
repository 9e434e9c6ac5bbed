"""All that is wrong in a tree of settings, at once, and which settings to use instead."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Any

from finetune.args import TrainArgs
from finetune.config_errors import dotted_keys
from finetune.config_peers import NOTES, our_key, why_not_needed
from finetune.errors import SettingError, UserError, key_alone

MAX_SHOWN = 200
VAGUE_NAMES = ("name", "path", "key", "data", "load", "loss", "steps", "enable")  # without their group

Convert = Callable[[Any, Any, str], Any]  # config.py's, which lies a floor above


def all_mistakes(
    first: UserError, tree: dict[str, Any], places: Mapping[str, str], origin: str, convert: Convert
) -> UserError:
    """`places` has the line of each dotted key, in the order in which they were given."""
    review = _Review(places, origin, convert)
    sound = review.sound_part(tree, TrainArgs, "")
    review.check_ranges(sound)
    if not review.mistakes:
        return first
    position = {key: index for index, key in enumerate(places)}
    keys = sorted(review.mistakes, key=lambda key: position.get(review.given_as(key), len(places)))
    lines = [f"{review.place_of(key)}: {review.mistakes[key]}" for key in keys[:MAX_SHOWN]]
    if len(keys) > 1:
        count = len(keys) if len(keys) < MAX_SHOWN else f"{MAX_SHOWN} or more"
        lines.insert(0, f"{count} settings need fixing. docs/settings.md lists all that there are.")
    return UserError("\n  ".join(lines))


def _leaf_keys(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaf_keys(item, f"{key}.{name}" if key else str(name))
    else:
        yield key


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


class _Review:
    def __init__(self, places: Mapping[str, str], origin: str, convert: Convert) -> None:
        self.places, self.origin, self.convert = places, origin, convert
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
                    advice = _advice(key) if key in ("data", "optim") else ""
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
        answers = {leaf: _advice(leaf) for leaf in islice(_leaf_keys(value, key), room)}
        if not answers:
            return
        is_one_matter = why_not_needed(_last_part(key)) or not any(answers.values())
        if is_one_matter and isinstance(value, dict) and key in self.places:
            answers = {key: _advice(key)}
        for leaf, answer in answers.items():
            problem = f"is not a setting. {answer or _nearest(leaf)}".rstrip()
            self.mistakes[leaf] = SettingError(key_alone(leaf), problem)


def _advice(key: str) -> str:
    name = _last_part(key)
    if why := why_not_needed(name):
        return f"{why}."
    ours = our_key(name)
    if not ours and name not in VAGUE_NAMES:  # the right name in the wrong group
        ours = max((known for known in dotted_keys() if _last_part(known) == name), key=len, default="")
    if ours in NOTES:
        return f"Use `{ours}`. {NOTES[ours]}."
    return f"Use `{ours}`." if ours else ""


def _nearest(key: str) -> str:
    """Only a slip of the fingers. A looser match names a setting that means something else."""
    groups = [field.name for field in fields(TrainArgs)]
    nearest = get_close_matches(key, [*dotted_keys(), *groups], n=1, cutoff=0.8)
    return f"Did you mean `{nearest[0]}`?" if nearest else "See docs/settings.md."

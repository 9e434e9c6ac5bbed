"""Answers that are one of a small set of labels, and their spellings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

MAX_LABELS = 500
MAX_LABEL_CHARS = 80
MOST = 0.9  # a few odd answers do not change what the others are
# Where a label stands in a reply: it is the whole, or a text in the JSON of several columns.
WHOLE_REPLY = re.compile(r"(?P<key>)(?P<label>.+)", re.DOTALL)
JSON_MEMBER = re.compile(r'(?P<key>"(?:[^"\\]|\\.)*+": ")(?P<label>(?:[^"\\]|\\.)*+)')


def could_be_label(reply: str) -> bool:
    return len(reply) <= MAX_LABEL_CHARS and "\n" not in reply


def label_key(text: str) -> str:
    """The same for spellings that differ only in case, in spacing or in how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def are_few(replies: Counter[str]) -> bool:
    """Whether there are few enough different ones for labels: on average, each comes at least twice."""
    return len({label_key(reply) for reply in replies}) <= min(MAX_LABELS, replies.total() / 2)


def commonest_spellings(labels: Counter[str]) -> dict[str, str]:
    """By `label_key`."""
    spellings: dict[str, str] = {}
    for label, _ in labels.most_common():
        spellings.setdefault(label_key(label), label)
    return spellings


class Speller:
    """Gives a reply's labels the spelling that `data.spellings` lists."""

    def __init__(self, spellings: Sequence[str], is_json: bool) -> None:
        self.listed = set(spellings)
        self.by_key = {label_key(spelling): spelling for spelling in reversed(spellings)}
        self.places = JSON_MEMBER if is_json else WHOLE_REPLY

    def respell(self, reply: str, notes: set[str]) -> str:
        def spell(found: re.Match[str]) -> str:
            label = found["label"]
            if label in self.listed or not could_be_label(label.strip()):
                return found[0]
            spelling = self.by_key.get(label_key(label), label)
            if spelling != label:
                notes.add(f"the label `{label}` is read as `{spelling}`")
            return found["key"] + spelling

        return self.places.sub(spell, reply) if self.listed else reply

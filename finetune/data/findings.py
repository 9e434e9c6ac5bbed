"""What happened to rows, grouped by cause. problems.py words them."""

import re
from dataclasses import dataclass, field
from typing import Literal

# fatal: stops the run. bad: `on_error` decides. dropped: too long. rejected: marked so. note: still trained.
Kind = Literal["fatal", "bad", "dropped", "rejected", "note"]
EXAMPLES = 5


@dataclass
class Finding:
    kind: Kind
    cause: str
    count: int = 0
    places: list[tuple[int, int]] = field(default_factory=list)  # file index, line; for a note, the first few
    details: list[str] = field(default_factory=list)  # of the first few places

    def add(self, file: int, line: int, detail: str = "") -> None:
        self.count += 1
        if self.count <= EXAMPLES:
            self.details.append(detail[:300])
        if self.count <= EXAMPLES or self.kind != "note":
            self.places.append((file, line))


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Escapes what a terminal would obey, or could not print."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda char: ascii(char[0])[1:-1], text)

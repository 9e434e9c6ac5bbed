"""What happened to rows, grouped by cause, and how that is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from finetune.data.types import Code

# What becomes of a row. fatal: stops the run. bad: `data.on_error` decides. dropped: too long.
# rejected: left out, as the data marks it as a bad answer or a tie. note: still trained.
Kind = Literal["fatal", "bad", "dropped", "rejected", "note"]
EXAMPLES = 5


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass
class Finding:
    kind: Kind
    cause: str
    code: Code = ""
    count: int = 0
    places: list[tuple[int, int]] = field(default_factory=list)  # (file, line); only a few for a `note`
    details: list[str] = field(default_factory=list)  # extra text to show for the first EXAMPLES rows

    def add(self, file: int, line: int, detail: str = "") -> None:
        self.count += 1
        if self.count <= EXAMPLES:
            self.details.append(detail[:300])
        if self.count <= EXAMPLES or self.kind != "note":
            self.places.append((file, line))

    @property
    def quote(self) -> str:
        """What a note shows of its first row, such as a line that may be garbled."""
        return f' "{self.details[0]}"' if self.kind == "note" and self.details[0] else ""

    def summary(self, files: Sequence[str], skips_bad_rows: bool) -> str:
        bad = " skipped" if skips_bad_rows else " refused"
        outcomes = {"fatal": " refused", "bad": bad, "dropped": " dropped", "rejected": " left out"}
        file, line = self.places[0]
        where = f"{files[file]}, line {line}" if len(files) > 1 else f"line {line}"
        if self.count > 1:
            where = f"first: {where}"
        return (
            f"{count_of(self.count, 'row')}{outcomes.get(self.kind, '')} ({where}): {self.cause}{self.quote}"
        )

    def describe_places(self, files: Sequence[str], complete: bool) -> list[str]:
        lines = []
        for (file, line), detail in zip(self.places, self.details, strict=False):
            lines.append(f"  {files[file]}, line {line}: {detail}".removesuffix(": "))
        rest = self.places[EXAMPLES:]
        if complete:
            for file, places in groupby(rest, key=lambda place: place[0]):
                lines.append(f"  {files[file]}, also lines {_ranges([line for _, line in places])}")
        elif rest:
            lines.append(f"  and {len(rest):,} more, which `finetune check` lists")
        return lines


def _ranges(lines: list[int]) -> str:
    """[3, 4, 5, 9] is "3-5, 9"."""
    present = set(lines)
    firsts = sorted(line for line in present if line - 1 not in present)
    lasts = sorted(line for line in present if line + 1 not in present)
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))

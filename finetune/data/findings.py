"""What happened to rows, grouped by cause, and how that is shown."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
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


def describe_problems(problems: Iterable[tuple[Finding, list[str]]], complete: bool) -> str:
    """Each finding comes with the names of its source's files."""
    by_cause: dict[str, list[tuple[Finding, list[str]]]] = {}
    for finding, files in problems:
        by_cause.setdefault(finding.cause, []).append((finding, files))
    lines = []
    for cause, group in list(by_cause.items())[: None if complete else 20]:
        count = sum(finding.count for finding, _ in group)
        lines.append(f"{cause} ({count:,} rows)" if count > 1 else cause)
        for finding, files in group:
            for (file, line), detail in zip(finding.places, finding.details, strict=False):
                lines.append(f"  {files[file]}, line {line}: {detail}".removesuffix(": "))
            rest = finding.places[EXAMPLES:]
            if rest and not complete:
                lines.append(f"  and {len(rest):,} more, which `finetune check` lists")
                continue
            for file, places in groupby(rest, key=lambda place: place[0]):
                lines.append(f"  {files[file]}, also lines {_ranges([line for _, line in places])}")
    if len(by_cause) > 20 and not complete:
        lines.append(f"There are {len(by_cause) - 20:,} more causes, which `finetune check` lists.")
    return printable("\n".join(lines))


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Escapes what a terminal would obey, or could not print."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda char: ascii(char[0])[1:-1], text)


def _ranges(lines: list[int]) -> str:
    runs = groupby(enumerate(sorted(set(lines))), key=lambda pair: pair[1] - pair[0])
    spans = ([line for _, line in run] for _, run in runs)
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)

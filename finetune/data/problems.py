"""The wording of findings: a line for each in the summary, or in full with their places."""

from collections.abc import Iterable
from itertools import groupby

from finetune.data.findings import EXAMPLES, Finding, count_of, printable
from finetune.data.read.paths import SourceSpec

SUMMARY_FINDINGS = 12
OUTCOMES = {"dropped": "dropped", "rejected": "left out", "fatal": "refused"}
_CAUSES_SHOWN = 20
_FILES_SHOWN = 5


def describe_account(
    spec: SourceSpec, findings: list[Finding], complete: bool, skips_bad_rows: bool
) -> list[str]:
    """The lines that stand under a source in the summary."""
    outcomes = OUTCOMES | {"bad": "skipped" if skips_bad_rows else "refused"}
    ordered = sorted(
        findings, key=lambda finding: (finding.kind == "note", not _detail(finding), -finding.count)
    )
    shown = ordered if complete else ordered[:SUMMARY_FINDINGS]
    lines = []
    for finding in shown:
        rows = f"{count_of(finding.count, 'row')} {outcomes.get(finding.kind, '')}".strip()
        file, line = finding.places[0]
        where = f"line {line}"
        if len(spec.files) > 1:
            where = f"{spec.files[file]}, {where}"
        if finding.count > 1:
            where = f"first: {where}"
        lines.append(f"{rows} ({where}): {finding.cause}{_detail(finding)}")
    if len(shown) < len(ordered):
        lines.append(f"and {len(ordered) - len(shown):,} more causes, which `finetune check` lists")
    if spec.left_out:
        names = ", ".join(path.name for path in spec.left_out[:_FILES_SHOWN])
        if len(spec.left_out) > _FILES_SHOWN:
            names += ", ..."
        lines.append(f"{count_of(len(spec.left_out), 'other file')} in the folder not read: {names}")
    return [f"  {line}" for line in lines]


def _detail(finding: Finding) -> str:
    """What a note quotes, such as a line that may be garbled. Other kinds are quoted with their places."""
    return f' "{finding.details[0]}"' if finding.kind == "note" and finding.details[0] else ""


def describe_problems(problems: Iterable[tuple[Finding, list[str]]], complete: bool) -> str:
    """Each finding comes with the names of its source's files."""
    by_cause: dict[str, list[tuple[Finding, list[str]]]] = {}
    for finding, files in problems:
        by_cause.setdefault(finding.cause, []).append((finding, files))
    causes = list(by_cause)
    shown = causes if complete else causes[:_CAUSES_SHOWN]
    lines = []
    for cause in shown:
        count = sum(finding.count for finding, _ in by_cause[cause])
        lines.append(f"{cause} ({count:,} rows)" if count > 1 else cause)
        for finding, files in by_cause[cause]:
            lines += _describe_places(finding, files, complete)
    if len(shown) < len(causes):
        lines.append(f"There are {len(causes) - len(shown):,} more causes, which `finetune check` lists.")
    return printable("\n".join(lines))


def _describe_places(finding: Finding, files: list[str], complete: bool) -> list[str]:
    lines = []
    for (file, line), detail in zip(finding.places, finding.details, strict=False):
        lines.append(f"  {files[file]}, line {line}: {detail}".removesuffix(": "))
    rest = finding.places[EXAMPLES:]
    if complete:
        for file, places in groupby(rest, key=lambda place: place[0]):
            lines.append(f"  {files[file]}, also lines {_ranges([line for _, line in places])}")
    elif rest:
        lines.append(f"  and {len(rest):,} more, which `finetune check` lists")
    return lines


def _ranges(lines: list[int]) -> str:
    """[3, 4, 5, 9] is "3-5, 9"."""
    runs: list[list[int]] = []
    for line in sorted(set(lines)):
        if runs and line == runs[-1][-1] + 1:
            runs[-1].append(line)
        else:
            runs.append([line])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)

"""The sources of a run, with an account of every row."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from finetune.args import DataArgs
from finetune.data.findings import EXAMPLES, Finding, count_of, printable
from finetune.data.read.sources import SourceSpec
from finetune.data.source import NO_PROMPTS, Source
from finetune.errors import UserError, did_you_mean
from finetune.field_names import GETS_TEMPLATE, mapping_note

# --- The wording of findings: a line for each in the summary, or in full with their places.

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


# --- The sources of a run, with an account of every row.

TRAINING_DATA = "training data (its rows, weights or tokens)"  # the fingerprint's name in a run's record


class SourceReport(NamedTuple):
    """A listed path, with its usable rows before any are held out, and what befell the others."""

    spec: SourceSpec
    source: Source
    findings: list[Finding]

    @property
    def is_whole(self) -> bool:
        """Whether it has rows, and lost none."""
        return len(self.source.rows) > 0 and all(finding.kind == "note" for finding in self.findings)


@dataclass
class Datasets:
    train: list[Source] = field(default_factory=list)
    eval: list[Source] = field(default_factory=list)
    accounts: list[SourceReport] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    skips_bad_rows: bool = False
    held_out: list[np.ndarray] = field(default_factory=list)  # the rows taken from each training source
    trained_prompts: np.ndarray = field(default_factory=NO_PROMPTS.copy)  # also by earlier runs

    @property
    def fingerprint(self) -> str:
        """Of what is trained on, wherever its files lie."""
        digest = hashlib.sha256()
        for source in self.train:
            digest.update(repr((source.weight, source.shuffle, len(source.rows))).encode())
            for array in (source.rows["digest"], source.row_starts, source.sizes):
                digest.update(array.tobytes())
        return digest.hexdigest()

    @property
    def eval_fingerprint(self) -> str:
        """Of the rows and tokens that are scored, in whatever order. Empty if there are none."""
        scored = sorted((sorted(each.rows["digest"].tolist()), int(each.targets.sum())) for each in self.eval)
        return hashlib.sha256(repr(scored).encode()).hexdigest() if scored else ""

    @property
    def size(self) -> dict[str, int]:
        return {
            "rows": sum(len(source.rows) for source in self.train),
            "tokens": sum(int(source.sizes.sum()) for source in self.train),
            "trained_tokens": sum(int(source.targets.sum()) for source in self.train),
            "eval_rows": sum(len(source.rows) for source in self.eval),
        }

    def summary(self, complete: bool = False) -> str:
        lines = []
        for source in self.train:
            lines.append(f"Train {source.name}: {_totals(source)}")
            lines += self._account_lines(source, complete, is_eval=False)
        for source in self.eval:
            lines.append(f"Eval {source.name}: {_totals(source)}")
            lines += self._account_lines(source, complete, is_eval=True)
        return printable("\n".join(lines + self.remarks))

    def _account_lines(self, source: Source, complete: bool, is_eval: bool) -> list[str]:
        """A held-out source has no account: its rows are counted with the source that they came from."""
        lines = []
        for spec, _, findings in self.accounts:
            if spec.name == source.name and spec.is_eval == is_eval and (findings or spec.left_out):
                lines += describe_account(spec, findings, complete, self.skips_bad_rows)
        return lines

    def problems(self, kinds: tuple[str, ...], complete: bool) -> str:

        chosen = []
        for _, source, findings in self.accounts:
            chosen += [(finding, source.files) for finding in findings if finding.kind in kinds]
        return describe_problems(chosen, complete)


def _totals(source: Source) -> str:
    totals = count_of(len(source.rows), "row")
    if len(source.sizes) > len(source.rows):
        totals += f" in {len(source.sizes):,} samples"
    totals += f", {source.sizes.sum():,} tokens, {source.targets.sum():,} trained"
    if source.weight is not None:
        totals += f", weight {source.weight:g}"
    return totals


# --- Whether lost rows, an empty source or a setting that no row uses stop the run.

FEW_ROWS = 3  # in a file of a handful of rows, losing this many is not "most of the data"


class DataError(UserError):
    """It carries all that was read, for `check` to show."""

    def __init__(self, message: str, datasets: Datasets | None = None) -> None:
        super().__init__(message)
        self.datasets = datasets

    def __reduce__(self) -> tuple:
        return type(self), self.args  # a pickled memory map would be a copy of all the tokens


def why_unusable(datasets: Datasets, data: DataArgs, complete: bool) -> str:
    """Nothing, if training can start."""
    findings = [finding for account in datasets.accounts for finding in account.findings]
    stopping = ("fatal", "bad") if data.on_error == "stop" else ("fatal",)
    kinds = {finding.kind for finding in findings if finding.kind in stopping}
    if kinds:
        can_skip = kinds == {"bad"} and all(len(account.source.rows) for account in datasets.accounts)
        hint = ", or leave them out with `data.on_error: skip`" if can_skip else ""
        return f"The data has bad rows. Fix each as it says{hint}.\n{datasets.problems(stopping, complete)}"

    for account in datasets.accounts:
        headline = _why_too_few_rows(account)
        if headline:
            causes = Datasets(accounts=[account]).problems(("fatal", "bad", "dropped", "rejected"), complete)
            return f"{headline}\n{causes}".strip()

    noted = {finding.cause for finding in findings}
    every_file_was_read = bool(datasets.eval) or not data.eval_instruct_data
    for ours, theirs in data.column_names.items():
        if theirs and every_file_was_read and mapping_note(ours, theirs) not in noted:
            names = [name for account in datasets.accounts for name in account.source.cached.survey.columns]
            problem = f"`data.columns` has `{ours}: {theirs}`, which no row uses."
            return f"{problem}{did_you_mean(theirs, names)} Fix the name, or remove it."
    system = "" if "system" in data.inherited else data.system
    template = "" if "prompt_template" in data.inherited else data.prompt_template
    if system and every_file_was_read and "gets `data.system`" not in noted:
        return "No row uses `data.system`, which is for conversations without a system prompt. Remove it."
    if template and every_file_was_read and GETS_TEMPLATE not in noted:
        return "No row uses `data.prompt_template`, which is for rows with its columns. Remove it."
    return ""


def _why_too_few_rows(account: SourceReport) -> str:
    name = account.source.name
    kept = len(account.source.rows)
    lost = sum(finding.count for finding in account.findings if finding.kind in ("bad", "dropped"))
    if not kept:
        return f"{name} has no usable rows."
    if lost > max(kept, FEW_ROWS):
        return f"Most of {name} would be dropped: {lost:,} of {lost + kept:,} rows."
    return ""

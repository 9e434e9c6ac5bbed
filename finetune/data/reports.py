"""The sources of a run, a report on every row, and the faults in the data that stop the run."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from finetune.args import DataArgs
from finetune.console import printable
from finetune.data.findings import Finding, count_of
from finetune.data.read.sources import SourceSpec
from finetune.data.source import NO_PROMPTS, Source
from finetune.data.types import Code
from finetune.errors import UserError, did_you_mean
from finetune.field_names import GETS_SYSTEM, GETS_TEMPLATE, mapping_note
from finetune.vision.pictures import Picture

TRAINING_DATA = "training data (its rows, weights or tokens)"  # a key in checkpoints: do not reword it
FEW_ROWS = 3  # losing up to this many rows never counts as losing most of a source, however small
SUMMARY_FINDINGS = 12
CAUSES_SHOWN = 20
FILES_SHOWN = 5


class SourceReport(NamedTuple):
    """A listed path, its usable rows before any are held out, and what happened to the others."""

    spec: SourceSpec
    source: Source
    findings: list[Finding]

    def summary(self, complete: bool, skips_bad_rows: bool) -> list[str]:
        ordered = sorted(self.findings, key=lambda each: (each.kind == "note", not each.quote, -each.count))
        shown = ordered if complete else ordered[:SUMMARY_FINDINGS]
        lines = [f"  {finding.summary(self.source.files, skips_bad_rows)}" for finding in shown]
        if len(shown) < len(ordered):
            lines.append(f"  and {len(ordered) - len(shown):,} more causes, which `finetune check` lists")
        if unread := [path.name for path in self.spec.left_out]:
            names = ", ".join(unread[:FILES_SHOWN]) + (", ..." if len(unread) > FILES_SHOWN else "")
            lines.append(f"  {count_of(len(unread), 'other file')} in the folder not read: {names}")
        return lines


@dataclass
class Datasets:
    train: list[Source] = field(default_factory=list)
    eval: list[Source] = field(default_factory=list)
    reports: list[SourceReport] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    skips_bad_rows: bool = False
    held_out: list[np.ndarray] = field(default_factory=list)  # rows moved from each source to eval
    # Hashes of the prompts trained on, by this run or by the runs that made its starting weights.
    trained_prompts: np.ndarray = field(default_factory=NO_PROMPTS.copy)

    @property
    def findings(self) -> list[Finding]:
        return [finding for report in self.reports for finding in report.findings]

    @property
    def column_names(self) -> list[str]:
        """The fields that any prompt row has for the rewards."""
        return sorted({name for report in self.reports for name in report.source.cached.survey.present})

    @property
    def pictures(self) -> list[Picture]:
        """The distinct images of the rows that are trained or scored."""
        return list(dict.fromkeys(each for source in self.train + self.eval for each in source.pictures))

    def has_finding(self, code: Code) -> bool:
        return any(finding.code == code for finding in self.findings)

    @property
    def fingerprint(self) -> str:
        """A hash of what is trained on, wherever its files are."""
        digest = hashlib.sha256()
        for source in self.train:
            digest.update(repr((source.weight, source.shuffle, len(source.rows))).encode())
            for array in (source.rows["digest"], source.row_starts, source.sizes):
                digest.update(array.tobytes())
        return digest.hexdigest()

    @property
    def eval_fingerprint(self) -> str:
        """A hash of the rows and tokens that are scored, in any order. Empty if there are none."""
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
        """Each source's totals, and a line for each finding. Held-out rows count under their own source."""
        lines = []
        for title, sources in (("Train", self.train), ("Eval", self.eval)):
            for source in sources:
                lines.append(f"{title} {source.name}: {_totals(source)}")
                for report in self.reports:
                    if report.spec.name == source.name and report.spec.is_eval == (title == "Eval"):
                        lines += report.summary(complete, self.skips_bad_rows)
        return printable("\n".join(lines + self.remarks))

    def problems(self, kinds: tuple[str, ...], complete: bool) -> str:
        """The findings of these kinds, by cause, with their files and lines."""
        counts: dict[str, int] = defaultdict(int)
        places: dict[str, list[str]] = defaultdict(list)
        for _, source, findings in self.reports:
            for finding in findings:
                if finding.kind in kinds:
                    counts[finding.cause] += finding.count
                    places[finding.cause] += finding.describe_places(source.files, complete)
        shown = list(counts)[: None if complete else CAUSES_SHOWN]
        lines = []
        for cause in shown:
            lines += [f"{cause} ({counts[cause]:,} rows)" if counts[cause] > 1 else cause, *places[cause]]
        if len(shown) < len(counts):
            lines.append(f"There are {len(counts) - len(shown):,} more causes, which `finetune check` lists.")
        return printable("\n".join(lines))


def _totals(source: Source) -> str:
    rows = source.rows
    totals = count_of(len(rows), "row")
    if len(source.sizes) > len(rows):
        totals += f" in {len(source.sizes):,} samples"
    if rows["images"].any():
        totals += f", {count_of(len(source.pictures), 'image')}"
    if source.has_prompts:
        totals += f", {rows['prompt'].sum():,} prompt tokens, {rows['has_reply'].sum():,} expected replies"
    else:
        totals += f", {source.sizes.sum():,} tokens, {source.targets.sum():,} trained"
    return totals if source.weight is None else f"{totals}, weight {source.weight:g}"


class DataError(UserError):
    """Unusable data. The error carries everything that was read, for `finetune check` to show."""

    def __init__(self, message: str, datasets: Datasets | None = None) -> None:
        super().__init__(message)
        self.datasets = datasets

    def __reduce__(self) -> tuple:
        return type(self), self.args  # omit `datasets`: pickling its memory maps would copy every token


def why_unusable(datasets: Datasets, data: DataArgs, complete: bool) -> str:
    """Why the run must stop, or "": bad rows, a source that lost too many, or a setting that no row uses."""
    stopping = ("fatal", "bad") if data.on_error == "stop" else ("fatal",)
    kinds = {finding.kind for finding in datasets.findings if finding.kind in stopping}
    if kinds:
        can_skip = kinds == {"bad"} and all(len(report.source.rows) for report in datasets.reports)
        hint = ", or leave them out with `data.on_error: skip`" if can_skip else ""
        return f"The data has bad rows. Fix each as it says{hint}.\n{datasets.problems(stopping, complete)}"

    for report in datasets.reports:
        name, kept = report.source.name, len(report.source.rows)
        lost = sum(finding.count for finding in report.findings if finding.kind in ("bad", "dropped"))
        if not kept or lost > max(kept, FEW_ROWS):
            most = f"Most of {name} would be dropped: {lost:,} of {lost + kept:,} rows."
            causes = Datasets(reports=[report]).problems(("bad", "dropped", "rejected"), complete)
            return f"{most if kept else f'{name} has no usable rows.'}\n{causes}".strip()

    every_file_was_read = datasets.eval or not data.eval_instruct_data
    return _unused_setting(datasets, data) if every_file_was_read else ""


def _unused_setting(datasets: Datasets, data: DataArgs) -> str:
    """An error for a `data` setting that no row used, or "". Each row notes the settings that it used."""
    notes = {finding.cause for finding in datasets.findings}
    for ours, theirs in data.column_names.items():
        if theirs and mapping_note(ours, theirs) not in notes:
            names = [name for report in datasets.reports for name in report.source.cached.survey.columns]
            problem = f"`data.columns` has `{ours}: {theirs}`, which no row uses."
            return f"{problem}{did_you_mean(theirs, names)} Fix the name, or remove it."
    if data.system and "system" not in data.inherited and GETS_SYSTEM not in notes:
        return "No row uses `data.system`, which is for conversations without a system prompt. Remove it."
    if data.prompt_template and "prompt_template" not in data.inherited and GETS_TEMPLATE not in notes:
        return "No row uses `data.prompt_template`, which is for rows with its columns. Remove it."
    return ""

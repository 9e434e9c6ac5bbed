"""The sources of a run, with an account of every row."""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from finetune.data.findings import Finding, count_of, printable
from finetune.data.prompts import NO_PROMPTS
from finetune.data.read.paths import SourceSpec
from finetune.data.source import Source

TRAINING_DATA = "training data (its rows, weights or tokens)"  # the fingerprint's name in a run's record


class Account(NamedTuple):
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
    accounts: list[Account] = field(default_factory=list)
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
                from finetune.data.problems import describe_account

                lines += describe_account(spec, findings, complete, self.skips_bad_rows)
        return lines

    def problems(self, kinds: tuple[str, ...], complete: bool) -> str:
        from finetune.data.problems import describe_problems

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

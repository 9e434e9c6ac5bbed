"""A source of pairs. Each counts as one sample, so that nothing after this can take it apart."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune.args import TrainArgs
from finetune.data.findings import Finding, Kind
from finetune.data.hold_out import select_rows
from finetune.data.pair import Pair
from finetune.data.prefixes import unshared_size
from finetune.data.source import Source
from finetune.data.too_long import why_lost
from finetune.data.types import Sample

CUT = "cut at `seq_len`, which loses the end of an answer"
TIED = "The two answers are identical as far as `seq_len` lets them go. Raise it."
STILL_SHARED = "fits a micro-batch only with its prompt computed once, despite `data.share_prefixes: false`"


@dataclass(eq=False)
class PairSource(Source):
    """`offsets` are rows of `whole`. `sizes` count the prompt once, and `targets` are of both answers."""

    whole: Source  # with each side's own samples, at full length

    def pair(self, index: int) -> Pair:
        row = self.offsets[index]
        samples = [self.whole.sample(i) for i in range(*self.whole.row_starts[row : row + 2])]
        chosen = self.rows["chosen_samples"][index]
        pair = Pair(samples[:chosen], samples[chosen:])
        is_cut = self.sizes[index] < self.rows["pair_size"][index]
        return pair.cut_to_fit(self.sizes[index]) if is_cut else pair

    def sample(self, index: int) -> Sample:
        """The prompt with its chosen answer."""
        return self.pair(index).chosen[-1]

    def answered(self, index: int) -> list[Sample]:
        return self.pair(index).chosen

    def token_offset(self, index: int) -> int:
        return self.whole.token_offset(self.whole.row_starts[self.offsets[index]])

    @property
    def longest(self) -> int:
        longest_sides = np.maximum.reduceat(self.whole.sizes, self.whole.row_starts[:-1])[self.offsets]
        return int(np.minimum(longest_sides, self.sizes).max(initial=0))


def as_pairs(whole: Source, args: TrainArgs) -> tuple[Source, list[Finding]]:
    """Those that fit `seq_len`, or that `data.too_long` cuts to fit. The findings count the others."""
    rows = whole.rows
    if not len(rows):
        return whole, []
    own: dict[str, Any] = {
        "row_starts": np.arange(len(rows) + 1),
        "offsets": np.arange(len(rows)),
        "sizes": rows["pair_size"].astype(np.int64),
        "targets": np.add.reduceat(whole.targets, whole.row_starts[:-1]),
    }
    source = PairSource(**(vars(whole) | own), whole=whole)
    unshared_sizes = np.add.reduceat(whole.sizes, whole.row_starts[:-1])
    too_long = args.data.too_long
    is_long = source.sizes > args.seq_len
    is_lost = is_long.copy()
    is_tied = np.zeros(len(rows), bool)
    if too_long == "truncate":
        for index in np.flatnonzero(is_long).tolist():
            source.sizes[index] = args.seq_len
            pair = source.pair(index)
            is_lost[index] = not (pair.chosen and pair.rejected)
            is_tied[index] = pair.is_tied and not is_lost[index]
            source.targets[index] = sum(sample.trained.sum() for sample in pair.samples)
            unshared_sizes[index] = unshared_size(pair.samples)
    is_kept = ~is_lost & ~is_tied

    lost_cause = why_lost(args.seq_len, too_long, needed=rows["pair_size"].max())
    outcomes: list[tuple[Kind, str, np.ndarray]] = [
        ("fatal" if too_long == "stop" else "dropped", lost_cause, is_lost),
        ("dropped", TIED, is_tied),
        ("note", CUT, is_long & is_kept),
    ]
    if not args.data.share_prefixes:
        outcomes.append(("note", STILL_SHARED, is_kept & (unshared_sizes > args.batch_size * args.seq_len)))
    findings = []
    for kind, cause, applies in outcomes:
        finding = Finding(kind, cause)
        for row in rows[applies]:
            size = f"{row['pair_size']:,} tokens in the prompt and both answers"
            finding.add(int(row["file"]), int(row["line"]), size)
        if finding.count:
            findings.append(finding)
    return select_rows(source, is_kept), findings

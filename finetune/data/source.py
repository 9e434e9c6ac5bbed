"""A source's samples: windows on its cached tokens, each of which fits `seq_len`."""

from dataclasses import dataclass, replace

import numpy as np

from finetune.data.cache import Tokenised
from finetune.data.findings import Finding, Kind
from finetune.data.types import Sample


@dataclass(eq=False)
class Source:
    name: str
    weight: float | None
    shuffle: bool
    files: list[str]
    cached: Tokenised
    rows: np.ndarray  # [rows] of encode.ROW
    row_starts: np.ndarray  # [rows + 1]: row r has the samples row_starts[r]:row_starts[r + 1]
    offsets: np.ndarray  # [samples]: where each starts in the cached tokens
    sizes: np.ndarray  # [samples]: one less than its tokens, from 1 to seq_len
    targets: np.ndarray  # [samples]: its trained tokens, at least 1

    def sample(self, index: int) -> Sample:
        window = slice(self.offsets[index], self.offsets[index] + self.sizes[index] + 1)
        trained = self.cached.trained[window].copy()
        trained[0] = False  # in a split text, the sample before has this token as its last target
        return Sample(self.cached.tokens[window], trained)

    def place(self, index: int) -> tuple[str, int]:
        """The file and the line that a sample came from."""
        row = self.rows[np.searchsorted(self.row_starts, index, side="right") - 1]
        return self.files[row["file"]], int(row["line"])

    def select(self, keep: np.ndarray) -> "Source":
        """The rows for which `keep` is true."""
        counts = np.diff(self.row_starts)
        samples = np.repeat(keep, counts)
        return replace(
            self,
            rows=self.rows[keep],
            row_starts=_starts(counts[keep]),
            offsets=self.offsets[samples],
            sizes=self.sizes[samples],
            targets=self.targets[samples],
        )


def fit_source(
    name: str, shuffle: bool, files: list[str], cached: Tokenised, seq_len: int, too_long: str
) -> tuple[Source, list[Finding]]:
    """Splits long text, and cuts or drops long conversations. The findings count those rows."""
    rows = cached.rows
    lengths = cached.samples["length"].astype(np.int64)
    owner = np.repeat(np.arange(len(rows)), rows["samples"])
    longest = np.zeros(len(rows), np.int64)
    np.maximum.at(longest, owner, lengths - 1)
    long_text, long_chat = (longest > seq_len) & rows["is_text"], (longest > seq_len) & ~rows["is_text"]

    # Text gets as many windows as it needs, overlapping by one token; a conversation gets its first.
    windows = np.where(rows["is_text"][owner], -(-(lengths - 1) // seq_len), 1)
    whole = np.repeat(np.arange(len(lengths)), windows)
    skipped = (np.arange(len(whole)) - _starts(windows)[whole]) * seq_len
    offsets = _starts(lengths)[whole] + skipped
    sizes = np.minimum(lengths[whole] - 1 - skipped, seq_len)
    owner = owner[whole]
    targets = np.where(rows["is_text"][owner], sizes, cached.samples["targets"][whole])
    if too_long == "truncate":
        for index in np.flatnonzero(long_chat[owner]):
            targets[index] = cached.trained[offsets[index] + 1 : offsets[index] + sizes[index] + 1].sum()
    else:
        targets[long_chat[owner]] = 0
    keep = targets > 0
    counts = np.bincount(owner[keep], minlength=len(rows))

    lost = f"The row is longer than `seq_len` ({seq_len:,})"
    mend = f"Raise it to {longest[long_chat].max(initial=0):,} to fit every row"
    if too_long == "truncate":
        lost += f" before its first trained token. {mend}."
    else:
        lost += f". {mend}, or set `data.too_long: {'drop' if too_long == 'stop' else 'truncate'}`."
    outcomes: list[tuple[Kind, str, np.ndarray]] = [
        ("fatal" if too_long == "stop" else "dropped", lost, counts == 0),
        ("note", "cut at `seq_len`, which loses the end of the last reply", long_chat & (counts > 0)),
        ("note", "text longer than `seq_len` is split into several samples", long_text),
    ]
    findings = []
    for kind, cause, chosen in outcomes:
        if chosen.any():
            findings.append(Finding(kind, cause))
            for index in np.flatnonzero(chosen):
                findings[-1].add(
                    int(rows["file"][index]), int(rows["line"][index]), f"{longest[index]:,} tokens"
                )
    kept = counts > 0
    samples = (offsets[keep], sizes[keep], targets[keep])
    return Source(name, None, shuffle, files, cached, rows[kept], _starts(counts[kept]), *samples), findings


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])

"""Rows that are longer than `seq_len`. Text is split; for a conversation, `data.too_long` decides."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from finetune.args import MAX_SEQ_LEN
from finetune.data.findings import Finding, Kind
from finetune.data.source import Source, starts_of

SEQ_LEN = 2048  # unless a row needs more
MULTIPLE = 128  # of a chosen `seq_len`


def seq_len_to_fit(whole_sources: Sequence[Source], least: int = SEQ_LEN, context: int | None = None) -> int:
    """For every conversation and pair, as far as the model's `context` goes. Plain text is split instead."""
    sizes = [each.chat_sizes for each in whole_sources] + [each.rows["pair_size"] for each in whole_sources]
    longest = max((int(each.max(initial=0)) for each in sizes), default=0)
    needed = least if longest <= least else MULTIPLE * math.ceil(longest / MULTIPLE)
    return min(needed, context or MAX_SEQ_LEN)


def fit_source(whole: Source, seq_len: int, too_long: str) -> tuple[Source, list[Finding]]:
    """Splits long text, and cuts or drops long conversations. The findings count those rows."""
    rows = whole.rows
    row_of_sample = np.repeat(np.arange(len(rows)), rows["samples"])
    longest = np.zeros(len(rows), np.int64)  # [rows]
    np.maximum.at(longest, row_of_sample, whole.sizes)
    long_text = (longest > seq_len) & rows["is_text"]
    long_chat = (longest > seq_len) & ~rows["is_text"]

    # Text gets as many windows as it needs, overlapping by one token; a conversation gets its first.
    windows_needed = (whole.sizes + seq_len - 1) // seq_len
    window_counts = np.where(rows["is_text"][row_of_sample], windows_needed, 1)  # [samples]
    sample_of = np.repeat(np.arange(len(whole.sizes)), window_counts)  # [windows], like all below
    row_of = row_of_sample[sample_of]
    skipped = (np.arange(len(sample_of)) - starts_of(window_counts)[sample_of]) * seq_len
    offsets = whole.offsets[sample_of] + skipped
    sizes = np.minimum(whole.sizes[sample_of] - skipped, seq_len)
    targets = np.where(rows["is_text"][row_of], sizes, whole.targets[sample_of])
    if too_long == "truncate":
        for window in np.flatnonzero(long_chat[row_of]):
            first_target = offsets[window] + 1
            targets[window] = whole.cached.trained[first_target : first_target + sizes[window]].sum()
    else:
        targets[long_chat[row_of]] = 0

    kept_windows = targets > 0
    sample_counts = np.bincount(row_of[kept_windows], minlength=len(rows))
    kept_rows = sample_counts > 0
    source = replace(
        whole,
        rows=rows[kept_rows],
        row_starts=starts_of(sample_counts[kept_rows]),
        offsets=offsets[kept_windows],
        sizes=sizes[kept_windows],
        targets=targets[kept_windows],
    )

    lost_cause = why_lost(seq_len, too_long, needed=longest[long_chat].max(initial=0))
    outcomes: list[tuple[Kind, str, np.ndarray]] = [
        ("fatal" if too_long == "stop" else "dropped", lost_cause, ~kept_rows),
        ("note", "cut at `seq_len`, which loses the end of the last reply", long_chat & kept_rows),
        ("note", "text longer than `seq_len` is split into several samples", long_text),
    ]
    findings = []
    for kind, cause, chosen in outcomes:
        finding = Finding(kind, cause)
        for row in np.flatnonzero(chosen):
            finding.add(int(rows["file"][row]), int(rows["line"][row]), f"{longest[row]:,} tokens")
        if finding.count:
            findings.append(finding)
    return source, findings


def why_lost(seq_len: int, too_long: str, needed: int) -> str:
    cause = f"The row is longer than `seq_len` ({seq_len:,})"
    fix = f"Raise it to {needed:,} to fit every row"
    if too_long == "truncate":
        return f"{cause} before its first trained token. {fix}."
    if too_long == "drop":
        return f"{cause}. {fix}."
    return f"{cause}. {fix}, or set `data.too_long` to `drop` or `truncate`."

"""A source's samples: windows on its cached tokens, each of which fits `seq_len`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from finetune.args import MAX_SEQ_LEN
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
    rows: np.ndarray  # [rows] of the cache's ROW
    row_starts: np.ndarray  # [rows + 1]: row r has the samples row_starts[r]:row_starts[r + 1]
    offsets: np.ndarray  # [samples]: where each starts in the cached tokens
    sizes: np.ndarray  # [samples]: one less than its tokens, from 1 to seq_len
    targets: np.ndarray  # [samples]: its trained tokens, at least 1

    def sample(self, index: int) -> Sample:
        window = slice(self.offsets[index], self.offsets[index] + self.sizes[index] + 1)
        trained = self.cached.trained[window].copy()
        trained[0] = False  # in a split text, the sample before has this token as its last target
        return Sample(self.cached.tokens[window], trained)

    def answered(self, index: int) -> list[Sample]:
        """The samples that hold this one's wanted replies."""
        return [self.sample(index)]

    @property
    def longest(self) -> int:
        """The most tokens that the model reads in one sequence."""
        return int(self.sizes.max(initial=0))

    @property
    def chat_sizes(self) -> np.ndarray:
        """Of the samples that are not plain text, and so cannot be cut anywhere."""
        return self.sizes[np.repeat(~self.rows["is_text"], np.diff(self.row_starts))]

    def token_offset(self, index: int) -> int:
        """A place in the cached tokens that lies within this sample's row."""
        return int(self.offsets[index])

    def place(self, index: int) -> tuple[str, int]:
        """The file and the line that a sample came from."""
        row = self.rows[np.searchsorted(self.row_starts, index, side="right") - 1]
        return self.files[row["file"]], int(row["line"])


def whole_source(name: str, shuffle: bool, files: list[str], cached: Tokenised) -> Source:
    """Every cached sample at its full length. too_long.py deals with those that do not fit."""
    lengths = cached.samples["length"].astype(np.int64)
    sizes = lengths - 1
    is_text = np.repeat(cached.rows["is_text"], cached.rows["samples"])
    return Source(
        name=name,
        weight=None,
        shuffle=shuffle,
        files=files,
        cached=cached,
        rows=cached.rows.copy(),
        row_starts=starts_of(cached.rows["samples"]),
        offsets=starts_of(lengths)[:-1],
        sizes=sizes,
        targets=np.where(is_text, sizes, cached.samples["targets"]),
    )


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Where each of these runs starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


# --- Tells rows apart by what they ask, so that no prompt is both trained on and scored.

NO_PROMPTS = np.empty(0, np.uint64)
LAST_PROMPT, WHOLE_ROW = 2, 3  # columns of a row's `openings`
FEW_ROWS = 10


def with_system(rows: np.ndarray) -> np.ndarray:
    """[rows, 4]: each opening together with its row's system prompt."""
    return rows["openings"] ^ rows["system"][:, None]


def prompts_of(source: Source) -> np.ndarray:
    """[rows]: the first opening that sets each row apart, or else the whole row.

    One that much of the source shares does not: a greeting, or "Write a poem". Nor does a lone system prompt.
    """
    every, own = with_system(source.cached.rows), with_system(source.rows)
    if len(np.unique(source.cached.rows["system"])) == 1:
        every, own = source.cached.rows["openings"], source.rows["openings"]
    _, distinct = np.unique(every[:, WHOLE_ROW], return_index=True)
    most = max(len(distinct) // 10, np.clip(len(distinct) - 1, 1, FEW_ROWS))
    prompts = own[:, WHOLE_ROW]
    for column in reversed(range(WHOLE_ROW)):
        openings, counts = np.unique(every[distinct, column], return_counts=True)
        is_common = np.isin(own[:, column], openings[counts > most])
        prompts = np.where(is_common, prompts, own[:, column])
    return prompts


def all_prompts(sources: Sequence[Source]) -> np.ndarray:
    return np.unique(np.concatenate([NO_PROMPTS, *map(prompts_of, sources)]))


def is_seen(source: Source, trained: np.ndarray) -> np.ndarray:
    """[rows]: whether the row opens with one of the `trained` prompts."""
    openings = np.hstack([source.rows["openings"], with_system(source.rows)])
    return np.isin(openings, trained).sum(axis=1) > 0


def repeats(hashes: np.ndarray) -> np.ndarray:
    """Whether each is the same as an earlier one."""
    is_repeat = np.ones(len(hashes), bool)
    is_repeat[np.unique(hashes, return_index=True)[1]] = False
    return is_repeat


def answers_otherwise(sources: Sequence[Source]) -> np.ndarray:
    """[rows of all sources]: whether the row gives an earlier prompt a new answer."""
    openings = np.concatenate([with_system(source.rows) for source in sources])
    return repeats(openings[:, LAST_PROMPT]) & ~repeats(openings[:, WHOLE_ROW])


# --- Rows that are longer than `seq_len`. Text is split; for a conversation, `data.too_long` decides.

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

"""A source as the packer sees it: groups of samples, which are windows on the cached tokens."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from finetune.args import MAX_SEQ_LEN, TrainArgs
from finetune.data.cache import Tokenised, starts_of
from finetune.data.findings import Finding, Kind
from finetune.data.types import Group, PromptRow, Sample, unshared_size
from finetune.vision.markers import FIRST_IMAGE_ID
from finetune.vision.pictures import Picture

SEQ_LEN = 2048  # the default `seq_len`, unless a row needs more
MULTIPLE = 128  # a longer `seq_len` is rounded up to a multiple of this

NO_PROMPTS = np.empty(0, np.uint64)
LAST_PROMPT, WHOLE_ROW = 2, 3  # indices into a row's `openings` hashes; see ROW in encoder.py
FEW_ROWS = 10

SPLIT = "text longer than `seq_len` is split into several samples"
TRUNCATED = "cut at `seq_len`, which loses the end of a reply"
TIED = "The two answers are identical once they are cut at `seq_len`."
STILL_SHARED = "fits a micro-batch only with its prompt computed once, despite `data.share_prefixes: false`"


@dataclass(eq=False)
class Source:
    """If it `is_grouped`, each row is one group of several answers. Otherwise each sample is a group."""

    name: str
    weight: float | None
    shuffle: bool
    files: list[str]
    cached: Tokenised
    is_grouped: bool
    rows: np.ndarray  # [rows], with the dtype ROW from encoder.py
    row_starts: np.ndarray  # [rows + 1]: row r has the groups row_starts[r]:row_starts[r + 1]
    offsets: np.ndarray  # [groups]: where each starts in the cached tokens
    sizes: np.ndarray  # [groups]: its input tokens, with a common prefix counted once; see `whole_source`
    targets: np.ndarray  # [groups]: its trained tokens, at least 1

    @property
    def has_prompts(self) -> bool:
        """Whether the model answers the rows' prompts itself. Each row is then one group."""
        return bool(self.rows["prompt"][:1].any())

    def group(self, index: int) -> Group:
        cached, offset, size = self.cached, self.offsets[index], self.sizes[index]
        if self.has_prompts:
            size = cached.samples["length"][self.rows["number"][index]] - 1
        if not self.is_grouped:
            return Group([[cached.window(offset, offset + size + 1)]])
        row = self.rows[index]
        first = int(np.searchsorted(cached.sample_starts, offset))
        answers: dict[int, list[Sample]] = {}
        for number in range(first, first + int(row["samples"])):
            sample = cached.window(*cached.sample_starts[number : number + 2])
            answers.setdefault(cached.samples["answer"][number], []).append(sample)
        group = Group(list(answers.values()))
        return group.truncated(size) if size < row["group_size"] else group

    def sample(self, index: int) -> Sample:
        """A group's only sample, or the last one of its first answer."""
        return self.group(index).answers[0][-1]

    def prompt(self, index: int) -> PromptRow:
        row = self.rows[index]
        tokens = self.sample(index).tokens[: row["prompt"]]
        return PromptRow(tokens.tolist(), **json.loads(self.cached.details_of(int(row["number"]))))

    def unshared_size(self, index: int) -> int:
        return unshared_size(self.group(index).samples) if self.is_grouped else int(self.sizes[index])

    def row_of(self, index: int) -> np.void:
        return self.rows[np.searchsorted(self.row_starts, index, side="right") - 1]

    def place(self, index: int) -> tuple[str, int]:
        """The file and the line that a group came from."""
        row = self.row_of(index)
        return self.files[row["file"]], int(row["line"])

    def per_group(self, values: np.ndarray) -> np.ndarray:
        """Repeats each row's value for each of its groups: [rows] -> [groups]."""
        return np.repeat(values, np.diff(self.row_starts))

    def images(self) -> tuple[np.ndarray, np.ndarray]:
        """For each image of each row, in order: the row's index, and the image's hash."""
        counts = self.rows["images"].astype(np.int64)
        rows = np.repeat(np.arange(len(counts)), counts)
        firsts = starts_of(self.cached.rows["images"])[self.rows["number"]]
        return rows, self.cached.images[(firsts - starts_of(counts)[:-1])[rows] + np.arange(len(rows))]

    @property
    def pictures(self) -> list[Picture]:
        """The distinct images of the rows."""
        return [self.cached.pictures[image] for image in np.unique(self.images()[1]).tolist()]

    @property
    def longest(self) -> int:
        """The most tokens that the model reads in one sequence."""
        return int(np.minimum(self.per_group(self.rows["longest"]), self.sizes).max(initial=0))

    @property
    def chat_sizes(self) -> np.ndarray:
        """The sizes of the groups that are not plain text, and so cannot be split."""
        return self.sizes[self.per_group(~self.rows["is_text"])]

    def select(self, keep: np.ndarray) -> "Source":
        """The groups for which `keep` is true, and the rows that have any of them."""
        counts = np.diff(starts_of(keep)[self.row_starts])
        return replace(
            self,
            rows=self.rows[counts > 0],
            row_starts=starts_of(counts[counts > 0]),
            offsets=self.offsets[keep],
            sizes=self.sizes[keep],
            targets=self.targets[keep],
        )


def whole_source(
    name: str, shuffle: bool, files: list[str], cached: Tokenised, max_tokens: int = 0
) -> Source:
    """Every cached row at its full length. A prompt's size has room for an answer of `max_tokens`."""
    rows = cached.rows.copy()
    rows["number"] = np.arange(len(rows))
    row_starts = starts_of(rows["samples"])
    offsets, targets = cached.sample_starts[:-1], cached.samples["targets"].astype(np.int64)
    sizes = cached.samples["length"].astype(np.int64) - 1
    if rows["prompt"].any():
        rows["longest"] = sizes = np.maximum(sizes, rows["prompt"].astype(np.int64) + max_tokens - 1)
    is_grouped = bool(rows["group_size"].any())
    if is_grouped:
        offsets, targets = offsets[row_starts[:-1]], np.add.reduceat(targets, row_starts[:-1])
        sizes, row_starts = rows["group_size"].astype(np.int64), np.arange(len(rows) + 1)
    return Source(name, None, shuffle, files, cached, is_grouped, rows, row_starts, offsets, sizes, targets)


# --- Rows that are longer than `seq_len`


def seq_len_to_fit(whole_sources: Sequence[Source], least: int = SEQ_LEN, context: int | None = None) -> int:
    """A `seq_len` that fits every conversation and pair, up to the model's `context`. Text can be split."""
    longest = max((int(source.chat_sizes.max(initial=0)) for source in whole_sources), default=0)
    needed = least if longest <= least else MULTIPLE * math.ceil(longest / MULTIPLE)
    return min(needed, context or MAX_SEQ_LEN)


def fit_source(whole: Source, args: TrainArgs, context: int | None) -> tuple[Source, list[Finding]]:
    """Splits long text, and truncates or drops other long rows. The findings count all those rows."""
    seq_len, too_long, rows = args.seq_len, args.data.too_long, whole.rows
    needed = np.maximum(rows["longest"], rows["group_size"])  # [rows]
    is_long = (needed > seq_len) & ~rows["is_text"]
    is_lost = is_long.copy()
    is_tied, stays_shared = np.zeros((2, len(rows)), bool)

    source = _in_windows(whole, seq_len)
    row_of = source.per_group(np.arange(len(rows)))
    keep = ~is_long[row_of]  # [groups]
    if too_long == "truncate":
        for index in np.flatnonzero(~keep).tolist():
            group = source.group(index)
            targets = [sum(sample.trained.sum() for sample in answer) for answer in group.answers]
            source.targets[index] = sum(targets)
            uncut = int(whole.row_starts[row_of[index]] + index - source.row_starts[row_of[index]])
            if all(targets) and _image_tokens(group) == _image_tokens(whole.group(uncut)):
                is_lost[row_of[index]] = False
                is_tied[row_of[index]] = group.has_identical_answers
                keep[index] = not is_tied[row_of[index]]
    if source.is_grouped and not args.data.share_prefixes:
        for index in np.flatnonzero(keep).tolist():
            stays_shared[index] = source.unshared_size(index) > args.batch_size * seq_len

    lost: Kind = "fatal" if too_long == "stop" else "dropped"
    cause = f"The row is longer than `seq_len` ({seq_len:,})"
    kept = "first trained token or its last image" if rows["images"].any() else "first trained token"
    cause += f" before its {kept}." if too_long == "truncate" else "."
    other_fix = ", or set `data.too_long` to `drop` or `truncate`." if too_long == "stop" else "."
    limit = context or MAX_SEQ_LEN
    enough = needed[is_long & (needed <= limit)].max(initial=0)
    beyond = f"The model's context is only {limit:,} tokens, so shorten the row"
    outcomes: list[tuple[Kind, str, np.ndarray]] = [
        (lost, f"{cause} Raise it to {enough:,} to fit these rows{other_fix}", is_lost & (needed <= limit)),
        (lost, f"{cause} {beyond}{other_fix}", is_lost & (needed > limit)),
        ("dropped", TIED, is_tied),
        ("note", TRUNCATED, is_long & ~is_lost & ~is_tied),
        ("note", SPLIT, (needed > seq_len) & rows["is_text"]),
        ("note", STILL_SHARED, stays_shared),
    ]
    unit = "tokens in the prompt and both answers" if source.is_grouped else "tokens"
    unit += ", with room for `reinforcement.max_tokens`" if whole.has_prompts else ""
    findings = [Finding(kind, text) for kind, text, _ in outcomes]
    for finding, (_, _, applies) in zip(findings, outcomes, strict=True):
        for row in np.flatnonzero(applies):
            finding.add(int(rows["file"][row]), int(rows["line"][row]), f"{needed[row]:,} {unit}")
    return source.select(keep), [finding for finding in findings if finding.count]


def _image_tokens(group: Group) -> int:
    return sum(int((sample.tokens >= FIRST_IMAGE_ID).sum()) for sample in group.samples)


def _in_windows(whole: Source, seq_len: int) -> Source:
    """Splits text into `seq_len` windows that overlap by one token. Other groups are cut to one window."""
    is_text = whole.per_group(whole.rows["is_text"])
    counts = np.where(is_text, (whole.sizes + seq_len - 1) // seq_len, 1)
    starts = starts_of(counts)
    group_of = np.repeat(np.arange(len(counts)), counts)  # this array and those below are [windows]
    skipped = (np.arange(len(group_of)) - starts[group_of]) * seq_len
    sizes = np.minimum(whole.sizes[group_of] - skipped, seq_len)
    targets = np.where(is_text[group_of], sizes, whole.targets[group_of])
    offsets = whole.offsets[group_of] + skipped
    return replace(whole, row_starts=starts[whole.row_starts], offsets=offsets, sizes=sizes, targets=targets)


# --- Hashes of the rows' prompts, so that no prompt is both trained on and scored


def _with_system(rows: np.ndarray) -> np.ndarray:
    """[rows, 4]: the hashes of each row's openings (its leading turns), mixed with its system prompt's."""
    return rows["openings"] ^ rows["system"][:, None]


def prompts_of(source: Source) -> np.ndarray:
    """[rows]: a hash of each row's prompt: its shortest opening that few rows share, or else the whole row.

    Many rows may open with a greeting or "Write a poem". System prompts count only if the source has several.
    """
    every, own = _with_system(source.cached.rows), _with_system(source.rows)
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


def is_seen(source: Source, trained: np.ndarray) -> np.ndarray:
    """[rows]: whether the row opens with one of the `trained` prompts, or has one of those images."""
    openings = np.hstack([source.rows["openings"], _with_system(source.rows)])
    seen = np.isin(openings, trained).sum(axis=1) > 0
    rows, images = source.images()
    seen[rows[np.isin(images, trained)]] = True
    return seen


def telling_images(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """As `Source.images`, without one that many rows show beside their own, such as a worked example."""
    rows, images = source.images()
    every, counts = np.unique(source.cached.images, return_counts=True)
    is_common = np.isin(images, every[counts > max(len(source.cached.rows) // 10, FEW_ROWS)])
    keep = ~is_common | ~np.isin(rows, rows[~is_common])
    return rows[keep], images[keep]


def split_keys(sources: Sequence[Source]) -> list[np.ndarray]:
    """For each source's rows, the hash that decides their side of a split: that of the prompt, or an image.

    Rows that are linked by shared images all get the lowest hash among their images. Its bytes are reversed,
    or rows with several images would have low keys, and be held out too often.
    """
    lower: dict[int, int] = {}  # union-find: an image -> a linked one with a lower hash

    def lowest(image: int) -> int:
        while image in lower:
            lower[image] = lower.get(lower[image], lower[image])
            image = lower[image]
        return image

    shown = [telling_images(source) for source in sources]
    for rows, images in shown:
        for index in np.flatnonzero(rows[1:] == rows[:-1]):  # two images of one row
            low, high = sorted(map(lowest, images[index : index + 2].tolist()))
            if low != high:
                lower[high] = low
    keys = [prompts_of(source).copy() for source in sources]
    for own, (rows, images) in zip(keys, shown, strict=True):
        own[rows] = np.array([lowest(image) for image in images.tolist()], np.uint64).byteswap()
    return keys


def repeats(hashes: np.ndarray) -> np.ndarray:
    """Whether each hash equals an earlier one."""
    is_repeat = np.ones(len(hashes), bool)
    is_repeat[np.unique(hashes, return_index=True)[1]] = False
    return is_repeat


def has_conflicting_answer(sources: Sequence[Source]) -> np.ndarray:
    """[rows of all sources]: whether the row gives an earlier prompt a different answer."""
    openings = np.concatenate([_with_system(source.rows) for source in sources])
    return repeats(openings[:, LAST_PROMPT]) & ~repeats(openings[:, WHOLE_ROW])

"""A source's samples: windows on its cached tokens, each of which fits `seq_len`."""

from dataclasses import dataclass

import numpy as np

from finetune.data.cache.entry import Tokenised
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

"""A forest of tokens, cut into chunks that each start from the state which their parent chunk ends in.

Every path is cut at the same depths: the multiples of the chunk's size. A branch that forks between two
cuts runs the shared tokens since the last cut again, which costs less than a state for every fork.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

Branch = tuple[int, np.ndarray]  # as `model.attention.branches` gives them


@dataclass
class Chunks:
    """Parents come before their children. Only a full chunk has children."""

    tokens: np.ndarray  # (chunks, size): indices of tokens. A short chunk repeats its last
    lengths: np.ndarray
    parents: np.ndarray  # -1 for the first chunk of a path
    depths: np.ndarray  # how many chunks lie above
    places: np.ndarray  # for each token, where its own output is in `tokens.flatten()`
    ends: np.ndarray  # for each branch, its last chunk

    @property
    def is_token(self) -> np.ndarray:
        """(chunks, size): false for the repeats that fill a short chunk."""
        return np.arange(self.tokens.shape[1]) < self.lengths[:, None]


def cut(branches: Iterable[Branch], size: int) -> Chunks:
    tokens: list[np.ndarray] = []
    places = []
    lengths: list[int] = []
    parents: list[int] = []
    depths: list[int] = []
    ends = []
    chain: list[int] = []  # the chunks of the latest path
    for own_length, path in branches:
        shared = len(path) - own_length
        chain = chain[: shared // size]
        first_place = len(tokens) * size + shared % size
        places.append(first_place + np.arange(own_length))
        for start in range(len(chain) * size, len(path), size):
            parents.append(chain[-1] if chain else -1)
            depths.append(len(chain))
            lengths.append(min(size, len(path) - start))
            chain.append(len(tokens))
            tokens.append(path.take(np.arange(start, start + size), mode="clip"))
        ends.append(chain[-1])
    return Chunks(
        tokens=np.stack(tokens),
        lengths=np.array(lengths),
        parents=np.array(parents),
        depths=np.array(depths),
        places=np.concatenate(places),
        ends=np.array(ends),
    )

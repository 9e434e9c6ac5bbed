"""Tells rows apart by what they ask, so that no prompt is both trained on and scored."""

from collections.abc import Sequence

import numpy as np

from finetune.data.source import Source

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

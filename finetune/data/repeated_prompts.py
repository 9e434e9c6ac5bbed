"""Rows that share a prompt and differ in their answer. The hold-out's hash takes them for unrelated rows."""

import numpy as np

from finetune.data.accounts import Datasets
from finetune.data.source import Source


def _prompt_hashes(source: Source) -> np.ndarray:
    """[rows]: of all the tokens before each row's last reply. Plain text has no prompt, and counts whole."""
    hashes = source.rows["content"].astype(np.int64)
    for row in np.flatnonzero(~source.rows["is_text"]):
        tokens, trained = source.sample(source.row_starts[row + 1] - 1)
        reply_starts = np.flatnonzero(trained[1:] & ~trained[:-1]) + 1
        hashes[row] = hash(tokens[: reply_starts[-1]].tobytes())
    return hashes


def repeated_prompts(datasets: Datasets) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each training source and each eval source: which rows' prompts are trained with another answer.

    Of training rows that disagree, the first is not marked.
    """
    first_contents: dict[int, int] = {}  # by prompt
    train = []
    for source in datasets.train:
        rows = zip(_prompt_hashes(source).tolist(), source.rows["content"].tolist(), strict=True)
        differs = [first_contents.setdefault(prompt, content) != content for prompt, content in rows]
        train.append(np.array(differs, bool))
    trained = np.fromiter(first_contents, np.int64)
    evals = [np.isin(_prompt_hashes(each), trained) & ~datasets.shared_rows(each) for each in datasets.eval]
    return train, evals

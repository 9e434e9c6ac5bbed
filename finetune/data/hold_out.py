"""`data.eval_fraction` and the folds of cross-validation: training rows that are kept for evaluation."""

from dataclasses import replace

import numpy as np

from finetune.data.accounts import Datasets
from finetune.data.findings import count_of
from finetune.data.source import Source, starts_of
from finetune.errors import UserError


def fold_of(digests: np.ndarray, eval_fold: int, folds: int) -> np.ndarray:
    """The digests that `eval_fold` holds out. They are dealt like cards, so the folds are of one size."""
    distinct = np.unique(digests)
    if len(distinct) < folds:
        raise UserError(f"{count_of(len(distinct), 'distinct row')} cannot fill {folds} folds. Use fewer.")
    return distinct[eval_fold - 1 :: folds]


def hold_out(datasets: Datasets, fraction: float, eval_fold: int, folds: int, no_eval: bool) -> None:
    """Duplicates stay together. Without folds, a row's content alone decides, so new rows move no old one."""
    digests = np.concatenate([source.rows["content"] for source in datasets.train])
    if eval_fold:
        chosen = fold_of(digests, eval_fold, folds)
    else:
        limit = max(int(fraction * 2**64), int(digests.min()))  # at least one row
        chosen = digests[digests <= np.uint64(limit)]

    for index, source in enumerate(datasets.train):
        held = np.isin(source.rows["content"], chosen)
        if held.all():
            raise UserError(
                f"`data.eval_fraction` holds out every row of {source.name}. Lower it, or add rows."
            )
        datasets.train[index] = select_rows(source, ~held)
        datasets.held_out.append(source.rows[held])
        if no_eval:
            rows = count_of(int(held.sum()), "row")
            remark = f"`data.eval_fraction` holds out {rows} of {source.name}, despite `no_eval`."
            datasets.remarks.append(remark)
        elif held.any():
            part = select_rows(source, held)
            datasets.eval.append(replace(part, name=f"{source.name} (held out)", weight=None, shuffle=False))


def select_rows(source: Source, keep: np.ndarray) -> Source:
    """The rows for which `keep` is true."""
    counts = np.diff(source.row_starts)
    samples = np.repeat(keep, counts)
    return replace(
        source,
        rows=source.rows[keep],
        row_starts=starts_of(counts[keep]),
        offsets=source.offsets[samples],
        sizes=source.sizes[samples],
        targets=source.targets[samples],
    )

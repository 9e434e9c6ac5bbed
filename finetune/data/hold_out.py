"""Which rows are scored: those that `data.eval_fraction` or a fold holds out, and none that is trained on."""

from dataclasses import replace

import numpy as np

from finetune.args import TrainArgs
from finetune.data.accounts import Datasets
from finetune.data.findings import count_of
from finetune.data.prompts import is_seen, prompts_of
from finetune.data.source import Source, starts_of
from finetune.errors import UserError


def fold_of(digests: np.ndarray, eval_fold: int, folds: int) -> np.ndarray:
    """The digests that `eval_fold` holds out. They are dealt like cards, so the folds are of one size."""
    distinct = np.unique(digests)
    if len(distinct) < folds:
        raise UserError(f"{count_of(len(distinct), 'distinct prompt')} cannot fill {folds} folds. Use fewer.")
    return distinct[eval_fold - 1 :: folds]


def hold_out(datasets: Datasets, args: TrainArgs) -> None:
    """Rows with one prompt stay together. Without folds, its hash decides, so new rows move no old one."""
    by_source = [
        prompts_of(each) if args.data.version > 1 else each.rows["content"] for each in datasets.train
    ]
    digests = np.concatenate(by_source)
    if args.eval_fold:
        chosen = fold_of(digests, args.eval_fold, args.folds)
    else:
        limit = max(int(args.data.eval_fraction * 2**64), int(digests.min()))  # at least one row
        chosen = digests[digests <= np.uint64(limit)]

    for index, source in enumerate(datasets.train):
        held = np.isin(by_source[index], chosen)
        if held.all():
            raise UserError(
                f"`data.eval_fraction` holds out every row of {source.name}. Lower it, or add rows."
            )
        datasets.train[index] = select_rows(source, ~held)
        datasets.held_out.append(source.rows[held])
        if args.no_eval:
            rows = count_of(int(held.sum()), "row")
            remark = f"`data.eval_fraction` holds out {rows} of {source.name}, despite `no_eval`."
            datasets.remarks.append(remark)
        elif held.any():
            part = select_rows(source, held)
            datasets.eval.append(replace(part, name=f"{source.name} (held out)", weight=None, shuffle=False))


def leave_out_seen(datasets: Datasets, trained: np.ndarray) -> None:
    """Takes the rows whose prompts are `trained` out of the eval data, which may leave none."""
    unseen = []
    for source in datasets.eval:
        seen = is_seen(source, trained)
        if seen.any():
            file, line = select_rows(source, seen).place(0)
            datasets.remarks.append(
                f"Not scored, as the model is trained on their prompts: {seen.sum():,} of the "
                f"{count_of(len(seen), 'row')} of {source.name} (first: {file}, line {line})."
            )
        if not seen.all():
            unseen.append(select_rows(source, ~seen))
    datasets.eval = unseen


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

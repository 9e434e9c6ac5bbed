"""Which rows a checkpoint was scored on, so that `finetune eval` can find the same ones again."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from finetune.data.accounts import Datasets

EVAL_ROWS = "state/eval_rows.safetensors"  # in a checkpoint
EVAL_ROWS_VERSION = 1


def hashes_of(rows: list[np.ndarray]) -> np.ndarray:
    """[rows, 2]: of what each row says, and of its tokens."""
    pairs = [np.stack([part["content"], part["digest"]], axis=1) for part in rows]
    return np.concatenate([np.empty((0, 2), np.uint64), *pairs])


def eval_rows_of(datasets: Datasets) -> dict[str, np.ndarray]:
    """`listed` has the eval files' rows, even those over `seq_len`. `held_out` are of the training files."""
    listed = [account.source.cached.rows for account in datasets.accounts if account.spec.is_eval]
    return {"listed": hashes_of(listed), "held_out": hashes_of(datasets.held_out)}


def write_eval_rows(checkpoint: Path, datasets: Datasets) -> None:
    content = safetensors.numpy.save(eval_rows_of(datasets), {"version": str(EVAL_ROWS_VERSION)})
    (checkpoint / EVAL_ROWS).write_bytes(content)

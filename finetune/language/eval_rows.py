"""A checkpoint's hashes of its data: the rows that it was scored on, and the prompts that it knows."""

from collections.abc import Callable, Mapping
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from finetune.build.hub import read_label
from finetune.config import Verbatim, load_config
from finetune.data.accounts import TRAINING_DATA, Datasets
from finetune.data.dataset import load_datasets
from finetune.data.prompts import NO_PROMPTS
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.errors import UserError
from finetune.run.read_back import chosen_checkpoint, read_record
from finetune.run.record import RECORD, STARTED_IN

EVAL_ROWS = "state/eval_rows.safetensors"  # in a checkpoint
TRAINED_PROMPTS = "trained_prompts.hashes"  # in `state/`, or an export. Servers load every *.safetensors
HASHES_VERSION = {"version": "1"}
Hashes = dict[str, np.ndarray]


def hashes_of(rows: list[np.ndarray]) -> np.ndarray:
    """[rows, 2]: of what each row says, and of its tokens."""
    pairs = [np.stack([part["content"], part["digest"]], axis=1) for part in rows]
    return np.concatenate([np.empty((0, 2), np.uint64), *pairs])


def eval_rows_of(datasets: Datasets) -> Hashes:
    """`listed` has all of the eval files' rows, even unscored ones. `held_out` are of the training files."""
    listed = [account.source.cached.rows for account in datasets.accounts if account.spec.is_eval]
    return {"listed": hashes_of(listed), "held_out": hashes_of(datasets.held_out)}


def write_hashes(path: Path, hashes: Hashes) -> None:
    path.write_bytes(safetensors.numpy.save(hashes, HASHES_VERSION))


def read_hashes(path: Path) -> Hashes | None:
    if not path.is_file():
        return None
    try:
        with safetensors.safe_open(path, "np") as file:
            if file.metadata() != HASHES_VERSION:
                raise UserError(f"{path} is from a newer release. Upgrade lean-finetune")
            return {name: file.get_tensor(name) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged. Copy it again") from error


def prompts_known_to(
    model: Path, cache_folder: Path, warn: Callable[[str], None], *started_in: Path
) -> np.ndarray:
    """Those that a run, a checkpoint, a part of one or an export was trained on, in any of its runs.

    The checkpoints of earlier releases stored none. Their data is read again, also from `started_in`.
    """
    folder = (model.parent if model.is_file() else model).resolve()
    if (folder / "checkpoints").is_dir():
        folder = folder / "checkpoints"
    if any(folder.glob("checkpoint_*/state")):
        folder = chosen_checkpoint(folder)
    checkpoint = next((each for each in (folder, folder.parent) if (each / RECORD).is_file()), None)
    stored = read_hashes((checkpoint / "state" if checkpoint else folder) / TRAINED_PROMPTS)
    if stored:
        return stored["prompts"]
    if checkpoint:
        changed = {"cache_dir": str(cache_folder.absolute()), "no_eval": True}
        for start in (read_record(checkpoint / RECORD).extra.get(STARTED_IN, "."), *started_in, "."):
            with suppress(UserError, OSError), chdir(start):
                return datasets_of(checkpoint, changed).trained_prompts
    if checkpoint or read_label(folder):
        warn(f"What {folder} was trained on is not known, so scores may include those prompts")
    return NO_PROMPTS


def datasets_of(checkpoint: Path, changed: Mapping[str, Any]) -> Datasets:
    """A run's split, made again with its own settings and tokenizer. `checkpoint` is an absolute path."""
    record = read_record(checkpoint / RECORD)
    keys = ("data.", "preference.loss", "seq_len", "eval_fold", "no_eval")
    settings = {key: value for key, value in record.settings.items() if key.startswith(keys)}
    settings = {"data.version": 1, **settings, **changed}
    args = load_config(
        None, {key: Verbatim(it) if isinstance(it, str) else it for key, it in settings.items()}
    )
    split = args.data.instruct.dynamic_chunk_fn_call
    datasets = load_datasets(args, load_tokenizer(checkpoint / "consolidated", "", {}, record.date, split))
    if datasets.fingerprint != record.fingerprints.get(TRAINING_DATA):
        raise UserError(f"The training data, as seen from {Path.cwd()}, has changed since the run")
    return datasets

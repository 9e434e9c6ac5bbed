"""The settings of a call of `fit`: chosen if its run is new, and else the ones that the run stored."""

import json
import logging
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs, require
from finetune.config import Verbatim, load_config
from finetune.data.in_memory import plain
from finetune.data.read.paths import source_names
from finetune.errors import UserError
from finetune.json_file import read_json
from finetune.run.changes import refuse_own
from finetune.run.manifest import steps_on_disk, write_atomically
from finetune.run.record import dotted_settings
from finetune.tuning.choose import choose

logger = logging.getLogger(__name__)

GIVEN_FILE = "fit.json"  # the settings that the call gave, as opposed to those chosen for it
GIVEN_VERSION = 1
EVAL_DATA = "data.eval_instruct_data"
# Fewer than `finetune train` lets change: who changes any other wants another model than the stored one.
LEAVE_THE_MODEL = (
    *("run_dir", "cache_dir", "resume.strict", "ckpt_*", "num_ckpt_keep"),
    *("checkpoint", "compile", "cuda_graphs", "parallel.*"),
    *("log_freq", "tensorboard", "wandb.*", "mlflow.*", "profile.*"),
)


def as_overrides(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """From nested keywords to dotted keys."""
    overrides: dict[str, Any] = {}
    for name, value in plain(settings).items():
        key = prefix + name
        if isinstance(value, dict):
            overrides |= as_overrides(value, f"{key}.")
            continue
        if key.startswith("data.columns.") and value is not None:  # a frame's columns may be numbers
            value = list(map(str, value)) if isinstance(value, list) else str(value)
        overrides[key] = Verbatim(value) if isinstance(value, str) else value
    return overrides


def settings_for(data: str, model: str, given: dict[str, Any]) -> TrainArgs:
    """`given` names `run_dir`. It is `_train` that compares the data and the model with the run's."""
    for key in ("model_id_or_path", "data.instruct_data"):
        require(key not in given, key, "is given twice: as a setting, and as an argument of fit. Remove it")
    require(not given.get("no_ckpt"), "no_ckpt", "would leave no model to return. Remove it")
    folder = Path(given["run_dir"]).expanduser()
    has_begun = steps_on_disk(folder / "checkpoints") or (folder / "metrics.train.jsonl").exists()
    stored = read_json(folder / "run.json").get("settings")
    if has_begun and stored:
        args = _carried_on(folder, stored, data, model, given)
    else:
        choice = choose(data, model, given)
        logger.info("\n".join(choice.reasons))
        args = choice.args
    folder.mkdir(parents=True, exist_ok=True)
    content = {"version": GIVEN_VERSION, "given": _what_matters(args, given)}
    if content != read_json(folder / GIVEN_FILE):
        write_atomically(folder / GIVEN_FILE, json.dumps(content, indent=2).encode() + b"\n")
    return args


def _carried_on(
    folder: Path, stored: dict[str, Any], data: str, model: str, given: dict[str, Any]
) -> TrainArgs:
    earlier = read_json(folder / GIVEN_FILE) or {"version": GIVEN_VERSION, "given": {}}
    if earlier.get("version") != GIVEN_VERSION:
        raise UserError(f"{folder / GIVEN_FILE} is from a newer release. Upgrade lean-finetune")
    dropped = [key for key in earlier["given"] if key not in given]
    forgotten = [*dropped, *(["max_steps", "epochs"] if given.keys() & {"max_steps", "epochs"} else [])]
    kept = {key: value for key, value in stored.items() if key not in forgotten and not _is_free(key)}
    data_key = "data.instruct_data" if stored["data.instruct_data"] else "data.data"
    args = load_config(None, as_overrides(kept | {data_key: data, "model_id_or_path": model}) | given)

    before = stored | earlier["given"]
    changes = {key: f"`{key}` was {json.dumps(before[key])} and is now left out" for key in dropped}
    for key, value in _what_matters(args, given).items():
        if before.get(key) != value:
            changes[key] = f"`{key}` was {json.dumps(before.get(key))} and is now {json.dumps(value)}"
    refuse_own(changes, args.resume.strict, has_store=False)
    return args


def _is_free(key: str) -> bool:
    return any(fnmatchcase(key, free) for free in LEAVE_THE_MODEL)


def _what_matters(args: TrainArgs, given: dict[str, Any]) -> dict[str, Any]:
    """The given settings, each in its own type. Eval files count by their names, since a run may move."""
    settings = dotted_settings(args)
    settings[EVAL_DATA] = [Path(name).name for name in source_names(args.data.eval_instruct_data)]
    return {key: settings.get(key) for key in given if not _is_free(key)}

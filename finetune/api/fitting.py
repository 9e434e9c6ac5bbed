"""`finetune.fit`: `init` and `train` in one call."""

import gc
import hashlib
import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from finetune.api.calls import (
    PathName,
    as_a_library,
    dotted,
    image_folder_of,
    path_or_rows,
    stored_in,
)
from finetune.api.tuned import Tuned, load
from finetune.args import TrainArgs
from finetune.commands import import_train
from finetune.config import verbatim
from finetune.data.in_memory import Rows
from finetune.data.read.sources import source_names
from finetune.errors import require
from finetune.files import json_bytes, read_json, write_atomically
from finetune.inference.saved import open_saved
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank
from finetune.run.folder import require_our_folder, require_sound_places
from finetune.run.record import dotted_settings, steps_on_disk
from finetune.run.settings import refuse_own
from finetune.tasks.reward_code import naming
from finetune.tuning.choose import choose

logger = logging.getLogger(__name__)

GIVEN_FILE = "fit.json"  # stores the settings that were passed to `fit`, not those chosen automatically
GIVEN_VERSION = 1
EVAL_DATA = "data.eval_instruct_data"
# Settings that may differ when `fit` resumes. Stricter than `finetune train`: any other means a new model.
MAY_CHANGE = (
    *("run_dir", "cache_dir", "resume.strict", "ckpt_*", "num_ckpt_keep"),
    *("checkpoint", "compile", "cuda_graphs", "parallel.*"),
    *("log_freq", "tensorboard", "wandb.*", "mlflow.*", "profile.*"),
)


def fit(
    examples: Any = None,
    /,
    *,
    model: PathName,
    run_dir: PathName = "",
    eval_data: Any = None,
    rewards: Any = None,
    teacher: PathName = "",
    **settings: Any,
) -> Tuned:
    """Trains `model` on the examples, with settings chosen as by `finetune init`.

    The examples and `eval_data` are each a path, a list of dicts, a DataFrame or a Dataset.
    Any setting can be given, as in `optim={"lr": 3e-4}`. The same call again resumes the run.
    With `rewards` (functions or names) or a `teacher`, it learns from its own answers to the prompts.
    """
    with as_a_library(), ExitStack() as stack:
        if examples is None:
            examples = settings.pop("data", None)
        sources = {"data": path_or_rows(examples, "data", is_for_training=True)}
        given = dotted(_with_rewards(settings, rewards, teacher, stack))
        for key in ("model_id_or_path", "data.instruct_data"):
            require(
                key not in given, key, "is given twice: as a setting, and as an argument of fit. Remove it"
            )
        require(not given.get("no_ckpt"), "no_ckpt", "would leave no model to return. Remove it")
        if eval_data is not None:
            require(EVAL_DATA not in given, EVAL_DATA, "is the same as `eval_data`. Keep one")
            sources["eval_data"] = path_or_rows(eval_data, "eval_data")
        require(isinstance(model, str | os.PathLike), "model", "must be a Hub id or a folder's path")
        model = os.fspath(model)
        run_dir = os.fspath(run_dir) or _run_dir_for(sources, model, given)
        require_sound_places(TrainArgs(run_dir=run_dir))

        with fail_on_all_ranks():
            folder = require_our_folder(run_dir)
            paths = {name: stack.enter_context(stored_in(folder, each)) for name, each in sources.items()}
        given |= verbatim({"run_dir": run_dir})
        if "eval_data" in paths:
            given |= verbatim({EVAL_DATA: paths["eval_data"]})
        with fail_on_all_ranks():  # rank 0 chooses for all, as their machines may differ
            image_folder = image_folder_of(sources["data"])
            args = (
                _settings_for(folder, paths["data"], model, given, image_folder) if get_rank() == 0 else None
            )
        args = from_all_ranks(args)[0]
        assert args
        import_train()._train(args, stack)
    gc.collect()  # frees the training model, to make room for the copy that is loaded for inference
    saved = open_saved(str(folder))
    has_moved = Path(model).expanduser().is_dir() and saved.adapter and not Path(saved.base_name).is_dir()
    return load(folder, base=model if has_moved else "", cache_dir=args.cache_dir)


def _with_rewards(
    settings: dict[str, Any], rewards: Any, teacher: PathName, stack: ExitStack
) -> dict[str, Any]:
    """Adds both to the settings. Each function becomes a name, which finds it until `stack` closes."""
    group = settings.get("reinforcement") or {}
    require(isinstance(group, Mapping), "reinforcement", "is a group of settings. Give a dict")
    group = dict(group)
    for name, value in (("rewards", rewards), ("teacher", teacher)):
        if value:
            is_new = name not in group and f"reinforcement.{name}" not in settings
            require(is_new, f"reinforcement.{name}", f"is the same as `{name}`. Keep one")
            group[name] = value
    if group.get("rewards"):
        group["rewards"] = stack.enter_context(naming(group["rewards"]))
    return settings | {"reinforcement": group}


def _run_dir_for(sources: dict[str, str | Rows], model: str, given: dict[str, Any]) -> str:
    """A default run folder, named by a hash of the call, so that repeating the call resumes the run."""
    data = [each.values if isinstance(each, Rows) else each for each in sources.values()]
    call = json.dumps([data, model, given], sort_keys=True)
    return f"runs/fit-{hashlib.sha256(call.encode()).hexdigest()[:8]}"


def _settings_for(folder: Path, data: str, model: str, given: dict[str, Any], image_folder: str) -> TrainArgs:
    """Chooses settings for a new run, or reuses a begun run's. `_train` checks its data and model later."""
    has_begun = steps_on_disk(folder / "checkpoints") or (folder / "metrics.train.jsonl").exists()
    stored = read_json(folder / "run.json").get("settings")
    given_before = read_json(folder / GIVEN_FILE, GIVEN_VERSION).get("given")
    if has_begun and stored:
        args = _resumed(stored, given_before or {}, data, model, given)
    else:
        args, _, report = choose(data, model, given, image_folder=image_folder)
        logger.info(report)
    given_now = _compared(args, given)
    if given_now != given_before:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / GIVEN_FILE, json_bytes({"version": GIVEN_VERSION, "given": given_now}))
    return args


def _resumed(
    stored: dict[str, Any], given_before: dict[str, Any], data: str, model: str, given: dict[str, Any]
) -> TrainArgs:
    """The stored settings, overridden by the given ones. Refuses a call that differs from the last."""
    dropped = [key for key in given_before if key not in given]
    forgotten = [key for key in dropped if key not in ("reinforcement.rewards", "reinforcement.teacher")]
    forgotten += ["max_steps", "epochs"] if given.keys() & {"max_steps", "epochs"} else []
    kept = {key: value for key, value in stored.items() if key not in forgotten and not _may_change(key)}
    data_key = "data.instruct_data" if stored["data.instruct_data"] else "data.data"
    kept = dotted(kept | {data_key: data, "model_id_or_path": model})
    args = TrainArgs.load(None, {key: kept[key] for key in kept if key not in given} | given)
    # Only the call names code and models to load, since the run's folder may have been downloaded.
    for name in ("rewards", "teacher"):
        key = f"reinforcement.{name}"
        problem = "was set for the run in `run_dir`. Give it again, or choose another folder"
        require(key in given or not getattr(args.reinforcement, name), key, problem)

    before = stored | given_before
    changes = {key: f"`{key}` was {json.dumps(before[key])} and is now left out" for key in dropped}
    for key, value in _compared(args, given).items():
        if before.get(key) != value:
            changes[key] = f"`{key}` was {json.dumps(before.get(key))} and is now {json.dumps(value)}"
    refuse_own(changes, args.resume.strict, has_store=False)
    return args


def _may_change(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in MAY_CHANGE)


def _compared(args: TrainArgs, given: dict[str, Any]) -> dict[str, Any]:
    """The given settings that a later call must repeat. Eval files count by name, since a run may move."""
    settings = dotted_settings(args)
    settings[EVAL_DATA] = [Path(name).name for name in source_names(args.data.eval_instruct_data)]
    return {key: settings.get(key) for key in given if not _may_change(key)}

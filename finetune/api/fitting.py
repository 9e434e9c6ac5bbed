"""`finetune.fit`. docs/python.md is the manual."""

import gc
import hashlib
import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from finetune.api.calls import PathName, as_a_library, kept_in, path_or_rows
from finetune.api.tuned import Tuned, load
from finetune.args import TrainArgs, require
from finetune.clashes import import_train
from finetune.data.in_memory import Rows
from finetune.inference.saved import open_saved
from finetune.ranks.distributed import from_all_ranks, get_rank, together
from finetune.run.folder import require_our_folder
from finetune.run.places import require_sound_places
from finetune.tuning.request import EVAL_DATA, as_overrides, settings_for


def fit(
    examples: Any = None,
    /,
    *,
    model: PathName,
    run_dir: PathName = "",
    eval_data: Any = None,
    **settings: Any,
) -> Tuned:
    """Trains `model` on the examples, with settings chosen as by `finetune init`.

    The examples and `eval_data` are each a path, a list of dicts, a DataFrame or a Dataset.
    Any setting can be given, as in `optim={"lr": 3e-4}`. The same call again resumes the run.
    """
    with as_a_library(), ExitStack() as stack:
        if examples is None:
            examples = settings.pop("data", None)
        sources = {"data": path_or_rows(examples, "data", is_for_training=True)}
        given = as_overrides(settings)
        if eval_data is not None:
            require(EVAL_DATA not in given, EVAL_DATA, "is the same as `eval_data`. Keep one")
            sources["eval_data"] = path_or_rows(eval_data, "eval_data")
        require(isinstance(model, str | os.PathLike), "model", "must be a Hub id or a folder's path")
        model = os.fspath(model)
        run_dir = os.fspath(run_dir) or _run_dir_for(sources, model, given)
        require_sound_places(TrainArgs(run_dir=run_dir))

        with together():
            folder = require_our_folder(run_dir)
            paths = {name: stack.enter_context(kept_in(folder, each)) for name, each in sources.items()}
        given |= as_overrides({"run_dir": run_dir})
        if "eval_data" in paths:
            given |= as_overrides({EVAL_DATA: paths["eval_data"]})
        with together():  # rank 0 chooses for all, as their machines may differ
            args = settings_for(paths["data"], model, given) if get_rank() == 0 else None
        args = from_all_ranks(args)[0]
        assert args
        import_train()._train(args, stack)
    gc.collect()  # the trained model makes room for the one that answers
    saved = open_saved(str(folder))
    has_moved = Path(model).expanduser().is_dir() and saved.adapter and not Path(saved.base_name).is_dir()
    return load(folder, base=model if has_moved else "", cache_dir=args.cache_dir)


def _run_dir_for(sources: dict[str, str | Rows], model: str, given: dict[str, Any]) -> str:
    """The same call gets the same folder, and so resumes."""
    data = [each.values if isinstance(each, Rows) else each for each in sources.values()]
    call = json.dumps([data, model, given], sort_keys=True)
    return f"runs/fit-{hashlib.sha256(call.encode()).hexdigest()[:8]}"

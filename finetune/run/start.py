"""Begins a run once its model is built: makes its record, and takes its folder over."""

import logging
import os
import uuid
from dataclasses import dataclass, replace
from datetime import date
from typing import TYPE_CHECKING, Any

from finetune.args import TrainArgs, require
from finetune.data.dataset import with_hub_commits
from finetune.optim.optimizer import Optimizer
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank, get_world_size
from finetune.run.folder import RunDir
from finetune.run.record import (
    DATA_SIZE,
    NEEDED_DTYPE,
    STARTED_IN,
    Record,
    dotted_settings,
    mark_best,
    note_eval_data,
)
from finetune.run.settings import inherit, model_label, unused_settings
from finetune.run.stopping import EarlyStopping, search_for_best
from finetune.run.store import Mirror
from finetune.task import Task

if TYPE_CHECKING:
    from finetune.run.resume import Earlier

logger = logging.getLogger(__name__)


@dataclass
class Start:
    """Where the loop takes the run up."""

    record: Record
    is_finished: bool
    is_continued: bool = False  # from a checkpoint whose metrics it keeps
    position: Any = None  # in the data
    stopping: EarlyStopping | None = None


def pinned_inputs(args: TrainArgs, earlier: "Earlier | None") -> tuple[TrainArgs, str | None, str]:
    """The settings, the Hub commits and the template's date. A resumed run has those of its first start."""
    today = from_all_ranks(date.today().isoformat())[0]
    with fail_on_all_ranks():
        if not earlier:
            return with_hub_commits(inherit(args, None)), None, today
        args, hub_commit, first_date = earlier.hidden_inputs(today)
        return with_hub_commits(args), hub_commit, first_date


def vet_run(args: TrainArgs, total_steps: int, has_eval: bool, ranks: int) -> None:
    """Refuses or warns of the settings that a run of this shape cannot honour."""
    is_in_reach = max(args.profile.steps, default=0) <= total_steps
    require(is_in_reach, "profile.steps", f"go past step {total_steps}, the last")
    if args.early_stopping.patience:
        require(has_eval, "early_stopping.patience", "needs eval data. Set `data.eval_fraction`")
        if args.eval_freq >= total_steps:
            logger.warning(
                f"`early_stopping.patience` has no effect, as `eval_freq` is {args.eval_freq} and the run "
                f"has {total_steps} step(s). Lower `eval_freq`"
            )
    for warning in unused_settings(args, has_eval, ranks):
        logger.warning(warning)


def begin(
    args: TrainArgs,
    first_date: str,
    task: Task,
    optimizer: Optimizer,
    run_dir: RunDir,
    earlier: "Earlier | None",
    mirror: "Mirror | None",
) -> Start:
    dtype: Any = str(task.dtype).removeprefix("torch.")
    backend: Any = task.backend
    args = replace(args, packs_per_step=task.plan.packs_per_step, param_dtype=dtype, backend=backend)
    run_id = from_all_ranks(uuid.uuid4().hex)[0]
    record = Record(run_id, dotted_settings(args), first_date, task.hub_commit, task.fingerprints(), 0)
    with fail_on_all_ranks():
        if earlier:
            earlier.vet_inputs(record.fingerprints)
            finished = earlier.finished_unsaved(task.plan.total_steps)
            if finished:
                earlier.describe(finished, is_finished=True)
                return Start(finished, is_finished=True)
            position = earlier.restore(record, task, optimizer)
        else:
            position = task.seek(0, None, True)
        needed = model_label(args, task.hub_commit).get("dtype")
        if needed and dtype in (needed, "float32"):
            record.extra[NEEDED_DTYPE] = needed
        record.extra[STARTED_IN] = os.getcwd()
        record.extra[DATA_SIZE] = task.plan.data_size
        record.total_steps = task.plan.total_steps  # with `epochs`, `seek` has only now counted them
        vet_run(args, record.total_steps, task.has_eval, get_world_size())

    start = Start(record, is_finished=record.step >= record.total_steps, position=position)
    if not start.is_finished:
        continued = earlier.continued.record if earlier and earlier.continued else None
        note_eval_data(record, task.plan.eval_fingerprint, continued)
        start.stopping = search_for_best(args, record, task)
    if start.stopping:
        start.is_finished = start.stopping.has_stopped
    if earlier:
        start.is_continued = earlier.continued is not None
        earlier.describe(record, start.is_finished)

    # Nothing that the folder or the store held is changed before this point, but for repairs.
    saved_step = record.step if earlier and earlier.own else 0
    with fail_on_all_ranks():
        if run_dir.is_keeper:
            run_dir.clear_unfinished_saves()  # first, as one may have filled the disk
        if get_rank() == 0:
            if not (start.is_finished and (run_dir.path / "run.json").exists()):
                run_dir.write_record(args, record)
            run_dir.restore_metrics(earlier.continued.folder if earlier and earlier.continued else None)
            if mirror and not start.is_finished:
                mirror.take_over(saved_step, args.num_ckpt_keep)
        if run_dir.is_keeper:
            run_dir.tidy(saved_step)
            mark_best(run_dir.checkpoints, record)
    return start

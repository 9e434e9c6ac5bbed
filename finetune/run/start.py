"""Starts a run as its `ResumePlan` says: makes its record, loads its state, and takes its folder over."""

import logging
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finetune.args import TrainArgs
from finetune.build.base_model import BASE, TOWERS
from finetune.data.dataset import with_hub_commits
from finetune.errors import SettingError, require
from finetune.optimizer import Optimizer, learning_rate
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank, get_world_size
from finetune.run.folder import RunDir
from finetune.run.record import (
    DATA_SIZE,
    EVAL_HISTORY_KEY,
    IS_UNSCORED,
    JUDGES,
    NEEDED_DTYPE,
    REPLIES,
    STARTED_IN,
    Record,
    dotted_settings,
    mark_best,
)
from finetune.run.resume import ResumePlan
from finetune.run.settings import changed_inputs, inherit, model_label, unused_settings, with_stored_choices
from finetune.run.stopping import EarlyStopping, search_for_best
from finetune.task import Task

logger = logging.getLogger(__name__)


@dataclass
class Start:
    """The state from which the training loop starts or resumes."""

    record: Record
    is_finished: bool
    position: Any = None  # where in the data to start, from `Task.seek`
    stopping: EarlyStopping | None = None
    is_continued: bool = False  # resumed with a checkpoint's whole state, its metrics included


def pinned_inputs(args: TrainArgs, plan: ResumePlan) -> tuple[TrainArgs, str | None, str]:
    """The settings, the model's Hub commit and the chat template's date. Resuming reuses the originals."""
    today = from_all_ranks(date.today().isoformat())[0]
    first = plan.continued.record if plan.continued else plan.previous
    with fail_on_all_ranks():
        if not first:
            return with_hub_commits(inherit(args, plan.source)), None, today
        model = (first.settings["model_id_or_path"], first.settings.get("model_revision", ""))
        hub_commit = first.hub_commit if model == (args.model_id_or_path, args.model_revision) else None
        weights = plan.continued.folder / "consolidated" if plan.continued else None
        return with_hub_commits(with_stored_choices(args, first, weights)), hub_commit, first.date


def start_run(
    args: TrainArgs, plan: ResumePlan, first_date: str, run_dir: RunDir, task: Task, optimizer: Optimizer
) -> Start:
    chosen: dict[str, Any] = {"param_dtype": str(task.dtype).removeprefix("torch."), "backend": task.backend}
    args = replace(args, packs_per_step=task.plan.packs_per_step, **chosen)
    run_id = from_all_ranks(uuid.uuid4().hex)[0]
    record = Record(run_id, dotted_settings(args), first_date, task.hub_commit, task.fingerprints(), 0)
    with fail_on_all_ranks():
        plan.require_same_inputs(args, record.fingerprints)
        # A run with `no_ckpt` leaves only its metrics to show that it reached its end.
        unsaved = plan.previous if plan.what_to_load == "nothing" else None
        if args.no_ckpt and unsaved and unsaved.step >= task.plan.total_steps:
            logger.info(f"This run finished at step {unsaved.step}. Raise `max_steps` or `epochs` to go on")
            return Start(replace(unsaved, total_steps=task.plan.total_steps), is_finished=True)

        plan.load(args, record, task, optimizer)
        changed = changed_inputs(record.fingerprints, plan.source.record) if plan.source else {}
        is_same_data = changed.keys() <= {BASE, TOWERS, *JUDGES}
        position = task.seek(record.step, record.position, is_same_data)
        record.total_steps = task.plan.total_steps  # set here, as `seek` recounts it under `epochs`
        _vet_run(args, plan, record.total_steps, task.has_eval, get_world_size())
        needed = model_label(args, task.hub_commit).get("dtype")
        if needed and args.param_dtype in (needed, "float32"):
            record.extra[NEEDED_DTYPE] = needed
        record.extra[STARTED_IN] = os.getcwd()
        record.extra[DATA_SIZE] = task.plan.data_size
        record.extra[REPLIES] = task.plan.replies

    is_finished = record.step >= record.total_steps and not record.extra.get(IS_UNSCORED)
    start = Start(record, is_finished, position, is_continued=bool(plan.continued))
    if not start.is_finished:
        _note_eval_data(record, task.plan.eval_fingerprint, plan)
        start.stopping = search_for_best(args, record, task)
        start.is_finished = bool(start.stopping and start.stopping.has_stopped)
    _announce(args, plan, start)

    # Up to here, nothing in the folder or the store has been changed, except by `Store.repair`.
    saved_step = record.step if plan.what_to_load == "own_run" else 0
    with fail_on_all_ranks():
        if run_dir.is_keeper:
            run_dir.clear_unfinished_saves()  # first, as they may have filled the disk
        if get_rank() == 0:
            if not (start.is_finished and (run_dir.path / "run.json").exists()):
                run_dir.write_record(args, record)
            run_dir.restore_metrics(plan.continued.folder if plan.continued else None)
            if run_dir.store and not start.is_finished:
                run_dir.store.take_over(saved_step)
        if run_dir.is_keeper:
            run_dir.tidy(saved_step)
            mark_best(run_dir.checkpoints, record)
    return start


def check_start(
    args: TrainArgs,
    plan: ResumePlan,
    total_steps: int,
    has_eval: bool,
    ranks: int,
    fingerprints: Callable[[], dict[str, str]],
    empty_model: Callable[[], nn.Module],
    read_adapter: Callable[[Path, dict[str, torch.Size]], object],
) -> None:
    """Makes `start_run`'s checks without loading or writing. The callbacks are only used to resume."""
    if plan.previous or plan.what_to_load != "nothing":
        plan.require_same_inputs(args, fingerprints())
        trained = {name: param for name, param in empty_model().named_parameters() if param.requires_grad}
        if plan.source and plan.source.is_on_disk:
            plan.open_state(trained)
        if plan.what_to_load == "adapter":
            shapes = {name: param.shape for name, param in trained.items()}
            read_adapter(Path(args.resume.path).expanduser(), shapes)
    _vet_run(args, plan, total_steps, has_eval, ranks)


def _vet_run(args: TrainArgs, plan: ResumePlan, total_steps: int, has_eval: bool, ranks: int) -> None:
    """Refuses or warns of the settings that a run of this length, data and size cannot honour."""
    if plan.source and plan.what_to_load in ("all", "weights_and_schedule"):
        step = plan.source.record.step
        if step >= total_steps:
            problem = f"is at step {step}, so no step is left. Raise `max_steps` or `epochs`"
            raise SettingError("resume.path", problem)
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


def _note_eval_data(record: Record, fingerprint: str, plan: ResumePlan) -> None:
    """Records since which step the eval data has been the same. Earlier losses cannot be compared."""
    noted = plan.continued.record.extra.get(EVAL_HISTORY_KEY) if plan.continued else None
    if fingerprint and not noted:
        noted = {"fingerprint": fingerprint, "from_step": 0}
    elif fingerprint and noted and fingerprint != noted["fingerprint"]:
        logger.warning(f"The eval data changed, so losses up to step {record.step} are no longer compared")
        noted = {"fingerprint": fingerprint, "from_step": record.step + 1}
    if noted:
        record.extra[EVAL_HISTORY_KEY] = noted


def _announce(args: TrainArgs, plan: ResumePlan, start: Start) -> None:
    source, step, length = plan.source, start.record.step, start.record.total_steps
    if start.is_finished:
        limit = "`early_stopping.patience`" if step < length else "`max_steps` or `epochs`"
        logger.info(f"This run finished at step {step}. Raise {limit} to go on")
    elif source and step:
        packs = "" if args.reinforcement.is_on else f", with {args.packs_per_step} pack(s) a step"
        logger.info(f"Resuming after step {step} from {source.folder}{packs}")
        if source.record.total_steps != length:
            _announce_new_length(args, step, source.record.total_steps, length)
    elif source:
        logger.info(f"Starting from the weights of {source.folder}")
    elif plan.previous:
        logger.warning(f"An earlier start reached step {plan.previous.step} unsaved, so the run starts again")


def _announce_new_length(args: TrainArgs, step: int, before: int, now: int) -> None:
    change = f"The run's length changed from {before} to {now} steps"
    last_rate = f"{learning_rate(args.optim, step, before):.3g}"
    next_rate = f"{learning_rate(args.optim, step + 1, now):.3g}"
    if last_rate == next_rate:
        logger.info(f"{change}. The learning rate stays at {next_rate}")
    else:
        logger.warning(
            f"{change}, so it now follows the schedule of a {now}-step run. "
            f"The rate was {last_rate} at step {step}, and will be {next_rate} at step {step + 1}"
        )

"""Hands each part of a run the few settings that it needs. An optional part is imported only if it is on."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from finetune.args import ProfileArgs, TrainArgs
from finetune.build.hub import revision_to_use, trains_diffusion
from finetune.language.inputs import open_inputs
from finetune.language.task import LanguageTask
from finetune.mixed_precision import prepare_mixed_precision
from finetune.optim.joined import Joined, can_join
from finetune.optim.optimizer import Optimizer, update_rule
from finetune.ranks import apple_gpu
from finetune.ranks.distributed import get_world_size, together
from finetune.ranks.mesh import Parallel
from finetune.run.checkpointer import SaveRules
from finetune.run.folder import RunDir
from finetune.run.places import require_sound_places
from finetune.run.record import Record
from finetune.task import Task

if TYPE_CHECKING:
    from finetune.monitoring.trackers import Trackers
    from finetune.run.mirror import Mirror
    from finetune.run.resume import Earlier

logger = logging.getLogger(__name__)


def open_task(
    args: TrainArgs, hub_commit: str | None, date: str, earlier: "Earlier | None", exit_stack: ExitStack
) -> Task:
    """Whatever can be refused is refused before any weights are fetched."""
    parallel = Parallel(args.parallel)
    with together():
        hub_commit = revision_to_use(args, hub_commit)
        is_diffusion = trains_diffusion(args.model_id_or_path, args.data, hub_commit)
    if is_diffusion:
        from finetune.diffusion.task import DiffusionTask

        return DiffusionTask(args, hub_commit, parallel)
    with together():
        inputs = open_inputs(args, hub_commit, date, earlier)
    open_language_task: Callable[[], LanguageTask] = partial(LanguageTask, args, inputs, parallel)
    if args.preference.loss:
        from finetune.preference.task import PreferenceTask

        checkpoint = earlier.step_from if earlier else None
        open_language_task = partial(PreferenceTask, args, inputs, parallel, checkpoint)
    if apple_gpu.is_present():
        need = apple_gpu.why_unused(args, inputs.model_source.args)
        if not need:
            from finetune.language.apple_check import open_on_apple_gpu

            return open_on_apple_gpu(open_language_task, exit_stack)
        logger.info(f"Using the CPU, as Apple's GPU is not supported with {need}")
    return open_language_task()


def open_optimizer(args: TrainArgs, model: nn.Module, dtype: torch.dtype) -> Optimizer:
    """It also gives each trained weight its fp32 master."""
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    params, joined = list(trained.values()), None
    if args.lora.enable and get_world_size() == 1 and can_join(params):
        joined = Joined(params)
    else:
        prepare_mixed_precision(params, dtype, torch.float32)
    return Optimizer(trained, args.optim, args.max_norm, args.lora.enable, args.parallel.reduce_dtype, joined)


def open_run(
    args: TrainArgs, exit_stack: ExitStack, is_dry: bool = False
) -> "tuple[RunDir, Mirror | None, Earlier | None]":
    """The locked folder, the store, and what they hold. `finetune check` makes the same call, dry."""
    with together():
        require_sound_places(args)
    mirror = open_mirror(args)
    saves_only_to_disk = not (args.ckpt_store or args.no_ckpt)
    run_dir = RunDir(args.run_dir, exit_stack, saves_only_to_disk, is_dry)
    return run_dir, mirror, find_earlier(args, run_dir, mirror)


def save_rules(args: TrainArgs) -> SaveRules:
    return SaveRules(args.ckpt_freq, args.ckpt_minutes, args.num_ckpt_keep, args.no_ckpt)


def import_extras(args: TrainArgs) -> list[str]:
    """So that a missing one is heard of before any weights are fetched. Returns the trackers' names."""
    names = []
    if args.tensorboard or args.wandb.project or args.mlflow.tracking_uri or args.mlflow.experiment_name:
        from finetune.monitoring.trackers import import_trackers

        names = import_trackers(args.tensorboard, args.wandb, args.mlflow)
    update_rule(args.optim.name).import_package()
    return names


def open_mirror(args: TrainArgs) -> "Mirror | None":
    if args.ckpt_store:
        from finetune.run.mirror import Mirror

        return Mirror(args.ckpt_store, args.num_ckpt_keep)
    return None


def find_earlier(args: TrainArgs, run_dir: RunDir, mirror: "Mirror | None") -> "Earlier | None":
    if mirror or args.resume.path or run_dir.has_history():
        from finetune.run.resume import Earlier

        return Earlier(args, run_dir, mirror)
    return None


def open_trackers(
    names: list[str], args: TrainArgs, folder: Path, record: Record, exit_stack: ExitStack
) -> "Trackers | None":
    if names:
        from finetune.monitoring.trackers import Trackers

        return exit_stack.enter_context(Trackers(names, args.wandb, args.mlflow, folder, record))
    return None


def profiler(profile: ProfileArgs, folder: Path, number: int) -> AbstractContextManager[None]:
    if number in profile.steps:
        from finetune.monitoring.profiler import profiled

        return profiled(folder, number, profile.top)
    return nullcontext()

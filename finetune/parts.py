"""Puts a run together from its settings: for training, or as a dry run for `finetune check`."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from finetune.args import ProfileArgs, TrainArgs
from finetune.build.base_model import revision_to_use, trains_diffusion
from finetune.errors import UserError
from finetune.mixed_precision import prepare_mixed_precision
from finetune.monitoring.monitor import profiled
from finetune.optim.optimizer import Joined, Optimizer, can_join, update_rule
from finetune.ranks import apple_gpu
from finetune.ranks.group import fail_on_all_ranks, get_world_size
from finetune.ranks.mesh import Parallel
from finetune.run.checkpoint import SaveRules
from finetune.run.folder import RunDir, require_sound_places
from finetune.run.record import Record
from finetune.run.resume import Earlier
from finetune.run.start import pinned_inputs, vet_run
from finetune.run.state import open_state
from finetune.run.store import Mirror
from finetune.task import Task
from finetune.tasks.apple_check import open_on_apple_gpu
from finetune.tasks.inputs import open_inputs
from finetune.tasks.preference import PreferenceTask
from finetune.tasks.supervised import LanguageTask

if TYPE_CHECKING:
    from finetune.monitoring.trackers import Trackers

logger = logging.getLogger(__name__)

# --- Hands each part of a run the few settings that it needs. An optional part is imported only if it is on.


def open_task(
    args: TrainArgs, hub_commit: str | None, date: str, earlier: "Earlier | None", exit_stack: ExitStack
) -> Task:
    """Whatever can be refused is refused before any weights are fetched."""
    parallel = Parallel(args.parallel)
    with fail_on_all_ranks():
        hub_commit = revision_to_use(args, hub_commit)
        is_diffusion = trains_diffusion(args.model_id_or_path, args.data, hub_commit)
    if is_diffusion:
        from finetune.diffusion.task import DiffusionTask

        return DiffusionTask(args, hub_commit, parallel)
    with fail_on_all_ranks():
        inputs = open_inputs(args, hub_commit, date, earlier)
    open_language_task: Callable[[], LanguageTask] = partial(LanguageTask, args, inputs, parallel)
    if args.preference.loss:
        checkpoint = earlier.step_from if earlier else None
        open_language_task = partial(PreferenceTask, args, inputs, parallel, checkpoint)
    if apple_gpu.is_present():
        need = apple_gpu.why_unused(args, inputs.model_source.args)
        if not need:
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
    with fail_on_all_ranks():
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
        return Mirror(args.ckpt_store, args.num_ckpt_keep)
    return None


def find_earlier(args: TrainArgs, run_dir: RunDir, mirror: "Mirror | None") -> "Earlier | None":
    if mirror or args.resume.path or run_dir.has_history():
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
        return profiled(folder, number, profile.top)
    return nullcontext()


# --- A run's start as `finetune check` goes through it: the calls that `train` makes, with nothing written.


def require_free_run_dir(args: TrainArgs) -> Earlier | None:
    """No run is there, or one that these settings would carry on."""
    with ExitStack() as exit_stack:
        _, _, earlier = open_run(args, exit_stack, is_dry=True)
    return earlier


class DryRun:
    """A refusal waits until `finish`, so that the data's report is shown all the same."""

    def __init__(self, args: TrainArgs, ranks: int) -> None:
        require_sound_places(args)  # at once: the report itself reads and writes there
        self.ranks = ranks
        self.earlier = None
        self.refusal = None
        try:
            import_extras(args)
            self.earlier = require_free_run_dir(args)
        except UserError as error:
            self.refusal = error
        self.args, self.hub_commit, self.date = pinned_inputs(args, self.earlier)

    def finish(
        self,
        total_steps: int,
        has_eval: bool,
        fingerprints: Callable[[], dict[str, str]],
        empty_model: Callable[[], nn.Module],
        read_adapter: Callable[[Path, dict[str, torch.Size]], object],
    ) -> None:
        """The three functions are only called for a run that starts from an earlier one."""
        if self.refusal:
            raise self.refusal
        earlier = self.earlier
        if earlier:
            found = earlier.own or earlier.other
            if found or earlier.unsaved or self.args.resume.path:
                earlier.vet_inputs(fingerprints())
            trained = {name: param for name, param in empty_model().named_parameters() if param.requires_grad}
            if found and found.is_on_disk:
                open_state(found.folder, trained)
            if self.args.resume.path and not found:
                shapes = {name: param.shape for name, param in trained.items()}
                read_adapter(Path(self.args.resume.path).expanduser(), shapes)
            earlier.require_steps_left(total_steps)
        vet_run(self.args, total_steps, has_eval, self.ranks)
        print("Ready to train.")

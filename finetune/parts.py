"""What is on its way to tasks/, monitoring/ and commands/."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs
from finetune.errors import UserError
from finetune.monitoring.trackers import require_trackers
from finetune.optim.optimizer import open_optimizer, optimizer_class  # noqa: F401
from finetune.ranks import apple_gpu
from finetune.ranks.mesh import Parallel
from finetune.run.folder import open_run_dir, require_sound_places
from finetune.run.resume import ResumePlan, plan_run
from finetune.run.start import check_start, pinned_inputs
from finetune.task import Task
from finetune.tasks.apple_check import open_on_apple_gpu
from finetune.tasks.inputs import Inputs
from finetune.tasks.preference import PreferenceTask
from finetune.tasks.supervised import LanguageTask

logger = logging.getLogger(__name__)


def open_language_task(
    args: TrainArgs, inputs: Inputs, parallel: Parallel, checkpoint: Path | None, exit_stack: ExitStack
) -> Task:
    open_language_task: Callable[[], LanguageTask] = partial(LanguageTask, args, inputs, parallel)
    if args.preference.loss:
        open_language_task = partial(PreferenceTask, args, inputs, parallel, checkpoint)
    if apple_gpu.is_present():
        need = apple_gpu.why_unused(args, inputs.model_source.args)
        if not need:
            return open_on_apple_gpu(open_language_task, exit_stack)
        logger.info(f"Using the CPU, as Apple's GPU is not supported with {need}")
    return open_language_task()


class DryRun:
    """A refusal waits until `finish`, so that the data's report is shown all the same."""

    def __init__(self, args: TrainArgs, ranks: int) -> None:
        require_sound_places(args)  # at once: the report itself reads and writes there
        self.ranks = ranks
        self.earlier = ResumePlan()
        self.refusal = None
        try:
            require_trackers(args)
            optimizer_class(args.optim)
            with ExitStack() as stack:
                self.earlier = plan_run(args, open_run_dir(args, stack, is_dry=True))
        except UserError as error:
            self.refusal = error
        self.args, self.hub_commit, self.date = pinned_inputs(args, self.earlier)

    def finish(self, total_steps: int, has_eval: bool, *functions: Any) -> None:
        if self.refusal:
            raise self.refusal
        check_start(self.args, self.earlier, total_steps, has_eval, self.ranks, *functions)
        print("Ready to train.")

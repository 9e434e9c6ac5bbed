"""What is on its way to tasks/, monitoring/ and commands/."""

import logging
from contextlib import ExitStack
from typing import Any

from finetune.args import TrainArgs
from finetune.errors import UserError
from finetune.monitoring.trackers import require_trackers
from finetune.optim.optimizer import open_optimizer, optimizer_class  # noqa: F401
from finetune.run.folder import open_run_dir, require_sound_places
from finetune.run.resume import ResumePlan, plan_run
from finetune.run.start import check_start, pinned_inputs

logger = logging.getLogger(__name__)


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

"""A run's start as `finetune check` goes through it: the calls that `train` makes, with nothing written."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from finetune import parts
from finetune.args import TrainArgs
from finetune.errors import UserError
from finetune.run.load import open_state
from finetune.run.places import require_sound_places
from finetune.run.resume import Earlier
from finetune.run.start import hidden_inputs, vet_run


def require_free_run_dir(args: TrainArgs) -> Earlier | None:
    """No run is there, or one that these settings would carry on."""
    with ExitStack() as exit_stack:
        _, _, earlier = parts.open_run(args, exit_stack, is_dry=True)
    return earlier


class Rehearsal:
    """A refusal waits until `finish`, so that the data's report is shown all the same."""

    def __init__(self, args: TrainArgs, ranks: int) -> None:
        require_sound_places(args)  # at once: the report itself reads and writes there
        self.ranks = ranks
        self.earlier = None
        self.refusal = None
        try:
            parts.import_extras(args)
            self.earlier = require_free_run_dir(args)
        except UserError as error:
            self.refusal = error
        self.args, self.hub_commit, self.date = hidden_inputs(args, self.earlier)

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

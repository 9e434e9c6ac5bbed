"""`finetune sweep`: an ordinary run for each point of a grid, and a table of their scores."""

import io
from contextlib import redirect_stdout

from finetune.args import TrainArgs
from finetune.build.base_model import revision_to_use, trains_diffusion
from finetune.commands import import_train
from finetune.commands.check import finish_language
from finetune.parts import DryRun
from finetune.ranks.group import fail_on_all_ranks, get_device, get_world_size, join_ranks
from finetune.ranks.hardware import resolve_compile, resolve_dtype
from finetune.ranks.mesh import fit_degrees
from finetune.run.stopping import exiting_when_stopped
from finetune.tasks.inputs import open_inputs
from finetune.tuning.sweep import Vetted, grid_of, run_sweep


def sweep(config: str, **overrides: str) -> None:
    """Train once for each combination of the values given with commas, and name the best run.

    Example:
        finetune sweep config.yaml --optim.lr 1e-4,3e-4,1e-3 --lora.rank 8,32
    """
    join_ranks()
    with fail_on_all_ranks():
        points = grid_of(config, overrides)
    with exiting_when_stopped():
        run_sweep(points, vet, import_train()._train)


def vet(args: TrainArgs) -> Vetted:
    """Goes through the run's start as `finetune check` does, without its report."""
    ranks = get_world_size()
    rehearsal = DryRun(args, ranks)
    with fail_on_all_ranks():
        degrees = fit_degrees(args.parallel, ranks)
        resolve_compile(args.compile, get_device(), resolve_dtype(args.param_dtype, get_device()))
        commit = revision_to_use(args, rehearsal.hub_commit)
        is_diffusion = trains_diffusion(args.model_id_or_path, args.data, commit)
    earlier = rehearsal.earlier
    with redirect_stdout(io.StringIO()):
        if is_diffusion:
            from finetune.commands.check_diffusion import check_diffusion

            dataset = check_diffusion(rehearsal.args, "", 0, degrees.data_ranks, rehearsal)
            digest = dataset.eval_fingerprint
        else:
            with fail_on_all_ranks():
                inputs = open_inputs(rehearsal.args, commit, rehearsal.date, earlier)
            finish_language(rehearsal, inputs, degrees)
            digest = inputs.datasets.eval_fingerprint
            commit = inputs.model_source.commit

    if earlier and earlier.own:
        return Vetted(digest, earlier.own.record, rehearsal.args, commit)
    return Vetted(digest, earlier.unsaved if earlier else None, rehearsal.args, commit)

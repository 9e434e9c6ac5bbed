"""`finetune check`: what a run would train on, shown without weights or a GPU."""

from pathlib import Path

from finetune.args import ParallelArgs, TrainArgs
from finetune.build.hub import revision_to_use, trains_diffusion
from finetune.commands.check_data import duplicates_section, lengths_section, sample_section
from finetune.commands.check_dump import refuse_to_overwrite, write_dump
from finetune.commands.forecast import describe_memory, describe_run, describe_sharing
from finetune.commands.sections import show_sections, titled
from finetune.config import load_config
from finetune.data.dataset import with_hub_commits
from finetune.data.refusals import DataError, why_unusable
from finetune.errors import UserError
from finetune.language.inputs import Inputs, open_inputs
from finetune.ranks.degrees import Degrees
from finetune.ranks.layouts import fit_degrees
from finetune.ranks.unusable_gpu import warn_of_unusable_gpu
from finetune.run.changes import require_free_run_dir


def check(config: str, dump: str = "", gpu_gib: float = 0, gpus: int | None = None, **overrides: str) -> None:
    """Reads and tokenises the data as training would, and reports on it. Fails if training would.

    Args:
        config: the YAML file. Any key can be overridden, as in `--seq_len 4096`.
        dump: a file to write every training sample to.
        gpu_gib: estimate memory for a bf16 GPU of this size, and not for this machine.
        gpus: how many ranks the run will have; by default, the fewest that `parallel` allows.
    """
    if gpu_gib < 0 or (gpus is not None and gpus < 1):
        raise UserError("`--gpu_gib` and `--gpus` must be above 0.")
    warn_of_unusable_gpu()
    args = load_config(config, overrides)
    degrees = fit_degrees(args.parallel, gpus or _fewest_ranks(args.parallel))
    if trains_diffusion(args.model_id_or_path, args.data, revision_to_use(args)):
        from finetune.commands.check_diffusion import check_diffusion

        return check_diffusion(args, dump, gpu_gib, degrees.data_ranks)
    args = with_hub_commits(args)
    if dump:
        refuse_to_overwrite(Path(dump).expanduser(), args.data, args.no_eval)
    try:
        inputs = open_inputs(args)
    except DataError as error:
        if error.datasets is None:
            raise
        show_sections(
            titled("Data", error.datasets.summary(complete=True)),
            lengths_section(error.datasets, args.seq_len),
        )
        raise UserError(why_unusable(error.datasets, args.data, complete=True)) from None
    datasets = inputs.datasets
    show_sections(
        titled("Data", datasets.summary(complete=True)),
        titled("Rows that are not trained", datasets.problems(("bad", "dropped", "rejected"), True)),
        titled("Notices", "\n".join(inputs.notices)),
        lengths_section(datasets, args.seq_len),
        titled("Run", describe_run(args, datasets.train, degrees.data_ranks)),
        *_speed_sections(args, inputs, gpu_gib, degrees),
        duplicates_section(datasets),
        sample_section(datasets.train[0], inputs.tokenizer),
    )
    if dump:
        write_dump(Path(dump).expanduser(), datasets.train)
        print(f"Wrote every training sample to {dump}.")
    require_free_run_dir(args)
    print("Ready to train.")


def _speed_sections(args: TrainArgs, inputs: Inputs, gpu_gib: float, degrees: Degrees) -> list[str]:
    model = inputs.model_source.args
    if model.is_fallback:
        from finetune.fallback.settings import LACKS

        return [
            titled("Backend", f"transformers will run this model, without {LACKS}. Memory is not estimated.")
        ]
    return [
        titled("Shared prefixes", describe_sharing(args, inputs.datasets.train, degrees.data_ranks)),
        titled("Memory", describe_memory(args, model, gpu_gib, degrees)),
    ]


def _fewest_ranks(parallel: ParallelArgs) -> int:
    return (parallel.dp_degree or 1) * (parallel.dp_shards or 1) * parallel.tp_degree * parallel.cp_degree

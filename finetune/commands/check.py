"""`finetune check`: what a run would train on, shown without weights or a GPU."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import nn

from finetune.args import MAX_RANKS, TrainArgs, require
from finetune.build.adapters import add_adapters
from finetune.build.hub import revision_to_use, trains_diffusion
from finetune.commands.check_data import duplicates_section, lengths_section, sample_section
from finetune.commands.check_dump import refuse_to_overwrite, write_dump
from finetune.commands.forecast import describe_memory, describe_run, describe_sharing
from finetune.commands.rehearsal import Rehearsal
from finetune.commands.sections import show_sections, titled
from finetune.config import load_config
from finetune.data.accounts import TRAINING_DATA
from finetune.data.loader import plan_run
from finetune.data.refusals import DataError, why_unusable
from finetune.errors import UserError
from finetune.language.adapter_file import read_adapter_file
from finetune.language.fingerprints import fingerprints_of
from finetune.language.inputs import Inputs, open_inputs
from finetune.monitoring.console import console_logging
from finetune.ranks.degrees import Degrees
from finetune.ranks.layouts import fit_degrees
from finetune.ranks.mesh import Parallel
from finetune.ranks.unusable_gpu import warn_of_unusable_gpu
from finetune.tuning.machine import fewest_ranks, require_memory
from model.args import ModelError
from model.families.known import new_network
from model.formats.reader import weight_file_names

MAX_GPU_GIB = 10**6


def check(config: str, dump: str = "", gpu_gib: float = 0, gpus: int | None = None, **overrides: str) -> None:
    """Reads and tokenises the data as training would, and reports on it. Fails if training would.

    It also fails if, by its estimate, no memory plan fits.

    Args:
        config: the YAML file. Any key can be overridden, as in `--seq_len 4096`.
        dump: a file to write every training sample to.
        gpu_gib: estimate memory for a bf16 GPU of this size, and not for this machine.
        gpus: how many ranks the run will have; by default, the fewest that `parallel` allows.

    Example:
        finetune check config.yaml --gpu_gib 24
    """
    require(0 <= gpu_gib <= MAX_GPU_GIB, "--gpu_gib", f"must be above 0 and at most {MAX_GPU_GIB:,}")
    require(gpus is None or 0 < gpus <= MAX_RANKS, "--gpus", f"must be above 0 and at most {MAX_RANKS:,}")
    warn_of_unusable_gpu()
    args = load_config(config, overrides)
    ranks = gpus or fewest_ranks(args.parallel)
    degrees = fit_degrees(args.parallel, ranks)
    with console_logging():
        rehearsal = Rehearsal(args, ranks)
        if trains_diffusion(args.model_id_or_path, args.data, revision_to_use(args, rehearsal.hub_commit)):
            from finetune.commands.check_diffusion import check_diffusion

            check_diffusion(rehearsal.args, dump, gpu_gib, degrees.data_ranks, rehearsal)
        else:
            _check_language(rehearsal, dump, gpu_gib, degrees)


def _check_language(rehearsal: Rehearsal, dump: str, gpu_gib: float, degrees: Degrees) -> None:
    args = rehearsal.args
    if dump:
        refuse_to_overwrite(Path(dump).expanduser(), args.data, args.no_eval)
    try:
        inputs = open_inputs(args, rehearsal.hub_commit, rehearsal.date, rehearsal.earlier)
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
    require_memory(gpu_gib, args, inputs.model_source.args, degrees)
    finish_language(rehearsal, inputs, degrees)


def finish_language(rehearsal: Rehearsal, inputs: Inputs, degrees: Degrees) -> None:
    args, datasets = rehearsal.args, inputs.datasets

    def read_adapter(path: Path, shapes: dict[str, torch.Size]) -> None:
        read_adapter_file(path, shapes, inputs.model_source.args, args.lora.scaling, inputs.trained_token_ids)

    rehearsal.finish(
        plan_run(args, datasets.train, degrees.data_ranks).total_steps,
        bool(datasets.eval),
        partial(_fingerprints, inputs),
        partial(_empty_model, args, inputs),
        read_adapter,
    )


def _fingerprints(inputs: Inputs) -> dict[str, str]:
    """With the weights' only if they are here: nothing is fetched."""
    source = inputs.model_source
    with suppress(ModelError):  # a folder without weights
        if all((source.folder / name).exists() for name in weight_file_names(source.folder, source.native)):
            return fingerprints_of(source.open_weights(), inputs.datasets.fingerprint)
    return {TRAINING_DATA: inputs.datasets.fingerprint}


def _empty_model(args: TrainArgs, inputs: Inputs) -> nn.Module:
    """On the meta device, for the shapes of what is trained."""
    shape = inputs.model_source.args
    if shape.is_fallback:
        from finetune.fallback.loading import prepare_to_train
        from model.fallback.network import Network

        network = Network(shape)
        prepare_to_train(network, args.lora, torch.float32, Parallel())
        return network
    with torch.device("meta"):
        model = new_network(shape)
        if args.lora.enable:
            add_adapters(model, args.lora, inputs.trained_token_ids)
    return model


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

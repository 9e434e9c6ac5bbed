"""`finetune check` for a diffusion run."""

from functools import partial

from torch import nn

from finetune.args import TrainArgs
from finetune.console import show_sections, titled
from finetune.data.batches import plan_run
from finetune.data.findings import count_of, printable
from finetune.diffusion.data import Dataset
from finetune.diffusion.network import add_adapters, lora_targets
from finetune.diffusion.task import as_sources, fingerprints_of, open_pipeline_and_data
from finetune.diffusion.weights import read_adapter
from finetune.errors import UserError
from finetune.parts import DryRun


def check_diffusion(
    args: TrainArgs, dump: str, gpu_gib: float, data_ranks: int, rehearsal: DryRun | None = None
) -> Dataset:
    rehearsal = rehearsal or DryRun(args, data_ranks)
    if dump or gpu_gib:
        raise UserError("`--dump` and `--gpu_gib` are for language models. Leave them out.")
    pipeline, dataset = open_pipeline_and_data(args, rehearsal.hub_commit)
    plan = plan_run(args, as_sources(dataset.train, args.seq_len), data_ranks)
    epochs = args.epochs or plan.total_steps * plan.packs_per_step / len(dataset.train)
    steps = f"{count_of(plan.total_steps, 'step')} of {count_of(plan.packs_per_step, 'sample')}"
    layers = len(lora_targets(pipeline.family.pipe.transformer, args.lora))
    trained = f"adapters on {layers} layers" if args.lora.enable else "the whole transformer"
    first = dataset.train[0]
    show_sections(
        titled("Data", dataset.summary()),
        titled("Notices", "\n".join(dataset.notices)),
        titled("Run", f"{pipeline.kind.__name__}: {trained}\n{steps}, {epochs:.2f} epochs"),
        titled("The first sample", printable(f"{first.path} at {first.size}\n{first.caption}")),
    )

    def fingerprints() -> dict[str, str]:
        found = fingerprints_of(pipeline, dataset)
        if pipeline.commit:  # its weights may not have been fetched
            del found["base weights"]
        return found

    def empty_model() -> nn.Module:
        model = pipeline.family.pipe.transformer
        if args.lora.enable:
            add_adapters(model, args.lora)
        return model

    rehearsal.finish(
        plan.total_steps,
        bool(dataset.eval),
        fingerprints,
        empty_model,
        partial(read_adapter, scaling=args.lora.scaling),
    )
    return dataset

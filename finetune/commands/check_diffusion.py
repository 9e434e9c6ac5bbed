"""`finetune check` for a diffusion run."""

from finetune.args import TrainArgs
from finetune.commands.sections import show_sections, titled
from finetune.data.findings import count_of, printable
from finetune.data.loader import plan_run
from finetune.diffusion.network import lora_targets
from finetune.diffusion.setup import open_pipeline_and_data
from finetune.diffusion.steps import as_sources
from finetune.errors import UserError
from finetune.run.changes import require_free_run_dir


def check_diffusion(args: TrainArgs, dump: str, gpu_gib: float, data_ranks: int) -> None:
    if dump or gpu_gib:
        raise UserError("`--dump` and `--gpu_gib` are for language models. Leave them out.")
    pipeline, dataset = open_pipeline_and_data(args)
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
    require_free_run_dir(args)
    print("Ready to train.")

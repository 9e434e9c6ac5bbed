"""`finetune check` for a diffusion run. A separate module, because it imports diffusers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from finetune.args import TrainArgs
from finetune.console import printable, show_sections, titled
from finetune.data.findings import count_of
from finetune.data.packing import plan_steps
from finetune.diffusion.network import add_adapters, lora_targets
from finetune.diffusion.task import as_sources, fingerprints_of, open_pipeline_and_data
from finetune.diffusion.weights import read_adapter


def check_diffusion(
    args: TrainArgs, hub_commit: str | None, data_ranks: int, shows: bool
) -> tuple[int, str, tuple[Callable[..., Any], ...]]:
    """Returns the run's step count, its eval data's fingerprint, and the callbacks for `check_start`."""
    pipeline, dataset = open_pipeline_and_data(args, hub_commit)
    plan = plan_steps(args, as_sources(dataset.train, args.seq_len), data_ranks)
    epochs = args.epochs or plan.total_steps * plan.packs_per_step / len(dataset.train)
    steps = f"{count_of(plan.total_steps, 'step')} of {count_of(plan.packs_per_step, 'sample')}"
    layers = len(lora_targets(pipeline.family.pipe.transformer, args.lora))
    trained = f"adapters on {layers} layers" if args.lora.enable else "the whole transformer"
    first = dataset.train[0]
    sections = (
        titled("Data", dataset.summary()),
        titled("Notices", "\n".join(dataset.notices)),
        titled("Run", f"{pipeline.kind.__name__}: {trained}\n{steps}, {epochs:.2f} epochs"),
        titled("The first sample", printable(f"{first.path} at {first.size}\n{first.caption}")),
    )
    if shows:
        show_sections(*sections)

    def fingerprints() -> dict[str, str]:
        found = fingerprints_of(pipeline, dataset)
        if pipeline.commit:  # a Hub model, whose weights `check` does not download
            del found["base weights"]
        return found

    def empty_model() -> nn.Module:
        model = pipeline.family.pipe.transformer
        if args.lora.enable:
            add_adapters(model, args.lora)
        return model

    read = partial(read_adapter, scaling=args.lora.scaling)
    return plan.total_steps, dataset.eval_fingerprint, (fingerprints, empty_model, read)

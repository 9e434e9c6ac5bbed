"""Forward passes on this rank's own layers: all of them, or one stage of a pipeline.

Ranks form pipelines of `pp_degree` neighbours. Pipelines share nothing, so none waits for another.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune.inference.job import Job
from finetune.inference.loading import load_part
from finetune.inference.saved import Weights
from finetune.language.passes import DeviceBatch
from finetune.ranks.distributed import from_all_ranks, get_device, get_rank, get_world_size
from finetune.records import Batch
from model.attention import lay_out

Item = TypeVar("Item")


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while group := list(islice(rest, size)):
        yield group


class Runner:
    def __init__(self, weights: Weights, dtype: torch.dtype, stages: int = 1, base_dtype: str = "") -> None:
        """Call it on every rank."""
        self.args = weights.stored.args
        self.device = get_device()
        self.dtype = dtype
        self.stages = stages
        self.pipelines = get_world_size() // stages
        self.pipeline, stage = divmod(get_rank(), stages)
        group = dist.new_subgroups(stages)[0] if stages > 1 else None  # before anything that can fail

        parts = {name.partition(".")[0] for name in weights.stored.shapes}
        self.other_inputs = sorted(parts - {"tok_embeddings", "layers", "norm", "output"})
        layers = range(self.args.n_layers * stage // stages, self.args.n_layers * (stage + 1) // stages)
        self.model = load_part(weights, self._modules_for(layers), dtype, base_dtype)
        self.stage = None
        if group is not None:
            from finetune.inference.stage import Stage

            self.stage = Stage(self.model, layers, group, self.device, dtype)

    def _modules_for(self, layers: range) -> list[str]:
        is_first = layers.start == 0
        is_last = layers.stop == self.args.n_layers
        modules = [f"layers.{layer}" for layer in layers]
        if is_first or (is_last and self.args.tied_embeddings):
            modules.append("tok_embeddings")
        if is_first:
            modules += self.other_inputs
        if is_last:
            modules += ["norm"] if self.args.tied_embeddings else ["norm", "output"]
        return modules

    def own_share(self, items: Iterable[Item]) -> Iterator[Item]:
        return islice(items, self.pipeline, None, self.pipelines)

    def gather(self, results: list[Item]) -> list[Item]:
        """From a result for each item of `own_share` to everyone's, in the items' order."""
        shares = from_all_ranks(results)[:: self.stages]
        total = sum(len(share) for share in shares)
        return [shares[index % self.pipelines][index // self.pipelines] for index in range(total)]

    def losses(self, batches: list[Batch]) -> list[float]:
        """Training's own summed loss, for at most one batch for each stage."""
        jobs = []
        for batch in batches:
            layout = lay_out(batch.positions, self.args.windows, self.device, self.dtype)
            on_device = DeviceBatch.of(batch, layout, self.device)
            jobs.append(Job(on_device.x, layout, on_device.rows, on_device.loss_head()))
        return self.run(jobs)

    @torch.no_grad()
    def run(self, jobs: list[Job]) -> list[Any]:
        """Takes at most one job for each stage, so that all stages can be busy at once."""
        if self.stage is not None:
            return self.stage.run(jobs)
        outputs = (self.model(job.tokens, layout=job.layout, rows=job.rows, head=job.head) for job in jobs)
        return [output.tolist() for output in outputs]

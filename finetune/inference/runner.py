"""Forward passes on this rank's own layers: all of them, or one stage of a pipeline.

Ranks form pipelines of `pp_degree` neighbours. Pipelines share nothing, so none waits for another.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from finetune.inference.loading import load_part
from finetune.inference.saved import Weights
from finetune.ranks.distributed import from_all_ranks, get_device, get_rank, get_world_size
from model.attention import Layout
from model.table import Table, look_up

Item = TypeVar("Item")


class Job(NamedTuple):
    """The arguments of `Transformer.forward`. What `head` gives is sent to every stage, so is small."""

    tokens: Tensor
    layout: Layout
    rows: Tensor
    head: Callable[[Tensor, Table], Tensor]


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while group := list(islice(rest, size)):
        yield group


class Runner(nn.Module):
    def __init__(self, weights: Weights, dtype: torch.dtype, stages: int = 1, base_dtype: str = "") -> None:
        """Call it on every rank."""
        super().__init__()
        self.args, self.device, self.dtype = weights.stored.args, get_device(), dtype
        self.stages, self.pipelines = stages, get_world_size() // stages
        self.pipeline, self.stage = divmod(get_rank(), stages)
        self.is_first, self.is_last = self.stage == 0, self.stage == stages - 1
        self.layers = range(*(self.args.n_layers * stage // stages for stage in (self.stage, self.stage + 1)))
        self.group = dist.new_subgroups(stages)[0] if stages > 1 else None
        self._schedules: dict[int, Any] = {}

        self.head_name = "tok_embeddings.weight" if self.args.tied_embeddings else "output.weight"
        own = [f"layers.{layer}." for layer in self.layers]
        own += ["tok_embeddings."] * self.is_first + ["norm.", self.head_name] * self.is_last
        self.model = load_part(weights, tuple(own), dtype, base_dtype)

    def own_share(self, items: Iterable[Item]) -> Iterator[Item]:
        return islice(items, self.pipeline, None, self.pipelines)

    def gather(self, results: list[Item]) -> list[Item]:
        """From a result for each item of `own_share` to everyone's, in the items' order."""
        shares = from_all_ranks(results)[:: self.stages]
        return [shares[i % self.pipelines][i // self.pipelines] for i in range(sum(map(len, shares)))]

    @torch.no_grad()
    def run(self, jobs: list[Job]) -> list[Any]:
        """Takes at most one job for each stage, so that all stages can be busy at once."""
        if self.stages > 1:
            return self._run_in_stages(jobs)
        return [self.model(j.tokens, layout=j.layout, rows=j.rows, head=j.head).tolist() for j in jobs]

    def _run_in_stages(self, jobs: list[Job]) -> list[Any]:
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        # A schedule sends one fixed shape, so states are padded to a power of two, each with its schedule.
        length = 1 << (max(len(job.tokens) for job in jobs) - 1).bit_length()
        self._jobs = jobs
        self._results: list[Any] = [None] * len(jobs)
        states = torch.zeros(length, self.args.dim, dtype=self.dtype, device=self.device)
        if length not in self._schedules:
            stage = PipelineStage(
                self, self.stage, self.stages, self.device, states, states, group=self.group
            )
            self._schedules[length] = ScheduleGPipe(stage, self.stages)
        inputs = [states.repeat(self.stages, 1)] if self.is_first else []
        self._schedules[length].step(*inputs, index=torch.arange(self.stages), return_outputs=False)
        dist.broadcast_object_list(self._results, group=self.group, group_src=self.stages - 1)
        return self._results

    def forward(self, states: Tensor, index: Tensor) -> Tensor:
        """This stage's part of `Transformer.forward`, for the job at `index`."""
        if int(index) >= len(self._jobs):
            return states
        model, job = self.model, self._jobs[int(index)]
        x = look_up(job.tokens, model.tok_embeddings()) if self.is_first else states[: len(job.tokens)]
        x = model.run_layers(self.layers, x, job.layout, job.rows)
        if not self.is_last:
            return F.pad(x, (0, 0, 0, len(states) - len(x)))
        self._results[int(index)] = job.head(model.norm(x), model.get_parameter(self.head_name)).tolist()
        return states

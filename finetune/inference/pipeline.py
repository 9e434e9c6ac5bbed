"""`--pp_degree`: the engine of a rank that holds one stage of a pipeline."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from finetune.engine.own import Job, OwnEngine
from finetune.model.transformer import Transformer
from finetune.ranks.group import get_device
from finetune.records import Batch


class PipelineEngine(OwnEngine, nn.Module):
    """Runs this rank's layers. It is an `nn.Module` because PyTorch's `PipelineStage` needs one."""

    def __init__(self, model: Transformer, dtype: torch.dtype, group: dist.ProcessGroup) -> None:
        """`group` holds the ranks of one pipeline, in the order of their layers."""
        nn.Module.__init__(self)
        OwnEngine.__init__(self, model, None, get_device(), dtype)
        self.group = group
        self.stages = group.size()
        stage, count = group.rank(), model.args.n_layers
        self.layers = range(count * stage // self.stages, count * (stage + 1) // self.stages)
        self.is_first = stage == 0
        self.is_last = stage == self.stages - 1
        self._schedules: dict[int, ScheduleGPipe] = {}

    def own_modules(self) -> list[str]:
        """The names of the submodules that this stage needs. The rest stay on the meta device."""
        outside = {name for name, _ in self.model.named_children()} - {"layers"}
        names = set()
        if self.is_first:
            names |= outside - {"norm", "output"}
        if self.is_last:
            names |= {"norm", "tok_embeddings" if self.args.tied_embeddings else "output"}
        return [*(f"layers.{layer}" for layer in self.layers), *sorted(names)]

    def _score(self, batches: list[Batch], per_token: bool) -> list[Any]:
        return self.run([self.to_device(batch).job(per_token) for batch in batches])

    @torch.no_grad()
    def run(self, jobs: list[Job]) -> list[Any]:
        """Runs the jobs through the pipeline, as one micro-batch each. Every stage gets all the results."""
        stages = self.stages
        self._jobs = jobs
        self._results: list[Any] = [None] * len(jobs)

        # A schedule sends one fixed shape, so pad to a power of two and keep a schedule for each length.
        length = 1 << (max(len(job.tokens) for job in jobs) - 1).bit_length()
        states = torch.zeros(length, self.args.dim, dtype=self.dtype, device=self.device)
        if length not in self._schedules:
            rank = self.group.rank()
            stage = PipelineStage(self, rank, stages, self.device, states, states, group=self.group)
            self._schedules[length] = ScheduleGPipe(stage, stages)

        inputs = [states.repeat(stages, 1)] if self.is_first else []
        self._schedules[length].step(*inputs, index=torch.arange(stages), return_outputs=False)
        dist.broadcast_object_list(self._results, group=self.group, group_src=stages - 1)
        return self._results

    def forward(self, padded: Tensor, index: Tensor) -> Tensor:
        """Runs this stage on job `index`. The schedule passes the previous stage's states as `padded`."""
        if int(index) >= len(self._jobs):
            return padded
        job = self._jobs[int(index)]
        states = None if self.is_first else padded[: len(job.tokens)]
        output = self.model(
            job.tokens, layout=job.layout, rows=job.rows, head=job.head, layers=self.layers, states=states
        )
        if not self.is_last:
            return F.pad(output, (0, 0, 0, len(padded) - len(output)))
        self._results[int(index)] = output.tolist()
        return padded

"""`--pp_degree`: this rank's layers as one stage of a pipeline."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from finetune.model.transformer import Transformer
from finetune.records import Job


class Stage(nn.Module):
    """`group` holds the ranks of one pipeline, in the order of their layers."""

    def __init__(
        self,
        model: Transformer,
        layers: range,
        group: dist.ProcessGroup,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.model = model
        self.layers = layers
        self.group = group
        self.device = device
        self.dtype = dtype
        self.is_first = group.rank() == 0
        self.is_last = group.rank() == group.size() - 1
        self._schedules: dict[int, ScheduleGPipe] = {}

    def run(self, jobs: list[Job]) -> list[Any]:
        """Every stage gets every job's result."""
        stages = self.group.size()
        self._jobs = jobs
        self._results: list[Any] = [None] * len(jobs)

        # A schedule sends one fixed shape, so states are padded to a power of two, each with its schedule.
        length = 1 << (max(len(job.tokens) for job in jobs) - 1).bit_length()
        states = torch.zeros(length, self.model.args.dim, dtype=self.dtype, device=self.device)
        if length not in self._schedules:
            rank = self.group.rank()
            stage = PipelineStage(self, rank, stages, self.device, states, states, group=self.group)
            self._schedules[length] = ScheduleGPipe(stage, stages)

        inputs = [states.repeat(stages, 1)] if self.is_first else []
        self._schedules[length].step(*inputs, index=torch.arange(stages), return_outputs=False)
        dist.broadcast_object_list(self._results, group=self.group, group_src=stages - 1)
        return self._results

    def forward(self, padded: Tensor, index: Tensor) -> Tensor:
        """The schedule calls it with the states of the stage before, for the job at `index`."""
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

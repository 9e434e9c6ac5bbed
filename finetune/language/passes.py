"""A micro-batch on its way through a language model: padded, moved to the device, and scored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from finetune.loss import summed_loss
from finetune.ranks.mesh import Parallel
from finetune.records import Batch
from model.attention import Layout, lay_out, to_device
from model.table import Table
from model.transformer import Transformer


@dataclass
class DeviceBatch:
    x: Tensor
    layout: Layout
    rows: Tensor
    targets: Tensor
    counts: Tensor

    @classmethod
    def of(cls, batch: Batch, layout: Layout, device: torch.device) -> "DeviceBatch":
        arrays = (batch.x, batch.rows, batch.targets, batch.counts)
        x, rows, targets, counts = (to_device(array, device) for array in arrays)
        return cls(x, layout, rows, targets, counts)

    def loss_head(self, compiled: bool = False) -> Callable[[Tensor, Table], Tensor]:
        """For `Transformer.forward`, which then gives this batch's summed loss."""
        return partial(summed_loss, targets=self.targets, counts=self.counts, compiled=compiled)


@dataclass
class Passes:
    model: Transformer
    parallel: Parallel
    device: torch.device
    dtype: torch.dtype
    compiled = False

    def loss(self, batch: Batch) -> Tensor:
        return self.loss_on_device(self.to_device(self.padded(batch)))

    def padded(self, batch: Batch) -> Batch:
        return batch.padded(round_up(len(batch.x), self.parallel.degrees.cp))

    def layout(self, batch: Batch) -> Layout:
        return lay_out(batch.positions, self.model.args.windows, self.device, self.dtype)

    def to_device(self, batch: Batch) -> DeviceBatch:
        """The batch must be padded."""
        layout = self.layout(batch)
        if self.parallel.context:
            from finetune.ranks.context import own_stretch

            batch, layout = own_stretch(batch, layout, self.parallel.context)
        return DeviceBatch.of(batch, layout, self.device)

    def loss_on_device(self, batch: DeviceBatch) -> Tensor:
        loss = self.model(batch.x, layout=batch.layout, rows=batch.rows, head=batch.loss_head(self.compiled))
        return loss / self.parallel.degrees.tp  # each of those ranks ends with the whole loss


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple

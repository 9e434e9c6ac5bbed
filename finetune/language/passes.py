"""A micro-batch on its way through a language model: padded, moved to the device, and scored."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from finetune.loss import summed_loss
from finetune.ranks.context import own_stretch
from finetune.ranks.mesh import Parallel
from finetune.records import Batch
from model.attention import FLEX_BLOCK, FlexKernel, Layout, lay_out, to_device
from model.cudnn_attention import has_cudnn_kernel
from model.transformer import Transformer

# Each length costs a recording or a cuDNN plan, and each gap between two lengths costs padding.
PADDED_LENGTHS = 16
FEWEST_TOKENS = 2 * FLEX_BLOCK  # the compiler makes a graph apart for a single block of tokens,
ROW_MULTIPLE = 16  # and for a single row


@dataclass
class DeviceBatch:
    x: Tensor
    layout: Layout
    rows: Tensor
    targets: Tensor
    counts: Tensor

    def tensors(self) -> list[Tensor]:
        """On the tuned path, all that differs between two batches of one size."""
        kernels = [attend for attend in dict.fromkeys(self.layout.attend) if isinstance(attend, FlexKernel)]
        masks = [tensor for kernel in kernels for tensor in kernel.tensors()]
        return [self.x, self.layout.positions, self.rows, self.targets, self.counts, *masks]


@dataclass
class Passes:
    model: Transformer
    parallel: Parallel
    device: torch.device
    dtype: torch.dtype
    full_tokens: int  # of the largest micro-batch
    compiled: bool
    flex: bool

    def padded_length(self, tokens: int) -> int:
        multiple = self.parallel.degrees.cp
        if self.compiled:
            multiple = math.lcm(multiple, FLEX_BLOCK)
            gap = round_up(self.full_tokens / PADDED_LENGTHS, multiple)
            tokens = max(min(round_up(tokens, gap), self.full_tokens), tokens, FEWEST_TOKENS)
        return round_up(tokens, multiple)

    def padded(self, batch: Batch, row_multiple: int = ROW_MULTIPLE) -> Batch:
        batch = batch.padded(self.padded_length(len(batch.x)))
        return _with_rows(batch, round_up(len(batch.rows), row_multiple)) if self.compiled else batch

    def to_device(self, batch: Batch) -> DeviceBatch:
        """The batch must be padded."""
        args = self.model.args
        cudnn = self.flex and has_cudnn_kernel(self.device, self.dtype, args.head_dim)
        layout = lay_out(batch.positions, args.windows, self.device, self.dtype, self.flex, cudnn)
        if self.parallel.context:
            batch, layout = own_stretch(batch, layout, self.parallel.context)
        x, rows, targets, counts = (
            to_device(array, self.device) for array in (batch.x, batch.rows, batch.targets, batch.counts)
        )
        return DeviceBatch(x, layout, rows, targets, counts)

    def loss_on_device(self, batch: DeviceBatch) -> Tensor:
        head = partial(summed_loss, targets=batch.targets, counts=batch.counts, compiled=self.compiled)
        return self.model(batch.x, layout=batch.layout, rows=batch.rows, head=head) / self.parallel.degrees.tp

    def loss(self, batch: Batch) -> Tensor:
        return self.loss_on_device(self.to_device(self.padded(batch)))


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _with_rows(batch: Batch, count: int) -> Batch:
    """Adds predictions that count for nothing. They are spread out, as a GPU adds up like rows in turn."""
    added = count - len(batch.rows)
    rows = np.concatenate([batch.rows, np.arange(added) % len(batch.x)])
    targets, counts = np.pad(batch.targets, (0, added)), np.pad(batch.counts, (0, added))
    return replace(batch, rows=rows, targets=targets, counts=counts)


def made_up_batch(tokens: int, rows: int, is_one_document: bool = False) -> Batch:
    """For compiling and recording, which need a batch of the right size and not the data."""
    places = np.arange(tokens)
    x = places % 2
    positions = places if is_one_document else places % 100
    predictions = np.arange(rows) % tokens
    return Batch(x, x, positions, predictions, x[predictions], np.ones(rows, np.float32))

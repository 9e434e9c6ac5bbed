"""Passes through compiled blocks, which take a few sizes of micro-batch and fused attention."""

import math
from dataclasses import dataclass, replace

import numpy as np

from finetune.language.passes import Passes, round_up
from finetune.ranks.hardware import has_flex_attention
from finetune.records import Batch
from model.attention import FLEX_BLOCK, Layout
from model.kernels.cudnn_attention import has_cudnn_kernel
from model.kernels.flex_attention import lay_out_tuned

# Each length costs a recording or a cuDNN plan, and each gap between two lengths costs padding.
PADDED_LENGTHS = 16
FEWEST_TOKENS = 2 * FLEX_BLOCK  # the compiler makes a graph apart for a single block of tokens,
ROW_MULTIPLE = 16  # and for a single row


@dataclass
class CompiledPasses(Passes):
    full_tokens: int  # of the largest micro-batch
    compiled = True

    def __post_init__(self) -> None:
        self.has_flex = has_flex_attention(self.device)
        args = self.model.args
        head_dims = {args.shape_of(layer).head_dim for layer in range(args.n_layers)}
        fits_cudnn = all(has_cudnn_kernel(self.device, self.dtype, head_dim) for head_dim in head_dims)
        self.has_cudnn = fits_cudnn and not args.sinks

    def padded_length(self, tokens: int) -> int:
        multiple = math.lcm(self.parallel.degrees.cp, FLEX_BLOCK)
        gap = round_up(self.full_tokens / PADDED_LENGTHS, multiple)
        next_length = min(round_up(tokens, gap), self.full_tokens)
        return round_up(max(next_length, tokens, FEWEST_TOKENS), multiple)

    def padded(self, batch: Batch, row_multiple: int = ROW_MULTIPLE) -> Batch:
        batch = batch.padded(self.padded_length(len(batch.x)))
        return _with_rows(batch, round_up(len(batch.rows), row_multiple))

    def layout(self, batch: Batch) -> Layout:
        if not self.has_flex:
            return super().layout(batch)
        return lay_out_tuned(batch.positions, self.model.args.windows, self.device, self.has_cudnn)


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

"""The engine for our own transformer: pads a micro-batch, moves it to the device, and runs it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.build.speedups import decoding_methods
from finetune.engine.base import Engine
from finetune.loss import summed_loss, target_log_probs
from finetune.model.attention import FLEX_BLOCK, Layout, lay_out, to_device
from finetune.model.images import with_images
from finetune.model.kernels.attention import has_cudnn_kernel, lay_out_compiled
from finetune.model.moe import GroupedLinear, has_grouped_kernel
from finetune.model.table import Table
from finetune.model.transformer import Transformer
from finetune.ranks.hardware import has_flex_attention
from finetune.ranks.mesh import Degrees, Parallel
from finetune.ranks.splits import own_stretch
from finetune.records import Batch

# The compiled path pads to a few lengths. More would cost more CUDA graphs and cuDNN plans.
PADDED_LENGTHS = 16
# Lower bounds: torch.compile would make a separate graph for one block of tokens, or one prediction.
FEWEST_TOKENS = 2 * FLEX_BLOCK
ROW_MULTIPLE = 16


class Job(NamedTuple):
    """The arguments of one call of `Transformer.forward`."""

    tokens: Tensor
    layout: Layout
    rows: Tensor
    head: Callable[[Tensor, Table], Tensor]  # its result must be small: a pipeline sends it to every stage


@dataclass
class DeviceBatch:
    x: Tensor
    layout: Layout
    loss_positions: Tensor
    targets: Tensor
    loss_weights: Tensor

    def job(self, per_token: bool, compiled: bool = False) -> Job:
        """The pass that gives each target's log-probability if `per_token`, or else the summed loss."""
        head: Callable = target_log_probs if per_token else partial(summed_loss, counts=self.loss_weights)
        return Job(
            self.x, self.layout, self.loss_positions, partial(head, targets=self.targets, compiled=compiled)
        )


class OwnEngine(Engine):
    model: Transformer
    compiled = False  # whether the blocks are compiled now
    may_replay = True  # whether decoding may use CUDA graphs. A failed one turns this off
    full_tokens = 0  # tokens in the largest micro-batch. Only the compiled path needs it

    def __init__(
        self, model: Transformer, parallel: Parallel | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`parallel` is None in inference, where no rank shares a pass with another."""
        super().__init__(model, device, dtype)
        self.degrees = parallel.degrees if parallel else Degrees()
        self.context = parallel.context if parallel else None

    @property
    def ranks_per_model(self) -> int:
        return self.stages * self.degrees.tp

    @property
    def replays_decoding(self) -> bool:
        """Whether decoding can be replayed as CUDA graphs: on one card, with no host work in a pass."""
        weights = [each.weight for each in self.model.modules() if isinstance(each, GroupedLinear)]
        widths = [width for weight in weights for width in weight.shape[1:]]
        is_routed_on_host = self.args.moe and not has_grouped_kernel(self.device, self.dtype, *widths)
        is_on_one_card = self.device.type == "cuda" and self.ranks_per_model == 1
        return self.may_replay and is_on_one_card and not (self.args.linear_layers or is_routed_on_host)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """The blocks are not compiled meanwhile, as they would compile again for the cache."""
        with super().decoding(), decoding_methods(self.model.layers):
            yield

    def inputs(
        self, tokens: np.ndarray, positions: np.ndarray, compiled: bool = False
    ) -> tuple[Tensor, Layout]:
        """The tokens and the layout of a pass, on the device. Image tokens become the tower's rows here."""
        layout = partial(lay_out, positions, self.args.windows, self.device, self.dtype)
        if compiled and self.has_flex:
            layout = partial(lay_out_compiled, positions, self.args.windows, self.device, self.has_cudnn)
        # If a run has any images, all its batches take this path, so that they share compiled graphs.
        if not (self.images and self.images.vision.pictures):
            return to_device(tokens, self.device), layout()
        return with_images(tokens, positions, self.images.look_up(tokens), self.args, layout)

    def loss(self, batch: Batch) -> Tensor:
        return self.loss_on_device(self.to_device(self.padded(batch)))

    def loss_on_device(self, batch: DeviceBatch) -> Tensor:
        loss = self._forward(batch.job(per_token=False, compiled=self.compiled))
        return loss / self.degrees.tp  # every tensor-parallel rank computes the whole loss

    def log_probs(self, batch: Batch) -> Tensor:
        job = self.to_device(self.padded(batch)).job(per_token=True, compiled=self.compiled)
        return self._forward(job)[: len(batch.loss_positions)]

    @torch.no_grad()
    def run(self, jobs: list[Job]) -> list[Any]:
        """Each job's result, on the host. Give at most one job for each of the `stages`."""
        return [self._forward(job).tolist() for job in jobs]

    def _forward(self, job: Job) -> Tensor:
        return self.model(job.tokens, layout=job.layout, rows=job.rows, head=job.head)

    def padded(self, batch: Batch, row_multiple: int = ROW_MULTIPLE) -> Batch:
        if not self.compiled:
            return batch.padded(round_up(len(batch.x), self.degrees.cp))
        batch = batch.padded(self.padded_length(len(batch.x)))
        added = -len(batch.loss_positions) % row_multiple
        # Pads the predictions to a multiple of `row_multiple` with dummies of weight 0. Each points at a
        # different token, as backward's atomic adds to a single token's gradient would run one by one.
        rows = np.concatenate([batch.loss_positions, np.arange(added) % len(batch.x)])
        targets, counts = np.pad(batch.targets, (0, added)), np.pad(batch.loss_weights, (0, added))
        return replace(batch, loss_positions=rows, targets=targets, loss_weights=counts)

    def padded_length(self, tokens: int) -> int:
        """Rounds up to one of about PADDED_LENGTHS lengths, so the compiled path sees few shapes."""
        multiple = math.lcm(self.degrees.cp, FLEX_BLOCK)
        gap = round_up(self.full_tokens / PADDED_LENGTHS, multiple)
        next_length = min(round_up(tokens, gap), self.full_tokens)
        return round_up(max(next_length, tokens, FEWEST_TOKENS), multiple)

    def to_device(self, batch: Batch) -> DeviceBatch:
        """Moves a batch from `padded` to the device. Context parallelism keeps only this rank's slice."""
        x, layout = self.inputs(batch.x, batch.positions, self.compiled)
        if self.context:
            batch, x, layout = own_stretch(batch, x, layout, self.context)
        arrays = (batch.loss_positions, batch.targets, batch.loss_weights)
        rows, targets, counts = (to_device(array, self.device) for array in arrays)
        return DeviceBatch(x, layout, rows, targets, counts)

    @cached_property
    def has_flex(self) -> bool:
        return has_flex_attention(self.device)

    @cached_property
    def has_cudnn(self) -> bool:
        head_dims = {self.args.shape_of(layer).head_dim for layer in range(self.args.n_layers)}
        fits = all(has_cudnn_kernel(self.device, self.dtype, head_dim) for head_dim in head_dims)
        return fits and not self.args.sinks


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def dummy_batch(tokens: int, rows: int, is_one_document: bool = False) -> Batch:
    """A made-up batch with `rows` predictions, for compiling and CUDA graphs, where only size matters."""
    places = np.arange(tokens)
    x = places % 2
    positions = places if is_one_document else places % 100
    predictions = np.arange(rows) % tokens
    return Batch(x, x, positions, predictions, x[predictions], np.ones(rows, np.float32))

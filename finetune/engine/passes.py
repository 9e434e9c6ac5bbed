"""A micro-batch on its way through a language model, plain or compiled."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from finetune.data.batches import build_batch
from finetune.data.types import Sample
from finetune.loss import CHUNK_LOGITS, summed_loss
from finetune.model.attention import FLEX_BLOCK, Layout, branches, lay_out, to_device
from finetune.model.kernels.attention import LONG_DOCUMENT, has_cudnn_kernel, lay_out_tuned
from finetune.model.table import Table
from finetune.model.transformer import Transformer
from finetune.ranks.hardware import has_flex_attention
from finetune.ranks.mesh import Parallel
from finetune.ranks.splits import own_stretch
from finetune.records import Batch

logger = logging.getLogger(__name__)

# --- A micro-batch on its way through a language model: padded, moved to the device, and scored.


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
            batch, layout = own_stretch(batch, layout, self.parallel.context)
        return DeviceBatch.of(batch, layout, self.device)

    def loss_on_device(self, batch: DeviceBatch) -> Tensor:
        loss = self.model(batch.x, layout=batch.layout, rows=batch.rows, head=batch.loss_head(self.compiled))
        return loss / self.parallel.degrees.tp  # each of those ranks ends with the whole loss


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


# --- Passes through compiled blocks, which take a few sizes of micro-batch and fused attention.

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


# --- The passes before the first step: those that compile, and those by which the run's path is checked.

COMPILER_LOGS = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx", "torch.utils._sympy")
TRIAL_TOKENS = {"cuda": 2048, "mps": 256, "cpu": 512}  # at most
FEWEST_TRIAL_TOKENS = 64
TRIAL_DOCUMENTS = 3  # at least


def compile_ahead(passes: CompiledPasses, has_long_documents: bool, has_eval: bool) -> None:
    """So that no wait and no failure comes later. It changes no weight, and leaves no gradient."""
    # The compiler tunes its kernels for the first size that it sees.
    tokens = passes.padded_length(min(passes.full_tokens, LONG_DOCUMENT))
    batches = [made_up_batch(tokens, tokens)]
    if has_long_documents:
        batches.append(made_up_batch(tokens, tokens, is_one_document=True))
    try:
        for batch in batches:
            if has_eval:
                passes.model.eval()
                with torch.no_grad():
                    passes.loss(batch)
                passes.model.train()
            passes.loss(batch).backward()
    finally:
        passes.model.train().zero_grad()


@contextmanager
def quiet_compiler() -> Iterator[None]:
    """Its warnings are about its own choices, which a user cannot change. Errors still show."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(torch|triton)\b")
        for log in map(logging.getLogger, COMPILER_LOGS):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield


def trial_batches(
    batches: Iterator[Batch],
    full_tokens: int,
    vocab_size: int,
    device: torch.device,
    has_long_documents: bool = False,
) -> list[Batch]:
    """Made of the first documents in `batches`. The plain path takes about twice the memory for each token
    and each logit, so they have at most half of those of a full micro-batch.
    """
    tokens = max(min(full_tokens // 2, TRIAL_TOKENS[device.type]), FEWEST_TRIAL_TOKENS)
    rows = min(tokens, CHUNK_LOGITS[device.type] // vocab_size // 2)
    documents = (batch.x[path] for batch in batches for _, path in branches(batch.positions))

    samples, room = [], tokens
    for document in islice(documents, tokens):
        longest = min(tokens // TRIAL_DOCUMENTS, room)
        if len(document) > longest:  # its start may be shared with others, and its end is its own
            document = np.concatenate([document[: longest // 2], document[-(longest - longest // 2) :]])
        with_target = np.append(document, document[0])
        samples.append(Sample(with_target, np.ones(len(with_target), bool)))
        room -= len(document)
        if room < 2:
            break

    forest = build_batch(samples, share_prefixes=True).padded(tokens)
    trials = [forest]
    if has_long_documents:
        text = np.resize(forest.x, LONG_DOCUMENT + 1)
        trials.append(build_batch([Sample(text, np.ones(len(text), bool))], share_prefixes=False))
    return [_with_spread_targets(batch, rows) for batch in trials]


def _with_spread_targets(batch: Batch, count: int) -> Batch:
    """Prompts too: a run that knows its answers has a loss near zero there, which is mostly rounding.

    But only the deeper half of the tokens. Trained models park huge activations in a document's first ones.
    """
    deep = np.flatnonzero(batch.positions >= np.median(batch.positions))
    rows = deep[np.linspace(0, len(deep) - 1, count).astype(np.int64)]
    counts = 1 + np.arange(count, dtype=np.float32) % 2
    return replace(batch, rows=rows, targets=batch.y[rows], counts=counts)

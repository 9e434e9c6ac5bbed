"""The engine for a model that transformers runs."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from finetune.args import TrainArgs
from finetune.build.memory import explain_out_of_memory
from finetune.engine.base import Engine
from finetune.errors import UserError, in_brief
from finetune.loss import summed_loss, target_log_probs
from finetune.model.attention import SAFE_KERNELS, branches, to_device
from finetune.model.fallback import probes
from finetune.model.fallback.network import PREFIX, Network, position_limit
from finetune.model.formats.reader import WeightReader
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_device
from finetune.ranks.mesh import Parallel
from finetune.records import Batch
from finetune.wrapped_model import load_weights, trainable_model

logger = logging.getLogger(__name__)

LACKS = "compiled blocks, fused kernels, CUDA graphs, shared prefixes or the memory plan"
PACKED_WIDTH = 512  # kept small, as a packed row's attention mask is a dense square


# --- From our flat batches to the padded rows that transformers takes.


class Rows(NamedTuple):
    tokens: np.ndarray  # (rows, width). Padded on the right, so causal attention ignores the padding
    positions: np.ndarray | None  # None if each row is one sample
    places: np.ndarray  # where the batch's predictions are made, as indices into the flattened tokens


def cut(batches: list[Batch], capacity: int, packed_width: int) -> list[Batch]:
    """The same samples with nothing shared, in batches of `capacity` tokens at most.

    Samples longer than `packed_width` need a row each, so their padding counts too.
    """
    samples = [sample for batch in batches for sample in _branches_of(batch)]
    groups: list[list[Batch]] = []
    room = 0
    for sample in sorted(samples, key=lambda sample: -len(sample.x)):
        longest = len(groups[-1][0].x) if groups else 0
        size = longest if longest > packed_width else len(sample.x)
        if size > room or not groups:
            groups.append([])
            room, size = capacity, len(sample.x)
        groups[-1].append(sample)
        room -= size
    return [_joined(group) for group in groups]


def _branches_of(batch: Batch) -> Iterator[Batch]:
    """Each branch of the prefix trees, with a copy of the prefix that it shared."""
    for length, path in branches(batch.positions):
        own = np.isin(batch.loss_positions, path[-length:])
        predictions = (
            batch.positions[batch.loss_positions[own]],
            batch.targets[own],
            batch.loss_weights[own],
        )
        yield Batch(batch.x[path], batch.y[path], batch.positions[path], *predictions)


def _joined(samples: list[Batch]) -> Batch:
    arrays = {name: np.concatenate([vars(each)[name] for each in samples]) for name in vars(samples[0])}
    starts = np.flatnonzero(arrays["positions"] == 0)
    arrays["loss_positions"] += np.repeat(starts, [len(sample.loss_positions) for sample in samples])
    return Batch(**arrays)


def in_rows(batch: Batch, packed_width: int) -> Rows:
    """Packs short samples into the emptiest row, or gives each sample its own. No prefix may be shared."""
    sizes = batch.sizes
    packs = max(sizes) <= packed_width
    count = math.ceil(len(batch.x) / packed_width) if packs else len(sizes)
    while True:
        fills = np.zeros(count, np.int64)
        corners = []  # each sample's row and first column
        for size in sizes:
            row = int(fills.argmin())
            corners.append((row, int(fills[row])))
            fills[row] += size
        if not packs or fills.max() <= packed_width:
            break
        count += 1

    width = int(fills.max())
    starts = np.array([row * width + column for row, column in corners])
    places = np.repeat(starts, sizes) + batch.positions  # each token's index in the flattened rows
    tokens = np.full(count * width, batch.x[0])
    tokens[places] = batch.x
    if not packs:
        return Rows(tokens.reshape(count, width), None, places[batch.loss_positions])
    # A row's padding gets positions from 0, so that it counts as a separate sample.
    positions = np.maximum(np.arange(width) - fills[:, None], 0)
    positions.flat[places] = batch.positions
    return Rows(tokens.reshape(count, width), positions, places[batch.loss_positions])


# --- The engine, and its loader for training.


class TransformersEngine(Engine):
    """Probes the model to learn how it can be run. If the model is sharded, create it on every rank."""

    model: Network
    shares_prefixes = False

    def __init__(self, network: Network, dtype: torch.dtype, capacity: int = 0) -> None:
        """`capacity` is the most tokens in a micro-batch of training."""
        super().__init__(network, get_device(), dtype)
        self.capacity = capacity
        self.name = type(network.model).__name__
        self.position_limit = position_limit(network.args)
        is_training = network.training

        self._require_causal()
        params = network.named_parameters()
        self.unused = [name for name, param in params if param.requires_grad and param.grad is None]
        width = min(PACKED_WIDTH, self.position_limit or PACKED_WIDTH)
        self.packed_width = width if self._can_pack(width) else 0
        self.logit_rule = probes.logit_rule(network)

        if isinstance(network, FSDPModule):
            network.reshard()  # frees the weights gathered for the probes, as no backward pass follows
        network.zero_grad()
        network.train(is_training)

    def _require_causal(self) -> None:
        try:
            is_causal = probes.is_causal(self.model)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the model's code may raise any type
            raise UserError(
                f"transformers cannot train {self.name} on plain tokens here ({in_brief(error)}). "
                "If that is about dtypes, set `param_dtype` to float32"
            ) from error
        if not is_causal:
            raise UserError(f"This {self.name} is not a causal language model: its tokens see later ones")

    def _can_pack(self, width: int) -> bool:
        try:
            return probes.keeps_samples_apart(self.model, self.dtype, width)
        except (ValueError, NotImplementedError, RuntimeError, ImportError):  # some models reject packing
            if isinstance(self.model, FSDPModule) and hasattr(FSDPModule, "reset_iter_state"):
                self.model.reset_iter_state()  # clears FSDP's state from the aborted pass
            return False

    def cut(self, batches: list[Batch]) -> list[Batch]:
        return cut(batches, self.capacity, self.packed_width)

    def loss(self, batch: Batch) -> Tensor:
        counts = to_device(batch.loss_weights, self.device)
        if self.logit_rule is None:
            return -(self.log_probs(batch) * counts).sum()
        return self._forward(batch, partial(summed_loss, counts=counts))

    def log_probs(self, batch: Batch) -> Tensor:
        return self._forward(batch, target_log_probs)

    def _forward(self, batch: Batch, chunked_head: Callable[..., Tensor]) -> Tensor:
        """Runs `chunked_head` on the hidden states. With no `logit_rule`, returns `log_probs` unchunked."""
        rows = in_rows(batch, self.packed_width)
        inputs = [None if array is None else to_device(array, self.device) for array in rows]
        targets = to_device(batch.targets, self.device)
        rule = self.logit_rule
        if rule is None:
            return -F.cross_entropy(self.model(*inputs).float(), targets, reduction="none")

        def head(states: Tensor, table: Tensor) -> Tensor:
            return chunked_head(states * rule.scale, table, targets, softcap=rule.softcap)

        return self.model(*inputs, head)

    def _score(self, batches: list[Batch], per_token: bool) -> list[Any]:
        if per_token:
            return super()._score(batches, per_token)
        # This backend has no pipeline stages, so `batches` holds a single batch.
        parts = cut(batches, len(batches[0].x), self.packed_width)
        return [sum(self.loss(part).item() for part in parts)]

    def decode(self, prompts: list[list[int]], max_tokens: int, choose: probes.Choose) -> None:
        probes.run_decoding(self.model, prompts, max_tokens, choose)

    @cached_property
    def decodes_batches(self) -> bool:
        if probes.ignores_padding(self.model, self.dtype):
            return True
        logger.warning(f"Padding would change what {self.name} says, so it answers one prompt at a time")
        return False


def load_for_training(
    args: TrainArgs, base: WeightReader, parallel: Parallel, dtype: torch.dtype
) -> TransformersEngine:
    with fail_on_all_ranks(), explain_out_of_memory(args, "transformers"):
        network = trainable_model(base.args, args.lora, dtype)
        # No dropout under a preference loss, where it would look like a reward. `data.version: 1` keeps it.
        network.uses_config_noise = not args.preference.loss or args.data.version == 1
        # FSDP gives a weight to one unit only, so if blocks share any, the whole model is one unit.
        tied = {network.get_parameter(name) for name in network.tied_names()}
        blocks = list(network.blocks) if tied.isdisjoint(network.blocks.parameters()) else []
        adapters = {param for param in network.parameters() if args.lora.enable and param.requires_grad}
        parallel.shard(network, blocks, adapters)
        load_weights(network, base, args.seed)
    network.train()

    # There is no memory estimate, so `auto` recomputes on a GPU, where memory is scarce.
    is_wanted = get_device().type == "cuda" if args.checkpoint == "auto" else args.checkpoint
    recomputes = is_wanted and network.model.supports_gradient_checkpointing
    if recomputes:
        for block in network.blocks:  # transformers' own checkpointing acts only in training mode
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=_same_kernels)

    engine = TransformersEngine(network, dtype, args.batch_size * args.seq_len)
    engine.packed_width = min(from_all_ranks(engine.packed_width))
    lacks = LACKS if engine.logit_rule else f"the chunked loss, {LACKS}"
    layout = "packed" if engine.packed_width else "padded, as packed ones would see each other"
    memory = "are computed again" if recomputes else "keep everything"
    logger.info(f"transformers runs {engine.name}, without {lacks}. Samples are {layout}; blocks {memory}.")
    if engine.unused:
        first = engine.unused[0].removeprefix(PREFIX)
        logger.warning(
            f"The model does not use {len(engine.unused)} of the tensors to train, such as {first}"
        )
    return engine


def _same_kernels() -> tuple[AbstractContextManager, AbstractContextManager]:
    """Contexts for a block's pass and its recomputation, which must pick the same attention kernel."""
    return nullcontext(), sdpa_kernel(SAFE_KERNELS)

"""The engine for a model that transformers runs."""

import logging
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from finetune.args import LoraArgs, TrainArgs, require
from finetune.build.adapters import target_projections
from finetune.build.base_model import as_user_errors
from finetune.build.memory import explain_out_of_memory
from finetune.data.source import Source
from finetune.errors import SettingError, UserError, in_brief
from finetune.loss import summed_loss
from finetune.model.args import ModelArgs
from finetune.model.attention import SAFE_KERNELS, branches, to_device
from finetune.model.fallback.network import PREFIX, AdaptedLinear, Network, position_limit
from finetune.model.fallback.probes import is_causal, keeps_samples_apart, logit_rule
from finetune.model.formats.reader import WeightReader
from finetune.model.formats.tensors import Tensors
from finetune.model.lora import initial_adapter, plain_name
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_device
from finetune.ranks.memory import tune_allocator
from finetune.ranks.mesh import Parallel
from finetune.records import Batch
from finetune.shards import fill

logger = logging.getLogger(__name__)

# --- The settings that a model run by transformers cannot honour, and what it goes without.

CANNOT = "is not possible for a model that transformers runs"
LACKS = "compiled blocks, fused kernels, CUDA graphs, shared prefixes or the memory plan"


def require_honoured(args: TrainArgs, model: ModelArgs) -> None:
    mends = {
        "base_dtype": (args.base_dtype, "Remove it"),
        "lora.train_tokens": (args.lora.train_tokens, "Remove it, or set `lora.enable: false`"),
        "checkpoint": (args.checkpoint == "offload", "Use true in place of `offload`"),
        "compile": (args.compile is True, "Set it to `auto`"),
        "cuda_graphs": (args.cuda_graphs is True, "Set it to `auto`"),
        "parallel.tp_degree": (args.parallel.tp_degree > 1, "Use `parallel.dp_shards`"),
        "parallel.cp_degree": (args.parallel.cp_degree > 1, "Use `parallel.dp_shards`"),
    }
    for key, (is_asked, mend) in mends.items():
        require(not is_asked, key, f"{CANNOT}. {mend}")

    with as_user_errors():
        network = Network(model)
    if args.checkpoint is True and not network.model.supports_gradient_checkpointing:
        raise SettingError("checkpoint", f"is not possible for {type(network.model).__name__}. Use `auto`")
    if args.lora.enable:
        targets_in(network, args.lora)


def targets_in(network: Network, lora: LoraArgs) -> dict[str, nn.Module]:
    projections = network.projections()
    require(bool(projections), "lora.enable", "finds no matrix to adapt in this model. Set it to false")
    last_parts = {name: name.rpartition(".")[2] for name in projections}
    targets = target_projections(lora, has_experts=False, present=list(dict.fromkeys(last_parts.values())))
    return {name: module for name, module in projections.items() if last_parts[name] in targets}


def require_positions(model: ModelArgs, sources: Sequence[Source]) -> None:
    limit = position_limit(model)
    longest = max(source.longest for source in sources)
    if limit and longest - 1 > limit:  # a sample's last token is only a target
        raise SettingError(
            "seq_len",
            f"lets in a sample of {longest} tokens, but this model has only {limit} positions. "
            f"Set it to {limit}; `batch_size` can keep the step as large",
        )


# --- From our flat batches to the rectangles that transformers takes.

PACKED_WIDTH = 512  # a row's mask is a dense square. Longer samples get a row each


class Rows(NamedTuple):
    tokens: np.ndarray  # (rows, width). Padding comes last, where no sample sees it
    positions: np.ndarray | None  # None if each row is one sample
    places: np.ndarray  # of the batch's `rows`, in the flattened tokens


def samples_of(batch: Batch) -> list[Batch]:
    """Each branch of the trees, with a copy of the prefix that it shared."""
    samples = []
    for length, path in branches(batch.positions):
        first = path[-length]
        own = (batch.rows >= first) & (batch.rows < first + length)
        rows = batch.positions[batch.rows[own]]
        predictions = (rows, batch.targets[own], batch.counts[own])
        samples.append(Batch(batch.x[path], batch.y[path], batch.positions[path], *predictions))
    return samples


def _joined(samples: list[Batch]) -> Batch:
    starts = np.cumsum([0, *(len(sample.x) for sample in samples[:-1])])
    return Batch(
        x=np.concatenate([sample.x for sample in samples]),
        y=np.concatenate([sample.y for sample in samples]),
        positions=np.concatenate([sample.positions for sample in samples]),
        rows=np.concatenate([start + sample.rows for start, sample in zip(starts, samples, strict=True)]),
        targets=np.concatenate([sample.targets for sample in samples]),
        counts=np.concatenate([sample.counts for sample in samples]),
    )


def cut(batches: list[Batch], capacity: int, packed_width: int) -> list[Batch]:
    """The same samples with nothing shared, in batches of `capacity` tokens at most.

    Samples beyond `packed_width` need a row each. Those of like length go together, and their padding counts.
    """
    if any(batch.pairs for batch in batches):  # those come so already, and must stay whole
        return batches
    samples = [sample for batch in batches for sample in samples_of(batch)]
    samples.sort(key=lambda sample: -len(sample.x))
    groups: list[list[Batch]] = []
    room = 0
    for sample in samples:
        longest = len(groups[-1][0].x) if groups else 0
        size = longest if longest > packed_width else len(sample.x)
        if size > room or not groups:
            groups.append([])
            room = capacity
            size = len(sample.x)
        groups[-1].append(sample)
        room -= size
    return [_joined(group) for group in groups]


def in_rows(batch: Batch, packed_width: int) -> Rows:
    """The batch must be one that `cut` gave."""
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
    places = np.repeat(starts, sizes) + batch.positions  # of every token
    tokens = np.full(count * width, batch.x[0])
    tokens[places] = batch.x
    if not packs:
        return Rows(tokens.reshape(count, width), None, places[batch.rows])
    positions = np.maximum(np.arange(width) - fills[:, None], 0)  # padding is one more sample
    positions.flat[places] = batch.positions
    return Rows(tokens.reshape(count, width), positions, places[batch.rows])


# --- Builds a model of transformers, adds adapters and sharding, then streams the weights in.


def prepare_to_train(network: Network, lora: LoraArgs, dtype: torch.dtype, parallel: Parallel) -> None:
    if lora.enable:
        network.requires_grad_(False)
        for name, module in targets_in(network, lora).items():
            with torch.device("meta"):
                network.set_submodule(name, AdaptedLinear(module, lora.rank, lora.scaling, lora.dropout))
    else:
        text = {*network.decoder.parameters(), *network.model.get_output_embeddings().parameters()}
        for param in network.parameters():
            param.requires_grad_(param.requires_grad and param in text)
    trained = {param for param in network.parameters() if param.requires_grad}
    for param in trained:
        param.data = param.data.to(dtype)  # the optimizer keeps their fp32 masters

    # A weight can belong to one sharded unit only, so blocks that share any are gathered all at once.
    tied = {network.get_parameter(name) for name in network.tied_names()}
    blocks = list(network.blocks) if tied.isdisjoint(network.blocks.parameters()) else []
    parallel.shard(network, blocks, trained if lora.enable else set())


def load_weights(network: Network, weights: Tensors, seed: int = 0) -> None:
    _allocate(network, get_device())
    generator = torch.Generator().manual_seed(seed)  # the same adapter on every rank and device
    for name, param in network.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            fill(param, initial_adapter(name, param.shape, generator))
        else:
            fill(param, weights.read(plain_name(name)))
    for name, buffer in network.named_buffers():
        if name in weights.shapes:
            fill(buffer, weights.read(name))


def _allocate(network: Network, device: torch.device) -> None:
    """`to_empty` alone would wipe the buffers that the model computed, and untie its weights."""
    buffers = {name: buffer.to(device) for name, buffer in network.named_buffers(remove_duplicate=False)}
    tied = network.tied_names()
    network.to_empty(device=device)
    kept = buffers | {name: network.get_parameter(first_name) for name, first_name in tied.items()}
    for name, tensor in kept.items():
        module, _, part = name.rpartition(".")
        setattr(network.get_submodule(module), part, tensor)


# --- A micro-batch on its way through a model of transformers, in the best way that the probes allow.


class FallbackPasses:
    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        """If the network is sharded, call it on every rank. It is probed in the mode that it is in."""
        self.network = network
        self.name = type(network.model).__name__
        self.position_limit = position_limit(network.args)
        is_training = network.training

        self._require_causal()
        trained = {name: param for name, param in network.named_parameters() if param.requires_grad}
        self.unused = [name for name, param in trained.items() if param.grad is None]
        width = min(PACKED_WIDTH, self.position_limit or PACKED_WIDTH)
        self.packed_width = width if self._keeps_samples_apart(dtype, width) else 0
        self.logit_rule = logit_rule(network)

        if isinstance(network, FSDPModule):
            network.reshard()  # with no backward pass to follow, it would keep its gathered copies
        network.zero_grad()
        network.train(is_training)

    def _require_causal(self) -> None:
        try:
            looks_only_back = is_causal(self.network)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever the model's code raises
            raise UserError(
                f"transformers cannot train {self.name} on plain tokens here ({in_brief(error)}). "
                "If that is about dtypes, set `param_dtype` to float32"
            ) from error
        if not looks_only_back:
            raise UserError(f"This {self.name} is not a causal language model: its tokens see later ones")

    def _keeps_samples_apart(self, dtype: torch.dtype, width: int) -> bool:
        try:
            return keeps_samples_apart(self.network, dtype, width)
        except (ValueError, NotImplementedError, RuntimeError, ImportError):  # some refuse packed rows
            if isinstance(self.network, FSDPModule) and hasattr(FSDPModule, "reset_iter_state"):
                self.network.reset_iter_state()  # after a pass that broke off
            return False

    def inputs_of(self, batch: Batch) -> tuple[list[Tensor | None], Tensor]:
        """The network's arguments, and the targets. The batch must be one that `cut` gave."""
        device = get_device()
        inputs = [
            None if array is None else to_device(array, device) for array in in_rows(batch, self.packed_width)
        ]
        return inputs, to_device(batch.targets, device)

    def loss(self, batch: Batch) -> Tensor:
        inputs, targets = self.inputs_of(batch)
        counts = to_device(batch.counts, targets.device)
        rule = self.logit_rule
        if rule is None:
            losses = F.cross_entropy(self.network(*inputs).float(), targets, reduction="none")
            return (losses * counts).sum()

        def head(states: Tensor, table: Tensor) -> Tensor:
            return summed_loss(states * rule.scale, table, targets, counts, softcap=rule.softcap)

        return self.network(*inputs, head)


# --- Stands in for finetune/engine/engine.py, for a model that transformers runs.


def _kernels() -> tuple[AbstractContextManager, AbstractContextManager]:
    """For a block's two passes. The second must choose the attention kernel that the first did."""
    return nullcontext(), sdpa_kernel(SAFE_KERNELS)


class FallbackEngine:
    recordings = 0

    def __init__(self, args: TrainArgs, base: WeightReader, parallel: Parallel, dtype: torch.dtype) -> None:
        self.capacity = args.batch_size * args.seq_len
        tune_allocator(get_device())
        with fail_on_all_ranks(), explain_out_of_memory(args, "transformers"):
            self.model = Network(base.args, dtype)
            # Noise in the policy alone would pass for a reward. Runs of `data.version: 1` had it.
            self.model.has_own_noise = not args.preference.loss or args.data.version == 1
            prepare_to_train(self.model, args.lora, dtype, parallel)
            load_weights(self.model, base, args.seed)
        self.model.train()

        # With no estimate to go by, `auto` saves memory where it is scarce.
        is_wanted = get_device().type == "cuda" if args.checkpoint == "auto" else args.checkpoint
        recomputes = bool(is_wanted and self.model.model.supports_gradient_checkpointing)
        if recomputes:
            for block in self.model.blocks:  # transformers itself would do so only in training mode
                block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=_kernels)

        self.passes = FallbackPasses(self.model, dtype)
        self.passes.packed_width = min(from_all_ranks(self.passes.packed_width))
        self._describe(recomputes)

    def _describe(self, recomputes: bool) -> None:
        passes = self.passes
        lacks = LACKS if passes.logit_rule else f"the chunked loss, {LACKS}"
        layout = "packed" if passes.packed_width else "padded, as packed ones would not stay apart"
        blocks = "are computed again" if recomputes else "keep everything"
        logger.info(
            f"transformers runs {passes.name}, without {lacks}. Samples are {layout}; blocks {blocks}."
        )
        if passes.unused:
            first = passes.unused[0].removeprefix(PREFIX)
            logger.warning(
                f"The model does not use {len(passes.unused)} of the tensors to train, such as {first}"
            )

    def cut(self, batches: list[Batch]) -> list[Batch]:
        return cut(batches, self.capacity, self.passes.packed_width)

    def warm_up(self, *_: object) -> None:
        """Nothing is compiled."""

    def loss(self, batch: Batch) -> Tensor:
        return self.passes.loss(batch)

    def backward(self, batch: Batch, factor: Tensor) -> Tensor:
        loss = self.passes.loss(batch)
        (loss * factor).backward()
        return loss.detach()

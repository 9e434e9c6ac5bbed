"""How much memory a step takes, and the fastest plan that fits."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import torch

from finetune.args import TrainArgs
from finetune.build.adapters import QUANTISED, add_adapters, can_fuse
from finetune.errors import UserError, in_brief
from finetune.loss import CHUNK_LOGITS
from finetune.model.args import ModelArgs
from finetune.model.attention import FLEX_BLOCK
from finetune.model.families.known import new_network
from finetune.model.quantised import QUANTISED_BYTES, stored_as
from finetune.model.recurrent.plain import backward_bytes
from finetune.ranks.mesh import Degrees, split_shape

GIB = 2**30
USABLE_SHARE = 0.93  # the rest is left for the allocator's gaps and the estimate's error
SMALL_TILE = 8192  # in tokens: feed-forward tiles are halved until they are no larger than this

# --- What each block keeps between the passes, and the order in which plans are tried.


class Keep(IntEnum):
    """What a block keeps for its backward pass. It computes the rest again."""

    EVERYTHING = 0
    PRODUCTS = 1  # the outputs of attention and of the large matmuls
    ATTENTION = 2  # attention's output, the slowest to recompute. A fused block also keeps its inputs
    INPUT = 3
    INPUT_ON_HOST = 4


@dataclass(frozen=True)
class MemoryPlan:
    keeps: tuple[Keep, ...]  # what each block saves for its backward pass
    tile: int | None = None  # how many tokens go through a feed-forward at a time

    @property
    def recomputes(self) -> bool:
        return max(self.keeps) > Keep.EVERYTHING or self.tile is not None

    def __str__(self) -> str:
        parts = [
            f"{self.keeps.count(keep)} blocks keep {keep.name.lower().replace('_', ' ')}"
            for keep in sorted(set(self.keeps))
        ]
        if self.tile:
            parts.append(f"feed-forward in tiles of {self.tile}")
        return ", ".join(parts)


def fastest_first(checkpoint: bool | str, blocks: int, tokens: int, on_gpu: bool) -> Iterator[MemoryPlan]:
    """The plans that the `checkpoint` setting allows. From each to the next, one block keeps less."""
    if checkpoint == "auto":
        richest = Keep.EVERYTHING
        leanest = Keep.INPUT_ON_HOST if on_gpu else Keep.INPUT
    else:
        fixed = {False: Keep.EVERYTHING, True: Keep.INPUT, "offload": Keep.INPUT_ON_HOST}
        richest = leanest = fixed[checkpoint]
    for keeps in _ever_leaner(richest, leanest, blocks):
        yield MemoryPlan(keeps)

    # Every tile but the last is computed once more, so fewer tiles are tried first.
    tile = tokens
    while checkpoint is not False and tile > SMALL_TILE:
        tile = FLEX_BLOCK * math.ceil(tile / 2 / FLEX_BLOCK)
        for keeps in _ever_leaner(max(richest, Keep.INPUT), leanest, blocks):
            yield MemoryPlan(keeps, tile)


def _ever_leaner(richest: Keep, leanest: Keep, blocks: int) -> Iterator[tuple[Keep, ...]]:
    for level in range(richest, leanest):
        for leaner in range(blocks):
            yield (Keep(level + 1),) * leaner + (Keep(level),) * (blocks - leaner)
    yield (leanest,) * blocks


# --- The estimate. It needs neither weights nor a GPU.


def token_bytes(args: ModelArgs, dtype: torch.dtype) -> int:
    """What one position's keys and values take, over all layers."""
    shapes = [args.shape_of(layer) for layer in range(args.n_layers - args.n_kv_shared_layers)]
    return sum(2 * shape.n_kv_heads * shape.head_dim for shape in shapes if shape.attends) * dtype.itemsize


class _Sizes(NamedTuple):
    weights: float  # bytes of all the weights
    block: float  # bytes of one block's weights
    trained: float  # trainable elements on one rank
    largest: int  # elements in the largest tensor of any block


@dataclass
class MemoryModel:
    """Estimates the bytes of tensors on one device, for a full micro-batch with every token trained."""

    args: TrainArgs
    model: ModelArgs
    dtype: torch.dtype
    device_type: str
    compiled: bool
    degrees: Degrees = Degrees()
    replayed: bool = False  # whether passes are replayed as CUDA graphs
    may_fuse: bool = True

    @property
    def tokens(self) -> int:
        return math.ceil(self.args.batch_size * self.args.seq_len / self.degrees.cp)

    @cached_property
    def own(self) -> ModelArgs:
        """The shape of this rank's part of the blocks."""
        return split_shape(self.model, self.degrees.tp)

    @cached_property
    def fused(self) -> bool:
        has_kernels = self.compiled and self.may_fuse and self.device_type == "cuda"
        return has_kernels and can_fuse(self.args.lora, self.model, self.degrees.tp)

    @property
    def accumulates(self) -> bool:
        packs_on_a_rank = (self.args.packs_per_step or 0) / self.degrees.data_ranks
        has_several = self.args.num_microbatches > 1 or packs_on_a_rank > self.args.batch_size
        return has_several or self.args.reinforcement.is_on

    @cached_property
    def _sizes(self) -> _Sizes:
        lora, base_dtype = self.args.lora, self.args.base_dtype
        with torch.device("meta"):
            network = new_network(self.own)
            if lora.enable:
                add_adapters(network, lora, range(len(lora.train_tokens)))
        in_blocks = outside = trained = 0.0
        for name, param in network.named_parameters():
            if param.requires_grad:
                trained += param.numel() if lora.enable else param.numel() / self.degrees.weight_shards
            if not name.startswith("layers"):
                outside += param.numel() * self.dtype.itemsize
            elif base_dtype and param.dim() > 1 and not param.requires_grad:
                in_blocks += param.numel() * QUANTISED_BYTES[stored_as(name, base_dtype)]
            else:
                in_blocks += param.numel() * self.dtype.itemsize
        largest = max(param.numel() for param in network.layers.parameters())
        return _Sizes(in_blocks + outside, in_blocks / self.model.n_layers, trained, largest)

    def _persistent(self) -> float:
        """The bytes held all through a run: weights, their fp32 masters and Adam's two moments."""
        weights, block, trained, _ = self._sizes
        total = trained * (8 if self.dtype == torch.float32 else 12)
        if self.degrees.weight_shards == 1:
            return total + weights
        # Two blocks are gathered at a time. The weights outside the blocks are gathered, or with LoRA whole.
        outside = weights - block * self.model.n_layers
        sharded = weights - outside if self.args.lora.enable else weights
        return total + sharded / self.degrees.weight_shards + 2 * block + outside

    def _kept(self, layer: int, keep: Keep) -> float:
        """The bytes of activations that a block saves for its backward pass."""
        model, lora = self.own, self.args.lora
        # Each of these counts tensor elements per token.
        shape = model.shape_of(layer)
        queries = shape.n_heads * shape.head_dim
        keys = shape.n_kv_heads * shape.head_dim
        hidden = shape.hidden_dim
        head_norms = queries + keys if model.qk_norm else 0
        routed = model.moe.num_experts_per_tok * model.dim if model.moe and model.has_experts(layer) else 0

        attention: float = model.dim + queries
        products: float = 2 * model.dim + 2 * queries + 2 * keys + 2 * hidden + routed + shape.more_products
        everything = products + 2 * model.dim + hidden + routed + head_norms + shape.more_kept
        everything += 0 if lora.enable else shape.more_in_full
        if self.fused:
            everything = products = products + head_norms + 9 * lora.rank
            attention = everything - 2 * hidden
        if not self.compiled:  # eager mode also keeps intermediates that the compiler would drop
            products += 0 if routed else model.dim
            everything += hidden + queries + shape.more_uncompiled + (0 if lora.enable else 2 * model.dim)
            if self.device_type == "cpu" and self.dtype != torch.float32:  # CPU norms keep fp32 copies
                everything += (2 * model.dim + head_norms) * (1 if lora.enable else 2)
            if self.device_type == "mps":  # attention on MPS keeps the whole score matrix, in fp32
                everything += shape.n_heads * self.args.seq_len * 4 / self.dtype.itemsize
        if lora.dropout:  # each adapter keeps its own dropped input, and a mask
            everything += 1.5 * (5 * model.dim + queries + hidden) - (2 * model.dim + hidden)
        widths = {
            Keep.EVERYTHING: everything,
            Keep.PRODUCTS: products,
            Keep.ATTENTION: attention,
            Keep.INPUT: model.dim,
            Keep.INPUT_ON_HOST: 0,
        }
        return self.tokens * self.dtype.itemsize * (widths[keep] + shape.more_inputs)

    def _backward_of_block(self, layer: int, plan: MemoryPlan) -> float:
        """The extra bytes in one block's backward pass: recomputed activations, and temporary gradients."""
        keep = plan.keeps[layer]
        hidden = self.own.shape_of(layer).hidden_dim
        wide = self.tokens * self.dtype.itemsize * hidden  # bytes of a tensor as wide as the feed-forward
        narrow = self.tokens * self.dtype.itemsize * self.model.dim
        if self.fused:  # the temporaries are the activation's gradient, partial sums and any FP8 copy
            in_fp8 = 1 if self.args.base_dtype == "float8" else 0
            wide_kept, wide_in_flight, narrow_in_flight = 2, 1 + self.args.lora.rank / 32 + in_fp8, 3
        elif self.compiled:  # the compiler computes both gate gradients at once, and frees buffers later
            wide_kept, wide_in_flight, narrow_in_flight = 3, 5, 3
        else:
            wide_kept, wide_in_flight, narrow_in_flight = 4, 2, 1

        total = self._kept(layer, Keep.EVERYTHING) - self._kept(layer, keep)
        total += wide_in_flight * wide + narrow_in_flight * narrow
        if keep == Keep.INPUT_ON_HOST:  # the next block's input is fetched ahead
            total += narrow
        if plan.tile:
            total += 3 * narrow - (wide_kept + wide_in_flight) * wide * max(1 - plan.tile / self.tokens, 0)
        # Linear attention's backward pass reuses the feed-forward's freed memory, so only any excess counts.
        if not self.own.shape_of(layer).attends:
            recurrence = backward_bytes(
                self.model.details.delta_net, self.tokens, self.dtype, self.device_type
            )
            share_at_once = min(plan.tile / self.tokens, 1) if plan.tile else 1
            feed_forward = (wide_kept + wide_in_flight) * wide * share_at_once
            total += max(recurrence - feed_forward, 0)
        # FSDP holds the block's unsharded gradient, and a copy of it for the reduce-scatter.
        if self.degrees.weight_shards > 1 and not self.args.lora.enable:
            reduce_size = getattr(torch, self.args.parallel.reduce_dtype).itemsize
            total += self._sizes.block * (1 + reduce_size / self.dtype.itemsize)
        if self.args.base_dtype:  # one matrix, or one stack of experts, is dequantised at a time
            total += self._sizes.largest * self.dtype.itemsize
        return total

    def _loss(self) -> float:
        model, size = self.model, self.dtype.itemsize
        logits = min(CHUNK_LOGITS[self.device_type], self.tokens * model.vocab_size)
        total = logits * (3 * size if self.compiled else 12) + self.tokens * model.dim * (3 * size + 4)
        if model.logit_softcap and not self.compiled:
            total += logits * 4
        if not self.args.lora.enable:  # the head's gradient
            total += model.vocab_size * model.dim * (8 + size)
        return total

    def cache_bytes(self, prompts: int | None = None) -> float:
        """The keys and values of so many prompts and their longest answers. By default, a rank's step."""
        settings = self.args.reinforcement
        if not settings.is_on:
            return 0
        prompts = prompts or math.ceil(settings.prompts / self.degrees.data_ranks)
        tokens = prompts * (self.args.seq_len + (settings.samples - 1) * settings.max_tokens)
        return tokens * token_bytes(self.own, self.dtype)

    def peak(self, plan: MemoryPlan, prompts: int | None = None) -> float:
        """`prompts` is as for `cache_bytes`. The sampler frees its cache before the training passes."""
        trained = self._sizes.trained
        gradients = trained * self.dtype.itemsize
        earlier_sum = 4 * trained if self.accumulates else 0  # earlier micro-batches' gradients, in fp32
        # In fp32, autograd adds into the earlier micro-batches' gradients, so needs no new memory for them.
        adds_in_place = self.accumulates and self.dtype == torch.float32
        peaks = []
        kept = 0.0
        for layer, keep in enumerate(plan.keeps):
            kept += self._kept(layer, keep)
            grown = 0 if adds_in_place else gradients * (1 - layer / len(plan.keeps))
            peaks.append(kept + self._backward_of_block(layer, plan) + grown)
        one_pass = max(*peaks, kept + self._loss())
        update = 4 * trained  # the optimizer step holds fp32 gradients and no activations
        sampling = self.cache_bytes(prompts)
        if sampling and self.degrees.weight_shards > 1:  # the sampler gathers every block at once
            sampling += self._sizes.block * max(self.model.n_layers - 2, 0)
        if self.replayed:
            # The graphs' pool never frees a pass's memory. Beside it are the gradient's buffer, and either
            # the update's gradients or the two copies with which a new recording is checked.
            return (
                self._persistent() + one_pass + gradients + max(update, earlier_sum + 2 * gradients, sampling)
            )
        return self._persistent() + max(one_pass + earlier_sum, update, sampling)

    def fits(self, plan: MemoryPlan, available: float) -> bool:
        # The sampler takes fewer prompts at a time if it must, so a slower plan would not help it.
        return self.peak(plan, prompts=1) <= USABLE_SHARE * available

    def choose(self, available: float) -> tuple[MemoryPlan, str]:
        """The fastest plan that fits, and a log line about it. If none seems to fit, the leanest."""
        on_gpu = self.device_type == "cuda"
        plans = list(fastest_first(self.args.checkpoint, self.model.n_layers, self.tokens, on_gpu))
        fitting = next((plan for plan in plans if self.fits(plan, available)), None)
        plan = fitting or min(plans, key=self.peak)

        peak = min(self.peak(plan), USABLE_SHARE * available) if fitting else self.peak(plan, prompts=1)
        line = f"Tensors will peak near {peak / GIB:.1f} of {available / GIB:.1f} GiB; {plan}"
        on_host = plan.keeps.count(Keep.INPUT_ON_HOST) * self.tokens * self.dtype.itemsize * self.model.dim
        if on_host and on_gpu:
            line += f" ({on_host / GIB:.2f} GiB there)"
        elif on_host:
            line += " (no saving on a CPU, whatever `checkpoint` says)"
        if self.cache_bytes():
            line += f". Sampling a step's answers takes a cache of up to {self.cache_bytes() / GIB:.2f} GiB"
            line += ", so is done in parts" if peak < self.peak(plan) else ""
        if not fitting:
            return plan, f"{line}. This may not fit. {training_advice(self.args, offloads=on_host > 0)}"
        unsharded = replace(self, degrees=replace(self.degrees, shards=1))
        if self.args.lora.enable and self.degrees.shards > 1 and unsharded.fits(plan, available):
            line += ". The model fits unsharded too: `parallel.dp_shards: 1` is faster, "
            line += "as it sends only the adapter's gradients"
        return plan, f"{line}."


# --- What to tell a user who runs out of memory, in training or in inference.


def what_helps(fixes: Mapping[str, bool]) -> str:
    """Lists the fixes that apply."""
    return f"What helps: {'; '.join(fix for fix, applies in fixes.items() if applies)}."


@contextmanager
def advise_on_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        cause: BaseException | None = error
        while cause:  # a pipeline stage wraps what its layers raise in an error of its own
            if isinstance(cause, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(
                cause
            ):
                raise UserError(f"Out of memory. {advice}\n({in_brief(cause)})") from error
            cause = cause.__cause__
        raise


def training_advice(args: TrainArgs, backend: str = "own", offloads: bool = False) -> str:
    is_own = backend == "own"
    can_quantise = is_own and args.lora.enable
    fixes = {
        "set `checkpoint: auto`": args.checkpoint not in ("auto", "offload"),
        "set `checkpoint: offload`": is_own and args.checkpoint == "auto" and not offloads,
        "lower `batch_size` (`packs_per_step` keeps the step the same)": args.batch_size > 1,
        "lower `seq_len`": True,
        "lower `reinforcement.max_tokens`": args.reinforcement.is_on,
        "set `reinforcement.teacher_dtype: nf4`": bool(args.reinforcement.teacher)
        and args.reinforcement.teacher_dtype != "nf4",
        "set `lora.enable: true`": not args.lora.enable,
        "set `base_dtype: float8` or `nf4`": can_quantise and args.base_dtype not in QUANTISED,
        "set `base_dtype: nf4`": args.base_dtype == "float8",
        "shard over more GPUs with torchrun": True,
    }
    return f"{what_helps(fixes)} Fewer steps or less data do not."


def explain_out_of_memory(args: TrainArgs, backend: str = "own") -> AbstractContextManager[None]:
    return advise_on_out_of_memory(training_advice(args, backend))

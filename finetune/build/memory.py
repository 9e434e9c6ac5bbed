"""How much memory a step takes, and the fastest plan that fits. Nothing here needs weights or a GPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from finetune.args import TrainArgs
from finetune.build.adapters import add_adapters, can_fuse
from finetune.build.quantise import stored_as
from finetune.build.speedups import Keep, MemoryPlan
from finetune.errors import UserError
from finetune.loss import CHUNK_LOGITS
from finetune.ranks.degrees import Degrees, split_shape
from model.args import ModelArgs
from model.attention import FLEX_BLOCK
from model.quantised import NF4_BLOCK
from model.transformer import Transformer

GIB = 2**30
USABLE_SHARE = 0.93  # the rest is left for the allocator's gaps and the estimate's error
TILE = 8192  # tokens. Tiles are not made smaller once they are down to this
QUANTISED_BYTES = {"float8": 1, "nf4": 0.5 + 2 / NF4_BLOCK, "bfloat16": 2, "float16": 2, "float32": 4}


@dataclass
class MemoryModel:
    """Bytes of tensors on one device, for a full micro-batch in which every token is trained."""

    args: TrainArgs
    model: ModelArgs
    dtype: torch.dtype
    device_type: str
    compiled: bool
    degrees: Degrees = Degrees()
    replayed: bool = False  # as CUDA graphs

    @property
    def tokens(self) -> int:
        return -(-self.args.batch_size * self.args.seq_len // self.degrees.cp)

    @cached_property
    def own(self) -> ModelArgs:
        return split_shape(self.model, self.degrees.tp)

    @property
    def shards(self) -> int:
        return self.degrees.weight_shards

    @cached_property
    def fused(self) -> bool:
        is_tuned = self.compiled and self.device_type == "cuda"
        return is_tuned and can_fuse(self.args.lora, self.model, self.degrees.tp)

    @property
    def accumulates(self) -> bool:
        packs_on_a_rank = (self.args.packs_per_step or 0) / self.degrees.data_ranks
        return self.args.num_microbatches > 1 or packs_on_a_rank > self.args.batch_size

    @cached_property
    def _sizes(self) -> tuple[float, float, float]:
        """Bytes of all the weights and of one block's, and the number of trained parameters on a rank."""
        with torch.device("meta"):
            network = Transformer(self.own)
            if self.args.lora.enable:
                add_adapters(network, self.args.lora, range(len(self.args.lora.train_tokens)))
        in_blocks, outside, trained = 0.0, 0.0, 0.0
        for name, param in network.named_parameters():
            is_quantised = name.startswith("layers") and param.dim() > 1 and not param.requires_grad
            size = QUANTISED_BYTES.get(
                stored_as(name, self.args.base_dtype) if is_quantised else "", self.dtype.itemsize
            )
            if name.startswith("layers"):
                in_blocks += size * param.numel()
            else:
                outside += size * param.numel()
            trained += param.requires_grad * param.numel() / (1 if self.args.lora.enable else self.shards)
        return in_blocks + outside, in_blocks / self.model.n_layers, trained

    def _resting(self) -> float:
        """Weights, their fp32 masters and Adam's two moments."""
        weights, block, trained = self._sizes
        gathered = 2 * block + weights - block * self.model.n_layers if self.shards > 1 else 0
        return weights / self.shards + gathered + trained * (8 if self.dtype == torch.float32 else 12)

    def _kept(self, layer: int, keep: Keep) -> float:
        model = self.own
        queries, keys = model.n_heads * model.head_dim, model.n_kv_heads * model.head_dim
        hidden = model.active_hidden_dim(layer)
        routed = model.moe.num_experts_per_tok * model.dim if model.moe and model.has_experts(layer) else 0
        products: float = 2 * model.dim + 2 * queries + 2 * keys + 2 * hidden + routed
        everything = products + 2 * model.dim + hidden + routed + model.qk_norm * (queries + keys)
        if not self.compiled:  # nothing is fused or dropped
            products += model.dim * (not routed)
            everything += hidden + queries + 2 * model.dim * (not self.args.lora.enable)
            if self.device_type == "cpu" and self.dtype != torch.float32:  # its norms work on fp32 copies
                everything += (2 * model.dim + model.qk_norm * (queries + keys)) * (2 - self.args.lora.enable)
        if self.args.lora.dropout:  # each adapter keeps its own dropped input, and a mask
            everything += 1.5 * (5 * model.dim + queries + hidden) - (2 * model.dim + hidden)
        attention: float = model.dim + queries
        if self.fused:
            everything = products = products + model.qk_norm * (queries + keys) + 9 * self.args.lora.rank
            attention = everything - 2 * hidden
        widths = {Keep.EVERYTHING: everything, Keep.PRODUCTS: products, Keep.ATTENTION: attention}
        return self.tokens * self.dtype.itemsize * widths.get(keep, model.dim * (keep == Keep.INPUT))

    def _backward_of_block(self, layer: int, plan: MemoryPlan) -> float:
        """What is computed again, and the gradients in flight."""
        row = self.tokens * self.dtype.itemsize
        hidden, keep = self.own.active_hidden_dim(layer), plan.keeps[layer]
        total = self._kept(layer, Keep.EVERYTHING) - self._kept(layer, keep)
        wide_kept = 2 if self.fused else 3 if self.compiled else 4  # tensors as wide as the feed-forward
        wide_in_flight: float = 2
        if self.fused:  # the activation's gradient, the kernel's partial sums, and FP8 codes
            wide_in_flight = 1 + self.args.lora.rank / 32 + (self.args.base_dtype == "float8")
        elif self.compiled:  # it takes both gate gradients at once, and frees its buffers later
            wide_in_flight = 5
        narrow_in_flight = (3 if self.compiled else 1) + (keep == Keep.INPUT_ON_HOST)
        total += row * (wide_in_flight * hidden + narrow_in_flight * self.model.dim)
        if plan.tile:
            total -= row * hidden * (wide_kept + wide_in_flight) * max(1 - plan.tile / self.tokens, 0)
            total += row * 3 * self.model.dim
        if (
            self.shards > 1 and not self.args.lora.enable
        ):  # the block's whole gradient, and its copy to scatter
            reduce_size = getattr(torch, self.args.parallel.reduce_dtype).itemsize
            total += self._sizes[1] * (1 + reduce_size / self.dtype.itemsize)
        if self.args.base_dtype:
            experts = self.model.moe.num_experts / self.model.moe.num_experts_per_tok if self.model.moe else 1
            total += self.model.dim * hidden * experts * self.dtype.itemsize  # one widened matrix
        return total

    def _loss(self) -> float:
        model, size = self.model, self.dtype.itemsize
        logits = min(CHUNK_LOGITS[self.device_type], self.tokens * model.vocab_size)
        trains_head = not self.args.lora.enable
        per_logit = 3 * size if self.compiled else 12
        return (
            logits * per_logit
            + self.tokens * model.dim * (3 * size + 4)
            + trains_head * model.vocab_size * model.dim * (8 + size)
        )

    def peak(self, plan: MemoryPlan) -> float:
        trained = self._sizes[2]
        gradients = trained * self.dtype.itemsize
        earlier_sum = 4 * trained if self.accumulates else 0  # of the step's micro-batches, in fp32
        adds_in_place = self.accumulates and self.dtype == torch.float32  # autograd does, as each comes
        peaks, kept = [], 0.0
        for layer, keep in enumerate(plan.keeps):
            kept += self._kept(layer, keep)
            grown = 0 if adds_in_place else gradients * (1 - layer / len(plan.keeps))
            peaks.append(kept + self._backward_of_block(layer, plan) + grown)
        one_pass = max(*peaks, kept + self._loss())
        update = 4 * trained  # the optimizer step holds fp32 gradients and no activations
        if self.replayed:
            # The pool keeps a pass's memory for good. Beside it lie the gradient's buffer, and either
            # the update's gradients or the two copies with which a new recording is checked.
            return self._resting() + one_pass + gradients + max(update, earlier_sum + 2 * gradients)
        return self._resting() + max(one_pass + earlier_sum, update)

    def host_bytes(self, plan: MemoryPlan) -> float:
        return plan.keeps.count(Keep.INPUT_ON_HOST) * self._kept(0, Keep.INPUT)

    def _plans(self) -> Iterator[MemoryPlan]:
        """What `checkpoint` allows, fastest first. Each plan has one more block keep less."""
        blocks, setting = self.model.n_layers, self.args.checkpoint
        if setting == "auto":
            richest, leanest = (
                Keep.EVERYTHING,
                Keep.INPUT_ON_HOST if self.device_type == "cuda" else Keep.INPUT,
            )
        else:
            richest = leanest = {False: Keep.EVERYTHING, True: Keep.INPUT, "offload": Keep.INPUT_ON_HOST}[
                setting
            ]
        for keeps in _ever_leaner(richest, leanest, blocks):
            yield MemoryPlan(keeps)
        # Every tile but the last is computed once more, so they are as few as will do.
        tile = self.tokens
        while setting is not False and tile > TILE:
            tile = FLEX_BLOCK * math.ceil(tile / 2 / FLEX_BLOCK)
            for keeps in _ever_leaner(max(richest, Keep.INPUT), leanest, blocks):
                yield MemoryPlan(keeps, tile)

    def choose(self, available: float) -> tuple[MemoryPlan, str]:
        """The plan and a line about it. If none seems to fit, the leanest is worth a try."""
        plans = list(self._plans())
        fitting = next((plan for plan in plans if self.peak(plan) <= USABLE_SHARE * available), None)
        plan = fitting or min(plans, key=self.peak)
        line = f"Tensors will peak near {self.peak(plan) / GIB:.1f} of {available / GIB:.1f} GiB; {plan}"
        if host := self.host_bytes(plan):
            line += (
                f" ({host / GIB:.2f} GiB there)" if self.device_type == "cuda" else " (no saving on a CPU)"
            )
        if not fitting:
            return plan, f"{line}. This may not fit. {advice(self.args, offloads=bool(host))}"
        unsharded = replace(self, degrees=replace(self.degrees, shards=1))
        if (
            self.args.lora.enable
            and self.degrees.shards > 1
            and unsharded.peak(plan) <= USABLE_SHARE * available
        ):
            line += ". The model fits unsharded too: `parallel.dp_shards: 1` is faster, "
            line += "as it sends only the adapter's gradients"
        return plan, f"{line}."


def _ever_leaner(richest: Keep, leanest: Keep, blocks: int) -> Iterator[tuple[Keep, ...]]:
    for level in range(richest, leanest):
        for leaner in range(blocks):
            yield (Keep(level + 1),) * leaner + (Keep(level),) * (blocks - leaner)
    yield (leanest,) * blocks


def advice(args: TrainArgs, offloads: bool = False) -> str:
    mends = {
        "set `checkpoint: auto`": args.checkpoint not in ("auto", "offload"),
        "set `checkpoint: offload`": args.checkpoint == "auto" and not offloads,
        "lower `batch_size` (`packs_per_step` keeps the step the same)": args.batch_size > 1,
        "lower `seq_len`": True,
        "set `lora.enable: true`": not args.lora.enable,
        "set `base_dtype: float8` or `nf4`": args.lora.enable and args.base_dtype not in ("float8", "nf4"),
        "set `base_dtype: nf4`": args.base_dtype == "float8",
        "shard over more GPUs with torchrun": True,
    }
    helpful = "; ".join(mend for mend, applies in mends.items() if applies)
    return f"What helps: {helpful}. Fewer steps or less data do not."


@contextmanager
def explain_out_of_memory(args: TrainArgs) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(f"Out of memory. {advice(args)}\n({str(error)[:240]})") from error

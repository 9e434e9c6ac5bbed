"""Recompute, offload, tiling, compile and fused kernels, applied to a model's blocks from outside.

They replace methods in place, so parameters keep their names and FSDP's hooks still wrap them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from finetune.args import LoraArgs
from finetune.build.adapters import can_fuse
from finetune.build.memory import Keep, MemoryPlan
from finetune.model.args import ModelArgs
from finetune.model.lora import LoRALinear
from finetune.model.moe import has_grouped_kernel
from finetune.model.transformer import Transformer
from finetune.ranks.hardware import has_flex_attention
from finetune.ranks.mesh import split_shape

ATTENTION_OPS = ("flex_attention", "cudnn_attention", "delta_rule")
PRODUCT_OPS = ("mm", "addmm", "_grouped_mm", "_scaled_mm", "widened_product")
FEW_ROWS = 256
WEIGHT_SLICE = 64  # rows

Forward = Callable[..., Any]

# --- Keeps block inputs in host memory between the passes. The copies overlap with the blocks' own work.


@dataclass
class _Offloaded:
    host: Tensor
    on_device: Tensor | None  # None until the backward pass copies it back
    earlier: "_Offloaded | None"  # the input of the block before, which the backward pass wants next


class Offloader:
    """Offloads block inputs. Only the compute stream allocates and frees, so memory is reusable at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.streams = torch.get_device_module(device)
        self.copy_stream = self.streams.Stream()
        self.latest: _Offloaded | None = None

    def run(self, forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return forward(x, *args, **kwargs)
        host = torch.empty(x.shape, dtype=x.dtype, pin_memory=x.is_cuda)
        offloaded = _Offloaded(host, None, self.latest)
        self.latest = offloaded
        self._copy(x.detach(), host)
        place = (x.data_ptr(), x.shape, x.stride())  # identifies `x`, which the hooks must not keep alive

        def pack(saved: Tensor) -> Tensor | _Offloaded:
            is_input = type(saved) is Tensor and (saved.data_ptr(), saved.shape, saved.stride()) == place
            return offloaded if is_input else saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            output = forward(x, *args, **kwargs)
        self._await_copies()  # the copy to the host must finish before `x` is freed
        return output

    def _unpack(self, saved: Tensor | _Offloaded) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        self.latest = None
        x = self._fetch(saved)
        self._await_copies()
        if saved.earlier is not None:
            self._fetch(saved.earlier)
        return x

    def _fetch(self, offloaded: _Offloaded) -> Tensor:
        if offloaded.on_device is None:
            offloaded.on_device = torch.empty_like(offloaded.host, device=self.device)
            self._copy(offloaded.host, offloaded.on_device)
        return offloaded.on_device

    def _copy(self, source: Tensor, target: Tensor) -> None:
        self.copy_stream.wait_stream(self.streams.current_stream())
        with self.streams.stream(self.copy_stream):
            target.copy_(source, non_blocking=True)

    def _await_copies(self) -> None:
        """Makes the compute stream wait for the copies, without blocking the host."""
        self.streams.current_stream().wait_stream(self.copy_stream)


# --- Applying a memory plan, with or without the compiler.


def _policy(keep: Keep, lora_rank: int, _: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Whether a block that keeps `keep` saves this operator's output, or recomputes it."""
    name = op.__name__.partition(".")[0]
    if name == "topk":  # the choice of experts. Recomputed, it could break a tie the other way
        return CheckpointPolicy.MUST_SAVE
    is_saved = keep < Keep.INPUT and (name in ATTENTION_OPS or name.startswith("_scaled_dot_product"))
    if keep == Keep.PRODUCTS and name in PRODUCT_OPS:
        # The output of an adapter's B is as large as the base product's, but nearly free to recompute.
        left = args[1] if name == "addmm" else args[0]
        is_saved = left.size(-1) != lora_rank
    return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE


@cache  # blocks share a compiled graph only if they share this object
def _saving(keep: Keep, lora_rank: int) -> Callable[[], Any]:
    return partial(create_selective_checkpoint_contexts, partial(_policy, keep, lora_rank))


def _recomputing(forward: Forward, options: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)


def _random_state_option(block: nn.Module) -> dict[str, Any]:
    """`checkpoint` options that save the random state only for dropout, as a CUDA graph cannot read it."""
    has_dropout = any(isinstance(module, nn.Dropout) and module.p > 0 for module in block.modules())
    return {"preserve_rng_state": has_dropout}


def _in_tiles(feed: Forward, tile: int, options: dict[str, Any], *inputs: Tensor) -> Tensor:
    def feed_copies(*parts: Tensor) -> Tensor:  # clones, as views would recompile for each offset
        return feed(*(part.clone() for part in parts))

    tiles = zip(*(tensor.split(tile) for tensor in inputs), strict=True)
    return torch.cat([_recomputing(feed_copies, options, *parts) for parts in tiles])


def _offload(blocks: Sequence[nn.Module], plan: MemoryPlan, device: torch.device) -> None:
    offloader = Offloader(device)
    for block, keep in zip(blocks, plan.keeps, strict=True):
        if keep == Keep.INPUT_ON_HOST:
            block.forward = partial(offloader.run, block.forward)


def speed_up(
    blocks: Sequence[Any],
    plan: MemoryPlan,
    device: torch.device,
    lora_rank: int = 0,
    compile: bool = False,
    whole_graph: bool = False,
    flat_tokens: bool = False,
    has_experts: bool = False,
) -> None:
    """Applies the memory plan, and may compile: once for all lengths if `flat_tokens`, or else per size.

    If a block compiles as a `whole_graph`, checkpointing goes inside it, and the compiler drops what
    the backward pass does not need. Across a graph break that would silently compile nothing.
    """

    def compiled(function: Forward) -> Forward:
        if not compile:
            return function
        from finetune.build import compiling  # imported late, as it loads the compiler

        if flat_tokens:
            return compiling.compiled_for_any_length(function)
        return compiling.compiled_for_each_size(function)

    for block, keep in zip(blocks, plan.keeps, strict=True):
        options = _random_state_option(block)
        if keep in (Keep.PRODUCTS, Keep.ATTENTION) or has_experts:  # selective checkpointing
            options["context_fn"] = _saving(min(keep, Keep.INPUT), lora_rank)
        if plan.tile:
            # Attention and feed-forward are compiled separately, so the compiler cannot overlap the tiles.
            block.mix = compiled(block.mix)
            block.feed = partial(_in_tiles, compiled(block.feed), plan.tile, options)
            block.forward = partial(_recomputing, block.forward, options)
        elif keep == Keep.EVERYTHING:
            block.forward = compiled(block.forward)
        elif whole_graph:
            block.forward = partial(compiled(_recomputing), block.forward, options)
        else:
            block.forward = partial(_recomputing, compiled(block.forward), options)
    _offload(blocks, plan, device)


def fuse(blocks: Sequence[Any], plan: MemoryPlan, device: torch.device) -> None:
    """Replaces `speed_up` for fused LoRA blocks, which never keep more than `Keep.PRODUCTS`.

    Checkpointing stays outside the compiler, which would silently keep the fused kernels' outputs.
    """
    from finetune.build.compiling import compiled_for_any_length
    from finetune.model.kernels import fused_lora  # imported late, as it needs Triton

    for block, keep in zip(blocks, plan.keeps, strict=True):
        options = _random_state_option(block)
        block.mix = partial(fused_lora.mix, block, compiled_for_any_length(block.attention.mix_heads))
        block.feed = partial(fused_lora.feed, block)
        if plan.tile:
            block.feed = partial(_in_tiles, block.feed, plan.tile, options)
        elif keep == Keep.ATTENTION:
            block.feed = partial(_recomputing, block.feed, options)
        if keep >= Keep.INPUT:
            block.forward = partial(_recomputing, block.forward, options)
    _offload(blocks, plan, device)


def fuses(lora: LoraArgs, model: ModelArgs, device: torch.device, tp_degree: int) -> bool:
    return has_flex_attention(device) and can_fuse(lora, model, tp_degree)


def speed_up_transformer(
    model: Transformer,
    plan: MemoryPlan,
    lora: LoraArgs,
    compile: bool,
    device: torch.device,
    dtype: torch.dtype,
    tp_degree: int,
    may_fuse: bool = True,
) -> None:
    blocks = list(model.layers)
    if compile and may_fuse and fuses(lora, model.args, device, tp_degree):
        return fuse(blocks, plan, device)
    rank = lora.rank if lora.enable else 0
    # The plain attention and expert loops run outside the compiler, and so break a block's graph.
    whole_graph = compile and has_flex_attention(device)
    moe = split_shape(model.args, tp_degree).moe
    if whole_graph and moe:
        whole_graph = has_grouped_kernel(device, dtype, model.args.dim, moe.hidden_dim, rank)
    speed_up(blocks, plan, device, rank, compile, whole_graph, flat_tokens=True, has_experts=bool(moe))


def undo_speed_up(blocks: Iterable[nn.Module]) -> list[dict[str, Forward]]:
    """Each block goes back to its class's methods. Returns the methods that each had."""
    methods = ("forward", "mix", "feed")
    return [{name: vars(block).pop(name) for name in methods if name in vars(block)} for block in blocks]


# --- Decoding, whose passes have few tokens and no backward pass.


def linear_for_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. With few rows, MKL uses its threads better on a batch of slices of the weight."""
    is_for_mkl = x.is_cpu and x.dtype == torch.float32 and torch.backends.mkl.is_available()
    if not is_for_mkl or x.dim() != 2 or len(x) > FEW_ROWS or len(weight) % WEIGHT_SLICE:
        return F.linear(x, weight, bias)
    slices = weight.view(-1, WEIGHT_SLICE, weight.size(1)).mT
    output = torch.bmm(x.expand(len(slices), -1, -1), slices).transpose(0, 1).flatten(1)
    return output if bias is None else output + bias


def _adapted(base: Forward, a: Tensor, b: Tensor, scaling: float, x: Tensor) -> Tensor:
    """`LoRALinear.forward` in half the operations, with no dropout. The adapter is still not merged."""
    return base(x).addmm_(F.linear(x, a), b.T, alpha=scaling)


@contextmanager
def decoding_methods(blocks: Any) -> Iterator[None]:
    """Swaps training's speed-ups for decoding's. They come back as they were, so nothing recompiles."""

    def is_plain(module: nn.Module) -> bool:  # tensor parallelism gives a layer its own `forward`
        return type(module) is nn.Linear and "forward" not in vars(module)

    removed = undo_speed_up(blocks)
    methods: dict[nn.Module, Forward] = {}
    for module in blocks.modules():
        if is_plain(module):
            methods[module] = partial(linear_for_few_rows, weight=module.weight, bias=module.bias)
        elif isinstance(module, LoRALinear) and is_plain(module.lora_A) and is_plain(module.lora_B):
            matrices = module.lora_A.get_parameter("weight"), module.lora_B.get_parameter("weight")
            methods[module] = partial(_adapted, module.base, *matrices, module.scaling)
    for module, forward in methods.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        undo_speed_up(methods)
        for block, own in zip(blocks, removed, strict=True):
            vars(block).update(own)

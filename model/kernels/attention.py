"""Attention on the compiled path: FlexAttention, or cuDNN for one long document."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ..attention import FLEX_BLOCK, Attend, Layout, TwoWay, branches, layout_of, to_device
from ..cards import nvidia_capability, shared_memory

LONG_DOCUMENT = 8192  # with fewer tokens, cuDNN's speed does not repay building a plan for each length
OWN_MARK = 8 * 7919  # added to the keys' unused batch stride, to get a cuDNN plan of our own (see below)
FLEX_OPTIONS: Any = {"IS_DIVISIBLE": True}  # tells the compiler that lengths are multiples of FLEX_BLOCK
A100_SHARED_BYTES = 160 * 2**10
BLOCK_OPTIONS = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")

# --- cuDNN's causal attention, which on Hopper is a quarter faster than the others over a long document.
#
# PyTorch caches cuDNN's backward plan by the sizes and strides of the queries, keys and values. The plan
# also fixes the strides of the output's gradient, so a later gradient with other strides is silently
# misread. Two things make that impossible here. Every tensor is given one layout. And the keys get a
# stride that no ordinary tensor has, so no other code in the process can have made the plan.


def has_cudnn_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return nvidia_capability(device)[0] in (9, 10) and dtype != torch.float32 and head_dim in (64, 128)


def _token_major(x: Tensor, mark: int = 0) -> Tensor:
    """Restrides (1, heads, tokens, head_dim) so a token's heads are adjacent in memory. Seldom copies."""
    _, heads, _, head_dim = x.shape
    dense = x.transpose(1, 2).contiguous()
    return dense.as_strided(x.shape, (x.numel() + mark, head_dim, heads * head_dim, 1))


def _empty_token_major(x: Tensor) -> Tensor:
    return _token_major(x.new_empty(x.transpose(1, 2).shape).transpose(1, 2))


# Custom ops, because the compiler would be free to choose other strides for PyTorch's own op.
@torch.library.custom_op("lean_finetune::cudnn_attention", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    inputs = _token_major(q), _token_major(k, OWN_MARK), _token_major(v)
    output, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *inputs, attn_bias=None, compute_log_sumexp=True, is_causal=True
    )
    return _token_major(output), log_sums.view(*q.shape[:3], 1)


@torch.library.custom_op("lean_finetune::cudnn_attention_backward", mutates_args=())
def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    unused_seed = q.new_empty((), dtype=torch.int64)  # there is no dropout
    q_grad, k_grad, v_grad = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *(_token_major(grad), _token_major(q), _token_major(k, OWN_MARK), _token_major(v)),
        out=_token_major(output),
        logsumexp=log_sums.contiguous(),
        philox_seed=unused_seed,
        philox_offset=unused_seed,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=q.size(2),
        max_k=k.size(2),
        dropout_p=0.0,
        is_causal=True,
    )
    return _token_major(q_grad), _token_major(k_grad), _token_major(v_grad)


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return _empty_token_major(q), q.new_empty(*q.shape[:3], 1, dtype=torch.float32)


@_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_token_major(q), _empty_token_major(k), _empty_token_major(v)


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _backward(grad, *ctx.saved_tensors)


_forward.register_autograd(
    _gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output)
)


def long_document(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _forward(q, k, v)[0]


# --- FlexAttention: one fused call over the whole forest. model/attention.py has the plain version.


def flex_options(head_dim: int, itemsize: int, shared_bytes: int) -> Any:
    """Shrinks the tiles where PyTorch's would overflow shared memory: head_dim 512, or 256 on small GPUs."""
    if head_dim <= 128 or (head_dim <= 256 and shared_bytes >= A100_SHARED_BYTES):
        return FLEX_OPTIONS
    # The backward pass holds a block each of queries, keys, values and gradients.
    block = 32 if 4 * 32 * head_dim * itemsize < shared_bytes else 16
    return FLEX_OPTIONS | dict.fromkeys(BLOCK_OPTIONS, block) | {"num_stages": 1, "num_warps": 4}


def lay_out_compiled(
    positions: np.ndarray,
    windows: tuple[int | None, ...],
    device: torch.device,
    cudnn: bool = False,
    two_way: TwoWay | None = None,
) -> Layout:
    """The attention layout for compiled layers. The number of tokens must be a multiple of FLEX_BLOCK.

    With `cudnn`, which `has_cudnn_kernel` must allow, one long document takes that faster kernel.
    """

    def kernel(reach: int, lasts: np.ndarray | None) -> Attend:
        if cudnn and lasts is None and reach == len(positions) and reach >= LONG_DOCUMENT:
            return long_document
        return FlexKernel(positions, reach, device, lasts)

    return layout_of(positions, windows, device, kernel, two_way)


class FlexKernel:
    """One FlexAttention call for the batch. Token i sees token j when `starts[i] <= j <= i < ends[j]`.

    `ends[j]` is just past j's subtree and `starts[i]` is i's oldest ancestor within reach. Both are
    tensors, so a new forest, window or length causes no recompilation. With `lasts`, j may also come
    after i, up to `lasts[i]`.
    """

    def __init__(
        self, positions: np.ndarray, reach: int, device: torch.device, lasts: np.ndarray | None = None
    ) -> None:
        starts = np.empty(len(positions), np.int32)
        ends = np.empty(len(positions), np.int32)
        for length, path in branches(positions):
            own = path[-length:]
            starts[own] = path[np.maximum(positions[own] - reach + 1, 0)]
            ends[path] = path[-1] + 1
        self.shared_bytes = shared_memory(device) if device.type == "cuda" else A100_SHARED_BYTES
        self.starts = to_device(starts, device)
        self.ends = to_device(ends, device)
        self.lasts = None if lasts is None else to_device(lasts.astype(np.int32), device)
        lists = _block_lists(starts, ends, np.arange(len(starts)) if lasts is None else lasts)
        self.blocks: dict[str, Any] = {name: to_device(array, device) for name, array in lists.items()}
        for tensor in self.tensors():
            for axis in range(tensor.dim()):
                torch._dynamo.maybe_mark_dynamic(tensor, axis)  # an axis of size 1 stays static

    def tensors(self) -> list[Tensor]:
        return [self.starts, self.ends, *self.blocks.values(), *([] if self.lasts is None else [self.lasts])]

    @property
    def mask(self) -> BlockMask:
        starts, ends, lasts = self.starts, self.ends, self.lasts

        def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (starts[i] <= j) & (j <= (i if lasts is None else lasts[i])) & (i < ends[j])

        lengths = (starts.size(0), starts.size(0))
        return BlockMask(lengths, BLOCK_SIZE=(FLEX_BLOCK, FLEX_BLOCK), mask_mod=sees, **self.blocks)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        kernel_options = flex_options(q.size(-1), q.dtype.itemsize, self.shared_bytes)
        options: Any = {"block_mask": self.mask, "enable_gqa": True, "kernel_options": kernel_options}
        if sinks is None:
            return flex_attention(q, k, v, **options)
        output, sums = flex_attention(q, k, v, **options, return_aux=AuxRequest(lse=True))
        assert sums.lse is not None
        share_of_keys = torch.sigmoid(sums.lse - sinks[:, None])  # the sink takes the rest of the softmax
        return (output * share_of_keys[..., None]).to(q.dtype)


def _block_lists(starts: np.ndarray, ends: np.ndarray, lasts: np.ndarray) -> dict[str, np.ndarray]:
    """BlockMask's eight arrays, made on the host, where they cost no kernel launches."""
    # Rows are blocks of queries and columns blocks of keys. A wholly visible block needs no mask.
    first = np.arange(0, len(starts), FLEX_BLOCK)
    last = first + FLEX_BLOCK - 1
    starts, ends, lasts = (array.reshape(-1, FLEX_BLOCK) for array in (starts, ends, lasts))
    touched = (
        (starts.min(1)[:, None] <= last) & (first <= lasts.max(1)[:, None]) & (first[:, None] < ends.max(1))
    )
    whole = np.tril((starts.max(1)[:, None] <= first) & (last[:, None] < ends.min(1)), -1)
    partial = touched & ~whole

    lists = {}
    for name, blocks in {"kv": partial, "full_kv": whole, "q": partial.T, "full_q": whole.T}.items():
        columns = np.argsort(~blocks, axis=1, kind="stable")
        lists[f"{name}_num_blocks"] = np.array([[blocks.sum(1)]], np.int32)
        lists[f"{name}_indices"] = np.array([[columns]], np.int32, order="C")
    return lists

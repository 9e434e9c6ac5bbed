"""cuDNN's causal attention, which on Hopper is a quarter faster than the others over a long document.

PyTorch keeps cuDNN's backward plan under the sizes and strides of the queries, keys and values. The plan
also fixes the strides of the output's gradient, so a later gradient with other strides is silently
misread. Two things make that impossible here. Every tensor is given one layout. And the keys get a
stride that no ordinary tensor has, so no other code in the process can have made the plan.
"""

from typing import Any

import torch
from torch import Tensor

from model.cards import nvidia_capability

LONG_DOCUMENT = 8192  # tokens. Below this, the gain does not pay for a plan at each length
OWN_MARK = 8 * 7919  # added to the stride of the batch axis, which has one entry and so is never stepped


def has_cudnn_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return nvidia_capability(device)[0] in (9, 10) and dtype != torch.float32 and head_dim in (64, 128)


def _token_major(x: Tensor, mark: int = 0) -> Tensor:
    """(1, heads, tokens, head_dim), with a token's heads side by side. Seldom a copy."""
    _, heads, _, head_dim = x.shape
    dense = x.transpose(1, 2).contiguous()
    return dense.as_strided(x.shape, (x.numel() + mark, head_dim, heads * head_dim, 1))


def _empty_token_major(x: Tensor) -> Tensor:
    return _token_major(x.new_empty(x.transpose(1, 2).shape).transpose(1, 2))


# Operators of our own, because the compiler is free to choose other strides for PyTorch's.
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

"""The swap around each optimizer step.

Forward and backward run on 16-bit weights. An update is often smaller than one step of bf16, so
the optimizer works on an fp32 master copy, `_mp_param`. While it does, the 16-bit weights wait
in `_temp`. The parameter object stays the same throughout, as FSDP and the optimizer need.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def _point_at(param: Tensor, data: Tensor) -> None:
    """Makes `data` the parameter's storage, and casts its gradient to match."""
    grad, param.grad = param.grad, None
    param.data = data
    if isinstance(param, DTensor) and isinstance(data, DTensor):
        # `.data` changes only a DTensor's outside. These two private fields hold its shard and its dtype.
        param._local_tensor, param._spec = data._local_tensor, data._spec
    if grad is not None:
        param.grad = grad.to(data.dtype)


@torch.no_grad()
def prepare_mixed_precision(
    params: Iterable[Any], param_dtype: torch.dtype, optim_dtype: torch.dtype
) -> None:
    """Where the two dtypes are the same, the master is the weight itself and takes no memory."""
    for param in params:
        if param.requires_grad:
            param._mp_param = param.detach().to(optim_dtype)
            if param.dtype != param_dtype:
                _point_at(param, param.detach().to(param_dtype))


@torch.no_grad()
def upcast_mixed_precision(params: Iterable[Any], optim_dtype: torch.dtype) -> None:
    for param in params:
        if param.requires_grad:
            if param._mp_param.dtype != optim_dtype:
                raise ValueError(f"The masters were prepared as {param._mp_param.dtype}, not {optim_dtype}")
            param._temp = param.detach()
            _point_at(param, param._mp_param)


@torch.no_grad()
def downcast_mixed_precision(params: Iterable[Any], param_dtype: torch.dtype) -> None:
    for param in params:
        if param.requires_grad:
            if param._temp.dtype != param_dtype:
                raise ValueError(f"The weights were prepared as {param._temp.dtype}, not {param_dtype}")
            # Into the old storage, not a new one: FSDP gathers from its own view of it.
            _point_at(param, param._temp.copy_(param._mp_param))


def master_of(param: Any) -> Tensor:
    return param._mp_param

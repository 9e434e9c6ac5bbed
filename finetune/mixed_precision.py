"""Mixed precision: the upcast and downcast around each optimizer step, and gradient accumulation.

Forward and backward run on 16-bit weights. An update is often too small to change a bf16 number,
so the optimizer works on an fp32 master copy, `_mp_param`. While it does, the 16-bit weights wait
in `_temp`. The parameter object stays the same throughout, as FSDP and the optimizer need.

Summing many micro-batches' gradients in 16 bits loses as much, so that sum, `_grad_sum`, has the
master's dtype too. It is sharded as the gradient is, and exists only within a step.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from finetune.ranks.mesh import in_groups, local_part


def _point_at(param: Tensor, data: Tensor) -> None:
    """Makes `data` the storage of a parameter that has no gradient."""
    param.data = data
    if isinstance(param, DTensor) and isinstance(data, DTensor):
        # `.data` changes only a DTensor's wrapper. These two private fields hold its shard and its dtype.
        param._local_tensor, param._spec = data._local_tensor, data._spec


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies all tensors in a few kernel launches. A loop would take one for each of hundreds of adapters."""
    if targets:
        torch._foreach_copy_(list(map(local_part, targets)), list(map(local_part, sources)))


def _take_gradients(params: Sequence[Any], dtype: torch.dtype) -> list[Tensor | None]:
    """Removes and returns each parameter's `grad` plus its `_grad_sum`, in `dtype`."""
    totals: list[Tensor | None] = []
    casts, originals, sums, terms = [], [], [], []
    for param in params:
        grad, grad_sum = param.grad, getattr(param, "_grad_sum", None)
        param.grad = param._grad_sum = None
        if grad is not None and grad.dtype != dtype:
            originals.append(grad)
            grad = torch.empty_like(grad, dtype=dtype)
            casts.append(grad)
        if grad is not None and grad_sum is not None:
            sums.append(local_part(grad_sum))
            terms.append(local_part(grad))
        totals.append(grad if grad_sum is None else grad_sum)
    _copy(casts, originals)
    if sums:
        torch._foreach_add_(sums, terms)
    return totals


def _swap(params: Sequence[Any], storage: str, dtype: torch.dtype) -> None:
    """Points each parameter at its attribute `storage`, and casts its gradient to match."""
    for group in in_groups(params):
        for param, grad in zip(group, _take_gradients(group, dtype), strict=True):
            _point_at(param, getattr(param, storage))
            param.grad = grad


@torch.no_grad()
def prepare_mixed_precision(
    params: Iterable[Any], param_dtype: torch.dtype, optim_dtype: torch.dtype
) -> None:
    """Gives each trained parameter a master copy. If the dtypes match, it shares the weight's memory."""
    for param in params:
        if param.requires_grad:
            param._mp_param = param.detach().to(optim_dtype)
            if param.dtype != param_dtype:
                param._temp = param.detach().to(param_dtype)
                _swap([param], "_temp", param_dtype)


@torch.no_grad()
def set_gradients_aside(params: Iterable[Any]) -> None:
    """Between micro-batches: moves 16-bit gradients into `_grad_sum`. Autograd sums fp32 ones itself."""
    narrow = (param for param in params if param.grad is not None and param.dtype != param._mp_param.dtype)
    for group in in_groups(narrow):
        for param, total in zip(group, _take_gradients(group, group[0]._mp_param.dtype), strict=True):
            param._grad_sum = total


@torch.no_grad()
def upcast_mixed_precision(params: Iterable[Any], optim_dtype: torch.dtype) -> None:
    """Points each trained parameter at its master, with the gradient summed over all micro-batches."""
    trained = [param for param in params if param.requires_grad]
    for param in trained:
        if param._mp_param.dtype != optim_dtype:
            raise ValueError(f"The masters were prepared as {param._mp_param.dtype}, not {optim_dtype}")
        param._temp = param.detach()
    _swap(trained, "_mp_param", optim_dtype)


@torch.no_grad()
def downcast_mixed_precision(params: Iterable[Any], param_dtype: torch.dtype) -> None:
    trained = [param for param in params if param.requires_grad]
    for param in trained:
        if param._temp.dtype != param_dtype:
            raise ValueError(f"The weights were prepared as {param._temp.dtype}, not {param_dtype}")
    # Copy in place: FSDP gathers from its own view of the 16-bit storage, and CUDA graphs read its address.
    _copy([param._temp for param in trained], [param._mp_param for param in trained])
    _swap(trained, "_temp", param_dtype)


def master_of(param: Any) -> Tensor:
    return param._mp_param

"""Between a whole tensor and a rank's part of it. A plain tensor is whole on every rank."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

AnyTensor = TypeVar("AnyTensor", bound=Tensor)

GROUP_NUMBERS = 2**25


def in_groups(tensors: Iterable[AnyTensor]) -> Iterator[list[AnyTensor]]:
    """Many small tensors share a message or a kernel launch, while a copy of a group stays small."""
    group, size = [], 0
    for tensor in tensors:
        group.append(tensor)
        size += tensor.numel()
        if size >= GROUP_NUMBERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def fill(param: Tensor, whole: Tensor) -> None:
    """Copies this rank's part of a whole tensor into a parameter, without talking to other ranks."""
    if isinstance(param, DTensor):
        whole = distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)
    local_part(param).copy_(local_part(whole))


def gather(tensor: Tensor) -> Tensor:
    """The whole of a tensor. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

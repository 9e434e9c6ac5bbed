"""The sums over ranks that end a step."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from finetune.shards import in_groups, local_part


@torch.no_grad()
def sum_copies(grads: Sequence[Tensor], axes: Mapping[str, DeviceMesh], dtype: torch.dtype) -> None:
    """Along each axis, sums the gradients that are not sharded over it."""
    for name, axis in axes.items():
        copies = [local_part(grad) for grad in grads if not _is_sharded_over(grad, name)]
        sum_in_place(copies, axis, dtype)


def _is_sharded_over(tensor: Tensor, axis_name: str) -> bool:
    return isinstance(tensor, DTensor) and axis_name in (tensor.device_mesh.mesh_dim_names or ())


def sum_in_place(tensors: Sequence[Tensor], axis: DeviceMesh, dtype: torch.dtype) -> None:
    for message in in_groups(tensors):
        joined = torch.cat([tensor.flatten() for tensor in message]).to(dtype)
        dist.all_reduce(joined, group=axis.get_group())
        parts = joined.split([tensor.numel() for tensor in message])
        for tensor, part in zip(message, parts, strict=True):
            tensor.copy_(part.view_as(tensor))

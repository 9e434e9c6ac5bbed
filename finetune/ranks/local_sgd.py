"""Local SGD: each replica takes steps of its own, and every so often they are averaged."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from finetune.ranks.sums import sum_copies, sum_in_place
from finetune.shards import local_part


@torch.no_grad()
def sum_within_replica(grads: Sequence[Tensor], axes: Mapping[str, DeviceMesh], dtype: torch.dtype) -> None:
    inner_axes = {name: axis for name, axis in axes.items() if name != "replica"}
    sum_copies(grads, inner_axes, dtype)
    parts = [local_part(grad) for grad in grads]
    # If any gradient is not finite, all become so, because every rank must skip the same steps.
    norms = nn.utils.get_total_norm(parts)
    dist.all_reduce(norms)
    zero_or_nan = 0 * norms
    replicas = axes["replica"].size()  # each saw only its share of the tokens
    torch._foreach_mul_(parts, replicas + zero_or_nan)


@torch.no_grad()
def average_replicas(state: Callable[[], Mapping[str, Tensor]], axis: DeviceMesh) -> None:
    """The optimizer's moments are averaged with the weights, so that one state describes the run."""
    parts = [local_part(tensor) for tensor in state().values() if tensor.dim()]
    sum_in_place(parts, axis, torch.float32)
    torch._foreach_div_(parts, axis.size())

"""How the model and the data are spread over ranks. The model itself knows nothing of it.

Weights are sharded with FSDP2. Adapters are small, so every rank keeps them whole, and their
gradients are summed once a step.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from finetune.distributed import get_device, get_rank, get_world_size


class Parallel:
    def __init__(self) -> None:
        self.data_rank, self.data_ranks = get_rank(), get_world_size()
        self.shards = get_world_size()

    def shard(self, model: nn.Module, blocks: Iterable[nn.Module], adapters: set[nn.Parameter]) -> None:
        if self.shards == 1:
            return
        mesh = init_device_mesh(get_device().type, (self.shards,))
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=adapters)
            assert isinstance(module, FSDPModule)
            # The loss is already divided by all ranks' tokens, so gradients are summed, not averaged.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)

    def sum_over_data(self, tensor: Tensor) -> Tensor:
        if self.data_ranks > 1:
            dist.all_reduce(tensor)
        return tensor

    def reduce_gradients(self, params: Sequence[nn.Parameter]) -> None:
        """Sums, in one message, the gradients that FSDP does not."""
        grads = [p.grad for p in params if p.grad is not None and not isinstance(p.grad, DTensor)]
        if grads and self.data_ranks > 1:
            summed = self.sum_over_data(torch.cat([grad.flatten() for grad in grads]))
            for grad, part in zip(grads, summed.split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(part.view_as(grad))


@torch.no_grad()
def fill(param: Tensor, whole: Tensor) -> None:
    """Copies this rank's part of a whole tensor into a parameter, without talking to other ranks."""
    if isinstance(param, DTensor):
        whole = distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)
        param, whole = param.to_local(), whole.to_local()
    param.copy_(whole)


def gather(tensor: Tensor) -> Tensor:
    """The whole of a tensor. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

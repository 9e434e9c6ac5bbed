"""FSDP: a rank stores a part of each weight, and gathers a block's weights when it runs."""

import logging
from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard


def shard_weights(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    kept_whole: set[nn.Parameter],
    axis: DeviceMesh,
    reduce_dtype: torch.dtype,
) -> None:
    """Every rank has all of `kept_whole`, such as adapters, which are small."""
    # On two axes, every rank would warn that the gradient's norm, one number, takes two messages.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    policy = MixedPrecisionPolicy(reduce_dtype=reduce_dtype, cast_forward_inputs=False)
    for module in (*blocks, model):
        fully_shard(module, mesh=axis, mp_policy=policy, ignored_params=kept_whole)
        assert isinstance(module, FSDPModule)
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)

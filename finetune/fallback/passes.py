"""A micro-batch on its way through a model of transformers, in the best way that the probes allow."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from finetune.errors import UserError, in_brief
from finetune.fallback.rows import PACKED_WIDTH, in_rows
from finetune.loss import summed_loss
from finetune.ranks.distributed import get_device
from finetune.records import Batch
from model.attention import to_device
from model.fallback import probes
from model.fallback.config import position_limit
from model.fallback.network import Network


class FallbackPasses:
    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        """If the network is sharded, call it on every rank. It is probed in the mode that it is in."""
        self.network = network
        self.name = type(network.model).__name__
        self.position_limit = position_limit(network.args)
        is_training = network.training

        self._require_causal()
        trained = {name: param for name, param in network.named_parameters() if param.requires_grad}
        self.unused = [name for name, param in trained.items() if param.grad is None]
        width = min(PACKED_WIDTH, self.position_limit or PACKED_WIDTH)
        self.packed_width = width if self._keeps_samples_apart(dtype, width) else 0
        self.logit_rule = probes.logit_rule(network)

        if isinstance(network, FSDPModule):
            network.reshard()  # with no backward pass to follow, it would keep its gathered copies
        network.zero_grad()
        network.train(is_training)

    def _require_causal(self) -> None:
        try:
            is_causal = probes.is_causal(self.network)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever the model's code raises
            raise UserError(
                f"transformers cannot train {self.name} on plain tokens here ({in_brief(error)}). "
                "If that is about dtypes, set `param_dtype` to float32"
            ) from error
        if not is_causal:
            raise UserError(f"This {self.name} is not a causal language model: its tokens see later ones")

    def _keeps_samples_apart(self, dtype: torch.dtype, width: int) -> bool:
        try:
            return probes.keeps_samples_apart(self.network, dtype, width)
        except (ValueError, NotImplementedError, RuntimeError, ImportError):  # some refuse packed rows
            if isinstance(self.network, FSDPModule) and hasattr(FSDPModule, "reset_iter_state"):
                self.network.reset_iter_state()  # after a pass that broke off
            return False

    def inputs_of(self, batch: Batch) -> tuple[list[Tensor | None], Tensor]:
        """The network's arguments, and the targets. The batch must be one that `cut` gave."""
        device = get_device()
        inputs = [
            None if array is None else to_device(array, device) for array in in_rows(batch, self.packed_width)
        ]
        return inputs, to_device(batch.targets, device)

    def loss(self, batch: Batch) -> Tensor:
        inputs, targets = self.inputs_of(batch)
        counts = to_device(batch.counts, targets.device)
        rule = self.logit_rule
        if rule is None:
            losses = F.cross_entropy(self.network(*inputs).float(), targets, reduction="none")
            return (losses * counts).sum()

        def head(states: Tensor, table: Tensor) -> Tensor:
            return summed_loss(states * rule.scale, table, targets, counts, softcap=rule.softcap)

        return self.network(*inputs, head)

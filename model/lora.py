"""Low-rank adapters, and trainable rows for chosen tokens."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from .moe import GroupedLinear
from .table import PatchedTable

Value = TypeVar("Value")
# MoE routers get no adapters: they are tiny, and a change would send tokens to other experts.
ROUTERS = {"gate", "router", "shared_expert_gate"}


def is_projection(name: str, module: nn.Module) -> bool:
    """Whether `module` is a linear layer, or a stack of experts, that can be adapted and quantised."""
    return hasattr(module, "in_features") and ROUTERS.isdisjoint(name.split("."))


class LoRALinear(nn.Module):
    """`base(x) + scaling * B A x`. Over stacked experts, each expert has its own A and B."""

    def __init__(self, base: nn.Module, rank: int, scaling: float, dropout: float) -> None:
        super().__init__()
        *experts, out_features, in_features = base.get_parameter("weight").shape

        def linear(inputs: int, outputs: int) -> nn.Module:
            if experts:
                return GroupedLinear(experts[0], inputs, outputs)
            return nn.Linear(inputs, outputs, bias=False)

        self.base = base
        self.lora_A = linear(in_features, rank)
        self.lora_B = linear(rank, out_features)
        self.scaling = scaling
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor, *group_ends: Tensor) -> Tensor:
        narrow = self.lora_A(self.dropout(x), *group_ends) * self.scaling
        return self.lora_B(narrow, *group_ends) + self.base(x, *group_ends)


class TrainedRows(nn.Module):
    """A frozen token table in which the rows of a few tokens are replaced by trainable ones."""

    def __init__(self, base: nn.Module, token_ids: Sequence[int], dim: int) -> None:
        super().__init__()
        self.base = base
        self.token_ids = list(token_ids)
        self.trained_rows = nn.Parameter(torch.empty(len(token_ids), dim))
        self._index: Tensor | None = None

    def forward(self) -> PatchedTable:
        rows = self.trained_rows
        if self._index is None or self._index.device != rows.device:  # the device is known only after loading
            self._index = torch.tensor(self.token_ids, device=rows.device)
        return PatchedTable(self.base(), self._index, rows)


def plain_name(name: str) -> str:
    """A parameter's name as it was before any adapter wrapped its module."""
    return name.replace(".base.", ".")


def without_token_rows(named: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in named.items() if not name.endswith(".trained_rows")}


def initial_adapter(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """B starts at zero, so training starts from the base model. A gets nn.Linear's initialisation."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def merge(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scaling: float) -> Tensor:
    """Returns `weight + scaling * B A` in fp32, since most of a small update would round away in bf16."""
    return weight.float() + scaling * (lora_b.float() @ lora_a.float())

"""What a linear layer is given in place of `attend`: its two ways of reading a token's ancestors."""

from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model.attention import branches, to_device
from model.recurrent.operator import delta_rule
from model.recurrent.plain import Inputs


class Recurrence(Protocol):
    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        """Each channel alone. `x` is (tokens, channels), and `taps` (width, channels), the oldest first."""

    def delta_rule(self, inputs: Inputs) -> Tensor: ...


def last_tokens(path: np.ndarray, width: int) -> np.ndarray:
    """-1 stands for the zeros before a path's first token."""
    tail = path[-width:]
    return np.concatenate([np.full(width - len(tail), -1), tail])


class Forest:
    """Over packed samples and shared prefixes, as model/attention.py lays them out."""

    def __init__(self, positions: np.ndarray, width: int, device: torch.device) -> None:
        # At the head of a branch, the tokens that lie before a token are not all its ancestors.
        windows = []
        for length, path in branches(positions):
            shared = len(path) - length
            for own in range(min(length, width)):
                windows.append(last_tokens(path[: shared + own + 1], width))
        every_window = np.stack(windows)
        sources = np.unique(every_window[every_window >= 0])
        among_sources = np.where(every_window >= 0, np.searchsorted(sources, every_window), len(sources))

        self.heads = to_device(every_window[:, -1].copy(), device)
        self.sources = to_device(sources, device)
        self.windows = to_device(among_sources, device)
        self.host_positions = torch.tensor(positions, dtype=torch.int64, device="cpu")
        for tensor in (self.heads, self.sources, self.windows, self.host_positions):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        """As if the tokens were one document; then the heads of the branches are put right."""
        output = x * taps[0]
        for tap in taps[1:].unbind():  # it is the sum that moves on, so that only `x` need be kept
            output = torch.addcmul(output.roll(1, 0), x, tap)

        # In fp32, as the gradients of many branches add up in a fork's last tokens.
        sources = F.pad(x.index_select(0, self.sources).float(), (0, 0, 0, 1))
        at_heads = (F.embedding(self.windows, sources) * taps).sum(1)
        return output.index_copy_(0, self.heads, at_heads.to(x.dtype))

    def delta_rule(self, inputs: Inputs) -> Tensor:
        return delta_rule(*inputs, self.host_positions)

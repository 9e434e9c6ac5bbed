"""Ministral 3's blocks: the plain ones, with queries that grow far into a sample, as in Llama 4."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from model.args import ModelArgs
from model.attention import Attend
from model.transformer import Attention, Block, Transformer


@dataclass(frozen=True)
class QueryGain:
    beta: float
    span: int  # the gain steps up after each so many positions


class GainedAttention(Attention):
    def mix_heads(self, q: Tensor, k: Tensor, v: Tensor, rotation: Any, attend: Attend) -> Tensor:
        cos, sin, gain = rotation
        return super().mix_heads(q * gain, k, v, (cos, sin), attend)


class GainedBlock(Block):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__(args, layer)
        self.attention = GainedAttention(args)


class Ministral3(Transformer):
    block_class = GainedBlock

    def rotation(self, positions: Tensor, dtype: torch.dtype) -> Any:
        """The queries' gain, (tokens, 1), travels with the cosines and sines."""
        spans = positions[:, None] // self.args.details.span
        gain = 1 + self.args.details.beta * spans.float().log1p()
        return *super().rotation(positions, dtype), gain.to(dtype)

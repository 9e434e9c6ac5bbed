"""RoPE, plain or scaled for a longer context. Row j of a head pairs with row j + width / 2."""

import math

import torch
from torch import Tensor

from .args import RopeArgs

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each (tokens, 1, width)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _frequencies(rope: RopeArgs, head_dim: int, device: torch.device) -> Tensor:
    pair = torch.arange(head_dim // 2, device=device, dtype=torch.float32)
    plain = 1.0 / rope.theta ** (2 * pair / head_dim)
    length = rope.original_max_position_embeddings
    # Each scaling blends the plain frequency with one `factor` times lower. `kept` is the plain one's share.
    if rope.kind == "llama3":
        turns = length * plain / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    elif rope.kind == "yarn":
        first, last = (
            head_dim / 2 * math.log(length / (2 * math.pi * turns), rope.theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        kept = 1 - (pair - first) / (last - first or 1e-3)
    else:
        return plain / rope.factor
    return torch.lerp(plain / rope.factor, plain, kept.clamp(0, 1))


def rotation_at(positions: Tensor, rope: RopeArgs, head_dim: int, dtype: torch.dtype) -> Rotation:
    """RoPE's cos and sin. Made per batch, so no table can be outgrown or left empty on the meta device."""
    return rotation_of(
        positions, _frequencies(rope, head_dim, positions.device), rope.attention_factor, dtype
    )


def rotation_of(positions: Tensor, frequencies: Tensor, gain: float, dtype: torch.dtype) -> Rotation:
    """`positions` is (tokens,), or (tokens, pairs) if each pair of a head has its own."""
    angles = positions.reshape(len(positions), 1, -1).float() * frequencies
    cos, sin = angles.cos() * gain, angles.sin() * gain
    return torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([second, first], -1), sin)


def rotate_start(x: Tensor, rotation: Rotation) -> Tensor:
    """Partial RoPE: rotates as many leading dimensions of each head as `rotation` covers."""
    width = rotation[0].size(-1)
    if width == x.size(-1):
        return rotate(x, rotation)
    start, rest = x.split([width, x.size(-1) - width], -1)
    return torch.cat([rotate(start, rotation), rest], -1)

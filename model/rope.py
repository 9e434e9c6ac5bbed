"""Rotary positions, plain or stretched for a longer context."""

import math
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from .args import ModelError, RopeArgs, refuse_fields

# --- Rotary positions that are stretched for a longer context, as config.json and params.json spell them.

ORIGINAL_LENGTH = "original_max_position_embeddings"
ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"},
}


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def read_hf_scaling(kind: str, theta: float, given: dict[str, Any], config: dict[str, Any]) -> RopeArgs:
    """`given` holds the config's rotary settings other than `kind` and `theta`."""
    if kind not in ROPE_KEYS:
        raise ModelError(f"`rope_type: {kind!r}` is not supported. These are: {', '.join(ROPE_KEYS)}")
    nested_length = given.pop(ORIGINAL_LENGTH, None)
    refuse_fields(given, {"partial_rotary_factor": 1})
    given.pop("partial_rotary_factor", None)
    unknown = set(given) - ROPE_KEYS[kind]
    if unknown:
        raise ModelError(f"the {kind} rotary setting `{min(unknown)}` is not supported")
    if kind in ("llama3", "yarn"):
        given[ORIGINAL_LENGTH] = (
            config.get(ORIGINAL_LENGTH) or nested_length or config["max_position_embeddings"]
        )
    if kind == "yarn":
        return _read_hf_yarn(theta, given, config)
    missing = ROPE_KEYS[kind] - set(given)
    if missing:
        raise ModelError(f"{kind} rotary scaling needs `{min(missing)}`")
    return RopeArgs(theta, kind, **given)


def _read_hf_yarn(theta: float, given: dict[str, Any], config: dict[str, Any]) -> RopeArgs:
    if "factor" not in given:
        given["factor"] = config["max_position_embeddings"] / given[ORIGINAL_LENGTH]
    above = given.pop("mscale", 0)
    below = given.pop("mscale_all_dim", 0)
    if above and below:
        gain = yarn_gain(given["factor"], above) / yarn_gain(given["factor"], below)
    else:
        gain = yarn_gain(given["factor"])
    given.setdefault("attention_factor", gain)
    return RopeArgs(theta, "yarn", **given)


def write_hf_scaling(rope: RopeArgs) -> dict[str, Any] | None:
    if rope.kind == "default":
        return None
    scaling = {key: value for key, value in asdict(rope).items() if key in ROPE_KEYS[rope.kind]}
    if rope.kind != "linear":
        scaling[ORIGINAL_LENGTH] = rope.original_max_position_embeddings
    if scaling.get("attention_factor") == yarn_gain(rope.factor):
        del scaling["attention_factor"]  # the default, which not every server lets a config state
    return {"rope_type": rope.kind, **scaling}


def read_native_yarn(theta: float, yarn: dict[str, Any]) -> RopeArgs:
    known = {"factor", ORIGINAL_LENGTH, "beta", "alpha", "apply_scale"}
    refuse_fields(yarn, dict.fromkeys(yarn.keys() - known))
    return RopeArgs(
        theta,
        "yarn",
        yarn["factor"],
        yarn[ORIGINAL_LENGTH],
        beta_fast=yarn.get("beta", 32),
        beta_slow=yarn.get("alpha", 1),
        attention_factor=yarn_gain(yarn["factor"]) if yarn.get("apply_scale", True) else 1.0,
    )


def write_native_yarn(rope: RopeArgs) -> dict[str, Any]:
    return {
        "factor": rope.factor,
        ORIGINAL_LENGTH: rope.original_max_position_embeddings,
        "beta": rope.beta_fast,
        "alpha": rope.beta_slow,
        "apply_scale": rope.attention_factor != 1,
    }


# --- Rotary positions. Within a head, row j turns together with row j + head_dim / 2.

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each (tokens, 1, head_dim)


def _frequencies(rope: RopeArgs, head_dim: int, device: torch.device) -> Tensor:
    pair = torch.arange(head_dim // 2, device=device, dtype=torch.float32)
    plain = 1.0 / rope.theta ** (2 * pair / head_dim)
    length = rope.original_max_position_embeddings
    # Every scaling blends the plain frequency with a slowed one; they differ in the share kept.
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
    """Computed for each batch, so there is no table to outgrow or to leave empty on the meta device."""
    return rotation_of(
        positions, _frequencies(rope, head_dim, positions.device), rope.attention_factor, dtype
    )


def rotation_of(positions: Tensor, frequencies: Tensor, gain: float, dtype: torch.dtype) -> Rotation:
    angles = positions[:, None, None].float() * frequencies
    cos, sin = angles.cos() * gain, angles.sin() * gain
    return torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([second, first], -1), sin)

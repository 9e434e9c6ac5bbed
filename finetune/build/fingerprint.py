"""A digest of a base model's description and weights, by which a stored run knows it again."""

import hashlib
import json
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import torch

from model.args import ModelArgs
from model.formats.native_writer import params_from_args
from model.formats.tensor_file import Tensors

# Names among a run's fingerprints.
BASE = "base weights"
TOWERS = "weights of the base's other towers"


class BaseFingerprint(NamedTuple):
    digests: dict[str, str]  # under BASE and TOWERS. Empty if unknown
    backend: str = "own"  # which names the tensors
    commit: str | None = None  # on the Hub


def sum_of(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.contiguous().flatten().view(torch.uint8).numpy().data)


def tensor_sums(base: Tensors, names: Iterable[str]) -> dict[str, int]:
    return {name: sum_of(base.read(name)) for name in names}


def base_digest(args: ModelArgs, sums: dict[str, int]) -> str:
    described = json.dumps([params_from_args(args), sums], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()

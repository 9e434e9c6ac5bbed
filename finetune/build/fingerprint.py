"""A digest of a base model's description and weights, by which a stored run knows it again."""

import hashlib
import json
import zlib
from collections.abc import Iterable

import torch

from model.args import ModelArgs
from model.formats.native_writer import params_from_args
from model.formats.reader import WeightReader


def tensor_sums(base: WeightReader, names: Iterable[str]) -> dict[str, int]:
    def sum_of(name: str) -> int:
        return zlib.crc32(base.read(name).contiguous().flatten().view(torch.uint8).numpy().data)

    return {name: sum_of(name) for name in names}


def base_digest(args: ModelArgs, sums: dict[str, int]) -> str:
    described = json.dumps([params_from_args(args), sums], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()

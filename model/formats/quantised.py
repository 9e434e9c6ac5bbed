"""Reads a model that was published in FP8 or MXFP4, and refuses other kinds. `codes` are quantised values."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..args import ModelError, QuantisationError
from ..families.family import Fields
from .tensors import STORED_DTYPES, Stored

FP8_CODES = ("F8_E4M3", "F8_E5M2")
FP8_SCALES = ("_scale_inv", "_scale")  # suffixes of the weight's key. Both multiply, despite `_inv`
# Scales for quantising activations or the KV cache when serving. We quantise neither, and so drop them.
SERVING_SCALES = re.compile(r"[._](activation_scale|input_scale|input_scale_ub)$|\.(q|k|v|kv)_scale$")
# The magnitudes for a 4-bit value's low 3 bits. The top is the sign.
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
MXFP4_BLOCK = 32


class Quantisation(NamedTuple):
    name: str  # FP8 or MXFP4
    blocks: list[tuple[int, int]]  # the (rows, columns) of weights that share a scale, as the config states


def refusal(folder: Path, kind: str) -> QuantisationError:
    return QuantisationError(
        f"{folder} is quantised with {kind:.60}, and only FP8 and gpt-oss's MXFP4 can be read. "
        "Use the unquantised model that it was made from; `base_dtype: nf4` then saves as much memory"
    )


def read_quantisation(folder: Path, config: Fields, key: str, settings: Fields) -> Quantisation:
    """`settings` is the value of `key` in config.json."""
    method = settings.get("quant_method")
    if key == "quantization" or (method is None and "group_size" in settings):
        raise refusal(folder, "MLX")
    if method == "mxfp4" and config.get("model_type") == "gpt_oss":
        return Quantisation("MXFP4", [])
    if method == "fbgemm_fp8":
        return Quantisation("FP8", [])
    if method == "fp8" and settings.get("expert_dtype", "fp8") == "fp8":
        return Quantisation("FP8", _blocks([settings.get("weight_block_size", (128, 128))]))
    if method == "compressed-tensors":
        return _read_compressed_tensors(folder, settings)

    if method is None and ("load_in_4bit" in settings or "load_in_8bit" in settings):
        method = "bitsandbytes"
    name = str(method).upper() if method else f"an unnamed method (`{key}`)"
    variant = settings.get("quant_algo") or settings.get("expert_dtype")
    raise refusal(folder, f"{name} ({variant})" if variant else name)


def _read_compressed_tensors(folder: Path, settings: Fields) -> Quantisation:
    if settings.get("transform_config"):  # the stored weights are rotated
        raise refusal(folder, "compressed-tensors (`transform_config`)")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise refusal(folder, "compressed-tensors (`sparsity_config`)")
    groups = (settings.get("config_groups") or {}).values()
    schemes = [group["weights"] for group in groups if group.get("weights")]
    for scheme in schemes:
        is_fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        has_plain_scales = scheme.get("strategy") in ("tensor", "channel", "block")
        if not (is_fp8 and has_plain_scales and scheme.get("symmetric", True)):
            numbers = f"{scheme.get('type')}{scheme.get('num_bits')}"
            raise refusal(folder, f"compressed-tensors ({numbers}, {settings.get('format')})")
    return Quantisation("FP8", _blocks([scheme.get("block_structure") for scheme in schemes]))


def _blocks(sizes: list[Any]) -> list[tuple[int, int]]:
    blocks = [(int(rows), int(columns)) for rows, columns in filter(None, sizes)]
    if any(min(block) < 1 for block in blocks):
        raise ValueError(f"a block of weights cannot measure {blocks}")
    return blocks


# --- Quantised values and their scales, presented as the plain tensors that they stand for.


def dequantised(stored: dict[str, Stored], quantisation: Quantisation) -> dict[str, Stored]:
    plain = {key: tensor for key, tensor in stored.items() if not SERVING_SCALES.search(key)}
    for key, codes in stored.items():
        if codes.dtype in FP8_CODES and len(codes.shape) > 1:
            scales_key = next((key + ending for ending in FP8_SCALES if key + ending in stored), None)
            if scales_key is None:
                raise ModelError(f"{codes.path}: {codes.key} is in FP8, but has no scales")
            plain[key] = _fp8(codes, plain.pop(scales_key), quantisation.blocks)
        elif quantisation.name == "MXFP4" and key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            if f"{name}_scales" not in stored:
                raise ModelError(f"{codes.path}: {codes.key} is in MXFP4, but has no scales")
            plain[name] = _mxfp4(plain.pop(key), plain.pop(f"{name}_scales"))
    return plain


def _misfit(codes: Stored, scales: Stored) -> ModelError:
    return ModelError(
        f"{scales.path}: {scales.key} is {scales.dtype} {scales.shape}, which cannot scale "
        f"{codes.dtype} {codes.shape}. Use the unquantised model"
    )


def _fp8(codes: Stored, scales: Stored, stated_blocks: list[tuple[int, int]]) -> Stored:
    """Presents FP8 values and scales as one bf16 tensor. A whole row or matrix may be one scaled block."""
    *experts, rows, columns = codes.shape
    grid = scales.shape[len(experts) :]
    if grid in ([], [1], [rows]):
        grid = [math.prod(grid), 1]
    is_a_number = scales.dtype in (*STORED_DTYPES, "F8_E8M0")
    if not is_a_number or scales.shape[: len(experts)] != experts or len(grid) != 2:
        raise _misfit(codes, scales)

    # Only a block size from the config may leave partial blocks at the edge. Others must divide the matrix.
    blocks = [*stated_blocks, (rows, columns), (1, columns)]
    fitting = [(high, wide) for high, wide in blocks if grid == [-(-rows // high), -(-columns // wide)]]
    if not fitting and min(grid) > 0 and rows % grid[0] == 0 and columns % grid[1] == 0:
        fitting = [(rows // grid[0], columns // grid[1])]
    if not fitting:
        raise _misfit(codes, scales)
    return codes._replace(dtype="BF16", scales=scales, decode=partial(_decode_fp8, grid, fitting[0]))


def _decode_fp8(grid: list[int], block: tuple[int, int], codes: Tensor, scales: Tensor) -> Tensor:
    """Multiplies each FP8 block by its scale. Returns fp32, so only the caller rounds the weight."""
    *experts, rows, columns = codes.shape
    scales = scales.float().reshape(*experts, *grid)
    by_row = scales[..., torch.arange(rows) // block[0], :]  # (..., rows, grid's columns)
    weight = codes.float()
    for number, strip in enumerate(weight.split(block[1], -1)):
        strip *= by_row[..., number, None]
    return weight


def _mxfp4(codes: Stored, scales: Stored) -> Stored:
    """Presents MXFP4 values, (experts, out, blocks, 16 bytes), as gpt-oss's plain (experts, in, out)."""
    are_bytes = codes.dtype == scales.dtype == "U8"
    if not are_bytes or len(scales.shape) != 3 or codes.shape != [*scales.shape, MXFP4_BLOCK // 2]:
        raise _misfit(codes, scales)
    experts, outputs, blocks = scales.shape
    shape = [experts, blocks * MXFP4_BLOCK, outputs]
    return codes._replace(shape=shape, dtype="BF16", scales=scales, decode=_decode_mxfp4)


def _decode_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """Unpacks the 4-bit values and applies the power-of-two scales. bf16 holds every result exactly."""
    values = torch.tensor(FP4_VALUES)
    values = torch.cat([values, -values])
    byte = torch.arange(256)
    pairs = torch.stack([values[byte % 16], values[byte // 16]], -1)  # the low half of a byte comes first
    weight = torch.empty(*scales.shape, MXFP4_BLOCK, dtype=torch.bfloat16)
    for expert in range(len(weight)):  # one at a time, as the work is done in 32 bits
        powers = torch.exp2(scales[expert].float() - 127)
        weight[expert] = pairs[codes[expert].int()].flatten(-2) * powers[..., None]
    return weight.flatten(-2).mT

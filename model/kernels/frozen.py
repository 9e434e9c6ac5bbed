"""Products with frozen layers that share an input, however their weights are stored. Outside autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from model.float8 import has_float8_shape
from model.kernels.float8 import joined_and_transposed, joined_in_float8
from model.quantised import QuantisedLinear, dequantise


def _in_float8(layers: Sequence[Any]) -> bool:
    return all(
        isinstance(layer, QuantisedLinear) and layer.multiplies_in_float8 and has_float8_shape(layer.weight)
        for layer in layers
    )


def frozen_outputs(x: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    if not _in_float8(layers):
        return [layer(x) for layer in layers]
    codes, scales = joined_in_float8([x])
    outputs = []
    for layer in layers:
        output = _product(codes, scales, layer.weight, layer.scales, x.dtype)
        outputs.append(output if layer.bias is None else output.add_(layer.bias))
    return outputs


def frozen_input_grad(grads: Sequence[Tensor], layers: Sequence[Any]) -> Tensor:
    """The gradient of the shared input, from those of the layers' outputs."""
    dtype = grads[0].dtype
    if _in_float8(layers):
        # The weights' scales now lie along the summed axis, so they move into the gradients.
        codes, scales = joined_in_float8(grads, [layer.scales for layer in layers])
        weight = joined_and_transposed([layer.weight for layer in layers])
        return _product(codes, scales, weight, scales.new_ones(len(weight), 1), dtype)
    total = grads[0] @ _widened(layers[0], dtype)
    for grad, layer in zip(grads[1:], layers[1:], strict=True):
        total.addmm_(grad, _widened(layer, dtype))
    return total


def _product(codes: Tensor, scales: Tensor, weight: Tensor, row_scales: Tensor, dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(
        codes, weight.T, scales, row_scales.view(1, -1), out_dtype=dtype, use_fast_accum=True
    )


def _widened(layer: Any, dtype: torch.dtype) -> Tensor:
    return (
        dequantise(layer.weight, layer.scales, dtype) if isinstance(layer, QuantisedLinear) else layer.weight
    )

"""Keeps cuDNN's attention out of the passes that take gradients.

It keeps the backward plan from the first time that the process saw a shape, and then misreads, without an
error, an output's gradient that has other strides.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel

from model.attention import SAFE_KERNELS


def attention_layers(model: nn.Module) -> list[nn.Module]:
    """Those that take one of diffusers' backends. Any others call PyTorch's attention directly."""
    with_processor = [module for module in model.modules() if hasattr(module, "processor")]
    return [layer for layer in with_processor if hasattr(layer.processor, "_attention_backend")]


@contextmanager
def without_cudnn_attention(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Put it around both passes: recomputing and context parallelism run attention again going back."""
    _replace_cudnn_backend(layers)
    # A compiled graph has its kernel built in, but its key in the disk cache does not say which were allowed.
    config: Any = torch.compiler.config
    tag = f"{config.cache_key_tag}+no-cudnn-attention"
    with sdpa_kernel(SAFE_KERNELS), config.patch(cache_key_tag=tag):
        yield


def _replace_cudnn_backend(layers: Sequence[nn.Module]) -> None:
    """diffusers' own cuDNN backend overrides PyTorch's flags. A layer's choice outranks the process's."""
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    default, _ = _AttentionBackendRegistry.get_active_backend()
    for layer in layers:
        processor: Any = layer.processor
        if (processor._attention_backend or default) == AttentionBackendName._NATIVE_CUDNN:
            processor._attention_backend = AttentionBackendName.NATIVE


def keep_graphs_apart(blocks: Sequence[nn.Module]) -> None:
    """Call it before compiling. In memory, graphs are found by their function, whatever kernels were allowed.

    Behind a function of ours, a block cannot get a graph that other code compiled for its class.
    """
    for block in blocks:
        block.forward = partial(_own_forward, block.forward)


def _own_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)

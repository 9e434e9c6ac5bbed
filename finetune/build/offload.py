"""Keeps block inputs in host memory between the passes. The copies run beside the blocks' own work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class _Parked:
    host: Tensor
    on_device: Tensor | None  # once fetched
    earlier: "_Parked | None"  # the input of the block before, which the backward pass wants next


class Offloader:
    """Device memory is allocated and freed on the compute stream alone, so it is reused at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.streams = torch.get_device_module(device)
        self.copy_stream = self.streams.Stream()
        self.latest: _Parked | None = None

    def run(self, forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return forward(x, *args, **kwargs)
        host = torch.empty(x.shape, dtype=x.dtype, pin_memory=x.is_cuda)
        parked = _Parked(host, None, self.latest)
        self.latest = parked
        self._copy(x.detach(), host)
        place = (x.data_ptr(), x.shape, x.stride())  # the hooks outlive this call and must not hold `x`

        def pack(saved: Tensor) -> Tensor | _Parked:
            is_input = type(saved) is Tensor and (saved.data_ptr(), saved.shape, saved.stride()) == place
            return parked if is_input else saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            output = forward(x, *args, **kwargs)
        self._await_copies()  # after which `x` may be freed
        return output

    def _unpack(self, saved: Tensor | _Parked) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        self.latest = None
        x = self._fetch(saved)
        self._await_copies()
        if saved.earlier is not None:
            self._fetch(saved.earlier)
        return x

    def _fetch(self, parked: _Parked) -> Tensor:
        if parked.on_device is None:
            parked.on_device = torch.empty_like(parked.host, device=self.device)
            self._copy(parked.host, parked.on_device)
        return parked.on_device

    def _copy(self, source: Tensor, target: Tensor) -> None:
        self.copy_stream.wait_stream(self.streams.current_stream())
        with self.streams.stream(self.copy_stream):
            target.copy_(source, non_blocking=True)

    def _await_copies(self) -> None:
        """It is the compute stream that waits, not the host."""
        self.streams.current_stream().wait_stream(self.copy_stream)

"""Brings a step's numbers, and the time at which it ended, to the host without making it wait."""

import time

import torch
from torch import Tensor


class Moment:
    """When the device gets to the end of the work queued so far. On a GPU, the host is ahead of that."""

    def __init__(self, device: torch.device) -> None:
        self._on_host = time.monotonic()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        if self._event and earlier._event:
            self.wait()
            return earlier._event.elapsed_time(self._event) / 1000
        return self._on_host - earlier._on_host


class Readback:
    def __init__(self, scalars: dict[str, Tensor]) -> None:
        on_device = torch.stack([scalar.detach().float() for scalar in scalars.values()])
        self._names = list(scalars)
        self._values = on_device.to("cpu", non_blocking=on_device.is_cuda)  # `Moment` waits for no other
        # `.item()` would wait for all the work queued since; this waits only for the copy.
        self.moment = Moment(on_device.device)

    def wait(self) -> dict[str, float]:
        self.moment.wait()
        return dict(zip(self._names, self._values.tolist(), strict=True))

"""Brings a step's numbers to the host without making it wait for the step."""

import torch
from torch import Tensor


class Readback:
    def __init__(self, scalars: dict[str, Tensor]) -> None:
        on_device = torch.stack([scalar.detach().float() for scalar in scalars.values()])
        self._names = list(scalars)
        self._values = on_device.to("cpu", non_blocking=True)
        # `.item()` would wait for all the work queued since; this event waits only for the copy.
        self._copied = torch.cuda.current_stream().record_event() if on_device.is_cuda else None

    def wait(self) -> dict[str, float]:
        if self._copied is not None:
            self._copied.synchronize()
        return dict(zip(self._names, self._values.tolist(), strict=True))

"""Tokens per second and the time left, from the steps that only trained."""

import math
from datetime import timedelta

import torch

from finetune.records import Step


class Speed:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps, self.seconds = 0, 0.0  # of all steps since this start
        self.timed_steps, self.timed_tokens, self.timed_seconds = 0, 0, 0.0  # of those that only trained

    def add(self, step: Step, seconds: float, is_timed: bool, steps_left: int) -> dict[str, float]:
        """Returns the figures after this step. Those that are not known yet are NaN."""
        self.steps += 1
        self.seconds += seconds
        if is_timed:
            self.timed_steps += 1
            self.timed_tokens += step.tokens
            self.timed_seconds += seconds
        else:
            seconds = math.nan
        timed_seconds = self.timed_seconds if self.timed_seconds else math.nan
        speeds = {
            "wps": step.tokens / seconds,
            "avg_wps": self.timed_tokens / timed_seconds,
            "eta_in_seconds": steps_left * timed_seconds / max(self.timed_steps, 1),
        }
        if self.device.type == "cuda":
            from finetune.ranks.peak_flops import peak_flops

            peak_rate = peak_flops(self.device)
            if peak_rate:
                speeds["mfu"] = step.flops / seconds / peak_rate
        return speeds

    def summary(self) -> str:
        line = f"{self.steps} step(s) took {timedelta(seconds=round(self.seconds))}"
        if self.timed_steps:
            line += f", at {self.timed_tokens / self.timed_seconds:,.0f} tokens/s"
        if self.timed_steps < self.steps:
            line += f". {self.steps - self.timed_steps} also prepared kernels, and are not in the speed"
        return line

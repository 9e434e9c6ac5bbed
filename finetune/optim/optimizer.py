"""The learning rate and the update, with clipping and loss scaling."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from finetune.args import OptimArgs
from finetune.mixed_precision import master_of, prepare_mixed_precision
from finetune.optim import adamw
from finetune.shards import gather

# --- The learning rate, as a closed formula of the step.

FIRST_SHARE = 1 / 25  # where `one_cycle` starts and ends, as shares of the peak
LAST_SHARE = FIRST_SHARE / 1e4


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def learning_rate(optim: OptimArgs, step: int, total_steps: int) -> float:
    """The rate of the update that ends `step`, counting from 1."""
    peak = max(optim.pct_start * total_steps, 1)  # the step with the full rate
    if optim.schedule == "one_cycle":
        if step < peak:
            return optim.lr * _cosine(FIRST_SHARE, 1, (step - 1) / (peak - 1))
        falling_steps = total_steps - peak if total_steps != peak else 1
        return optim.lr * _cosine(1, LAST_SHARE, (step - peak) / falling_steps)
    if step < peak:
        return optim.lr * step / peak
    if optim.schedule == "linear":
        return optim.lr * (total_steps + 1 - step) / (total_steps + 1 - peak)
    return optim.lr


# --- Hundreds of adapters as views of one tensor, so that the swap and the update each handle only that one.
#
# Handling them one by one takes the host longer than a small model's whole pass takes the GPU.

ALIGNMENT = 8  # numbers. Kernels need each tensor to start on a multiple of 16 bytes


def can_join(params: Sequence[Tensor]) -> bool:
    return all(param.is_cuda and param.numel() % ALIGNMENT == 0 for param in params)


class Joined:
    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        self.whole = nn.Parameter(torch.cat([part.detach().flatten() for part in parts]))
        prepare_mixed_precision([self.whole], self.whole.dtype, torch.float32)
        weights, masters = self.split(self.whole.detach()), self.split(master_of(self.whole))
        for part, weight, master in zip(parts, weights, masters, strict=True):
            part.data = weight
            part._mp_param = master

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Each part's view of a tensor like the whole. They all share a scalar, such as Adam's step count."""
        if tensor.dim() == 0:
            return [tensor] * len(self.parts)
        pieces = tensor.split([part.numel() for part in self.parts])
        return [piece.view(part.shape) for piece, part in zip(pieces, self.parts, strict=True)]

    def collect_gradients(self) -> None:
        """Moves the parts' gradients into the whole's."""
        pieces = []
        for part in self.parts:
            pieces.append(part.new_zeros(part.numel()) if part.grad is None else part.grad.flatten())
            part.grad = None
        gradient = torch.cat(pieces)
        self.whole.grad = gradient if self.whole.grad is None else self.whole.grad + gradient


# --- The update, with clipping and loss scaling, and the state that a checkpoint keeps of it.

FIRST_LOSS_SCALE = 2.0**14
STEPS_BEFORE_DOUBLING = 1000


def update_rule(name: str) -> ModuleType:
    """The file that implements an `optim.name`. Each has the five functions of adamw.py."""
    if name == "schedule_free":
        from finetune.optim import schedule_free

        return schedule_free
    return adamw


class Optimizer:
    def __init__(
        self,
        trained: Mapping[str, nn.Parameter],
        optim: OptimArgs,
        max_norm: float,
        is_lora: bool,
        reduce_dtype: str,
        joined: Joined | None = None,
    ) -> None:
        """With `joined`, the trained weights are parts of the one parameter that is updated."""
        self.trained = trained
        self.joined = joined
        self.params = [joined.whole] if joined else list(trained.values())
        self.max_norm = max_norm
        self.betas = optim.betas
        by_mesh: dict[Any, list[nn.Parameter]] = {}  # one kernel call cannot span two meshes
        for param in self.params:
            by_mesh.setdefault(getattr(param, "device_mesh", None), []).append(param)
        groups = [{"params": group} for group in by_mesh.values()]
        self.rule = update_rule(optim.name)
        self.inner: torch.optim.Optimizer = self.rule.build(groups, optim, is_lora)

        first = self.params[0]
        self.scales_loss = first.dtype == torch.float16 or reduce_dtype == "float16"
        self.loss_scale = torch.tensor(FIRST_LOSS_SCALE if self.scales_loss else 1.0, device=first.device)
        self.good_steps = torch.zeros_like(self.loss_scale)

    def collect_gradients(self) -> None:
        """Call it after each backward pass."""
        if self.joined:
            self.joined.collect_gradients()

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        """Updates the upcast weights and drops their gradients. Returns the norm before clipping.

        A norm that is not finite leaves the weights, the moments and Adam's step count as they were.
        """
        grads = ([p.grad for p in group["params"] if p.grad is not None] for group in self.inner.param_groups)
        norm = torch.stack([gather(nn.utils.get_total_norm(part)) for part in grads]).norm() / self.loss_scale
        is_bad = ~norm.isfinite()
        for group in self.inner.param_groups:
            group["lr"] = lr
        divisor = self.loss_scale * ((norm + 1e-6) / self.max_norm).clamp(min=1)
        self.rule.step(self.inner, divisor, is_bad)
        self.inner.zero_grad()

        if self.scales_loss:
            self.good_steps = torch.where(is_bad, 0, self.good_steps + 1) % STEPS_BEFORE_DOUBLING
            growth = torch.where(self.good_steps == 0, 2, 1)
            self.loss_scale = self.loss_scale * torch.where(is_bad, 0.5, growth)
        return norm

    def averaged_weights(self, model: nn.Module) -> AbstractContextManager[None]:
        """For a while, the model holds the weights that a checkpoint would ship."""
        return self.rule.averaged_weights(self.inner, model)

    def shipped_weight(self, name: str, read: Callable[[str], Tensor | None]) -> Tensor:
        """What other tools get of one parameter. `read` gives a saved copy of an entry of `tensors`."""
        master = read(f"model.{name}")
        return self.rule.shipped_weight(master, lambda part: read(f"optimizer.{name}.{part}"), self.betas)

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves and loads into: masters, moments and the loss scale."""
        tensors = {}
        if self.scales_loss:
            tensors = {"scaler.scale": self.loss_scale, "scaler.good_steps": self.good_steps}
        for name, state in zip(self.trained, self._states(), strict=True):
            tensors[f"model.{name}"] = master_of(self.trained[name])
            tensors |= {f"optimizer.{name}.{key}": value for key, value in state.items()}
        return tensors

    def _states(self) -> list[dict[str, Tensor]]:
        """For each trained weight."""
        if not self.joined:
            return [self.inner.state[param] for param in self.params]
        views = {key: self.joined.split(value) for key, value in self.inner.state[self.joined.whole].items()}
        return [{key: views[key][index] for key in views} for index in range(len(self.trained))]

    def make_room(self, name: str, key: str, like: Tensor) -> None:
        """Creates an entry of a weight's state, as a first step would, so that it can be loaded into."""
        param = self.joined.whole if self.joined else self.trained[name]
        state, master = self.inner.state[param], master_of(param)
        if key in state:
            return
        if like.shape == self.trained[name].shape:
            state[key] = torch.zeros_like(master, dtype=like.dtype)  # sharded as the weight is
        else:
            state[key] = torch.zeros_like(like, device=master.device)

    def values(self) -> dict[str, Any]:
        """What the inner optimizer has changed in its group. The rest comes from the settings."""
        group, defaults = self.inner.param_groups[0], self.inner.defaults
        return {k: v for k, v in group.items() if k not in ("params", "lr") and v != defaults.get(k)}

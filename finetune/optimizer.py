"""The learning rate, and the update: AdamW or schedule-free AdamW, with clipping and loss scaling.

Schedule-free AdamW takes its gradients at the masters, y. The model to score and ship is the running
average x, which follows from y and the optimizer's state z. The package's `eval()` and `train()` turn y
into x and back in place, which rounds y. Here x is computed aside, so evaluating and saving change nothing.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from finetune.args import OptimArgs, TrainArgs
from finetune.errors import import_extra
from finetune.mixed_precision import master_of, prepare_mixed_precision
from finetune.ranks.group import get_world_size
from finetune.ranks.mesh import drop_gathered_weights, gather, local_part

FIRST_SHARE = 1 / 25  # `one_cycle`'s first learning rate (and below, its last), as a share of the peak
LAST_SHARE = FIRST_SHARE / 1e4
FIRST_LOSS_SCALE = 2.0**14
STEPS_BEFORE_DOUBLING = 1000
ALIGNMENT = 8  # in elements: kernels need each tensor to start on a multiple of 16 bytes


def learning_rate(optim: OptimArgs, step: int, total_steps: int) -> float:
    """The learning rate for `step`, which counts from 1."""
    peak = max(optim.pct_start * total_steps, 1)  # the step at which warm-up ends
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


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def optimizer_class(optim: OptimArgs) -> Any:
    if optim.name == "schedule_free":
        return import_extra("schedulefree", "schedulefree", "`optim.name: schedule_free`").AdamWScheduleFree
    return torch.optim.AdamW


def shipped_weight(name: str, read: Callable[[str], Tensor | None], betas: Sequence[float]) -> Tensor:
    """The weight to export: the master, or schedule-free's average. `read` looks up `Optimizer.tensors`."""
    master, z = read(f"model.{name}"), read(f"optimizer.{name}.z")
    assert master is not None
    return master if z is None else _running_average(master, z, betas)


def _running_average(y: Tensor, z: Tensor, betas: Sequence[float]) -> Tensor:
    return y.lerp(z, 1 - 1 / betas[0])


class FlatAdapters:
    """Joins all LoRA parameters into one flat tensor, `whole`, and makes each of them a view of it.

    The optimizer then casts and updates one tensor. Handling hundreds one by one takes the CPU longer
    than a small model's whole pass takes the GPU.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        self.whole = nn.Parameter(torch.cat([part.detach().flatten() for part in parts]))
        prepare_mixed_precision([self.whole], self.whole.dtype, torch.float32)
        weights, masters = self.split(self.whole.detach()), self.split(master_of(self.whole))
        for part, weight, master in zip(parts, weights, masters, strict=True):
            part.data = weight
            part._mp_param = master

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Splits a tensor shaped like `whole` into a view for each part. A scalar (Adam's step) is shared."""
        if tensor.dim() == 0:
            return [tensor] * len(self.parts)
        pieces = tensor.split([part.numel() for part in self.parts])
        return [piece.view(part.shape) for piece, part in zip(pieces, self.parts, strict=True)]


def can_join(params: Sequence[Tensor]) -> bool:
    return all(param.is_cuda and param.numel() % ALIGNMENT == 0 for param in params)


class Optimizer:
    def __init__(
        self,
        trained: Mapping[str, nn.Parameter],
        optim: OptimArgs,
        max_norm: float,
        is_lora: bool,
        reduce_dtype: str,
        joined: FlatAdapters | None = None,
    ) -> None:
        self.trained, self.joined = trained, joined
        self.params = [joined.whole] if joined else list(trained.values())
        self.max_norm, self.betas = max_norm, optim.betas
        # One parameter group for each device mesh, as a fused update cannot mix tensors from two meshes.
        by_mesh: dict[Any, list[nn.Parameter]] = {}
        for param in self.params:
            by_mesh.setdefault(getattr(param, "device_mesh", None), []).append(param)
        groups = [{"params": group} for group in by_mesh.values()]
        settings = (optim.lr, tuple(optim.betas), optim.eps, optim.weight_decay)
        if optim.name == "schedule_free":
            # Our `constant` schedule does the warm-up. `foreach` copies all trained weights, so is for LoRA.
            self.inner = optimizer_class(optim)(groups, *settings, foreach=is_lora)
            self.inner.train()
        else:
            self.inner = optimizer_class(optim)(groups, *settings, fused=True)

        first = self.params[0]
        self.scales_loss = first.dtype == torch.float16 or reduce_dtype == "float16"
        self.loss_scale = torch.tensor(FIRST_LOSS_SCALE if self.scales_loss else 1.0, device=first.device)
        self.good_steps = torch.zeros_like(self.loss_scale)

    def collect_gradients(self) -> None:
        """After each backward pass: if the adapters are joined, moves their gradients into `whole.grad`."""
        if not self.joined:
            return
        pieces = []
        for part in self.joined.parts:
            pieces.append(part.new_zeros(part.numel()) if part.grad is None else part.grad.flatten())
            part.grad = None
        whole, gradient = self.joined.whole, torch.cat(pieces)
        whole.grad = gradient if whole.grad is None else whole.grad + gradient

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        """Updates the upcast weights and drops their gradients. Returns the norm before clipping.

        A norm that is not finite leaves the weights, the moments and Adam's step count as they were.
        """
        norms = []
        for group in self.inner.param_groups:
            group["lr"] = lr
            grads = [param.grad for param in group["params"] if param.grad is not None]
            norms.append(gather(nn.utils.get_total_norm(grads)))
        norm = torch.stack(norms).norm() / self.loss_scale
        is_bad = ~norm.isfinite()
        clipping = ((norm + 1e-6) / self.max_norm).clamp(min=1)
        self._update(self.loss_scale * clipping, is_bad)
        self.inner.zero_grad()

        if self.scales_loss:
            self.good_steps = torch.where(is_bad, 0, self.good_steps + 1) % STEPS_BEFORE_DOUBLING
            growth = torch.where(self.good_steps == 0, 2, 1)
            self.loss_scale = self.loss_scale * torch.where(is_bad, 0.5, growth)
        return norm

    def _update(self, divisor: Tensor, is_bad: Tensor) -> None:
        """Steps on the gradients divided by `divisor`, unless `is_bad`."""
        if self.inner.defaults.get("fused") and not divisor.is_mps:
            # The fused kernel reads these, as under torch.amp.GradScaler, so the host never waits.
            # On Apple's GPU, some releases silently ignore them.
            self.inner.grad_scale = divisor
            self.inner.found_inf = is_bad.float()
            self.inner.step()
            return
        grads = [local_part(param.grad) for param in self.params if param.grad is not None]
        if grads and not is_bad:  # a step with no signal has none
            torch._foreach_div_(grads, divisor)
            self.inner.step()

    @contextmanager
    def averaged_weights(self, model: nn.Module) -> Iterator[None]:
        """With schedule-free AdamW, swaps in the averaged weights, x, for the `with` block."""
        kept = []
        for param, state in self.inner.state.items():
            if "z" in state:
                y = master_of(param)
                # An fp32 parameter shares its master's memory, so y is cloned before x overwrites it.
                kept.append((param, y.clone() if param.dtype == y.dtype else y))
                param.detach().copy_(_running_average(y, state["z"], self.betas))
        try:
            yield
        finally:  # a run that halts in an evaluation still saves y
            if kept:
                drop_gathered_weights(model)
            for param, y in kept:
                param.detach().copy_(y)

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
        """The optimizer's state for each trained weight, in the order of `trained`."""
        if not self.joined:
            return [self.inner.state[param] for param in self.params]
        views = {key: self.joined.split(value) for key, value in self.inner.state[self.joined.whole].items()}
        return [{key: views[key][index] for key in views} for index in range(len(self.trained))]

    def values(self) -> dict[str, Any]:
        """The non-tensor state to save: entries of the parameter group that differ from the defaults."""
        group, defaults = self.inner.param_groups[0], self.inner.defaults
        return {k: v for k, v in group.items() if k not in ("params", "lr") and v != defaults.get(k)}

    def prepare_to_load(self, values: dict[str, Any], stored: Mapping[str, Tensor]) -> None:
        """Takes saved `values`, and creates the state that `stored` describes, as a first step would."""
        for group in self.inner.param_groups:
            group.update(values)
        for key, like in stored.items():
            if not key.startswith("optimizer."):
                continue
            name, _, part = key.removeprefix("optimizer.").rpartition(".")
            param = self.joined.whole if self.joined else self.trained[name]
            state, master = self.inner.state[param], master_of(param)
            if like.shape != self.trained[name].shape:
                state[part] = torch.zeros_like(like, device=master.device)
            elif part not in state:
                state[part] = torch.zeros_like(master, dtype=like.dtype)  # sharded as the weight is


def open_optimizer(args: TrainArgs, model: nn.Module, dtype: torch.dtype) -> Optimizer:
    """Builds the optimizer, and gives each trained weight its fp32 master."""
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    params, joined = list(trained.values()), None
    if args.lora.enable and get_world_size() == 1 and can_join(params):
        joined = FlatAdapters(params)
    else:
        prepare_mixed_precision(params, dtype, torch.float32)
    return Optimizer(trained, args.optim, args.max_norm, args.lora.enable, args.parallel.reduce_dtype, joined)

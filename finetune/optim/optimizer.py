"""The update, with clipping and loss scaling. AdamW decides all on the device, so the host never waits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from finetune.args import TrainArgs
from finetune.mixed_precision import master_of
from finetune.optim import schedule_free
from finetune.shards import gather, local_part

FIRST_LOSS_SCALE = 2.0**14
STEPS_BEFORE_DOUBLING = 1000


class Optimizer:
    def __init__(self, trained: Mapping[str, nn.Parameter], args: TrainArgs) -> None:
        self.trained = trained
        self.params = params = list(trained.values())
        self.max_norm, optim = args.max_norm, args.optim
        by_mesh: dict[Any, list[nn.Parameter]] = {}  # one kernel call cannot span two meshes
        for param in params:
            by_mesh.setdefault(getattr(param, "device_mesh", None), []).append(param)
        groups = [{"params": group} for group in by_mesh.values()]
        first_beta, second_beta = optim.betas
        if optim.name == "schedule_free":
            self.inner = schedule_free.build(groups, args)
        else:
            self.inner = torch.optim.AdamW(
                groups, optim.lr, (first_beta, second_beta), optim.eps, optim.weight_decay, fused=True
            )
        self.scales_loss = params[0].dtype == torch.float16 or args.parallel.reduce_dtype == "float16"
        self.loss_scale = torch.tensor(FIRST_LOSS_SCALE if self.scales_loss else 1.0, device=params[0].device)
        self.good_steps = torch.zeros_like(self.loss_scale)

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        """Updates the upcast weights and drops their gradients. Returns the norm before clipping.

        A norm that is not finite leaves the weights, the moments and Adam's step count as they were.
        """
        grads = ([p.grad for p in group["params"] if p.grad is not None] for group in self.inner.param_groups)
        norm = torch.stack([gather(nn.utils.get_total_norm(part)) for part in grads]).norm() / self.loss_scale
        bad = ~norm.isfinite()
        for group in self.inner.param_groups:
            group["lr"] = lr
        divisor = self.loss_scale * ((norm + 1e-6) / self.max_norm).clamp(min=1)
        if isinstance(self.inner, torch.optim.AdamW):
            # The fused kernel reads these two attributes, as it does under torch.amp.GradScaler:
            # it divides the gradients by the first, and does nothing if the second is set.
            vars(self.inner).update(grad_scale=divisor, found_inf=bad.float())
            self.inner.step()
        elif not bad:  # schedule-free counts its steps on the host, which must wait for the answer
            torch._foreach_div_([local_part(p.grad) for p in self.params if p.grad is not None], divisor)
            self.inner.step()
        self.inner.zero_grad()

        if self.scales_loss:
            self.good_steps = torch.where(bad, 0, self.good_steps + 1) % STEPS_BEFORE_DOUBLING
            self.loss_scale = self.loss_scale * torch.where(bad, 0.5, torch.where(self.good_steps == 0, 2, 1))
        return norm

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves and loads into: masters, moments and the loss scale."""
        tensors = {"scaler.scale": self.loss_scale, "scaler.good_steps": self.good_steps}
        tensors = tensors if self.scales_loss else {}
        for name, param in self.trained.items():
            tensors[f"model.{name}"] = master_of(param)
            tensors |= {f"optimizer.{name}.{key}": value for key, value in self.inner.state[param].items()}
        return tensors

    def values(self) -> dict[str, Any]:
        """What the inner optimizer has changed in its group. The rest comes from the settings."""
        group, defaults = self.inner.param_groups[0], self.inner.defaults
        return {k: v for k, v in group.items() if k not in ("params", "lr") and v != defaults.get(k)}

    def make_room_for(self, stored: Mapping[str, Tensor], values: dict[str, Any]) -> None:
        """Creates the state that a first step would, so that `tensors` can be loaded into."""
        for group in self.inner.param_groups:
            group.update(values)
        for key, like in stored.items():
            if key.startswith("optimizer."):
                name, _, part = key.removeprefix("optimizer.").rpartition(".")
                master = master_of(self.trained[name])
                self.inner.state[self.trained[name]][part] = (
                    torch.zeros_like(master, dtype=like.dtype)  # sharded as the weight is
                    if like.shape == master.shape
                    else torch.zeros_like(like, device=master.device)
                )

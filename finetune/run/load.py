"""Puts a checkpoint's tensors, or another tool's adapter, into the trained weights and their optimizer."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.mixed_precision import master_of
from finetune.optim.optimizer import Optimizer, update_rule
from finetune.run.record import Record
from finetune.run.state_reader import StateReader
from finetune.shards import fill


def open_state(checkpoint: Path, trained: Mapping[str, Tensor]) -> StateReader:
    """Refuses a checkpoint of other parameters than these."""
    reader = StateReader(checkpoint / "state")
    stored = {
        key.removeprefix("model."): value for key, value in reader.stored.items() if key.startswith("model.")
    }
    for name in sorted(stored.keys() | trained.keys()):
        there = list(stored[name].shape) if name in stored else "absent"
        here = list(trained[name].shape) if name in trained else "absent"
        if there != here:
            raise UserError(
                f"{checkpoint} does not fit what this run trains: {name} is {there} there and {here} here. "
                "Use its model, `lora.enable`, `lora.rank`, `lora.target_modules` and `lora.train_tokens`"
            )
    return reader


def load_all(reader: StateReader, saved: Record, optimizer: Optimizer) -> None:
    for group in optimizer.inner.param_groups:
        group.update(saved.optimizer)
    for key, like in reader.stored.items():
        if key.startswith("optimizer."):
            name, _, part = key.removeprefix("optimizer.").rpartition(".")
            optimizer.make_room(name, part, like)
    reader.load_into({key: value for key, value in optimizer.tensors().items() if key in reader.stored})
    _copy_masters(optimizer.trained)


def load_weights(reader: StateReader, saved: Record, trained: Mapping[str, Tensor]) -> None:
    """The model that the other run ships. Its optimizer, which may not be ours, says what that is."""
    reader.load_into({f"model.{name}": master_of(param) for name, param in trained.items()})

    def read_state(name: str, part: str) -> Tensor | None:
        key = f"optimizer.{name}.{part}"
        if key not in reader.stored:
            return None
        value = torch.zeros_like(master_of(trained[name]))
        reader.load_into({key: value})
        return value

    rule = update_rule(saved.settings["optim.name"])
    for name, param in trained.items():
        master = master_of(param)
        master.copy_(rule.shipped_weight(master, partial(read_state, name), saved.settings["optim.betas"]))
    _copy_masters(trained)


def load_adapter(adapter: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> None:
    for name, tensor in adapter.items():
        fill(master_of(trained[name]), tensor)
        fill(trained[name], tensor)


@torch.no_grad()
def _copy_masters(trained: Mapping[str, Tensor]) -> None:
    for param in trained.values():
        param.copy_(master_of(param))

"""A full fine-tune's weights are rounded to `param_dtype`. The fp32 masters in its state hold the rest."""

from collections.abc import Callable

import torch
from torch import Tensor

from finetune.inference.saved import SavedModel
from finetune.run.manifest import MANIFEST
from finetune.run.read_back import read_manifest
from model.formats.reader import WeightReader


def has_masters(saved: SavedModel) -> bool:
    """The state's large files may have been deleted to save room."""
    checkpoint = saved.origin.checkpoint
    if saved.adapter or not (checkpoint and (checkpoint / MANIFEST).is_file()):
        return False
    state = [name for name in read_manifest(checkpoint).files if name.startswith("state/")]
    return all((checkpoint / name).is_file() for name in state)


def masters_reader(saved: SavedModel, stored: WeightReader) -> Callable[[str], Tensor]:
    from finetune.optim.optimizer import update_rule
    from finetune.run.state_reader import StateReader

    assert saved.origin.checkpoint
    state = StateReader(saved.origin.checkpoint / "state")
    settings = saved.origin.settings
    rule = update_rule(settings["optim.name"])

    def load(key: str) -> Tensor | None:
        if key not in state.stored:
            return None
        tensor = torch.empty_like(state.stored[key], device="cpu")
        state.load_into({key: tensor})
        return tensor

    def read(name: str) -> Tensor:
        rounded = stored.read(name)
        master = load(f"model.{name}")
        if master is None:
            return rounded
        exact = rule.shipped_weight(
            master, lambda part: load(f"optimizer.{name}.{part}"), settings["optim.betas"]
        )
        # So a damaged state moves no weight by more than its rounding.
        return torch.where(exact.to(rounded.dtype) == rounded, exact, rounded)

    return read

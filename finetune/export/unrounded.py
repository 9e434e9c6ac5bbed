"""A checkpoint's whole model is rounded to `param_dtype`. Its masters, or its adapter, hold the rest."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.build.hub import as_user_errors
from finetune.errors import UserError
from finetune.inference.saved import SavedModel
from finetune.run.manifest import MANIFEST
from finetune.run.read_back import read_manifest
from model.formats.peft import adapted_reader
from model.formats.reader import WeightReader, weight_file_names

logger = logging.getLogger(__name__)


def base_on_disk(saved: SavedModel, whole: WeightReader) -> WeightReader | None:
    """A whole model is exported without its base, so nothing is downloaded to compare them."""
    if not saved.origin.settings:  # no run wrote it
        return None
    with suppress(UserError), as_user_errors():
        source = saved.base
        if all((source.folder / name).exists() for name in weight_file_names(source.folder, source.native)):
            base = source.open_weights()
            if base.shapes == whole.shapes:
                return base
    logger.info("The base model is not on this disk, so what rounding loses is not measured.")
    return None


def unrounded_reader(
    saved: SavedModel, whole: WeightReader, base: WeightReader | None
) -> Callable[[str], Tensor]:
    checkpoint = saved.origin.checkpoint
    read_exact: Callable[[str], Tensor | None]
    if whole.dtype == torch.float32:
        return whole.read
    if saved.adapter and base:
        with as_user_errors():
            read_exact = adapted_reader(saved.adapter, base)
    elif not saved.adapter and checkpoint and _has_state(checkpoint):
        read_exact = _masters_reader(checkpoint / "state", saved.origin.settings)
    else:
        return whole.read

    def read(name: str) -> Tensor:
        rounded = whole.read(name)
        exact = read_exact(name)
        if exact is None:
            return rounded
        # So another base or a damaged state moves no weight by more than its rounding.
        return torch.where(exact.to(rounded.dtype) == rounded, exact, rounded)

    return read


def _has_state(checkpoint: Path) -> bool:
    """Its large files may have been deleted to save room."""
    if not (checkpoint / MANIFEST).is_file():
        return False
    return all(
        (checkpoint / name).is_file() for name in read_manifest(checkpoint).files if name.startswith("state/")
    )


def _masters_reader(folder: Path, settings: dict[str, Any]) -> Callable[[str], Tensor | None]:
    from finetune.optim.optimizer import update_rule
    from finetune.run.state_reader import StateReader

    state = StateReader(folder)
    rule = update_rule(settings["optim.name"])

    def load(key: str) -> Tensor | None:
        if key not in state.stored:
            return None
        tensor = torch.empty_like(state.stored[key], device="cpu")
        state.load_into({key: tensor})
        return tensor

    def read(name: str) -> Tensor | None:
        master = load(f"model.{name}")
        if master is None:
            return None
        return rule.shipped_weight(
            master, lambda part: load(f"optimizer.{name}.{part}"), settings["optim.betas"]
        )

    return read

"""A checkpoint's `diffusers/` folder, which diffusers loads as it is."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from finetune.args import LoraArgs, require
from finetune.build.base_model import HeldBase
from finetune.diffusion.pipeline import WEIGHTS, Pipeline, TransformerWeights
from finetune.errors import SettingError
from finetune.model.formats.adapters import stored_rank
from finetune.model.formats.tensors import write_json, write_tensors
from finetune.records import TrainedWeights

ADAPTER = "pytorch_lora_weights.safetensors"
ADAPTER_HEADER = "lora_adapter_metadata"
FINETRAINERS_HEADER = "lora_config"
BASE = "base.json"
BASE_VERSION = 1
OTHER_SCALES = ("alpha_pattern", "rank_pattern", "use_rslora", "use_dora")


def write_diffusers(
    folder: Path,
    trained: TrainedWeights,
    base: TransformerWeights,
    pipeline: Pipeline,
    lora: LoraArgs,
    dtype: torch.dtype,
    held: HeldBase | None,
) -> None:
    folder.mkdir()
    described = {"version": BASE_VERSION, "model_id_or_path": pipeline.name, "commit": pipeline.commit}
    write_json(folder / BASE, described)
    if lora.enable:
        _write_adapter(folder / ADAPTER, trained, lora)
    if held:
        whole = folder / "transformer"
        held.write_whole(whole, partial(_write_transformer, whole, base, dtype), trained, lora.scaling, [])


def _write_adapter(path: Path, trained: TrainedWeights, lora: LoraArgs) -> None:
    modules = [name.partition(".lora_A.")[0] for name in trained.shapes if ".lora_A." in name]
    header = {
        "transformer.r": lora.rank,
        "transformer.lora_alpha": lora.scaling * lora.rank,
        "transformer.target_modules": modules,
    }
    shapes = {f"transformer.{name}": shape for name, shape in trained.shapes.items()}
    tensors = zip(shapes, map(trained.read, trained.shapes), strict=True)
    write_tensors(path, shapes, torch.float32, tensors, {ADAPTER_HEADER: json.dumps(header)})


def _write_transformer(
    folder: Path, base: TransformerWeights, dtype: torch.dtype, read: Callable[[str], Tensor]
) -> None:
    (folder / "config.json").write_bytes(base.config)
    tensors = zip(base.shapes, map(read, base.shapes), strict=True)
    write_tensors(folder / WEIGHTS, base.shapes, dtype, tensors, {})


def _open_adapter(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its tensors and its configuration, which may be empty."""
    places = (path, path / ADAPTER, path / "diffusers" / ADAPTER)
    found = next((place for place in places if place.is_file()), path / ADAPTER)
    with safe_open(found, "pt") as file:
        stored = {key.removeprefix("transformer."): file.get_tensor(key) for key in file.offset_keys()}
        header = file.metadata() or {}
    fields = json.loads(header.get(ADAPTER_HEADER) or header.get(FINETRAINERS_HEADER) or "{}")
    return stored, {key.removeprefix("transformer."): value for key, value in fields.items()}


def read_adapter(path: Path, shapes: Mapping[str, torch.Size], scaling: float) -> dict[str, Tensor]:
    """B is rescaled, so that the model starts as the adapter left it at any `scaling`."""
    try:
        stored, config = _open_adapter(path)
        stored_scaling = config["lora_alpha"] / config["r"] if config else 1
        factor = stored_scaling / scaling
    except (
        OSError,
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
    ) as error:
        raise SettingError("resume.path", f"is {path}, which holds no readable adapter: {error!r}") from error
    for key in OTHER_SCALES:
        require(not config.get(key), "resume.path", f"is an adapter with `{key}`, which is not supported")
    mend = f"Use its model, `lora.rank: {stored_rank(stored)}`, and its `lora.target_modules`"
    for name in sorted(stored.keys() | shapes.keys()):
        fits = name in stored and stored[name].shape == shapes.get(name)
        require(fits, "resume.path", f"does not fit this run at {name}. {mend}")
    return {name: tensor.float() * (factor if ".lora_B." in name else 1) for name, tensor in stored.items()}

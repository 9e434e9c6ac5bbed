"""A checkpoint's `diffusers/` folder, which diffusers loads as it is."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from finetune.args import TrainArgs, require
from finetune.diffusion.pipeline import WEIGHTS, Pipeline, TransformerWeights
from finetune.errors import SettingError
from finetune.language.weights import merged_reader
from finetune.records import TrainedWeights
from model.formats.tensor_file import write_tensors

ADAPTER = "pytorch_lora_weights.safetensors"
ADAPTER_HEADER = "lora_adapter_metadata"
BASE, BASE_VERSION = "base.json", 1
OTHER_SCALES = ("alpha_pattern", "rank_pattern", "use_rslora", "use_dora")


def write_diffusers(
    folder: Path,
    trained: TrainedWeights,
    base: TransformerWeights,
    pipeline: Pipeline,
    args: TrainArgs,
    dtype: torch.dtype,
) -> None:
    folder.mkdir()
    described = {"version": BASE_VERSION, "model_id_or_path": pipeline.name, "commit": pipeline.commit}
    (folder / BASE).write_text(json.dumps(described, indent=2) + "\n")
    if args.lora.enable:
        modules = [name.partition(".lora_A.")[0] for name in trained.shapes if ".lora_A." in name]
        config = {"r": args.lora.rank, "lora_alpha": args.lora.scaling * args.lora.rank}
        header = {
            f"transformer.{key}": value for key, value in (*config.items(), ("target_modules", modules))
        }
        shapes = {f"transformer.{name}": shape for name, shape in trained.shapes.items()}
        tensors = zip(shapes, map(trained.read, trained.shapes), strict=True)
        write_tensors(folder / ADAPTER, shapes, torch.float32, tensors, {ADAPTER_HEADER: json.dumps(header)})
    if not args.saves_adapter_only:
        (folder / "transformer").mkdir()
        shutil.copyfile(base.folder / "config.json", folder / "transformer/config.json")
        read = merged_reader(trained, base, args.lora.scaling, [])  # type: ignore[arg-type]
        tensors = zip(base.shapes, map(read, base.shapes), strict=True)
        write_tensors(folder / "transformer" / WEIGHTS, base.shapes, dtype, tensors, {})


def read_adapter(path: Path, shapes: Mapping[str, torch.Size], scaling: float) -> dict[str, Tensor]:
    """B is rescaled, so that the model starts as the adapter left it at any `scaling`."""
    places = (path, path / ADAPTER, path / "diffusers" / ADAPTER)
    try:
        with safe_open(next((place for place in places if place.is_file()), path / ADAPTER), "pt") as file:
            stored = {key.removeprefix("transformer."): file.get_tensor(key) for key in file.offset_keys()}
            header = file.metadata() or {}
        fields = json.loads(
            header.get(ADAPTER_HEADER) or header.get("lora_config") or "{}"
        )  # or finetrainers'
        config = {key.removeprefix("transformer."): value for key, value in fields.items()}
        factor = (config["lora_alpha"] / config["r"] if config else 1) / scaling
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
    for name in sorted(stored.keys() | shapes.keys()):
        fits = name in stored and stored[name].shape == shapes.get(name)
        mend = "Use its model, `lora.rank` and `lora.target_modules`"
        require(fits, "resume.path", f"does not fit this run at {name}. {mend}")
    return {name: tensor.float() * (factor if ".lora_B." in name else 1) for name, tensor in stored.items()}

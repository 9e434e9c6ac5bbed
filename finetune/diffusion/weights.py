"""The transformer's weights and adapters, in the files that diffusers loads."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from finetune.args import LoraArgs
from finetune.build.base_model import as_user_errors
from finetune.diffusion.pipeline import Pipeline
from finetune.errors import SettingError, UserError, require
from finetune.model.formats.reader import shard_names
from finetune.model.formats.tensors import STORED_DTYPES, Tensors, load, read_header, write_tensors

WEIGHTS = "diffusion_pytorch_model.safetensors"
ADAPTER = "pytorch_lora_weights.safetensors"
ADAPTER_HEADER = "lora_adapter_metadata"
FINETRAINERS_HEADER = "lora_config"
UNSUPPORTED = ("alpha_pattern", "rank_pattern", "use_rslora", "use_dora")  # PEFT options that we refuse
BASE = "base.json"  # written in a checkpoint's `diffusers/` folder, to say which base model was tuned
BASE_VERSION = 1


class TransformerWeights:
    """The transformer's tensors, one at a time. Opening checks every name and shape."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.folder = pipeline.folder / "transformer"
        self.config = (self.folder / "config.json").read_bytes()
        model = pipeline.family.pipe.transformer
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        index = self.folder / f"{WEIGHTS}.index.json"
        with as_user_errors():
            names = shard_names(index) if index.is_file() else [WEIGHTS]
            self._stored = {
                stored.key: stored for name in names for stored in read_header(self.folder / name)
            }

        missing = self.shapes.keys() - self._stored.keys()
        if missing:
            raise UserError(f"{self.folder} lacks the tensor {min(missing)}. Download it again")
        ignored = model._keys_to_ignore_on_load_unexpected or []
        for path, key, shape, dtype, *_ in self._stored.values():
            fits = torch.Size(shape) == self.shapes.get(key) and dtype in STORED_DTYPES
            if not fits and (key in self.shapes or not any(re.search(pattern, key) for pattern in ignored)):
                raise UserError(
                    f"{path}: {key} is {dtype} {shape}; expected config.json's shape, in 16 or 32 bits"
                )

    def leave_folder(self, hold: Callable[[Path], Path]) -> None:
        self._stored = {key: stored._replace(path=hold(stored.path)) for key, stored in self._stored.items()}

    def read(self, name: str) -> Tensor:
        return load([self._stored[name]])[0]

    def write(self, folder: Path, dtype: torch.dtype, read: Callable[[str], Tensor]) -> None:
        """Writes the base's config to `folder`, and the weights that `read` gives for each tensor name."""
        (folder / "config.json").write_bytes(self.config)
        write_tensors(folder / WEIGHTS, self.shapes, dtype, ((name, read(name)) for name in self.shapes), {})


def write_adapter(path: Path, trained: Tensors, lora: LoraArgs) -> None:
    modules = [name.partition(".lora_A.")[0] for name in trained.shapes if ".lora_A." in name]
    header = {
        "transformer.r": lora.rank,
        "transformer.lora_alpha": lora.scaling * lora.rank,
        "transformer.target_modules": modules,
    }
    shapes = {f"transformer.{name}": shape for name, shape in trained.shapes.items()}
    tensors = zip(shapes, map(trained.read, trained.shapes), strict=True)
    write_tensors(path, shapes, torch.float32, tensors, {ADAPTER_HEADER: json.dumps(header)})


def read_adapter(path: Path, shapes: Mapping[str, torch.Size], scaling: float) -> dict[str, Tensor]:
    """Loads a saved adapter to train further. B is rescaled to this run's `scaling`, to keep its effect."""
    places = (path, path / ADAPTER, path / "diffusers" / ADAPTER)
    try:
        with safe_open(next(filter(Path.is_file, places), path / ADAPTER), "pt") as file:
            stored = {key.removeprefix("transformer."): file.get_tensor(key) for key in file.offset_keys()}
            header = file.metadata() or {}
        fields = dict(json.loads(header.get(ADAPTER_HEADER) or header.get(FINETRAINERS_HEADER) or "{}"))
        config = {key.removeprefix("transformer."): value for key, value in fields.items()}
        factor = (config["lora_alpha"] / config["r"] if config else 1) / scaling
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise SettingError("resume.path", f"is {path}, which holds no readable adapter: {error!r}") from error

    for key in UNSUPPORTED:
        require(not config.get(key), "resume.path", f"is an adapter with `{key}`, which is not supported")
    rank = next((len(tensor) for key, tensor in stored.items() if ".lora_A." in key and tensor.dim()), 0)
    fix = f"Use its model, `lora.rank: {rank}`, and its `lora.target_modules`"
    for name in sorted(stored.keys() | shapes.keys()):
        fits = name in stored and stored[name].shape == shapes.get(name)
        require(fits, "resume.path", f"does not fit this run at {name}. {fix}")
    return {name: tensor.float() * (factor if ".lora_B." in name else 1) for name, tensor in stored.items()}

"""The transformer's weights as the pipeline stores them."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from finetune.build.hub import as_user_errors
from finetune.diffusion.pipeline import Pipeline
from finetune.errors import UserError
from model.formats.reader import read_json
from model.formats.stored import STORED_DTYPES

WEIGHTS = "diffusion_pytorch_model.safetensors"


class TransformerWeights:
    """The transformer's tensors, one at a time. Opening checks every name and shape."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.folder = pipeline.folder / "transformer"
        self.config = (self.folder / "config.json").read_bytes()
        model = pipeline.family.pipe.transformer
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.paths: dict[str, Path] = {}
        for name in self._file_names():
            self._read_header(self.folder / name, model._keys_to_ignore_on_load_unexpected or [])
        missing = self.shapes.keys() - self.paths.keys()
        if missing:
            raise UserError(f"{self.folder} lacks the tensor {min(missing)}. Download it again")

    def _file_names(self) -> list[str]:
        index = self.folder / f"{WEIGHTS}.index.json"
        if not index.is_file():
            return [WEIGHTS]
        with as_user_errors():
            return sorted({Path(name).name for name in read_json(index).get("weight_map", {}).values()})

    def _read_header(self, path: Path, unused: list[str]) -> None:
        try:
            with safe_open(path, "pt") as file:
                stored = {key: file.get_slice(key) for key in file.offset_keys()}
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is missing or damaged ({error}). Download it again") from error
        for key, part in stored.items():
            if torch.Size(part.get_shape()) == self.shapes.get(key) and part.get_dtype() in STORED_DTYPES:
                self.paths[key] = path
            elif not any(re.search(pattern, key) for pattern in unused):
                found = f"{key} as {part.get_dtype()} {part.get_shape()}"
                raise UserError(f"{path} holds {found}, which does not fit config.json in 16 or 32 bits")

    def leave_folder(self, hold: Callable[[Path], Path]) -> None:
        self.paths = {name: hold(path) for name, path in self.paths.items()}

    def read(self, name: str) -> Tensor:
        with safe_open(self.paths[name], "pt") as file:
            return file.get_tensor(name)

"""A model folder in either format: its description, and its tensors one at a time."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model.args import ModelArgs, ModelError
from model.families.known import family_named, new_network
from model.formats import stacks
from model.formats.hf import args_from_config
from model.formats.names import hf_name, is_fused_stack, stored_names, stored_shape, text_prefix
from model.formats.native import args_from_params, from_native_rows

MAX_JSON_BYTES = 64 * 2**20
STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
CARRIED_PREFIX = "carried."  # in our own checkpoints


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ModelError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}. Mend it or download it again") from error
    if not isinstance(fields, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return fields


def is_native(folder: Path) -> bool:
    """Mistral publishes both formats in one folder; then Hugging Face's is read, if its weights are there."""
    if not (folder / "params.json").is_file():
        return False
    if not (folder / "config.json").is_file():
        return True
    return any(folder.glob("consolidated*.safetensors")) and not any(folder.glob("model*.safetensors"))


def read_args(folder: Path) -> ModelArgs:
    native = is_native(folder)
    path = folder / ("params.json" if native else "config.json")
    if not path.is_file():
        raise ModelError(f"{folder} holds no model: it has neither config.json nor params.json")
    fields = read_json(path)
    try:
        return args_from_params(fields) if native else args_from_config(fields)
    except KeyError as error:
        raise ModelError(f"{path} lacks the field {error}") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise ModelError(f"{path} has a field of the wrong kind: {error}") from error


def weight_file_names(folder: Path) -> list[str]:
    """Known from the index alone, before any weights are there."""
    stem = "consolidated" if is_native(folder) else "model"
    index = folder / f"{stem}.safetensors.index.json"
    if (folder / f"{stem}.safetensors").is_file() or not index.is_file():
        return [f"{stem}.safetensors"]
    names = sorted(set(map(str, read_json(index).get("weight_map", {}).values())))
    if not names or any(Path(name).name != name for name in names):
        raise ModelError(f"{index}: `weight_map` must name files in the same folder")
    return names


def parameter_shapes(args: ModelArgs) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: param.shape for name, param in new_network(args).named_parameters()}


class _Stored(NamedTuple):
    path: Path
    key: str  # as the file spells it
    shape: list[int]
    dtype: str


class Carried(NamedTuple):
    """A tensor that we do not run, such as a vision tower's. Whole models that we write hold it unchanged."""

    shape: list[int]
    dtype: str  # safetensors' code
    read: Callable[[], Tensor]


class WeightReader:
    """Tensors under our names and in our layout. Opening checks every name and shape in the headers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.args = read_args(folder)
        self.shapes = parameter_shapes(self.args)
        self._native = is_native(folder)
        self._stored: dict[str, _Stored] = {}
        self.carried: dict[str, Carried] = {}  # by Hugging Face's names
        for file_name in weight_file_names(folder):
            self._read_header(folder / file_name)
        self._check_headers()
        embeddings = self._keys("tok_embeddings.weight")[0]
        self.dtype = STORED_DTYPES[self._stored[embeddings].dtype]

    def read(self, name: str) -> Tensor:
        fused_key = self._fused_key(name)
        if fused_key:
            fused = self._load_one(fused_key)
            if ".w2." in name:
                return fused
            gate, up = fused.chunk(2, dim=1)
            return up if ".w3." in name else gate
        tensors = self._load(self._keys(name))
        if is_fused_stack(name) and not self._native:
            return stacks.joined(tensors, name, self.shapes[name], self.args)
        if self.args.own_blocks:
            return tensors[0]
        tensor = torch.stack(tensors) if ".experts." in name else tensors[0]
        return from_native_rows(name, tensor, self.args.head_dim) if self._native else tensor

    def _keys(self, name: str) -> list[str]:
        keys = stored_names(name, self.args)
        if self._native:
            return keys
        keys = [hf_name(key, self.args) for key in keys]
        if keys[0] not in self._stored and is_fused_stack(name):
            apart = stacks.keys_by_expert(keys[0], self.shapes[name][0])
            return apart if apart[0] in self._stored else keys
        if keys[0] not in self._stored:
            for usual, other in family_named(self.args.family).other_spellings.items():
                keys = [key.replace(usual, other) for key in keys]
        return keys

    def _fused_key(self, name: str) -> str | None:
        """transformers can also save a layer's experts stacked, with gate and up joined."""
        if ".experts." not in name or self.args.own_blocks:
            return None
        layer = name.split(".")[1]
        projection = "down_proj" if ".w2." in name else "gate_up_proj"
        key = f"{text_prefix(self.args)}layers.{layer}.mlp.experts.{projection}"
        return key if key in self._stored else None

    def _load(self, keys: list[str]) -> list[Tensor]:
        # Opened anew each time: an open file would keep every page that was read in this process's memory.
        tensors: dict[str, Tensor] = {}
        for path in {self._stored[key].path for key in keys}:
            with safe_open(path, "pt") as file:
                here = [key for key in keys if self._stored[key].path == path]
                tensors |= {key: file.get_tensor(self._stored[key].key) for key in here}
        return [tensors[key] for key in keys]

    def _load_one(self, key: str) -> Tensor:
        return self._load([key])[0]

    def _read_header(self, path: Path) -> None:
        if not path.is_file():
            raise ModelError(f"{path} is missing. Only safetensors weights are read, never .bin or .pth")
        try:
            with safe_open(path, "pt") as file:
                for key in file.offset_keys():
                    header = file.get_slice(key)
                    stored = _Stored(path, key, header.get_shape(), header.get_dtype())
                    self._stored[self._loaded_name(key)] = stored
        except SafetensorError as error:
            raise ModelError(f"{path} is damaged ({error}). Download it again") from error

    def _loaded_name(self, key: str) -> str:
        if not self.args.wrapper:
            return key
        from model.formats.wrapper import loaded_name

        return loaded_name(key)

    def _is_carried(self, key: str) -> bool:
        if self._native:
            return key.startswith(CARRIED_PREFIX)
        if self.args.wrapper and not key.startswith((text_prefix(self.args), "lm_head.")):
            return True
        return family_named(self.args.family).ignores(key, self.args)

    def _check_headers(self) -> None:
        expected: dict[str, list[int]] = {}
        for name, shape in self.shapes.items():
            fused_key = self._fused_key(name)
            if fused_key:
                experts, rows, columns = shape
                expected[fused_key] = [experts, rows if ".w2." in name else 2 * rows, columns]
            elif is_fused_stack(name) and not self._native:
                keys = self._keys(name)
                expected |= dict.fromkeys(keys, stacks.shape_of_each(keys, name, shape, self.args))
            else:
                expected |= dict.fromkeys(self._keys(name), list(stored_shape(shape, self.args)))
        for key, wanted in expected.items():
            if key not in self._stored:
                raise ModelError(f"{self.folder} lacks the tensor {key}, which its description calls for")
            path, _, found, dtype = self._stored[key]
            if found != wanted or dtype not in STORED_DTYPES:
                raise ModelError(f"{path}: {key} is {dtype} {found}; expected {wanted} in 16 or 32 bits")

        head = self._keys("output.weight")[0]
        embeddings = self._keys("tok_embeddings.weight")[0]
        for key in sorted(self._stored.keys() - expected.keys()):
            stored = self._stored[key]
            if key == head:
                if not torch.equal(*self._load([head, embeddings])):
                    raise ModelError(f"{self.folder} says that the embeddings are tied, but {head} differs")
            elif self._is_carried(key):
                name = key.removeprefix(CARRIED_PREFIX)
                self.carried[name] = Carried(stored.shape, stored.dtype, partial(self._load_one, key))
            elif not key.endswith("rotary_emb.inv_freq"):  # old files store this constant
                raise ModelError(
                    f"{self.folder} holds the tensor {stored.key}, which this architecture has no use for"
                )

"""A model folder in either format: its description, and its tensors one at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..args import Declined, ModelArgs, ModelError, QuantisationError
from ..families.known import FAMILIES, new_network
from .hf import QUANTISATION_KEYS, args_from_config, join_experts, keys_by_expert, loaded_name, shape_of_each
from .native import args_from_params, from_native_rows
from .quantised import Quantisation, dequantised, read_quantisation, side_file_refusal
from .tensors import (
    STORED_DTYPES,
    Stored,
    hf_name,
    is_fused_stack,
    load,
    load_as_declared,
    read_header,
    stored_names,
    stored_shape,
    text_prefix,
)

MAX_JSON_BYTES = 64 * 2**20
MAX_REFUSAL = 400  # characters
QUANTISATION_FILES = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]
PROCESSOR_FILES = "*processor_config.json"
CARRIED_PREFIX = "carried."  # in our own checkpoints


def read_config(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ModelError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}. Mend it or download it again") from error
    if not isinstance(fields, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return fields


def is_native(folder: Path, chosen: bool | None = None) -> bool:
    """Mistral publishes both formats in one folder; then Hugging Face's is read, if its weights are there."""
    if chosen is not None:
        return chosen
    if not (folder / "params.json").is_file():
        return False
    if not (folder / "config.json").is_file():
        return True
    return any(folder.glob("consolidated*.safetensors")) and not any(folder.glob("model*.safetensors"))


def read_args(folder: Path, native: bool | None = None) -> ModelArgs:
    native = is_native(folder, native)
    path = folder / ("params.json" if native else "config.json")
    if not path.is_file():
        raise ModelError(f"{folder} holds no model: it has neither config.json nor params.json")
    quantisation_of(folder, native)  # first, as that refusal holds for any family
    fields = read_config(path)
    with _blaming(path):
        return args_from_params(fields) if native else args_from_config(fields)


def quantisation_of(folder: Path, native: bool | None = None) -> "Quantisation | None":
    """How the weights were published, if not in 16 or 32 bits. Refuses a kind that cannot be read."""
    path = folder / "config.json"
    if is_native(folder, native):
        return None
    for name in QUANTISATION_FILES:
        if (folder / name).is_file():
            raise side_file_refusal(folder / name, read_config(folder / name))
    config = read_config(path)
    with _blaming(path):
        for part in (config, config.get("text_config") or {}):
            for key in filter(part.get, QUANTISATION_KEYS):
                return read_quantisation(folder, config, key, part[key])
    return None


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except QuantisationError:
        raise
    except KeyError as error:
        raise ModelError(f"{path} lacks the field {_shortened(error)}") from error
    except ModelError as error:
        raise Declined(f"{path}: {_shortened(error)}") from error
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise ModelError(f"{path} has a field of the wrong kind: {_shortened(error)}") from error


def _shortened(error: Exception) -> str:
    """A message may quote a value of any size. The field's name comes before it, and the mend after."""
    text = str(error)
    return text if len(text) <= MAX_REFUSAL else f"{text[:120]} ... {text[120 - MAX_REFUSAL :]}"


def weight_file_names(folder: Path, native: bool | None = None) -> list[str]:
    """Known from the index alone, before any weights are there."""
    stem = "consolidated" if is_native(folder, native) else "model"
    index = folder / f"{stem}.safetensors.index.json"
    if (folder / f"{stem}.safetensors").is_file() or not index.is_file():
        return [f"{stem}.safetensors"]
    names = sorted(set(map(str, read_config(index).get("weight_map", {}).values())))
    if not names or any(Path(name).name != name for name in names):
        raise ModelError(f"{index}: `weight_map` must name files in the same folder")
    return names


def parameter_shapes(args: ModelArgs) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: param.shape for name, param in new_network(args).named_parameters()}


class WeightReader:
    """Tensors under our names and in our layout. Opening checks every name and shape in the headers."""

    def __init__(self, folder: Path, native: bool | None = None) -> None:
        self.folder = folder
        self.args = read_args(folder, native)
        self.shapes = parameter_shapes(self.args)
        self._native = is_native(folder, native)
        self._stored = self._read_headers()
        # What we do not run, such as a vision tower, by Hugging Face's names. Whole models hand it on.
        self.carried: dict[str, Stored] = {}
        self._check_headers()
        processor_files = folder.glob(PROCESSOR_FILES) if self.args.wrapper else ()
        self.processor_files = {file.name: file.read_bytes() for file in processor_files}  # handed on too
        embeddings = self._keys("tok_embeddings.weight")[0]
        self.dtype = STORED_DTYPES[self._stored[embeddings].dtype]

    @property
    def token_tables(self) -> list[str]:
        return [name for name in ("tok_embeddings.weight", "output.weight") if name in self.shapes]

    def read(self, name: str) -> Tensor:
        fused_key = self._fused_key(name)
        if fused_key:
            fused = self._load([fused_key])[0]
            if ".w2." in name:
                return fused
            gate, up = fused.chunk(2, dim=1)
            return up if ".w3." in name else gate
        tensors = self._load(self._keys(name))
        if is_fused_stack(name) and not self._native:
            return join_experts(tensors, name, self.shapes[name], self.args)
        if self.args.own_blocks:
            return tensors[0]
        tensor = torch.stack(tensors) if ".experts." in name else tensors[0]
        return from_native_rows(name, tensor, self.args.head_dim) if self._native else tensor

    def leave_folder(self, hold: Callable[[Path], Path]) -> None:
        """Copies what is carried into memory, and reads each file by the path that `hold` gives for it."""

        def held(stored: Stored) -> Stored:
            return stored._replace(path=hold(stored.path), scales=stored.scales and held(stored.scales))

        for key, stored in self.carried.items():
            self.carried[key] = stored._replace(in_memory=load_as_declared(stored).clone())
        self._stored = {key: held(stored) for key, stored in self._stored.items()}

    def write_processor_files(self, folder: Path) -> None:
        for name, content in self.processor_files.items():
            (folder / name).write_bytes(content)

    def _keys(self, name: str) -> list[str]:
        keys = stored_names(name, self.args)
        if self._native:
            return keys
        keys = [hf_name(key, self.args) for key in keys]
        if keys[0] not in self._stored and is_fused_stack(name):
            apart = keys_by_expert(keys[0], self.shapes[name][0])
            return apart if apart[0] in self._stored else keys
        if keys[0] not in self._stored:
            for usual, other in FAMILIES[self.args.family].other_spellings.items():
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
        return load([self._stored[key] for key in keys])

    def _read_headers(self) -> dict[str, Stored]:
        """By the names that transformers gives the tensors once it has loaded them."""
        files = [self.folder / name for name in weight_file_names(self.folder, self._native)]
        stored = {tensor.key: tensor for file in files for tensor in read_header(file)}
        if self.args.wrapper:
            stored = {loaded_name(key): tensor for key, tensor in stored.items()}
        elif not self._native:  # a text part that transformers took from its wrapper keeps that prefix
            stored = {key.replace("model.language_model.", "model."): stored[key] for key in stored}
        quantisation = quantisation_of(self.folder, self._native)
        if quantisation:
            stored = dequantised(stored, quantisation)
        return stored

    def _is_carried(self, key: str) -> bool:
        if self._native:
            return key.startswith(CARRIED_PREFIX)
        if self.args.wrapper and not key.startswith((text_prefix(self.args), "lm_head.")):
            return True
        return FAMILIES[self.args.family].ignores(key, self.args)

    def _check_headers(self) -> None:
        expected: dict[str, list[int]] = {}
        for name, shape in self.shapes.items():
            fused_key = self._fused_key(name)
            if fused_key:
                experts, rows, columns = shape
                expected[fused_key] = [experts, rows if ".w2." in name else 2 * rows, columns]
            elif is_fused_stack(name) and not self._native:
                keys = self._keys(name)
                expected |= dict.fromkeys(keys, shape_of_each(keys, name, shape, self.args))
            else:
                expected |= dict.fromkeys(self._keys(name), list(stored_shape(shape, self.args)))
        head = self._keys("output.weight")[0]
        for key, wanted in expected.items():
            if key not in self._stored:
                mend = ". If it is tied, set every `tie_word_embeddings` to true" if key == head else ""
                raise ModelError(
                    f"{self.folder} lacks the tensor {key}, which its description calls for{mend}"
                )
            path, _, found, dtype, *_ = self._stored[key]
            if found != wanted or dtype not in STORED_DTYPES:
                raise ModelError(f"{path}: {key} is {dtype} {found}; expected {wanted} in 16 or 32 bits")

        embeddings = self._keys("tok_embeddings.weight")[0]
        for key in sorted(self._stored.keys() - expected.keys()):
            stored = self._stored[key]
            if key == head:
                if not torch.equal(*self._load([head, embeddings])):
                    raise ModelError(f"{self.folder} says that the embeddings are tied, but {head} differs")
            elif self._is_carried(key):
                self.carried[key.removeprefix(CARRIED_PREFIX)] = stored
            elif not key.endswith("rotary_emb.inv_freq"):  # old files store this constant
                raise ModelError(
                    f"{self.folder} holds the tensor {stored.key}, which this architecture has no use for"
                )

"""A model folder in either format: its description, and its tensors one at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..args import Declined, ModelArgs, ModelError, QuantisationError
from ..families.known import FAMILIES, TEXT_PREFIX, new_network, text_prefix
from .hf import QUANTISATION_KEYS, args_from_config, hf_storage, loaded_name
from .native import CARRIED_PREFIX, args_from_params, native_storage
from .quantised import Quantisation, dequantised, read_quantisation, refusal
from .tensors import STORED_DTYPES, Storage, Stored, load, load_as_declared, read_header

MAX_JSON_BYTES = 64 * 2**20
MAX_REFUSAL = 400  # an error message about a config is cut to about this many characters
# ModelOpt, GPTQ and AWQ may describe their work in a file of their own, and leave config.json as it was.
QUANTISATION_FILES = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]
PROCESSOR_FILES = "*processor_config.json"


def read_config(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ModelError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}. Fix it or download it again") from error
    if not isinstance(fields, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return fields


def is_native(folder: Path, chosen: bool | None = None) -> bool:
    """Whether to read Mistral's format. If a folder has both, Hugging Face's wins unless it lacks weights."""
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
    quantisation_of(folder, native)  # first: an unreadable quantisation is refused for any family
    fields = read_config(path)
    with _naming_file(path):
        return args_from_params(fields) if native else args_from_config(fields)


def quantisation_of(folder: Path, native: bool | None = None) -> Quantisation | None:
    """How the weights were published, if not in 16 or 32 bits. Refuses a kind that cannot be read."""
    path = folder / "config.json"
    if is_native(folder, native):
        return None
    for name in QUANTISATION_FILES:
        if (folder / name).is_file():
            raise refusal(folder, f"the method in {name}")
    config = read_config(path)
    with _naming_file(path):
        for part in (config, config.get("text_config") or {}):
            for key in filter(part.get, QUANTISATION_KEYS):
                return read_quantisation(folder, config, key, part[key])
    return None


@contextmanager
def _naming_file(path: Path) -> Iterator[None]:
    """Turns what goes wrong in reading a config into an error that names its file."""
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
    """Cuts the middle from a long message, keeping the field's name at its start and the fix at its end."""
    text = str(error)
    return text if len(text) <= MAX_REFUSAL else f"{text[:120]} ... {text[120 - MAX_REFUSAL :]}"


def weight_file_names(folder: Path, native: bool | None = None) -> list[str]:
    """The weight files' names. Only the index is read, so this works before the weights are downloaded."""
    stem = "consolidated" if is_native(folder, native) else "model"
    index = folder / f"{stem}.safetensors.index.json"
    if (folder / f"{stem}.safetensors").is_file() or not index.is_file():
        return [f"{stem}.safetensors"]
    return shard_names(index)


def shard_names(index: Path) -> list[str]:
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
        # Tensors that we do not run, such as a vision tower's, by Hugging Face's names. Exports copy them.
        self.carried: dict[str, Stored] = {}
        self._check_headers()
        processor_files = folder.glob(PROCESSOR_FILES) if self.args.wrapper else ()
        self.processor_files = {file.name: file.read_bytes() for file in processor_files}  # for exports
        self.dtype = STORED_DTYPES[self._stored[self._table_key("tok_embeddings")].dtype]

    @property
    def token_tables(self) -> list[str]:
        return [name for name in ("tok_embeddings.weight", "output.weight") if name in self.shapes]

    def read(self, name: str) -> Tensor:
        storage = self._storage(name, self.shapes[name])
        return storage.join(self._load(storage.keys))

    def leave_folder(self, hold: Callable[[Path], Path]) -> None:
        """Lets the folder be deleted: unused tensors go into memory, and files are read at `hold(path)`."""

        def held(stored: Stored) -> Stored:
            return stored._replace(path=hold(stored.path), scales=stored.scales and held(stored.scales))

        for key, stored in self.carried.items():
            self.carried[key] = stored._replace(in_memory=load_as_declared(stored).clone())
        self._stored = {key: held(stored) for key, stored in self._stored.items()}

    def write_processor_files(self, folder: Path) -> None:
        for name, content in self.processor_files.items():
            (folder / name).write_bytes(content)

    def _storage(self, name: str, shape: torch.Size) -> Storage:
        if self._native:
            return native_storage(name, shape, self.args)
        return hf_storage(name, shape, self.args, self._stored)

    def _table_key(self, table: str) -> str:
        return self._storage(f"{table}.weight", self.shapes["tok_embeddings.weight"]).keys[0]

    def _load(self, keys: list[str]) -> list[Tensor]:
        return load([self._stored[key] for key in keys])

    def _read_headers(self) -> dict[str, Stored]:
        """The headers of all stored tensors, keyed by the names that transformers gives them once loaded."""
        files = [self.folder / name for name in weight_file_names(self.folder, self._native)]
        stored = {tensor.key: tensor for file in files for tensor in read_header(file)}
        if self.args.wrapper:
            stored = {loaded_name(key): tensor for key, tensor in stored.items()}
        elif not self._native:  # a text model extracted from a multimodal one may still have TEXT_PREFIX
            stored = {key.replace(TEXT_PREFIX, "model."): stored[key] for key in stored}
        quantisation = quantisation_of(self.folder, self._native)
        return dequantised(stored, quantisation) if quantisation else stored

    def _is_carried(self, key: str) -> bool:
        if self._native:
            return key.startswith(CARRIED_PREFIX)
        if self.args.wrapper and not key.startswith((text_prefix(self.args), "lm_head.")):
            return True
        return FAMILIES[self.args.family].ignores(key, self.args)

    def _check_headers(self) -> None:
        storages = [self._storage(name, shape) for name, shape in self.shapes.items()]
        expected = {key: list(storage.shape) for storage in storages for key in storage.keys}
        head = self._table_key("output")
        for key, wanted in expected.items():
            if key not in self._stored:
                fix = ". If it is tied, set every `tie_word_embeddings` to true" if key == head else ""
                raise ModelError(f"{self.folder} lacks the tensor {key}, which its config calls for{fix}")
            path, _, found, dtype, *_ = self._stored[key]
            if found != wanted or dtype not in STORED_DTYPES:
                raise ModelError(f"{path}: {key} is {dtype} {found}; expected {wanted} in 16 or 32 bits")

        for key in sorted(self._stored.keys() - expected.keys()):
            stored = self._stored[key]
            if key == head:
                if not torch.equal(*self._load([head, self._table_key("tok_embeddings")])):
                    raise ModelError(f"{self.folder} says that the embeddings are tied, but {head} differs")
            elif self._is_carried(key):
                self.carried[key.removeprefix(CARRIED_PREFIX)] = stored
            elif not key.endswith("rotary_emb.inv_freq"):  # old files store this constant
                raise ModelError(
                    f"{self.folder} holds the tensor {stored.key}, which this architecture has no use for"
                )

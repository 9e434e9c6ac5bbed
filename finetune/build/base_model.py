"""The base model: where its files are, and the fingerprint by which a resumed run recognises it."""

import hashlib
import json
import logging
import os
import re
import shutil
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from finetune.args import DataArgs, TrainArgs
from finetune.console import NoBar
from finetune.data.tokenize.tokenizer import TOKENIZER_FILES
from finetune.errors import UserError, import_extra, require
from finetune.files import read_json
from finetune.model.args import Declined, ModelArgs, ModelError
from finetune.model.formats.adapters import merged_reader
from finetune.model.formats.hf import refuse_hopeless
from finetune.model.formats.native import params_from_args
from finetune.model.formats.reader import (
    QUANTISATION_FILES,
    WeightReader,
    is_native,
    quantisation_of,
    read_args,
    read_config,
    weight_file_names,
)
from finetune.model.formats.tensors import Tensors, load_as_declared
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank, get_world_size

logger = logging.getLogger(__name__)

LABEL = "finetune.json"  # written by `finetune export`: the export's settings, files and base model
LABEL_VERSION = 1
DESCRIPTION_FILES = [
    "config.json",
    "params.json",
    "generation_config.json",
    "*.safetensors.index.json",
    "*processor_config.json",  # a vision model's preprocessing settings, which exports copy
    *QUANTISATION_FILES,
    LABEL,
]
# Keys of a run's stored fingerprints. They must never be reworded.
BASE = "base weights"
TOWERS = "weights of the base's other towers"

# --- From `model_id_or_path` to a folder. Weights are downloaded last, once all else has been checked.


@dataclass
class ModelSource:
    name: str  # the Hub id, or the folder's absolute path
    folder: Path
    commit: str | None  # the Hub commit; None for a local folder
    args: ModelArgs
    native: bool | None = None  # whether to read Mistral's format or Hugging Face's. None: detect it

    @property
    def backend(self) -> str:
        return "transformers" if self.args.is_fallback else "own"

    def open_weights(self) -> WeightReader:
        with as_user_errors():
            files = weight_file_names(self.folder, self.native)
            missing = [name for name in files if not (self.folder / name).exists()]
            if self.commit and missing:
                download(self.name, self.commit, missing)
            if self.args.is_fallback:
                from finetune.model.fallback.files import FallbackReader

                return FallbackReader(self.folder, self.args)
            return WeightReader(self.folder, self.native)


def find_model(
    model_id_or_path: str | Path, commit: str | None = None, backend: str = "own", fingerprint: str = ""
) -> ModelSource:
    """Finds a folder or Hub model at any revision `commit`. `fingerprint` is a stored run's base digest."""
    name, folder = str(model_id_or_path), Path(model_id_or_path).expanduser()
    require(bool(name), "model_id_or_path", "is missing. Give a model folder or a Hub id")
    if folder.is_dir():
        name, commit = str(folder.resolve()), None
    else:
        require(_is_hub_id(name), "model_id_or_path", f"is {name}, which is neither a folder nor a Hub id")
        folder = download(name, commit, [*DESCRIPTION_FILES, *TOKENIZER_FILES])
        commit = folder.name

    def source(native: bool) -> ModelSource:
        with as_user_errors():
            return ModelSource(name, folder, commit, _describe(folder, native, backend), native)

    def needs_download(native: bool) -> bool:
        return not any(folder.glob("consolidated*.safetensors" if native else "model*.safetensors"))

    if not ((folder / "config.json").is_file() and (folder / "params.json").is_file()):
        return source(is_native(folder))
    # The model is in both formats. A stored run goes on with the one that gives its fingerprint.
    usual = _is_native_on_hub(name, commit, folder) if commit else is_native(folder)
    if fingerprint:
        for native in sorted((usual, not usual), key=needs_download):
            with suppress(UserError):
                base = source(native).open_weights()
                if base_digest(base.args, tensor_sums(base, base.shapes)) == fingerprint:
                    return source(native)
    return source(usual)


def _is_native_on_hub(repo_id: str, commit: str, folder: Path) -> bool:
    """Whether to read Mistral's format. Asks the Hub, as the cached `folder` may lack some of the files."""
    if (folder / "model.safetensors.index.json").is_file() or (folder / "model.safetensors").is_file():
        return False
    from huggingface_hub import file_exists

    try:
        return not file_exists(repo_id, "model.safetensors", revision=commit)
    except Exception:  # offline, where only what the cache holds can be read
        return is_native(folder)


def _describe(folder: Path, native: bool, backend: str) -> ModelArgs:
    """The model's architecture. With `backend: auto`, transformers gets those that our families decline."""
    purpose = "`backend: transformers`"
    if backend != "transformers":
        try:
            return read_args(folder, native)
        except Declined as error:
            if backend == "own" or native:
                raise
            purpose = f"{error}.\nRunning it through transformers"

    path = folder / "config.json"
    is_hf = path.is_file() and not native
    require(is_hf, "backend", f"is transformers, but {folder} is not in Hugging Face's format")
    quantisation_of(folder, native=False)  # called only to refuse an unsupported quantisation
    fields = read_config(path)
    try:
        refuse_hopeless(fields)
        # Importing our own module fails if the installed transformers is too old.
        for module in ("transformers", "finetune.model.fallback.files"):
            import_extra(module, "transformers", purpose)
        from finetune.model.fallback.network import describe

        return describe(fields)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name).exists()


def revision_to_use(args: TrainArgs, hub_commit: str | None = None) -> str | None:
    """The Hub revision to load. A resumed run pins `hub_commit`, which its first start resolved."""
    if Path(args.model_id_or_path).expanduser().is_dir():
        require(not args.model_revision, "model_revision", "is for a Hub id, not a folder. Remove it")
    return hub_commit or args.model_revision or None


def described_folder(model_id_or_path: str, commit: str | None) -> Path:
    """The model's folder. From the Hub, only the small files that say what it is are fetched."""
    if _is_hub_id(model_id_or_path):
        return download(model_id_or_path, commit, ["model_index.json", "config.json", "params.json", LABEL])
    return Path(model_id_or_path).expanduser()


def is_pipeline(model_id_or_path: str, commit: str | None = None) -> bool:
    """Whether it names a diffusers pipeline, in a folder or on the Hub."""
    return (described_folder(model_id_or_path, commit) / "model_index.json").is_file()


def trains_diffusion(model_id_or_path: str, data: DataArgs, hub_commit: str | None = None) -> bool:
    """Whether the model is a diffusers pipeline. If not, refuses the settings that only diffusion has."""
    if is_pipeline(model_id_or_path, hub_commit):
        return True
    problem = "is for diffusion, but `model_id_or_path` is not a pipeline with a model_index.json"
    require(not data.dataset_config, "data.dataset_config", problem)
    require(data.precompute, "data.precompute", problem)
    return False


def download(repo_id: str, commit: str | None, patterns: Sequence[str]) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download

    # The client locks each file, so of the ranks that share a cache, one downloads it and the rest wait.
    bar = None if any(pattern.endswith(".safetensors") for pattern in patterns) else NoBar
    try:
        return Path(
            str(snapshot_download(repo_id, revision=commit, allow_patterns=list(patterns), tqdm_class=bar))
        )
    except Exception as error:  # huggingface_hub lets OS and HTTP errors through, as well as its own
        reason = str(error).strip().partition("\n")[0]
        settings = "`model_id_or_path` and `model_revision`" if commit else "`model_id_or_path`"
        raise UserError(
            f"There is no folder {repo_id}, and the Hub did not give that model ({reason}). "
            f"Check {settings}; for a gated model, accept its licence and set HF_TOKEN"
        ) from error


@contextmanager
def as_user_errors() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise UserError(str(error)) from error


# --- The fingerprint by which a run or an export recognises its base model.


class BaseFingerprint(NamedTuple):
    digests: dict[str, str]  # hashes of the weights, keyed by BASE and TOWERS. Empty if unknown
    backend: str = "own"  # needed to recompute the hashes, as tensor names differ by backend
    commit: str | None = None  # the base model's Hub commit, if it came from the Hub


def sum_of(tensor: Tensor) -> int:
    """The CRC-32 of the tensor's bytes."""
    return zlib.crc32(tensor.contiguous().flatten().view(torch.uint8).numpy().data)


def tensor_sums(base: Tensors, names: Iterable[str]) -> dict[str, int]:
    return {name: sum_of(base.read(name)) for name in names}


def base_digest(args: ModelArgs, sums: dict[str, int]) -> str:
    described = json.dumps([params_from_args(args), sums], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()


def base_fingerprints(base: WeightReader) -> dict[str, str]:
    """Checksums of the base model's weights. Call it on every rank, since each reads a share of them."""
    own = slice(get_rank(), None, get_world_size())
    with fail_on_all_ranks():
        own_sums = tensor_sums(base, sorted(base.shapes)[own])
        own_carried = {key: sum_of(load_as_declared(base.carried[key])) for key in sorted(base.carried)[own]}

    def gathered(part: dict[str, int]) -> dict[str, int]:
        return {name: value for each in from_all_ranks(part) for name, value in each.items()}

    towers = sum(gathered(own_carried).values())  # vision towers and the like; omits names, which vary
    return {BASE: base_digest(base.args, gathered(own_sums)), TOWERS: str(towers)}


def read_label(folder: Path) -> dict[str, Any]:
    """An export's finetune.json, validated. Empty if `folder` is not one of our exports."""
    label = read_json(folder / LABEL)
    if "stamp" not in label:  # the file is missing, or another program's
        return {}
    match label:
        case {"base": {"digests": dict(digests), "backend": str(backend), "commit": commit}}:
            known = {name: digests[name] for name in (BASE, TOWERS) if name in digests}
            label["base"] = BaseFingerprint(known, backend, commit)
    is_valid = (
        label.get("version") == LABEL_VERSION
        and isinstance(label.get("settings"), dict)
        and ("base" not in label or isinstance(label["base"], BaseFingerprint))
        and label.get("dtype") in (None, "float16", "float32")
    )
    if not is_valid:
        raise UserError(f"{folder / LABEL} is damaged, or from a newer release. Upgrade lean-finetune")
    return label


# --- The base model as it was when the run started, for checkpoints that hold a whole model.

Writer = Callable[[Callable[[str], Tensor]], None]  # writes a model, given a reader of tensors by name


class Base(Tensors, Protocol):
    folder: Path

    def leave_folder(self, hold: Callable[[Path], Path], /) -> None:
        """Stops relying on `folder`: each weight file is from now on read at `hold(its path)`."""


class Overwritten(Exception):
    """A file of the base was written to in place, so what it held is gone."""


class HeldBase:
    """Keeps the untrained tensors readable, even if their folder is renamed, replaced or deleted.

    Under LoRA they are the whole model, so they stay on disk and each is checked when it is read.
    A full fine-tune leaves only a few, which are copied.
    """

    def __init__(self, base: Base, model: nn.Module, is_lora: bool) -> None:
        self.base = base
        self.shapes = base.shapes
        self._held: dict[Path, Path] = {}
        base.leave_folder(self._hold if is_lora else Path)
        trained = {name for name, param in model.named_parameters() if param.requires_grad}
        frozen = [name for name in base.shapes if name not in trained]
        self._sums = tensor_sums(base, frozen) if is_lora else {}
        self._copies = {} if is_lora else {name: base.read(name).clone() for name in frozen}

    def _hold(self, path: Path) -> Path:
        """A path that keeps working after the file is renamed or deleted, as it names an open descriptor."""
        if path not in self._held:
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._held[path] = Path(f"/dev/fd/{descriptor}")
        return self._held[path]

    def read(self, name: str) -> Tensor:
        if name in self._copies:
            return self._copies[name]
        try:
            tensor = self.base.read(name).clone()  # cloned, or it would stay memory-mapped to the file
        except (OSError, SafetensorError, RuntimeError, ValueError) as error:
            raise Overwritten from error
        if tensor.shape != self.shapes[name] or sum_of(tensor) != self._sums[name]:
            raise Overwritten
        return tensor

    def write_whole(
        self, folder: Path, write: Writer, trained: Tensors, scaling: float, token_ids: list[int]
    ) -> bool:
        """Has `write` fill a new `folder` with the merged model. If the base is lost, leaves no folder."""
        folder.mkdir()
        try:
            write(merged_reader(trained, self, scaling, token_ids))
        except Overwritten:
            shutil.rmtree(folder)
            logger.warning(
                f"The base model in {self.base.folder} was overwritten during the run, so this checkpoint "
                "holds only the adapter. Restore the base before you use or resume it"
            )
            return False
        return True

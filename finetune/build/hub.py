"""From `model_id_or_path` to a folder. Weights are fetched last, once all else has been checked."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from finetune.args import require
from finetune.data.tokenize.tokenizer import TOKENIZER_FILES
from finetune.data_args import DataArgs
from finetune.errors import SettingError, UserError
from model.args import ModelArgs, ModelError
from model.formats.reader import QUANTISATION_FILES, WeightReader, read_args, weight_file_names

DESCRIPTION_FILES = ["config.json", "params.json", "generation_config.json", "*.safetensors.index.json"]
DESCRIPTION_FILES += ["*processor_config.json"]  # of a vision wrapper, for exports to hand on
DESCRIPTION_FILES += QUANTISATION_FILES


@dataclass
class ModelSource:
    name: str  # the Hub id, or the folder's absolute path
    folder: Path
    commit: str | None  # on the Hub
    args: ModelArgs

    def open_weights(self) -> WeightReader:
        with as_user_errors():
            missing = [name for name in weight_file_names(self.folder) if not (self.folder / name).exists()]
            if self.commit and missing:
                download(self.name, self.commit, missing)
            return WeightReader(self.folder)


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name).exists()


def is_pipeline(model_id_or_path: str, commit: str | None = None) -> bool:
    """Whether it names a diffusers pipeline, in a folder or on the Hub."""
    folder = Path(model_id_or_path).expanduser()
    if _is_hub_id(model_id_or_path):
        folder = download(model_id_or_path, commit, ["model_index.json", "config.json", "params.json"])
    return (folder / "model_index.json").is_file()


def find_model(model_id_or_path: str | Path, commit: str | None = None) -> ModelSource:
    name, folder = str(model_id_or_path), Path(model_id_or_path).expanduser()
    if not name:
        raise SettingError("model_id_or_path", "is missing. Give a model folder or a Hub id")
    if folder.is_dir():
        name, commit = str(folder.resolve()), None
    elif _is_hub_id(name):
        folder = download(name, commit, [*DESCRIPTION_FILES, *TOKENIZER_FILES])
        commit = folder.name
    else:
        raise SettingError("model_id_or_path", f"is {name}, which is neither a folder nor a Hub id")
    with as_user_errors():
        return ModelSource(name, folder, commit, read_args(folder))


class _NoBar(tqdm):
    """For the small files, which are looked up at every start."""

    def __init__(self, *args: Any, name: str = "", **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def download(repo_id: str, commit: str | None, patterns: Sequence[str]) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download

    # The client locks each file, so of the ranks that share a cache, one downloads it and the rest wait.
    bar = None if any(pattern.endswith(".safetensors") for pattern in patterns) else _NoBar
    try:
        return Path(
            str(snapshot_download(repo_id, revision=commit, allow_patterns=list(patterns), tqdm_class=bar))
        )
    except Exception as error:  # the client raises its own, the operating system's and its HTTP library's
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"There is no folder {repo_id}, and the Hub did not give that model ({reason}). "
            "Check `model_id_or_path`; for a gated model, accept its licence and set HF_TOKEN"
        ) from error


@contextmanager
def as_user_errors() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise UserError(str(error)) from error


def trains_diffusion(model_id_or_path: str, data: DataArgs, hub_commit: str | None = None) -> bool:
    if is_pipeline(model_id_or_path, hub_commit):
        return True
    problem = "is for diffusion, but `model_id_or_path` is not a pipeline with a model_index.json"
    require(not data.dataset_config, "data.dataset_config", problem)
    require(data.precompute, "data.precompute", problem)
    return False

"""From `model_id_or_path` to a folder. Weights are fetched last, once all else has been checked."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs, require
from finetune.build.fingerprint import BASE, TOWERS, BaseFingerprint
from finetune.data.no_bar import NoBar
from finetune.data.tokenize.tokenizer import TOKENIZER_FILES
from finetune.data_args import DataArgs
from finetune.errors import SettingError, UserError
from finetune.json_file import read_json
from model.args import Declined, ModelArgs, ModelError
from model.formats.reader import QUANTISATION_FILES, WeightReader, is_native, read_args, weight_file_names

LABEL = "finetune.json"  # in an export
LABEL_VERSION = 1
DESCRIPTION_FILES = ["config.json", "params.json", "generation_config.json", "*.safetensors.index.json"]
DESCRIPTION_FILES += ["*processor_config.json"]  # of a vision model, for exports to hand on
DESCRIPTION_FILES += [*QUANTISATION_FILES, LABEL]


@dataclass
class ModelSource:
    name: str  # the Hub id, or the folder's absolute path
    folder: Path
    commit: str | None  # on the Hub
    args: ModelArgs
    native: bool | None = None  # whether it is read in Mistral's format. None: as the folder suggests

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
                from model.fallback.reader import FallbackReader

                return FallbackReader(self.folder, self.args)
            return WeightReader(self.folder, self.native)


def read_label(folder: Path) -> dict[str, Any]:
    """What an export says of its model. Empty if `folder` is no export."""
    label = read_json(folder / LABEL)
    if "stamp" not in label:  # there is none, or it is another program's
        return {}
    match label:
        case {"base": {"digests": dict(digests), "backend": str(backend), "commit": commit}}:
            known = {name: digests[name] for name in (BASE, TOWERS) if name in digests}
            label["base"] = BaseFingerprint(known, backend, commit)
    is_sound = (
        label.get("version") == LABEL_VERSION
        and isinstance(label.get("settings"), dict)
        and ("base" not in label or isinstance(label["base"], BaseFingerprint))
        and label.get("dtype") in (None, "float16", "float32")
    )
    if not is_sound:
        raise UserError(f"{folder / LABEL} is damaged, or from a newer release. Upgrade lean-finetune")
    return label


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name).exists()


def revision_to_use(args: TrainArgs, hub_commit: str | None = None) -> str | None:
    """`hub_commit` is what the revision came to at a run's first start."""
    is_folder = Path(args.model_id_or_path).expanduser().is_dir()
    require(
        not (args.model_revision and is_folder), "model_revision", "is for a Hub id, not a folder. Remove it"
    )
    return hub_commit or args.model_revision or None


def is_pipeline(model_id_or_path: str, commit: str | None = None) -> bool:
    """Whether it names a diffusers pipeline, in a folder or on the Hub."""
    folder = described_folder(model_id_or_path, commit)
    return (folder / "model_index.json").is_file()


def described_folder(model_id_or_path: str, commit: str | None) -> Path:
    """The model's folder. From the Hub, only the small files that say what it is are fetched."""
    if _is_hub_id(model_id_or_path):
        return download(model_id_or_path, commit, ["model_index.json", "config.json", "params.json", LABEL])
    return Path(model_id_or_path).expanduser()


def find_model(
    model_id_or_path: str | Path, commit: str | None = None, backend: str = "own", fingerprint: str = ""
) -> ModelSource:
    """`commit` may be any revision. `fingerprint` is that of the base weights of a stored run."""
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

    def source(native: bool) -> ModelSource:
        with as_user_errors():
            return ModelSource(name, folder, commit, _describe(folder, native, backend), native)

    native = is_native(folder)
    if (folder / "config.json").is_file() and (folder / "params.json").is_file():
        from finetune.build.two_formats import is_native_on_hub, stored_format

        if commit:
            native = is_native_on_hub(name, commit, folder)
        if fingerprint:
            native = stored_format(fingerprint, folder, native, lambda native: source(native).open_weights())
    return source(native)


def _describe(folder: Path, native: bool, backend: str) -> ModelArgs:
    declined = ""
    if backend != "transformers":
        try:
            return read_args(folder, native)
        except Declined as error:
            if backend == "own" or native:
                raise
            declined = str(error)
    from finetune.build.backend import describe_for_transformers

    return describe_for_transformers(folder, native, declined)


def download(repo_id: str, commit: str | None, patterns: Sequence[str]) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download

    # The client locks each file, so of the ranks that share a cache, one downloads it and the rest wait.
    bar = None if any(pattern.endswith(".safetensors") for pattern in patterns) else NoBar
    try:
        return Path(
            str(snapshot_download(repo_id, revision=commit, allow_patterns=list(patterns), tqdm_class=bar))
        )
    except Exception as error:  # the client raises its own, the operating system's and its HTTP library's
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


def trains_diffusion(model_id_or_path: str, data: DataArgs, hub_commit: str | None = None) -> bool:
    if is_pipeline(model_id_or_path, hub_commit):
        return True
    problem = "is for diffusion, but `model_id_or_path` is not a pipeline with a model_index.json"
    require(not data.dataset_config, "data.dataset_config", problem)
    require(data.precompute, "data.precompute", problem)
    return False

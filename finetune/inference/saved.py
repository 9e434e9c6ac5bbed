"""What PATH means: a run folder, a checkpoint, an export, a model folder or a Hub id."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from finetune.args import TEXT_SETTINGS, PreferenceArgs, TrainArgs
from finetune.build.base_model import (
    BASE,
    TOWERS,
    BaseFingerprint,
    ModelSource,
    as_user_errors,
    base_fingerprints,
    find_model,
    read_label,
)
from finetune.data.tokenize.tokenizer import TOKENIZER_FILES, Tokenizer, load_tokenizer
from finetune.errors import UserError
from finetune.files import read_json
from finetune.model.formats.adapters import adapted_reader
from finetune.model.formats.reader import WeightReader, weight_file_names
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank
from finetune.run.record import MANIFEST, NEEDED_DTYPE, RECORD, STARTED_IN, chosen_checkpoint, read_manifest
from finetune.tasks.trained_replies import TrainedReplies, read_trained_replies
from finetune.vision.markers import open_vision

logger = logging.getLogger(__name__)


@dataclass
class Origin:
    """The run that wrote a model. `record` is its run.json, and is empty for any other model."""

    record: dict[str, Any]
    run_dir: Path | None  # where the run is now, if the checkpoint still lies in it
    checkpoint: Path  # the folder above the weights' folder

    @property
    def settings(self) -> dict[str, Any]:
        return self.record.get("settings", {})

    @property
    def folders(self) -> list[Path]:
        """Folders that the run's relative paths may start from: its working directory, then and now."""
        started_in = self.record.get("extra", {}).get(STARTED_IN)
        folders = [Path(started_in)] if started_in else []
        written = Path(self.settings.get("run_dir", "")).parts
        now = self.run_dir.parts if self.run_dir else ()
        depth = len(now) - len(written)
        if depth > 0 and now[depth:] == written:
            folders.append(Path(*now[:depth]))
        return [folder for folder in folders if folder.is_dir()]

    def follow_move(self, place: Any) -> Any:
        """The new path of a data file kept in a run folder that moved, as `fit`'s are. Otherwise `place`."""
        if not (self.run_dir and place and isinstance(place, str)):
            return place
        written = Path(place).expanduser()
        was_inside = written.parent == Path(self.settings["run_dir"]).expanduser()
        moved = self.run_dir / written.name
        return str(moved) if was_inside and moved.is_file() else place

    def base_folder(self, stored: str) -> str:
        """Finds a base model that was a local folder. `stored` is its absolute path, if that was saved."""
        written = Path(self.settings["model_id_or_path"]).expanduser()
        if written.is_absolute():
            return stored or str(written)
        places = [Path(stored)] if stored else []
        places += [folder / written for folder in (*self.folders, Path.cwd())]
        return str(next(filter(Path.is_dir, places), places[0]))


def report_other_base(name: str, is_given: bool) -> None:
    """Reports a base model that is not the run's: a warning if --base named it, and otherwise an error."""
    problem = f"{name} is not the model that this run was tuned from: its weights or its config differ"
    if not is_given:
        raise UserError(f"{problem}. Name the right one with --base, or this one to use it regardless")
    logger.warning(f"{problem}. Going on, as --base names it")


class Weights(NamedTuple):
    stored: WeightReader
    read: Callable[[str], Tensor]  # with the adapter merged in, if there is one
    adapter: Path | None = None  # the adapter that `read` merges in


@dataclass
class SavedModel:
    whole: ModelSource | None  # a complete model, as opposed to an adapter that needs a base
    adapter: Path | None  # the adapter's folder, in PEFT's format
    base_name: str  # empty if unknown
    base_commit: str | None
    settings: TrainArgs  # the run's, with what the command line changed
    date: str  # the date that the run gave its chat template
    origin: Origin
    base_fingerprint: BaseFingerprint  # identifies the base model that this one was tuned from
    is_base_given: bool  # whether --base named the base
    needed_dtype: str  # the dtype to load in, if a coarser one would round the training away. Else empty
    has_base_template: bool  # use the base's template, as `--chat_template ""` asks
    replies: TrainedReplies | None  # None for a model that we did not tune, or from an earlier release
    is_as_trained: bool = True  # false if the base is not the run's, or the weights were rounded

    @cached_property
    def base(self) -> ModelSource:
        return self._find_base(self.settings.backend)

    def _find_base(self, backend: str) -> ModelSource:
        if not self.base_name:
            raise UserError("PATH does not say which model it was tuned from. Name that with --base")
        # The fingerprint picks between a repo's two weight formats. Skip it for a Hub id given as --base,
        # where a mismatch would download both.
        may_be_same = not self.is_base_given or Path(self.base_name).expanduser().is_dir()
        fingerprint = self.base_fingerprint.digests.get(BASE, "") if may_be_same else ""
        try:
            return find_model(self.base_name, self.base_commit, backend, fingerprint)
        except UserError as error:
            raise UserError(f"Cannot open the base model. If it has moved, give --base. ({error})") from error

    def base_on_disk(self) -> WeightReader | None:
        """The base's weights. None if the base has gone, or they would have to be downloaded."""
        with suppress(UserError), as_user_errors():
            base = self.base
            if all((base.folder / name).exists() for name in weight_file_names(base.folder, base.native)):
                return base.open_weights()
        return None

    def prefer_adapter(self) -> None:
        """Uses base plus adapter instead of their rounded merge, where possible. Call it on every rank."""
        if not (self.whole and self.adapter):
            return
        is_on_disk = all(from_all_ranks(self.base_on_disk() is not None))
        if self.is_base_given or (is_on_disk and self._has_own_base()):
            self.whole = None
        elif self.origin.settings.get("param_dtype") != "float32":
            self.is_as_trained = False
            logger.warning(
                "The run's base model is not on this disk, so its merged weights are used. They are rounded "
                "to 16 bits, which can undo a short run. To use the adapter, name the base with --base"
            )

    def check_base(self) -> None:
        """Refuses a base that is not the run's, or warns if --base named it. Call it on every rank."""
        is_own = self._has_own_base()
        with fail_on_all_ranks():
            if not is_own:
                report_other_base(self.base.name, self.is_base_given)
        if not (is_own or self.whole):
            self.is_as_trained = False
            self.base_fingerprint = self._found_fingerprint

    def _has_own_base(self) -> bool:
        stored = self.base_fingerprint.digests
        return all(self._found_fingerprint.digests[name] == stored[name] for name in stored)

    @cached_property
    def _found_fingerprint(self) -> BaseFingerprint:
        """The fingerprint of the base that is in use. Each rank hashes a part of the weights."""
        stored = self.base_fingerprint
        with fail_on_all_ranks():
            base = self.base
            if base.backend != stored.backend:  # each backend has its own fingerprint of a model
                with suppress(UserError):  # if the run's backend cannot open it, it is another model
                    base = self._find_base(stored.backend)
            weights = None if base.commit and base.commit == stored.commit else base.open_weights()
        return BaseFingerprint(base_fingerprints(weights), base.backend, base.commit) if weights else stored

    def tokenizer(self) -> Tokenizer:
        own = self.whole.folder if self.whole else self.adapter
        has_files = self.whole or (own and any(any(own.glob(name)) for name in TOKENIZER_FILES))
        folder = own if own and has_files and not self.has_base_template else self.base.folder
        settings = self.settings
        split = settings.data.instruct.dynamic_chunk_fn_call
        source, vision = self.whole, None
        with suppress(UserError):  # an adapter can be exported without its base
            source = source or self.base
        if source:
            vision = open_vision(source.folder, source.args, source.name, settings.data.image_size)
        template, kwargs = settings.chat_template, settings.chat_template_kwargs
        return load_tokenizer(folder, template, kwargs, self.date, split, vision)

    def tuned_weights(self) -> Weights:
        return _with_adapter((self.whole or self.base).open_weights(), None if self.whole else self.adapter)

    def base_weights(self, adapter: Path | None = None) -> Weights:
        stored = self.base.open_weights()
        if self.whole and stored.shapes != self.whole.open_weights().shapes:
            raise UserError(f"{self.base_name} differs in shape from the tuned model. Correct --base")
        return _with_adapter(stored, adapter)


def _with_adapter(stored: WeightReader, adapter: Path | None) -> Weights:
    with as_user_errors():
        return Weights(stored, adapted_reader(adapter, stored) if adapter else stored.read, adapter)


def open_saved(path: str, base: str = "", overrides: Mapping[str, str] | None = None) -> SavedModel:
    """Reads what describes the model, and loads no weights. `overrides` are settings that the user gave."""
    given = overrides or {}
    folder = _weights_folder(path)
    checkpoint = folder.parent
    if get_rank() == 0 and (checkpoint / MANIFEST).is_file():
        _require_intact_weights(checkpoint)
    adapter = checkpoint / "peft" if folder.name == "consolidated" else folder
    has_adapter = (adapter / "adapter_config.json").is_file()
    has_native_adapter = (folder / "lora.safetensors").is_file()
    if has_native_adapter and not has_adapter:
        raise UserError(f"{folder} holds only lora.safetensors. Give the whole checkpoint, or its peft/")

    is_in_run = folder.match("checkpoints/checkpoint_*/*") and (folder.parents[2] / "args.yaml").is_file()
    run_dir = folder.parents[2] if is_in_run else None
    record = read_json(checkpoint / RECORD) or (read_json(run_dir / "run.json") if run_dir else {})
    origin = Origin(record, run_dir, checkpoint)
    settings = _settings(run_dir, given, origin.settings)
    if settings.backend == "auto":
        settings.backend = origin.settings.get("backend", "auto")
    revision = settings.model_revision if "model_revision" in given else None
    if revision and folder.is_dir() and (not base or Path(base).expanduser().is_dir()):
        raise UserError("--model_revision is for a Hub id, given as PATH or as --base. Remove it")

    whole = None
    if not (has_adapter and (adapter == folder or has_native_adapter)):
        whole = find_model(folder if folder.is_dir() else path, revision, settings.backend)
    label = {} if record else read_label(whole.folder if whole else folder)  # an export's finetune.json
    if label:
        settings = _settings(None, given, label["settings"])

    config = read_json(adapter / "adapter_config.json")
    base_name = config.get("base_model_name_or_path") or ""
    commit = record.get("hub_commit") or config.get("revision")
    if base:
        base_name, commit = base, revision if folder.is_dir() else None
    elif origin.settings and not commit:
        base_name = origin.base_folder(base_name)
    base_name = base_name or origin.settings.get("model_id_or_path") or settings.model_id_or_path
    digests = {name: each for name, each in record.get("fingerprints", {}).items() if name in (BASE, TOWERS)}
    fingerprint = BaseFingerprint(digests, origin.settings.get("backend", "own"), record.get("hub_commit"))
    return SavedModel(
        whole,
        adapter if has_adapter else None,
        base_name,
        commit,
        settings,
        record.get("date", ""),
        origin,
        label.get("base", fingerprint),
        is_base_given=bool(base),
        needed_dtype=label.get("dtype") or record.get("extra", {}).get(NEEDED_DTYPE, ""),
        has_base_template=bool(base_name) and given.get("chat_template") == "",
        replies=read_trained_replies((label or record.get("extra", {})).get("replies"), folder),
    )


def _weights_folder(path: str) -> Path:
    """The folder that holds PATH's weights. For a Hub id, the returned path does not exist."""
    folder = Path(path).expanduser().resolve()
    may_be_hub_id = re.fullmatch(r"\w[^/]*(/[^/]+)?", path)
    if not path or folder.is_file() or not (folder.exists() or may_be_hub_id):
        raise UserError(f"`{path}` is not a run folder, a checkpoint, a model folder or a Hub id")
    is_run = (folder / "args.yaml").is_file()
    best = read_json(folder / "sweep.json").get("best")
    if best and not is_run:
        raise UserError(f"{path} holds a sweep. Name one of its runs: the best is {Path(path) / best}")
    if (folder / "cv.json").is_file() and not is_run:
        raise UserError(f"{path} holds the folds of `cv`. Name one, such as {Path(path) / 'fold_1'}")
    if best:
        logger.warning(f"{path} means its own run, and not the best of the sweep in it, {Path(path) / best}")
    if is_run or any(folder.glob("checkpoints/checkpoint_*/consolidated")):
        folder = chosen_checkpoint(folder / "checkpoints")
        logger.info(f"Using {folder}")
    if (folder / "diffusers").is_dir() or (folder / "model_index.json").is_file():
        raise UserError(f"{folder} is a diffusion model, which only `finetune generate` takes")
    return folder / "consolidated" if (folder / "consolidated").is_dir() else folder


def _settings(run_dir: Path | None, given: Mapping[str, str], stored: Mapping[str, Any]) -> TrainArgs:
    """The settings of args.yaml, overridden by the checkpoint's prompt settings, and then by `given`."""
    stored_loss = stored.get("preference.loss", "")
    loss = given.get("preference.loss", stored_loss)
    # Blank the answer columns that do not apply: `completion` for pairs, or else `chosen` and `rejected`.
    unfitting = ["completion"] if loss else ["chosen", "rejected"]
    columns = {key.removeprefix("data.columns."): stored[key] for key in stored if "data.columns." in key}
    columns = {ours: "" if ours in unfitting else theirs for ours, theirs in columns.items()}

    # The saved template already holds the run's choices, and this machine may prefer another dtype.
    overrides: dict[str, Any] = {"data": {"columns": columns}, "chat_template": "", "param_dtype": "auto"}
    if stored:
        overrides |= {key: stored.get(key, "") for key in TEXT_SETTINGS}
        overrides["data.spellings"] = stored.get("data.spellings", [])
        overrides["data.image_size"] = stored.get("data.image_size", 0)
    # The run's preference settings apply only to its own loss. With another loss, use the defaults.
    for name, default in asdict(PreferenceArgs()).items():
        key = f"preference.{name}"
        overrides[key] = stored.get(key, default) if loss == stored_loss else default
    if not run_dir:
        overrides["seq_len"] = 8192
    settings = TrainArgs.load(run_dir / "args.yaml" if run_dir else None, {**overrides, **given})
    if not any(key.startswith("chat_template_kwargs") for key in given):
        settings.chat_template_kwargs = {}
    return settings


def _require_intact_weights(checkpoint: Path) -> None:
    manifest = read_manifest(checkpoint)
    for name in manifest.files:
        is_used = name.endswith(".safetensors") or name == RECORD
        if is_used and (checkpoint / name).exists() and not manifest.holds(checkpoint, name):
            raise UserError(f"{checkpoint / name} is damaged. Copy it again, or give an earlier checkpoint")

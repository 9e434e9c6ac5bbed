"""What PATH means: a run folder, a checkpoint or a part of one, an adapter, a model folder or a Hub id."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from finetune.args import TrainArgs
from finetune.config import load_config
from finetune.data.tokenize import TOKENIZER_FILES, Tokenizer, load_tokenizer
from finetune.data.vocabulary import read_json
from finetune.errors import UserError
from finetune.hub import ModelSource, find_model
from finetune.inference.peft_adapter import adapted_reader
from model.files import WeightReader

logger = logging.getLogger(__name__)


class Weights(NamedTuple):
    stored: WeightReader
    read: Callable[[str], Tensor]  # with the adapter merged in, if there is one


@dataclass
class SavedModel:
    whole: ModelSource | None  # a model that needs no base
    adapter: Path | None  # in PEFT's format
    base_name: str  # empty if unknown
    base_commit: str | None
    settings: TrainArgs  # the run's, with what the command line changed
    date: str  # the one that the run gave its template

    @cached_property
    def base(self) -> ModelSource:
        if not self.base_name:
            raise UserError("PATH does not say which model it was tuned from. Name that with --base")
        try:
            return find_model(self.base_name, self.base_commit)
        except UserError as error:
            raise UserError(f"Cannot open the base model. If it has moved, give --base. ({error})") from error

    def tokenizer(self) -> Tokenizer:
        if self.whole:
            folder = self.whole.folder
        elif self.adapter and any(file for name in TOKENIZER_FILES for file in self.adapter.glob(name)):
            folder = self.adapter
        else:
            folder = self.base.folder
        settings = self.settings
        split = settings.data.instruct.dynamic_chunk_fn_call
        return load_tokenizer(folder, settings.chat_template, settings.chat_template_kwargs, self.date, split)

    def tuned_weights(self) -> Weights:
        stored = (self.whole or self.base).open_weights()
        if self.adapter and not self.whole:
            return Weights(stored, adapted_reader(self.adapter, stored))
        return Weights(stored, stored.read)

    def base_weights(self) -> Weights:
        stored = self.base.open_weights()
        if self.whole and stored.shapes != self.whole.open_weights().shapes:
            raise UserError(f"{self.base_name} differs in shape from the tuned model. Correct --base")
        return Weights(stored, stored.read)


def open_saved(path: str, base: str = "", overrides: Mapping[str, str] | None = None) -> SavedModel:
    folder = Path(path).expanduser().resolve()
    if not path or folder.is_file() or (not folder.exists() and not re.fullmatch(r"\w[^/]*(/[^/]+)?", path)):
        raise UserError(f"`{path}` is not a run folder, a checkpoint, a model folder or a Hub id")
    if (folder / "args.yaml").is_file() or any(folder.glob("checkpoints/checkpoint_*/consolidated")):
        folder = _chosen_checkpoint(folder)
        logger.info(f"Using {folder}")
    if (folder / "consolidated").is_dir():
        folder /= "consolidated"
    adapter = folder.parent / "peft" if folder.name == "consolidated" else folder
    has_adapter = (adapter / "adapter_config.json").is_file()
    only_native_adapter = (folder / "lora.safetensors").is_file()
    if only_native_adapter and not has_adapter:
        raise UserError(f"{folder} holds only lora.safetensors. Give the whole checkpoint, or its peft/")
    needs_base = has_adapter and (adapter == folder or only_native_adapter)
    whole = None if needs_base else find_model(folder if folder.is_dir() else path)

    run = folder.parents[2] if folder.match("checkpoints/checkpoint_*/*") else None
    if run and (run / "args.yaml").is_file():
        record, file = read_json(run / "run.json"), run / "args.yaml"
    else:
        record, file = {}, Path(__file__).with_name("defaults.yaml")
    # The saved template already holds the run's choices, and this machine may prefer another dtype.
    overrides = {"chat_template": "", "param_dtype": "auto", **(overrides or {})}
    settings = load_config(file, overrides)
    if not any(key.startswith("chat_template_kwargs") for key in overrides):
        settings.chat_template_kwargs = {}

    config = read_json(adapter / "adapter_config.json")
    base_name = base or config.get("base_model_name_or_path") or settings.model_id_or_path
    commit = None if base else record.get("hub_commit") or config.get("revision")
    return SavedModel(
        whole, adapter if has_adapter else None, base_name, commit, settings, record.get("date", "")
    )


def _chosen_checkpoint(run: Path) -> Path:
    named = (re.fullmatch(r"checkpoint_(\d+)", path.name) for path in run.glob("checkpoints/*"))
    by_step = {int(match[1]): run / "checkpoints" / match[0] for match in named if match}
    if not by_step:
        raise UserError(f"The run {run} has no checkpoint. Wait for one, or train without `no_ckpt`")
    if not (marker := run / "checkpoints/best.json").is_file():
        return by_step[max(by_step)]
    best = read_json(marker)
    if best.get("version") != 1 or best.get("step") not in list(by_step):
        raise UserError(f"{marker} names no checkpoint that is there. Give a checkpoint's folder as PATH")
    return by_step[best["step"]]

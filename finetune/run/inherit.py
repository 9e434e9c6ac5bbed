"""What a run takes over from the model that it starts from, where its own settings leave that open."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from finetune.args import TrainArgs
from finetune.build.hub import LABEL, described_folder, read_label, revision_to_use
from finetune.config import Verbatim, load_config
from finetune.data.tokenize.template_source import TEMPLATE_FILE
from finetune.data.tokenize.tokenizer import mistral_file_in
from finetune.data_args import DataArgs
from finetune.errors import SettingError
from finetune.json_file import read_json
from finetune.ranks.distributed import get_device
from finetune.ranks.hardware import resolve_dtype
from finetune.run.record import NEEDED_DTYPE, RECORD, dotted_settings

if TYPE_CHECKING:
    from finetune.run.find import Found

logger = logging.getLogger(__name__)


def inherit(args: TrainArgs, other: "Found | None") -> TrainArgs:
    """For a new run. `other` is the checkpoint that `resume.path` names."""
    before = dotted_settings(args)
    label = model_label(args, revision_to_use(args))
    if other:
        args = with_settings_of(args, other.record.settings, other.folder / "consolidated")
    elif args.resume.path:
        args = _following_adapter(args, Path(args.resume.path).expanduser())
    else:
        args = _with_wording(args, label.get("settings", {}))
    is_rounded = args.param_dtype == "auto" and resolve_dtype("auto", get_device(), True) != torch.float32
    if label.get("dtype") and is_rounded:
        args = replace(args, param_dtype=label["dtype"])
    for key, value in dotted_settings(args).items():
        if value != before.get(key) and key != "data.inherited":
            logger.info(f"From the starting model: `{key}: {json.dumps(value, ensure_ascii=False):.200}`")
    return args


def model_label(args: TrainArgs, revision: str | None) -> dict[str, Any]:
    return _label_of(described_folder(args.model_id_or_path, revision))


def _label_of(weights: Path) -> dict[str, Any]:
    """An export's label, or as much of one as the checkpoint that holds these weights gives."""
    record = read_json(weights.resolve().parent / RECORD)
    if not record:
        return read_label(weights)
    return {"settings": record.get("settings", {}), "dtype": record.get("extra", {}).get(NEEDED_DTYPE)}


def _following_adapter(args: TrainArgs, path: Path) -> TrainArgs:
    folder = path.parent if path.is_file() else path
    template = folder / TEMPLATE_FILE
    has_template = template.is_file() and not mistral_file_in(folder)
    stored = _label_of(folder).get("settings", {})
    return with_settings_of(args, {"chat_template": str(template) if has_template else ""} | stored, folder)


def with_settings_of(args: TrainArgs, stored: Mapping[str, Any], weights: Path | None = None) -> TrainArgs:
    """A stored run's wording, chat template and trained tokens. The folder `weights` has its tokenizer."""
    tokens = stored.get("lora.train_tokens", [])
    if args.lora.enable and set(args.lora.train_tokens) < set(tokens):
        args = replace(args, lora=replace(args.lora, train_tokens=list(tokens)))
    return _with_template(_with_wording(args, stored), stored, weights)


def _with_wording(args: TrainArgs, stored: Mapping[str, Any]) -> TrainArgs:
    data = args.data
    template = stored.get("data.prompt_template")
    if isinstance(data.columns.get("prompt"), list):  # which makes a template of its own
        template = ""
    elif not template and "prompt" not in data.columns:
        template = DataArgs(columns={"prompt": stored.get("data.columns.prompt", "")}).wording.template
    for name, text in {"system": stored.get("data.system"), "prompt_template": template}.items():
        key = f"data.{name}"
        if text and not getattr(data, name) and key not in args.given_keys:
            try:
                data = replace(data, **{name: text}, inherited=sorted({*data.inherited, name}))
            except SettingError as error:
                problem = f"of the starting model is {text!r:.200}, and does not fit `data.columns`"
                raise SettingError(key, f'{problem}. Give another, or "" for none') from error
    return replace(args, data=data)


def _with_template(args: TrainArgs, stored: Mapping[str, Any], weights: Path | None) -> TrainArgs:
    template = stored.get("chat_template", "")
    is_given = bool(args.chat_template) or "chat_template" in args.given_keys
    if is_given and (args.chat_template != template or Path(template).expanduser().is_file()):
        return args
    if not (is_given or args.chat_template_kwargs or "chat_template_kwargs" in args.given_keys):
        options = {
            key: Verbatim(value) if isinstance(value, str) else value
            for key, value in stored.items()
            if key.startswith("chat_template_kwargs.")
        }
        args = replace(args, chat_template_kwargs=load_config(None, options).chat_template_kwargs)
    # The file may have changed or gone since. The copy beside the weights is what was trained with.
    copy = weights / TEMPLATE_FILE if weights else None
    if template not in ("", "chatml") and copy and copy.is_file():
        template = str(copy.absolute())
    return replace(args, chat_template=template)

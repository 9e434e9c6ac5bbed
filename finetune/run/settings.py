"""The settings that a run takes over from another, may not change on resuming, or has no use for."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from finetune.args import DataArgs, TrainArgs
from finetune.build.base_model import described_folder, read_label, revision_to_use
from finetune.config import verbatim
from finetune.data.tokenize.jinja import TEMPLATE_FILE
from finetune.data.tokenize.tokenizer import mistral_file_in
from finetune.errors import SettingError
from finetune.files import read_json
from finetune.ranks.group import get_device
from finetune.ranks.hardware import resolve_dtype
from finetune.run.record import NEEDED_DTYPE, RECORD, Checkpoint, Record, dotted_settings

logger = logging.getLogger(__name__)

# Every other setting counts as affecting the result, a new one included.
MAY_CHANGE = (
    *("run_dir", "cache_dir", "resume.*", "max_steps", "epochs"),
    # These are paths or names. The contents that they point to are compared by fingerprint instead.
    *("model_id_or_path", "data.data", "data.instruct_data", "data.dataset_config", "chat_template"),
    *("model_revision", "data.image_folder"),
    # These affect how rows are read, and the resulting rows are compared by fingerprint too.
    *("data.encoding", "data.sheet", "data.hub_commits", "data.too_long", "data.spellings", "data.version"),
    "data.inherited",
    *("batch_size", "num_microbatches", "data.share_prefixes", "data.precompute"),
    *("checkpoint", "compile", "cuda_graphs", "reinforcement.timeout"),
    *("data.eval_instruct_data", "eval_freq", "no_eval", "early_stopping.*"),
    *("log_freq", "tensorboard", "wandb.*", "mlflow.*", "profile.*"),
    *("parallel.dp_degree", "parallel.dp_shards", "parallel.tp_degree", "parallel.cp_degree"),
    *("ckpt_*", "num_ckpt_keep", "no_ckpt", "save_adapters"),
)
# Detected from the data unless the user sets them, so their absence on resuming is not a change.
FOUND_IN_THE_DATA = ("data.columns.prompt", "data.columns.completion")
# A saved adapter's weights have a different effect if one of these changes.
ADAPTER_RESTS_ON = ("base weights", "lora.scaling", "lora.train_tokens")
SAVING = ("ckpt_freq", "ckpt_minutes", "num_ckpt_keep", "ckpt_only_lora", "save_adapters")


# --- What a run takes over from the model that it starts from, where its own settings leave that open.


def inherit(args: TrainArgs, other: Checkpoint | None) -> TrainArgs:
    """The settings of a new run, filled in from its starting model. `other` is what `resume.path` names."""
    before = dotted_settings(args)
    label = model_label(args, revision_to_use(args))
    if other:
        args = _with_settings_of(args, other.record.settings, other.folder / "consolidated")
    elif args.resume.path:  # `resume.path` names a bare adapter, not a checkpoint
        path = Path(args.resume.path).expanduser()
        folder = path.parent if path.is_file() else path
        has_template = (folder / TEMPLATE_FILE).is_file() and not mistral_file_in(folder)
        template = {"chat_template": str(folder / TEMPLATE_FILE) if has_template else ""}
        args = _with_settings_of(args, template | _label_of(folder).get("settings", {}), folder)
    else:
        args = _with_prompts(args, label.get("settings", {}))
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
    """The `settings` and `dtype` that `weights` came with: from its checkpoint, or its finetune.json."""
    record = read_json(weights.resolve().parent / RECORD)
    if not record:
        return read_label(weights)
    return {"settings": record.get("settings", {}), "dtype": record.get("extra", {}).get(NEEDED_DTYPE)}


def _with_settings_of(args: TrainArgs, stored: Mapping[str, Any], weights: Path | None) -> TrainArgs:
    """Takes a stored run's prompts, chat template and trained tokens. `weights` holds its tokenizer."""
    tokens = stored.get("lora.train_tokens", [])
    if args.lora.enable and set(args.lora.train_tokens) < set(tokens):
        args = replace(args, lora=replace(args.lora, train_tokens=list(tokens)))
    return _with_chat_template(_with_prompts(args, stored), stored, weights)


def _with_prompts(args: TrainArgs, stored: Mapping[str, Any]) -> TrainArgs:
    """Takes a stored run's system prompt, prompt template and size of images."""
    data = args.data
    if not data.image_size and "data.image_size" not in args.given_keys:
        data = replace(data, image_size=stored.get("data.image_size", 0))
    template = stored.get("data.prompt_template")
    if isinstance(data.columns.get("prompt"), list):  # a list of columns implies its own template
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


def _with_chat_template(args: TrainArgs, stored: Mapping[str, Any], weights: Path | None) -> TrainArgs:
    template = stored.get("chat_template", "")
    is_given = bool(args.chat_template) or "chat_template" in args.given_keys
    if is_given and (args.chat_template != template or Path(template).expanduser().is_file()):
        return args
    if not (is_given or args.chat_template_kwargs or "chat_template_kwargs" in args.given_keys):
        options = verbatim({key: stored[key] for key in stored if key.startswith("chat_template_kwargs.")})
        args = replace(args, chat_template_kwargs=TrainArgs.load(None, options).chat_template_kwargs)
    # The file may have changed or gone since. The copy beside the weights is what was trained with.
    copy = weights / TEMPLATE_FILE if weights else None
    if template not in ("", "chatml") and copy and copy.is_file():
        template = str(copy.absolute())
    return replace(args, chat_template=template)


# --- Detecting and reporting changes that would alter a resumed run's result.


def with_stored_choices(args: TrainArgs, record: Record, weights: Path | None = None) -> TrainArgs:
    """Gives the automatically chosen settings (dtype, backend, ...) their values from the first launch."""
    args = _with_settings_of(with_stored_data_choices(args, record), record.settings, weights)
    if args.param_dtype == "auto":
        args = replace(args, param_dtype=record.settings["param_dtype"])
    if args.backend == "auto":
        args = replace(args, backend=record.settings.get("backend", "own"))
    if "num_ckpt_keep" not in args.given_keys and args.num_ckpt_keep == TrainArgs.num_ckpt_keep:
        args = replace(args, num_ckpt_keep=record.settings["num_ckpt_keep"])
    stored = record.settings["packs_per_step"]
    if args.packs_per_step in (None, stored):
        args = replace(args, packs_per_step=stored, num_microbatches=1)
    return args


def with_stored_data_choices(args: TrainArgs, record: Record) -> TrainArgs:
    """The part of `with_stored_choices` that decides the rows, their packs and the run's length."""
    stored = record.settings
    data = replace(
        args.data,
        too_long=stored["data.too_long"] if args.data.too_long == "stop" else args.data.too_long,
        hub_commits=[*stored.get("data.hub_commits", []), *args.data.hub_commits],
        version=stored.get("data.version", 1),
    )
    args = replace(args, data=data, seq_len=args.seq_len or stored["seq_len"])
    if not (args.max_steps or args.epochs):
        args = replace(args, max_steps=stored["max_steps"], epochs=stored["epochs"])
    return args


def changed_settings(args: TrainArgs, record: Record) -> dict[str, str]:
    """Describes each change that affects the result. A setting that `record` lacks had its default."""
    before = dotted_settings(TrainArgs(backend="own")) | record.settings
    now = dotted_settings(with_stored_choices(args, record))
    now = {key: before[key] for key in FOUND_IN_THE_DATA if key in before} | now
    # An inherited system prompt may come from the data, which is not read yet, so assume the stored one.
    if "system" in before["data.inherited"]:
        now["data.system"] = now["data.system"] or before["data.system"]
    return {
        key: f"`{key}` was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and not any(fnmatchcase(key, free) for free in MAY_CHANGE)
    }


def changed_inputs(fingerprints: dict[str, str], record: Record) -> dict[str, str]:
    changed = (name for name, value in fingerprints.items() if record.fingerprints.get(name, value) != value)
    return {name: f"the {name} changed" for name in changed}


def refuse_own(changes: dict[str, str], is_strict: bool, has_store: bool) -> None:
    """Refuses changes to the run that `run_dir` holds."""
    holds = "(or `ckpt_store`) holds" if has_store else "holds"
    _refuse(changes, is_strict, "run_dir", holds, "Undo the change, choose another folder")


def refuse_other(changes: dict[str, str], args: TrainArgs) -> None:
    """Refuses changes to the run that `resume.path` names. If only its weights are taken, few matter."""
    fixes = "Undo the change, set `resume.load: weights`"
    if args.resume.load != "all":
        changes = {key: changes[key] for key in ADAPTER_RESTS_ON if key in changes and args.lora.enable}
        fixes = "Undo the change"
    _refuse(changes, args.resume.strict, "resume.path", "names", fixes)


def _refuse(changes: dict[str, str], is_strict: bool, setting: str, verb: str, fixes: str) -> None:
    listed = "; ".join(changes.values())
    if changes and is_strict:
        problem = f"{verb} a run that differs from this one: {listed}"
        raise SettingError(setting, f"{problem}. {fixes}, or set `resume.strict: false`")
    if changes:
        logger.warning(f"Carrying on although {listed}")


# --- Warnings for settings that have no effect. A setting at its default value counts as not given.


def unused_settings(args: TrainArgs, has_eval: bool, ranks: int) -> list[str]:
    data = args.data
    cases = [
        (not args.lora.enable, "with `lora.enable: false`", ["lora.rank", "lora.scaling"]),
        (args.no_ckpt, "with `no_ckpt`", SAVING),
        (args.no_eval, "with `no_eval`", ["data.eval_instruct_data", "eval_freq"]),
        (not has_eval and not args.no_eval, "without eval data", ["eval_freq"]),
        (not data.data, "without `data.data`. Chats follow `data.instruct.shuffle`", ["data.shuffle"]),
        (not data.instruct_data, "without `data.instruct_data`", ["data.instruct.shuffle"]),
        (not args.profile.steps, "without `profile.steps`", ["profile.top"]),
        (ranks == 1, "on the gradients of one rank, which are not sent", ["parallel.reduce_dtype"]),
    ]
    return [line for applies, why, keys in cases if applies for line in _warnings(args, keys, why)]


def unused_by_plain_text(args: TrainArgs) -> list[str]:
    keys = ["data.too_long", "data.instruct.dynamic_chunk_fn_call"]
    return _warnings(args, keys, "on plain text, and the data has no conversation")


def _warnings(args: TrainArgs, keys: Iterable[str], why: str) -> list[str]:
    given = dotted_settings(args)
    defaults = dotted_settings(TrainArgs())
    return [f"`{key}` has no effect {why}" for key in keys if given[key] != defaults[key]]

"""Which changes would make a run another run, and what is said when one is found."""

import json
import logging
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from finetune.args import ResumeArgs, TrainArgs
from finetune.errors import SettingError
from finetune.run.inherit import with_settings_of
from finetune.run.record import Record, dotted_settings

logger = logging.getLogger(__name__)

# Every other setting counts as affecting the result, a new one included.
MAY_CHANGE = (
    *("run_dir", "cache_dir", "resume.*", "max_steps", "epochs"),
    # These say where things lie. What they hold is compared by fingerprint.
    *("model_id_or_path", "data.data", "data.instruct_data", "data.dataset_config", "chat_template"),
    "model_revision",
    # The rows that these give are compared too.
    *("data.encoding", "data.sheet", "data.hub_commits", "data.too_long", "data.spellings", "data.version"),
    "data.inherited",
    *("batch_size", "num_microbatches", "data.share_prefixes", "data.precompute"),
    *("checkpoint", "compile", "cuda_graphs"),
    *("data.eval_instruct_data", "eval_freq", "no_eval", "early_stopping.*"),
    *("log_freq", "tensorboard", "wandb.*", "mlflow.*", "profile.*"),
    *("parallel.dp_degree", "parallel.dp_shards", "parallel.tp_degree", "parallel.cp_degree"),
    *("ckpt_*", "num_ckpt_keep", "no_ckpt", "save_adapters"),
)
FOUND_IN_THE_DATA = ("data.columns.prompt", "data.columns.completion")  # again, if they are not given
# An adapter's numbers mean something else if one of these differs.
ADAPTER_RESTS_ON = ("base weights", "lora.scaling", "lora.train_tokens")


def with_stored_choices(args: TrainArgs, record: Record, weights: Path | None = None) -> TrainArgs:
    """What the settings leave to `auto`, the hardware, the Hub or the data stays as the first start chose."""
    args = with_settings_of(with_stored_data_choices(args, record), record.settings, weights)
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
    """Those that decide the rows, their packs and the run's length."""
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
    """Key: a description. A setting that is newer than the record had its default."""
    before = dotted_settings(TrainArgs(backend="own")) | record.settings
    now = dotted_settings(with_stored_choices(args, record))
    now = {key: before[key] for key in FOUND_IN_THE_DATA if key in before} | now
    if "system" in before["data.inherited"]:  # it may be the one that the rows share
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
    """For the run that `run_dir` holds."""
    holds = "(or `ckpt_store`) holds" if has_store else "holds"
    _refuse(changes, is_strict, "run_dir", holds, "Undo the change, choose another folder")


def require_same_adapter(args: TrainArgs, record: Record) -> None:
    """For the run that `resume.path` names. Without `strict` another scaling may pass, but no other rank."""
    if not (args.lora.enable and record.settings["lora.enable"]):
        return
    rank, scaling = record.settings["lora.rank"], record.settings["lora.scaling"]
    if args.lora.rank != rank or (args.lora.scaling != scaling and args.resume.strict):
        raise SettingError(
            "resume.path",
            f"names an adapter that does not fit this run's rank {args.lora.rank} and scaling "
            f"{args.lora.scaling}. Set `lora.rank: {rank}` and `lora.scaling: {scaling}`",
        )


def refuse_other(changes: dict[str, str], resume: ResumeArgs, is_lora: bool) -> None:
    """For the run that `resume.path` names. If only its weights are taken, few changes matter."""
    if resume.load == "all":
        _refuse(changes, resume.strict, "resume.path", "names", "Undo the change, set `resume.load: weights`")
    elif is_lora:
        changes = {key: changes[key] for key in ADAPTER_RESTS_ON if key in changes}
        _refuse(changes, resume.strict, "resume.path", "names", "Undo the change")


def _refuse(changes: dict[str, str], is_strict: bool, setting: str, verb: str, mends: str) -> None:
    if not changes:
        return
    listed = "; ".join(changes.values())
    if is_strict:
        raise SettingError(
            setting,
            f"{verb} a run that differs from this one: {listed}. {mends}, or set `resume.strict: false`",
        )
    logger.warning(f"Carrying on although {listed}")

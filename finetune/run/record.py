"""What a run was given, and which changes to that would make it another run."""

import json
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from finetune.args import TrainArgs
from finetune.errors import UserError

RUN_VERSION = 1

# Every other setting counts as affecting the result, a new one included.
MAY_CHANGE = (
    *("run_dir", "cache_dir", "resume.*", "max_steps", "epochs"),
    # These say where things lie. What they hold is compared by fingerprint.
    *("model_id_or_path", "data.data", "data.instruct_data", "data.dataset_config", "chat_template"),
    *("batch_size", "num_microbatches", "data.share_prefixes", "data.precompute"),
    *("checkpoint", "compile", "cuda_graphs"),
    *("data.eval_instruct_data", "eval_freq", "no_eval", "early_stopping.*"),
    *("log_freq", "tensorboard", "wandb.*", "mlflow.*", "profile.*"),
    *("parallel.dp_degree", "parallel.dp_shards", "parallel.tp_degree", "parallel.cp_degree"),
    *("ckpt_*", "num_ckpt_keep", "no_ckpt", "save_adapters"),
)


@dataclass
class Record:
    """A run's `run.json`, and each checkpoint's `state/run.json`."""

    run_id: str
    settings: dict[str, Any]  # by dotted key, with `auto` resolved where it affects the result
    date: str
    hub_commit: str | None
    fingerprints: dict[str, str]
    total_steps: int
    step: int = 0
    epochs_done: float = 0.0
    position: dict[str, Any] | None = None  # in the data, as the task describes it
    optimizer: dict[str, Any] = field(default_factory=dict)  # its state, apart from tensors
    extra: dict[str, Any] = field(default_factory=dict)  # whatever a feature keeps, under its own name

    def encode(self) -> bytes:
        return json.dumps({"version": RUN_VERSION, **vars(self)}, indent=2).encode() + b"\n"

    @staticmethod
    def decode(content: bytes, place: object) -> "Record":
        try:
            fields = json.loads(content)
            if (version := fields.pop("version")) <= RUN_VERSION:
                record = Record(**fields)
                kinds = (record.settings, dict), (record.fingerprints, dict), (record.step, int)
                if all(isinstance(value, kind) for value, kind in kinds):
                    return record
                raise TypeError
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"{place} is not the record of a run. Choose another `run_dir`") from error
        raise UserError(f"{place} has version {version}, from a newer release. Upgrade lean-finetune")


def dotted_settings(args: TrainArgs) -> dict[str, Any]:
    def flat(tree: dict[str, Any], prefix: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in tree.items():
            found |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        return found

    return json.loads(json.dumps(flat(asdict(args), "")))


def with_stored_choices(args: TrainArgs, record: Record) -> TrainArgs:
    """What the settings leave to the hardware stays as the first start chose it."""
    if args.param_dtype == "auto":
        args = replace(args, param_dtype=record.settings["param_dtype"])
    if args.packs_per_step in (None, stored := record.settings["packs_per_step"]):
        args = replace(args, packs_per_step=stored, num_microbatches=1)
    return args


def changed_settings(args: TrainArgs, record: Record) -> dict[str, str]:
    """Key: a description. A setting that is newer than the record had its default."""
    before = dotted_settings(TrainArgs()) | record.settings
    now = dotted_settings(with_stored_choices(args, record))
    return {
        key: f"`{key}` was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and not any(fnmatchcase(key, free) for free in MAY_CHANGE)
    }


def changed_inputs(fingerprints: dict[str, str], record: Record) -> dict[str, str]:
    changed = (name for name, value in fingerprints.items() if record.fingerprints.get(name, value) != value)
    return {name: f"the {name} changed" for name in changed}

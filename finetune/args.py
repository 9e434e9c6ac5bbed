"""The settings tree. docs/settings.md says what each key means."""

import json
import os
import re
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import Any, Literal

from simple_parsing.helpers import Serializable

from finetune.errors import SettingError, UserError, did_you_mean
from finetune.field_names import MAPPABLE, TEMPLATE_PART, Wording, fold

# --- The `data` settings.

TEXT_SETTINGS = ("data.system", "data.prompt_template")  # on the command line, never read as YAML
MAX_NAMED_COLUMNS = 1000
DATA_VERSION = 2  # of the rules by which files become rows. A run keeps those that it started under
WESTERN_OR_UTF8 = "western or utf-8"  # how version 1 read a file without `data.encoding`


def require_encoding(name: str) -> None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise SettingError(
            "data.encoding", f"is `{name}`, which Python does not know. Write one like cp1250 or shift_jis"
        ) from None


@dataclass
class InstructArgs:
    shuffle: bool = True
    dynamic_chunk_fn_call: bool = True


@dataclass
class DataArgs:
    # Each of these three is `path[:weight],...` or a list of `path[:weight]`.
    data: str | list[str] = ""
    instruct_data: str | list[str] = ""
    eval_instruct_data: str | list[str] = ""
    shuffle: bool = False
    instruct: InstructArgs = field(default_factory=InstructArgs)
    eval_fraction: float = 0.0
    columns: dict[str, str | list[str]] = field(default_factory=dict)  # our name: the user's
    on_error: Literal["stop", "skip"] = "stop"
    too_long: Literal["drop", "truncate", "stop"] = "stop"
    share_prefixes: bool = True
    # For diffusion models only.
    dataset_config: str = ""
    precompute: bool = True
    # How files are read.
    encoding: str = ""  # of those that are not Unicode
    sheet: str = ""
    hub_commits: list[str] = field(default_factory=list)  # `OWNER/NAME=COMMIT`; a run fills it in
    system: str = ""
    prompt_template: str = ""
    spellings: list[str] = field(default_factory=list)  # of labels that have several; a run fills it in
    version: int = DATA_VERSION
    inherited: list[str] = field(default_factory=list)  # the wording settings that a run filled in

    def __post_init__(self) -> None:
        if not 0 <= self.eval_fraction < 1:
            raise UserError(
                f"`data.eval_fraction` is {self.eval_fraction}. It must be at least 0 and below 1: "
                "0.05 holds out 5% of the rows."
            )
        if not 1 <= self.version <= DATA_VERSION:
            raise SettingError("data.version", f"must be from 1 to {DATA_VERSION}. For a later one, upgrade")
        require_encoding(self.encoding)
        for pin in self.hub_commits:
            if not re.fullmatch(r"[^=]+/.+=[0-9a-f]{40}", pin):
                raise UserError(
                    f"`data.hub_commits` has `{pin}`. Write OWNER/NAME=COMMIT, with all 40 digits."
                )
        for ours, theirs in self.column_names.items():
            if ours not in MAPPABLE:
                hint = did_you_mean(ours, MAPPABLE)
                if theirs in MAPPABLE:
                    hint += f" {'Or' if hint else 'Did you mean'} `{theirs}: {ours}`?"
                raise UserError(
                    f"`data.columns` has the unknown key `{ours}`. Its keys are {', '.join(MAPPABLE)}; "
                    f"its values are the names in your files.{hint}"
                )
        named = [name for name in self.column_names.values() if name]
        if len(set(named)) < len(named):
            raise UserError(f"`data.columns` gives one name two meanings: {self.columns}. Remove one.")
        self._require_sound_lists()
        self._require_sound_template()

    @property
    def column_names(self) -> dict[str, str]:
        """`columns`, in which a list stands for one column, named by its JSON."""
        return {
            ours: theirs if isinstance(theirs, str) else json.dumps(theirs, ensure_ascii=False)
            for ours, theirs in self.columns.items()
        }

    @property
    def code_page(self) -> str:
        """For `find_encoding`."""
        return self.encoding or (WESTERN_OR_UTF8 if self.version == 1 else "")

    @property
    def wording(self) -> Wording:
        template = self.prompt_template or "\n".join(f"{name}: {{{name}}}" for name in self._listed("prompt"))
        return Wording(self.system, template, self._listed("completion"))

    @property
    def known_columns(self) -> dict[str, str]:
        return self.wording.known_columns(self.column_names)

    def _listed(self, ours: str) -> tuple[str, ...]:
        theirs = self.columns.get(ours, "")
        return () if isinstance(theirs, str) else tuple(theirs)

    def _require_sound_lists(self) -> None:
        for ours, theirs in self.columns.items():
            if isinstance(theirs, str):
                continue
            key = f"data.columns.{ours}"
            if ours not in ("prompt", "completion"):
                raise SettingError(key, "is one name. Only `prompt` and `completion` take a list")
            if ours == "prompt" and re.search("[{}]", "".join(theirs)):
                raise SettingError(key, "lists a name with a brace. Rename that column")
            if not 0 < len(set(theirs) - {""}) == len(theirs) <= MAX_NAMED_COLUMNS:
                raise SettingError(key, f"must list from 1 to {MAX_NAMED_COLUMNS} columns, each once")

    def _require_sound_template(self) -> None:
        for key, text in zip(TEXT_SETTINGS, (self.system, self.prompt_template), strict=True):
            if re.search("[\ud800-\udfff]", text):
                raise SettingError(key, "has bytes that cannot be decoded. Write it in UTF-8")
        if not self.wording.template:
            return
        key = "data.prompt_template" if self.prompt_template else "data.columns.prompt"
        if re.search("[{}]", TEMPLATE_PART.sub("", self.prompt_template)):
            raise SettingError(key, "has a brace that holds no column's name. For a brace, write {{ or }}")
        if not 0 < len(self.wording.cells) <= MAX_NAMED_COLUMNS:
            raise SettingError(key, f"must name from 1 to {MAX_NAMED_COLUMNS} columns, as in {{text}}")
        cells = {fold(name) for name in self.wording.cells}
        names = self.column_names
        for ours in ("prompt", "input"):
            for name in self._listed(ours) or [names.get(ours, "")]:
                if name and fold(name) not in cells:
                    problem = f"is the whole prompt, and lacks `{name}` of `data.columns.{ours}`. Add it"
                    raise SettingError(key, problem)
        if cells.issuperset(map(fold, self.wording.answers or [names.get("completion", "")])):
            raise SettingError(key, "names the answer, so the prompt would contain it. Take it out")


# --- The settings tree. docs/settings.md says what each key means.

# Far above real use. Past them, planning a run would not end, or a number would overflow.
MAX_SEQ_LEN = 2**24
MAX_PACKS = 2**16
MAX_STEP_TOKENS = 2**28
MAX_EPOCHS = 100_000
MAX_COUNT = 10**15
MAX_RANKS = 2**16
MAX_LORA_RANK = 2**14
MAX_SEED = 2**64 - 1
SMALLEST, LARGEST = 1e-30, 1e30  # for what is computed in fp32
SMALLEST_BETA = 1e-6  # IPO squares its inverse


def require(holds: bool, key: str, problem: str) -> None:
    if not holds:
        raise SettingError(key, problem)


def require_at_least(group: object, least: float, *keys: str, prefix: str = "") -> None:
    for key in keys:
        value = getattr(group, key)
        require(value is None or value >= least, prefix + key, f"must be at least {least}, not {value}")


def require_at_most(group: object, most: float, *keys: str, prefix: str = "") -> None:
    for key in keys:
        value = getattr(group, key)
        require(value is None or value <= most, prefix + key, f"must be at most {most:,}")


@dataclass
class LoraArgs:
    enable: bool = True
    rank: int = 16
    scaling: float = 2.0
    dropout: float = 0.0
    target_modules: list[str] = field(default_factory=list)  # empty: all but the router
    train_tokens: list[int | str] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_at_least(self, 1, "rank", prefix="lora.")
        require(self.scaling > 0, "lora.scaling", "must be above 0")
        require_at_most(self, MAX_LORA_RANK, "rank", prefix="lora.")
        require_at_least(self, SMALLEST, "scaling", prefix="lora.")
        require_at_most(self, LARGEST, "scaling", prefix="lora.")
        require(0 <= self.dropout < 1, "lora.dropout", "must be at least 0 and below 1")
        for key in ("dropout", "target_modules", "train_tokens"):
            require(
                self.enable or not getattr(self, key),
                f"lora.{key}",
                "applies only with `lora.enable: true`. Remove it for a full fine-tune",
            )


@dataclass
class OptimArgs:
    lr: float = 1e-4
    weight_decay: float = 0.1
    pct_start: float = 0.05
    name: Literal["adamw", "schedule_free"] = "adamw"
    schedule: Literal["", "one_cycle", "linear", "constant"] = ""  # empty: as suits `name`
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    eps: float = 1e-8

    def __post_init__(self) -> None:
        require_at_least(self, 0, "lr", "weight_decay", prefix="optim.")
        require(self.eps > 0, "optim.eps", "must be above 0")
        require_at_least(self, SMALLEST, "eps", prefix="optim.")
        require_at_most(self, LARGEST, "lr", "eps", prefix="optim.")
        require_at_most(self, 10**6, "weight_decay", prefix="optim.")  # its product with `lr` must fit too
        require(0 <= self.pct_start <= 1, "optim.pct_start", "is a share of the steps, from 0 to 1")
        two_betas = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        require(two_betas, "optim.betas", "must be two numbers, each at least 0 and below 1")
        if not self.schedule:
            self.schedule = "one_cycle" if self.name == "adamw" else "constant"
        if self.name == "schedule_free":
            require(self.schedule == "constant", "optim.schedule", "must be `constant` for schedule_free")
            require(self.betas[0] > 0, "optim.betas", "must start with a number above 0 for schedule_free")


@dataclass
class EarlyStoppingArgs:
    patience: int = 0  # 0: off
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        require_at_least(self, 0, "patience", "min_delta", prefix="early_stopping.")
        require_at_most(self, MAX_COUNT, "patience", prefix="early_stopping.")
        require(self.patience > 0 or not self.min_delta, "early_stopping.min_delta", "needs a `patience`")


@dataclass
class ResumeArgs:
    path: str = ""  # empty: this run's own newest whole checkpoint
    load: Literal["all", "weights", "weights_and_schedule"] = "all"
    strict: bool = True

    def __post_init__(self) -> None:
        require(bool(self.path) or self.load == "all", "resume.load", "needs `resume.path` to load from")


@dataclass
class ParallelArgs:
    dp_degree: int | None = None  # replicas: 1, or the ranks that `dp_shards` leaves over
    dp_shards: int | None = None  # the ranks left over
    tp_degree: int = 1
    cp_degree: int = 1
    pp_degree: int = 1
    reduce_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    local_sgd_steps: int = 0

    def __post_init__(self) -> None:
        require_at_least(self, 1, "dp_degree", "dp_shards", "tp_degree", "cp_degree", prefix="parallel.")
        require_at_least(self, 0, "local_sgd_steps", prefix="parallel.")
        degrees = ("dp_degree", "dp_shards", "tp_degree", "cp_degree")
        require_at_most(self, MAX_RANKS, *degrees, prefix="parallel.")
        require_at_most(self, MAX_COUNT, "local_sgd_steps", prefix="parallel.")
        require(
            self.pp_degree == 1,
            "parallel.pp_degree",
            "is not for training: use `dp_shards` or `tp_degree`. Give --pp_degree to eval and generate",
        )


@dataclass
class WandbArgs:
    project: str = ""
    run_name: str = ""
    key: str = ""
    offline: bool = False

    def __post_init__(self) -> None:
        require(not self.key, "wandb.key", "would be written to the run's files. Set WANDB_API_KEY instead")
        for key in ("run_name", "offline"):
            require(bool(self.project) or not getattr(self, key), f"wandb.{key}", "needs `wandb.project`")


@dataclass
class MlflowArgs:
    tracking_uri: str = ""
    experiment_name: str = ""

    def __post_init__(self) -> None:
        require(
            not re.search(r"://.*[@?]", self.tracking_uri),
            "mlflow.tracking_uri",
            "would be written to the run's files, and may hold a password. Set MLFLOW_TRACKING_URI instead",
        )


@dataclass
class ProfileArgs:
    steps: list[int] = field(default_factory=list)
    top: int = 15

    def __post_init__(self) -> None:
        require(all(step >= 1 for step in self.steps), "profile.steps", "are counted from 1")
        require_at_least(self, 1, "top", prefix="profile.")


@dataclass
class PreferenceArgs:
    loss: Literal["", "dpo", "ipo", "simpo", "orpo"] = ""  # empty: supervised training
    beta: float = 0.1
    gamma: float = 0.5
    sft_weight: float = 0.0

    def __post_init__(self) -> None:
        require(self.beta > 0, "preference.beta", "must be above 0")
        require_at_least(self, SMALLEST_BETA, "beta", prefix="preference.")
        require_at_least(self, 0, "gamma", "sft_weight", prefix="preference.")
        require_at_most(self, 10**6, "beta", "gamma", "sft_weight", prefix="preference.")
        for key in ("beta", "gamma", "sft_weight"):
            is_default = getattr(self, key) == getattr(PreferenceArgs, key)
            require(bool(self.loss) or is_default, f"preference.{key}", "needs `preference.loss`")
        has_gamma = self.gamma != PreferenceArgs.gamma
        require(self.loss == "simpo" or not has_gamma, "preference.gamma", "is the margin of `simpo` alone")
        require(
            self.loss != "orpo" or not self.sft_weight,
            "preference.sft_weight",
            "is not for `orpo`, which has its own supervised term. Lower `preference.beta` for more of it",
        )

    def require_fitting(self, data: DataArgs) -> None:
        if self.loss:
            require(not data.data, "data.data", "is plain text, and `preference.loss` trains on pairs only")
            problem = "names the answer of a supervised row. For pairs, name `chosen` and `rejected`"
            require(not data.columns.get("completion"), "data.columns.completion", problem)
        else:
            for side in ("chosen", "rejected"):
                require(not data.columns.get(side), f"data.columns.{side}", "needs `preference.loss`")


@dataclass
class TrainArgs(Serializable):
    data: DataArgs = field(default_factory=DataArgs)
    model_id_or_path: str = ""
    run_dir: str = ""
    seed: int = 0
    cache_dir: str = ""

    seq_len: int = 0  # 0: `open_inputs` fits it to the rows
    batch_size: int = 1
    num_microbatches: int = 1
    packs_per_step: int | None = None
    max_steps: int | None = None  # without this or `epochs`, `open_inputs` chooses the epochs
    epochs: float | None = None

    chat_template: str = ""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    lora: LoraArgs = field(default_factory=LoraArgs)
    optim: OptimArgs = field(default_factory=OptimArgs)
    max_norm: float = 1.0

    param_dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    base_dtype: Literal["", "bfloat16", "float16", "float32", "float8", "nf4"] = ""  # empty: as `param_dtype`
    checkpoint: bool | Literal["auto", "offload"] = "auto"
    compile: bool | Literal["auto"] = "auto"

    eval_freq: int = 0
    no_eval: bool = False
    eval_fold: int = 0  # from 1, of 1 / `data.eval_fraction` folds
    early_stopping: EarlyStoppingArgs = field(default_factory=EarlyStoppingArgs)

    ckpt_freq: int | Literal["epoch"] = 0
    ckpt_minutes: float = 30.0
    ckpt_store: str = ""
    num_ckpt_keep: int | None = 3
    no_ckpt: bool = False
    ckpt_only_lora: bool | None = None  # follows `lora.enable`
    save_adapters: bool | None = None  # another spelling of `ckpt_only_lora`
    resume: ResumeArgs = field(default_factory=ResumeArgs)

    parallel: ParallelArgs = field(default_factory=ParallelArgs)

    log_freq: int = 1
    tensorboard: bool = False
    wandb: WandbArgs = field(default_factory=WandbArgs)
    mlflow: MlflowArgs = field(default_factory=MlflowArgs)
    profile: ProfileArgs = field(default_factory=ProfileArgs)

    # New settings go last, so that a call by position keeps its meaning.
    cuda_graphs: bool | Literal["auto"] = "auto"
    backend: Literal["auto", "own", "transformers"] = "auto"
    model_revision: str = ""  # on the Hub: a branch, a tag or a commit
    preference: PreferenceArgs = field(default_factory=PreferenceArgs)

    # No setting: the dotted keys in the file and the flags. It tells a given default from one left out.
    given: InitVar[frozenset[str]] = frozenset()

    def __post_init__(self, given: frozenset[str]) -> None:
        self.given = given  # type: ignore[attr-defined]  # under this name, `replace` hands it on
        require_at_least(self, 1, "batch_size", "num_microbatches", "packs_per_step", "max_steps")
        require_at_least(self, 1, "num_ckpt_keep", "log_freq")
        require_at_least(self, 0, "seq_len", "seed", "eval_freq", "eval_fold", "ckpt_minutes")
        require_at_most(self, MAX_SEQ_LEN, "seq_len")
        require_at_most(self, MAX_PACKS, "batch_size", "num_microbatches", "packs_per_step")
        require_at_most(self, MAX_COUNT, "max_steps")
        require_at_most(self, MAX_EPOCHS, "epochs")
        require_at_most(self, MAX_SEED, "seed")
        self.preference.require_fitting(self.data)
        if self.preference.loss:
            problem = "would part a pair's answers, which `preference.loss` needs together. Use `tp_degree`"
            require(self.parallel.cp_degree == 1, "parallel.cp_degree", problem)
            problem = "cannot replay a pass with `preference.loss`. Remove it"
            require(self.cuda_graphs is not True, "cuda_graphs", problem)
        if self.eval_fold:
            fits = self.eval_fold <= self.folds and abs(self.folds * self.data.eval_fraction - 1) < 0.02
            require(fits, "eval_fold", "must be from 1 to K, with a `data.eval_fraction` of 1/K")
        if self.early_stopping.patience:
            require(self.eval_freq > 0, "early_stopping.patience", "counts evaluations. Set `eval_freq`")
            for key in ("no_eval", "no_ckpt"):
                require(not getattr(self, key), key, "cannot be used with `early_stopping`. Remove one")
        require(self.ckpt_freq == "epoch" or self.ckpt_freq >= 0, "ckpt_freq", "must be at least 0")
        require(not (self.no_ckpt and self.ckpt_store), "ckpt_store", "cannot be used with `no_ckpt`")
        require(self.max_norm > 0, "max_norm", "must be above 0. Use a large value to turn clipping off")
        require_at_least(self, SMALLEST, "max_norm")
        require(
            self.lora.enable or not self.base_dtype, "base_dtype", "is for frozen weights, so it needs LoRA"
        )
        if self.epochs is not None:
            require(self.epochs > 0, "epochs", "must be above 0")
            require(self.max_steps is None, "epochs", "and `max_steps` both set the length. Keep one")
        require(
            {self.ckpt_only_lora, self.save_adapters} != {True, False},
            "save_adapters",
            "is another spelling of `ckpt_only_lora`, and the two disagree. Keep one",
        )
        require(
            self.lora.enable or not self.saves_adapter_only,
            "save_adapters" if self.save_adapters else "ckpt_only_lora",
            "is true, but a full fine-tune has no adapter. Remove it or set `lora.enable: true`",
        )

    @property
    def given_keys(self) -> frozenset[str]:
        return vars(self)["given"]

    @property
    def folds(self) -> int:
        return round(1 / self.data.eval_fraction) if self.data.eval_fraction > 1e-9 else 0

    @property
    def saves_adapter_only(self) -> bool:
        choices = (self.ckpt_only_lora, self.save_adapters, self.lora.enable)
        return next(choice for choice in choices if choice is not None)

    @property
    def cache_folder(self) -> Path:
        if self.cache_dir:
            return Path(self.cache_dir).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lean-finetune"

    @classmethod
    def load(cls, path: Any, *_: Any, **__: Any) -> "TrainArgs":
        """The inherited loader drops unknown keys and rounds numbers, with only a warning."""
        from finetune.config import load_config

        return load_config(path)

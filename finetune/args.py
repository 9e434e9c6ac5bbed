"""The settings tree. docs/settings.md says what each key means."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import InitVar, asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from finetune.config import TEXT_SETTINGS, RawSettings, bounded, check_bounds, convert
from finetune.errors import SettingError, did_you_mean, require
from finetune.field_names import MAPPABLE, TEMPLATE_PART, Wording, fold

DATA_VERSION = 3  # version of the rules that turn files into rows. A run keeps the one it started with
WESTERN_OR_UTF8 = "western or utf-8"  # the default encoding under `data.version: 1`

# Far above real use. Past these limits, planning a run would not end, or a number would overflow.
MAX_SEQ_LEN = 2**24
MAX_PACKS = 2**16
MAX_STEP_TOKENS = 2**28
MAX_COUNT = 10**15
MAX_RANKS = 2**16
MAX_SEED = 2**64 - 1
MAX_NAMED_COLUMNS = 1000
MAX_FACTOR = 10**6  # limit for settings that multiply another number, such as `weight_decay`
SMALLEST, LARGEST = 1e-30, 1e30  # bounds for settings that are used in fp32 arithmetic
MAX_SAMPLES = 2**10

BUILT_IN_REWARDS = ("match", "label", "json", "tool_call", "number")  # each is defined in tasks/graders.py
BaseDtype = Literal["", "bfloat16", "float16", "float32", "float8", "nf4"]  # empty: as `param_dtype`


def require_encoding(name: str) -> None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise SettingError("data.encoding", f"is `{name}`, which is unknown. Write one like cp1250") from None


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
    # Maps our name for a field, such as `prompt`, to the column that holds it in the user's files.
    columns: dict[str, str | list[str]] = field(default_factory=dict)
    on_error: Literal["stop", "skip"] = "stop"
    too_long: Literal["drop", "truncate", "stop"] = "stop"
    share_prefixes: bool = True
    image_folder: str = ""
    image_size: int = bounded(0, least=0, most=2**14)  # an image's longest side in pixels; 0: the model's own
    # For diffusion models only.
    dataset_config: str = ""
    precompute: bool = True
    # How files are read.
    encoding: str = ""  # for files that are not Unicode; empty: detect it
    sheet: str = ""
    # Pins each Hub dataset, as `OWNER/NAME=COMMIT`. Filled in automatically when a run starts.
    hub_commits: list[str] = field(default_factory=list)
    system: str = ""
    prompt_template: str = ""
    # The spelling to train for each class label that the data spells in several ways. Filled in by the run.
    spellings: list[str] = field(default_factory=list)
    version: int = DATA_VERSION
    # Which of `system` and `prompt_template` came from the rows or an earlier run, and not from the user.
    inherited: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_bounds(self, "data.")
        require(0 <= self.eval_fraction < 1, "data.eval_fraction", "must be at least 0 and below 1")
        problem = f"must be from 1 to {DATA_VERSION}. For a later one, upgrade"
        require(1 <= self.version <= DATA_VERSION, "data.version", problem)
        require_encoding(self.encoding)
        for pin in self.hub_commits:
            problem = f"has `{pin}`. Write OWNER/NAME=COMMIT, with all 40 digits"
            require(bool(re.fullmatch(r"[^=]+/.+=[0-9a-f]{40}", pin)), "data.hub_commits", problem)
        self._check_columns()
        for key, text in zip(TEXT_SETTINGS, (self.system, self.prompt_template), strict=True):
            require(not re.search("[\ud800-\udfff]", text), key, "has bytes that cannot be decoded")
        if self.wording.template:
            self._check_template()

    @property
    def column_names(self) -> dict[str, str]:
        """`columns`, with each list of names encoded as one JSON string."""
        return {
            ours: theirs if isinstance(theirs, str) else json.dumps(theirs, ensure_ascii=False)
            for ours, theirs in self.columns.items()
        }

    @property
    def code_page(self) -> str:
        """The encoding to assume for a file that is not Unicode. Empty means that it is detected."""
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

    def _check_columns(self) -> None:
        for ours, theirs in self.column_names.items():
            if ours not in MAPPABLE:
                swapped = f" Did you mean `{theirs}: {ours}`?"
                hint = swapped if theirs in MAPPABLE else did_you_mean(ours, MAPPABLE)
                problem = f"Its keys are {', '.join(MAPPABLE)}; its values are the names in your files"
                raise SettingError("data.columns", f"has the unknown key `{ours}`. {problem}.{hint}")
        named = [name for name in self.column_names.values() if name]
        problem = f"gives one name two meanings: {self.columns}. Remove one"
        require(len(set(named)) == len(named), "data.columns", problem)
        for ours, names in self.columns.items():
            if isinstance(names, str):
                continue
            key = f"data.columns.{ours}"
            if ours not in ("prompt", "completion"):
                raise SettingError(key, "is one name. Only `prompt` and `completion` take a list")
            if ours == "prompt" and re.search("[{}]", "".join(names)):
                raise SettingError(key, "lists a name with a brace. Rename that column")
            if not 0 < len(set(names) - {""}) == len(names) <= MAX_NAMED_COLUMNS:
                raise SettingError(key, f"must list from 1 to {MAX_NAMED_COLUMNS} columns, each once")

    def _check_template(self) -> None:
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


@dataclass
class LoraArgs:
    enable: bool = True
    rank: int = bounded(16, least=1, most=2**14)
    scaling: float = bounded(2.0, least=SMALLEST, most=LARGEST)
    dropout: float = 0.0
    target_modules: list[str] = field(default_factory=list)  # empty: all projections but an MoE router
    train_tokens: list[int | str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_bounds(self, "lora.")
        require(0 <= self.dropout < 1, "lora.dropout", "must be at least 0 and below 1")
        for key in ("dropout", "target_modules", "train_tokens"):
            problem = "applies only with `lora.enable: true`. Remove it for a full fine-tune"
            require(self.enable or not getattr(self, key), f"lora.{key}", problem)


@dataclass
class OptimArgs:
    lr: float = bounded(1e-4, least=0, most=LARGEST)
    weight_decay: float = bounded(0.1, least=0, most=MAX_FACTOR)
    pct_start: float = bounded(0.05, least=0, most=1)
    name: Literal["adamw", "schedule_free"] = "adamw"
    schedule: Literal["", "one_cycle", "linear", "constant"] = ""  # empty: the optimizer's default
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    eps: float = bounded(1e-8, least=SMALLEST, most=LARGEST)

    def __post_init__(self) -> None:
        check_bounds(self, "optim.")
        two_betas = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        require(two_betas, "optim.betas", "must be two numbers, each at least 0 and below 1")
        if not self.schedule:
            self.schedule = "one_cycle" if self.name == "adamw" else "constant"
        if self.name == "schedule_free":
            require(self.schedule == "constant", "optim.schedule", "must be `constant` for schedule_free")
            require(self.betas[0] > 0, "optim.betas", "must start with a number above 0 for schedule_free")


@dataclass
class EarlyStoppingArgs:
    patience: int = bounded(0, least=0, most=MAX_COUNT)  # 0: never stop early
    min_delta: float = bounded(0.0, least=0)

    def __post_init__(self) -> None:
        check_bounds(self, "early_stopping.")
        require(self.patience > 0 or not self.min_delta, "early_stopping.min_delta", "needs a `patience`")


@dataclass
class ResumeArgs:
    path: str = ""  # empty: resume from the newest undamaged checkpoint in `run_dir`
    load: Literal["all", "weights", "weights_and_schedule"] = "all"
    strict: bool = True

    def __post_init__(self) -> None:
        require(bool(self.path) or self.load == "all", "resume.load", "needs `resume.path` to load from")


@dataclass
class ParallelArgs:
    # Replicas, and shards in each. One left as None takes the remaining ranks; both None means 1 replica.
    dp_degree: int | None = bounded(None, least=1, most=MAX_RANKS)
    dp_shards: int | None = bounded(None, least=1, most=MAX_RANKS)
    tp_degree: int = bounded(1, least=1, most=MAX_RANKS)
    cp_degree: int = bounded(1, least=1, most=MAX_RANKS)
    pp_degree: int = 1
    reduce_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    local_sgd_steps: int = bounded(0, least=0, most=MAX_COUNT)

    def __post_init__(self) -> None:
        check_bounds(self, "parallel.")
        problem = "is not for training: use `dp_shards` or `tp_degree`. Give --pp_degree to eval and generate"
        require(self.pp_degree == 1, "parallel.pp_degree", problem)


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
        problem = "would be written to the run's files, and may hold a password. Set MLFLOW_TRACKING_URI"
        require(not re.search(r"://.*[@?]", self.tracking_uri), "mlflow.tracking_uri", problem)


@dataclass
class ProfileArgs:
    steps: list[int] = field(default_factory=list)
    top: int = bounded(15, least=1)

    def __post_init__(self) -> None:
        require(all(step >= 1 for step in self.steps), "profile.steps", "are counted from 1")
        check_bounds(self, "profile.")


@dataclass
class PreferenceArgs:
    # Each is defined in OBJECTIVES, in tasks/preference.py. Empty means supervised training.
    loss: Literal["", "dpo", "ipo", "simpo", "orpo"] = ""
    beta: float = bounded(0.1, least=1e-6, most=MAX_FACTOR)  # IPO squares 1/beta, so it cannot be tiny
    gamma: float = bounded(0.5, least=0, most=MAX_FACTOR)
    sft_weight: float = bounded(0.0, least=0, most=MAX_FACTOR)

    def __post_init__(self) -> None:
        check_bounds(self, "preference.")
        for key in ("beta", "gamma", "sft_weight"):
            is_default = getattr(self, key) == getattr(PreferenceArgs, key)
            require(bool(self.loss) or is_default, f"preference.{key}", "needs `preference.loss`")
        has_gamma = self.gamma != PreferenceArgs.gamma
        require(self.loss == "simpo" or not has_gamma, "preference.gamma", "is the margin of `simpo` alone")
        problem = "is not for `orpo`, which has its own supervised term"
        require(self.loss != "orpo" or not self.sft_weight, "preference.sft_weight", problem)

    @property
    def needs_reference(self) -> bool:
        return self.loss in ("dpo", "ipo")


@dataclass
class ReinforcementArgs:
    rewards: list[str] = field(default_factory=list)  # built-in names, `FILE.py:NAME` or `MODULE:NAME`
    weights: list[float] = field(default_factory=list)  # one for each reward; empty: all 1
    teacher: str = ""
    teacher_dtype: BaseDtype = ""
    prompts: int = bounded(4, least=1, most=MAX_PACKS)  # in a step, over all ranks
    samples: int = bounded(8, least=1, most=MAX_SAMPLES)  # answers to each prompt
    max_tokens: int = bounded(256, least=1, most=MAX_SEQ_LEN)
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    beta: float = bounded(0.0, least=0, most=MAX_FACTOR)  # weight of the KL to the model without its adapter
    timeout: float = bounded(60.0, least=1e-3, most=MAX_FACTOR)  # seconds for one call of a reward

    def __post_init__(self) -> None:
        check_bounds(self, "reinforcement.")
        problem = "needs `reinforcement.teacher`"
        require(bool(self.teacher) or not self.teacher_dtype, "reinforcement.teacher_dtype", problem)
        for key in ("prompts", "samples", "max_tokens", "loss", "beta", "timeout"):
            is_default = getattr(self, key) == getattr(ReinforcementArgs, key)
            problem = "needs `reinforcement.rewards` or `reinforcement.teacher`"
            require(self.is_on or is_default, f"reinforcement.{key}", problem)
        require(len(set(self.rewards)) == len(self.rewards), "reinforcement.rewards", "lists a reward twice")
        fits = len(self.weights) in (0, len(self.rewards)) and all(abs(w) <= MAX_FACTOR for w in self.weights)
        require(fits, "reinforcement.weights", f"must have a number for each reward, up to {MAX_FACTOR:,}")
        problem = "must be at least 2, as a reward teaches by comparing the answers to one prompt"
        require(self.samples > 1 or not self.rewards, "reinforcement.samples", problem)

    @property
    def is_on(self) -> bool:
        return bool(self.rewards or self.teacher)

    @property
    def needs_expected(self) -> bool:
        """Whether every row must have an expected reply, for a built-in reward to compare with."""
        return any(name in BUILT_IN_REWARDS for name in self.rewards)


@dataclass
class TrainArgs:
    data: DataArgs = field(default_factory=DataArgs)
    model_id_or_path: str = ""
    run_dir: str = ""
    seed: int = bounded(0, least=0, most=MAX_SEED)
    cache_dir: str = ""

    seq_len: int = bounded(0, least=0, most=MAX_SEQ_LEN)  # 0: chosen from the rows' lengths
    batch_size: int = bounded(1, least=1, most=MAX_PACKS)
    num_microbatches: int = bounded(1, least=1, most=MAX_PACKS)
    packs_per_step: int | None = bounded(None, least=1, most=MAX_PACKS)
    max_steps: int | None = bounded(None, least=1, most=MAX_COUNT)
    # If neither `max_steps` nor `epochs` is set, the run's length is chosen automatically.
    epochs: float | None = bounded(None, least=0, most=100_000)

    chat_template: str = ""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    lora: LoraArgs = field(default_factory=LoraArgs)
    optim: OptimArgs = field(default_factory=OptimArgs)
    max_norm: float = bounded(1.0, least=SMALLEST)

    param_dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    base_dtype: BaseDtype = ""
    checkpoint: bool | Literal["auto", "offload"] = "auto"
    compile: bool | Literal["auto"] = "auto"

    eval_freq: int = bounded(0, least=0)
    no_eval: bool = False
    eval_fold: int = bounded(0, least=0)  # the cross-validation fold to hold out, from 1; 0: no folds
    early_stopping: EarlyStoppingArgs = field(default_factory=EarlyStoppingArgs)

    ckpt_freq: int | Literal["epoch"] = bounded(0, least=0)
    ckpt_minutes: float = bounded(30.0, least=0)
    ckpt_store: str = ""
    num_ckpt_keep: int | None = bounded(3, least=1)
    no_ckpt: bool = False
    ckpt_only_lora: bool | None = None  # None: the same as `lora.enable`
    save_adapters: bool | None = None  # another spelling of `ckpt_only_lora`
    resume: ResumeArgs = field(default_factory=ResumeArgs)

    parallel: ParallelArgs = field(default_factory=ParallelArgs)

    log_freq: int = bounded(1, least=1)
    tensorboard: bool = False
    wandb: WandbArgs = field(default_factory=WandbArgs)
    mlflow: MlflowArgs = field(default_factory=MlflowArgs)
    profile: ProfileArgs = field(default_factory=ProfileArgs)

    cuda_graphs: bool | Literal["auto"] = "auto"
    backend: Literal["auto", "own", "transformers"] = "auto"
    model_revision: str = ""  # on the Hub: a branch, a tag or a commit
    preference: PreferenceArgs = field(default_factory=PreferenceArgs)
    reinforcement: ReinforcementArgs = field(default_factory=ReinforcementArgs)

    # Not a setting: the dotted keys that the user wrote, to tell an explicit default from an absent key.
    given: InitVar[frozenset[str]] = frozenset()

    def __post_init__(self, given: frozenset[str]) -> None:
        self.given = given  # type: ignore[attr-defined]  # `dataclasses.replace` copies it by this name
        check_bounds(self)
        if self.epochs is not None:
            require(self.epochs > 0, "epochs", "must be above 0")
            require(self.max_steps is None, "epochs", "and `max_steps` both set the length. Keep one")
        require(
            self.lora.enable or not self.base_dtype, "base_dtype", "is for frozen weights, so it needs LoRA"
        )
        self._check_preference()
        self._check_reinforcement()
        self._check_evaluation()
        self._check_saving()

    def _check_preference(self) -> None:
        columns = self.data.columns
        if not self.preference.loss:
            for side in ("chosen", "rejected"):
                require(not columns.get(side), f"data.columns.{side}", "needs `preference.loss`")
            return
        require(not self.data.data, "data.data", "is plain text, and `preference.loss` trains on pairs only")
        problem = "names the answer of a supervised row. For pairs, name `chosen` and `rejected`"
        require(not columns.get("completion"), "data.columns.completion", problem)
        problem = "would split a pair's answers, which `preference.loss` needs together. Use `tp_degree`"
        require(self.parallel.cp_degree == 1, "parallel.cp_degree", problem)
        require(self.cuda_graphs is not True, "cuda_graphs", "cannot replay a pass with `preference.loss`")

    def _check_reinforcement(self) -> None:
        if not self.reinforcement.is_on:
            return
        step_size = "`reinforcement.prompts` and `reinforcement.samples` set a step's size"
        clashes = {
            "preference.loss": (self.preference.loss, "Keep one"),
            "data.data": (self.data.data, "Give prompts under `data.instruct_data`"),
            "data.too_long": (self.data.too_long == "truncate", "Use `drop`, which leaves prompts whole"),
            "packs_per_step": (self.packs_per_step not in (None, 1), step_size),
            "num_microbatches": (self.num_microbatches > 1, step_size),
            "lora.dropout": (self.lora.dropout, "The model that is trained must be the one that sampled"),
            "parallel.cp_degree": (self.parallel.cp_degree > 1, "Use `dp_shards` or `tp_degree`"),
            "parallel.local_sgd_steps": (self.parallel.local_sgd_steps, "All ranks must sample one model"),
        }
        for key, (is_set, fix) in clashes.items():
            require(not is_set, key, f"cannot be used with rewards or a teacher. {fix}")
        problem = "is a KL to the model with its adapter off, so it needs LoRA"
        require(self.lora.enable or not self.reinforcement.beta, "reinforcement.beta", problem)

    def _check_evaluation(self) -> None:
        if self.eval_fold:
            fits = self.eval_fold <= self.folds and abs(self.folds * self.data.eval_fraction - 1) < 0.02
            require(fits, "eval_fold", "must be from 1 to K, with a `data.eval_fraction` of 1/K")
        if self.early_stopping.patience:
            require(self.eval_freq > 0, "early_stopping.patience", "counts evaluations. Set `eval_freq`")
            for key in ("no_eval", "no_ckpt"):
                require(not getattr(self, key), key, "cannot be used with `early_stopping`. Remove one")

    def _check_saving(self) -> None:
        require(not (self.no_ckpt and self.ckpt_store), "ckpt_store", "cannot be used with `no_ckpt`")
        problem = "is another spelling of `ckpt_only_lora`, and the two disagree. Keep one"
        require({self.ckpt_only_lora, self.save_adapters} != {True, False}, "save_adapters", problem)
        key = "save_adapters" if self.save_adapters else "ckpt_only_lora"
        problem = "is true, but a full fine-tune has no adapter. Remove it or set `lora.enable: true`"
        require(self.lora.enable or not self.saves_adapter_only, key, problem)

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
    def load(
        cls, path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None = None
    ) -> "TrainArgs":
        """Reads a YAML file, with overrides by dotted key. Without a file, they apply to the defaults."""
        raw = RawSettings(path)
        overrides = overrides or {}
        for length, other in (("epochs", "max_steps"), ("max_steps", "epochs")):
            if length in overrides:  # either flag replaces both `epochs` and `max_steps` in the file
                raw.tree.pop(other, None)
        for key, value in overrides.items():
            raw.override(key, value)
        return replace(raw.build(cls), given=raw.given_keys())

    def checked_copy(self) -> "TrainArgs":
        """Puts settings that were built or changed in Python through the checks that a file gets."""
        return replace(convert(asdict(self), TrainArgs, ""), given=self.given_keys)

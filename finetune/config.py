"""A YAML file and `--key value` overrides, read strictly into the settings tree."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass, replace
from decimal import Decimal
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from finetune.args import TEXT_SETTINGS, TrainArgs
from finetune.errors import SettingError, UserError, did_you_mean, key_alone

# --- What other trainers' keys are called here.
#
# The keys are those of transformers, TRL, PEFT, Unsloth, axolotl, LLaMA-Factory, mlx-lm and torchtune.

# Ours, and theirs.
RENAMED = {
    "model_id_or_path": "model model_name model_name_or_path base_model base_model_name_or_path "
    "checkpoint_dir",
    "model_revision": "revision revision_of_model",
    "run_dir": "output_dir adapter_path",
    "seed": "random_state data_seed",
    "seq_len": "max_length max_seq_length max_seq_len sequence_len cutoff_len block_size",
    "batch_size": "per_device_train_batch_size micro_batch_size",
    "num_microbatches": "gradient_accumulation_steps grad_accumulation_steps",
    "max_steps": "iters",
    "epochs": "num_train_epochs num_epochs",
    "data.instruct_data": "data dataset datasets dataset_name train_dataset train_file data_files",
    "data.eval_instruct_data": "eval_dataset test_datasets validation_file",
    "data.eval_fraction": "val_size val_set_size",
    "data.columns.text": "dataset_text_field text_feature",
    "data.columns.prompt": "prompt_feature",
    "data.columns.completion": "completion_feature",
    "lora.enable": "use_peft adapter finetuning_type fine_tune_type peft_type full_finetuning",
    "lora.rank": "r lora_r lora_rank",
    "lora.scaling": "scale alpha lora_alpha use_rslora peft_use_rslora",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "target_modules lora_target_modules lora_target lora_attn_modules keys",
    "lora.train_tokens": "trainable_token_indices",
    "optim.name": "optim optimizer",
    "optim.lr": "learning_rate",
    "optim.schedule": "lr_scheduler_type lr_scheduler lr_schedule",
    "optim.pct_start": "warmup_ratio warmup_steps num_warmup_steps warmup",
    "optim.betas": "adam_beta1 adam_beta2",
    "optim.eps": "adam_epsilon",
    "max_norm": "max_grad_norm clip_grad_norm",
    "param_dtype": "bf16 fp16 dtype torch_dtype",
    "base_dtype": "load_in_4bit load_in_8bit quantization_bit",
    "checkpoint": "gradient_checkpointing use_gradient_checkpointing grad_checkpoint "
    "enable_activation_checkpointing enable_activation_offloading activation_offloading",
    "compile": "torch_compile",
    "eval_freq": "eval_steps steps_per_eval eval_strategy evaluation_strategy",
    "early_stopping.patience": "early_stopping_patience",
    "early_stopping.min_delta": "early_stopping_threshold",
    "ckpt_freq": "save_steps save_every save_strategy",
    "num_ckpt_keep": "save_total_limit",
    "ckpt_only_lora": "save_adapter_weights_only",
    "resume.path": "resume_adapter_file lora_model_dir adapter_name_or_path",
    "log_freq": "logging_steps steps_per_report log_every_n_steps",
    "tensorboard": "use_tensorboard",
    "wandb.project": "wandb_project",
    "wandb.run_name": "wandb_name",
    "preference.loss": "stage pref_loss loss_type",
    "preference.beta": "pref_beta rl_beta dpo_beta orpo_alpha",
    "preference.gamma": "simpo_gamma",
    "parallel.tp_degree": "tensor_parallel_size tensor_parallel_dim",
    "parallel.cp_degree": "context_parallel_size sequence_parallel_degree",
}
# Where their value may mean something else.
NOTES = {
    "batch_size": "It counts packs of `seq_len` tokens, each of which holds many short rows",
    "data.instruct_data": "It is a file, a folder or hf://datasets/OWNER/NAME",
    "data.eval_fraction": "It is a share of the rows",
    "lora.scaling": "It is alpha / rank, or for rsLoRA alpha / sqrt(rank)",
    "optim.pct_start": "It is the share of all steps that warm up",
}

# Why we have no such setting.
NOT_NEEDED = {
    "Rows are always packed, never padded, and never see each other": "packing packed sample_packing "
    "eval_sample_packing neat_packing padding_free pad_to_sequence_len group_by_length",
    "A conversation trains its replies only, and plain text trains every token": "train_on_inputs "
    "train_on_input train_on_prompt mask_prompt assistant_only_loss completion_only_loss",
    "The kernels are chosen for the device": "attn_implementation flash_attention flash_attn "
    "sdp_attention xformers_attention use_liger_kernel enable_liger_kernel use_unsloth fused",
    "The device is found, and torchrun's ranks are sharded as `parallel` says": "device device_map "
    "deepspeed fsdp fsdp_config",
    "The same command resumes. `resume.path` starts from another run": "resume_from_checkpoint "
    "auto_resume_from_checkpoints overwrite_output_dir",
    "Data is tokenised once, on all cores, and cached": "dataset_num_proc preprocessing_num_workers "
    "dataloader_num_workers dataset_prepared_path overwrite_cache",
    "The model's own template is used, unless `chat_template` names another": "template",
    "Evaluation takes all the eval data, in batches of `batch_size`": "do_eval val_batches "
    "per_device_eval_batch_size eval_batch_size",
    "`eval_freq` and `ckpt_freq` count steps": "evals_per_epoch saves_per_epoch",
    "Adapters are plain LoRA, with no trained biases": "use_dora peft_use_dora bias loftq_config "
    "init_lora_weights",
    "Every block gets adapters, on the layers that `lora.target_modules` names, or on all": "num_layers "
    "layers_to_transform lora_target_linear apply_lora_to_mlp apply_lora_to_output",
    "`lora.train_tokens` trains rows of the embedding and the head": "modules_to_save lora_modules_to_save",
    "`base_dtype: nf4` has no options": "bnb_4bit_quant_type bnb_4bit_compute_dtype "
    "bnb_4bit_use_double_quant",
    "A model's own code is never run": "trust_remote_code",
    "The command says what to do": "do_train train task_type",
    "Classes are not named in settings": "_component_",
    "`finetune report` draws the curves": "plot_loss",
    "`finetune export` writes a model for the Hub": "push_to_hub hub_model_id",
    "`profile.steps` traces steps": "profiler",
    "Metrics go to the run's folder, and to `tensorboard`, `wandb` or `mlflow`": "report_to metric_logger "
    "logging_dir",
    "With ten eval rows or more, a run's folder means its best checkpoint": "load_best_model_at_end",
    "The tokenizer is used as it is, and needs no padding token": "special_tokens pad_token",
    "Set WANDB_ENTITY in the environment": "wandb_entity",
    "Set HF_TOKEN in the environment": "token hub_token hf_token hf_hub_token",
}


def our_key(name: str) -> str:
    return next((key for key, names in RENAMED.items() if name in names.split()), "")


def why_not_needed(name: str) -> str:
    return next((why for why, names in NOT_NEEDED.items() if name in names.split()), "")


# --- Words for what is wrong in settings. config.py imports it only once it has found a mistake.

WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}
SEVERAL_NUMBERS = re.compile(r"[\d.e-]+(,(?!0\d)[\d.e-]+)+")


def setting_types(group: Any = TrainArgs, prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    types: dict[str, Any] = {}
    for field in fields(group):
        if is_dataclass(field.type):
            types |= setting_types(field.type, f"{prefix}{field.name}.")
        else:
            types[prefix + field.name] = field.type
    return types


def dotted_keys(group: Any = TrainArgs, prefix: str = "") -> Iterator[str]:
    return iter(setting_types(group, prefix))


def wrong_type(key: str, value: Any, choices: Sequence[Any]) -> SettingError:
    if is_dataclass(choices[0]):
        example = next(dotted_keys(choices[0], f"{key}."))
        return SettingError(key, f"is a group of settings, such as `{example}`")
    wanted: list[str] = []
    for choice in choices:
        origin = get_origin(choice) or choice
        if origin is Literal:
            wanted += filter(None, get_args(choice))  # "" stands for not set
        elif choice is not NoneType:
            wanted.append(WANTED.get(origin, "a group of keys"))
    mend = ". Put quotes around it" if str in choices and isinstance(value, dict) else ""
    if (int in choices or float in choices) and SEVERAL_NUMBERS.fullmatch(str(value)):
        mend = ". Only the flags of `finetune sweep` take several values"
    return SettingError(key, f"must be {' or '.join(wanted)}, not {_shown(key, value)}{mend}")


def _shown(key: str, value: Any) -> str:
    """A secret that has slipped under another key must not reach a log. Only a short word is repeated."""
    if isinstance(value, list | tuple | dict):
        return "a group of keys" if isinstance(value, dict) else "a list"
    is_short_word = re.fullmatch(r"[^:=\n]{0,16}", str(value))
    return repr(value) if is_short_word and not key.startswith(("wandb.", "mlflow.")) else "this text"


def badly_pasted(origin: str, found: re.Match[str]) -> UserError:
    line = found.string.count("\n", 0, found.start()) + 1
    cause = "a Markdown fence. Remove it" if "`" in found[0] else "a no-break space. Type a plain one"
    return UserError(f"{origin}, line {line}: this has {cause}")


def unreadable(origin: str, error: OSError | UnicodeDecodeError | yaml.YAMLError) -> UserError:
    if isinstance(error, OSError):
        return UserError(f"Cannot read the settings file {origin}: {error.strerror}")
    if isinstance(error, UnicodeDecodeError):
        line = error.object.count(b"\n", 0, error.start) + 1
        return UserError(f"{origin}, line {line}: this is not UTF-8. Save the file as UTF-8")
    if isinstance(error, yaml.MarkedYAMLError):
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"(alias|anchor|handle) '.*", r"\1", str(error.problem))  # the rest is the value
        return UserError(
            f"{origin}, line {line}: not valid YAML ({problem}). Indent with spaces, and put "
            "single quotes around a value that holds a backslash, a brace or a colon followed by a space"
        )
    return UserError(f"{origin} is not YAML text: {error}")


# --- All that is wrong in a tree of settings, at once, and which settings to use instead.

MAX_SHOWN = 200
VAGUE_NAMES = ("name", "path", "key", "data", "load", "loss", "steps", "enable")  # without their group

Convert = Callable[[Any, Any, str], Any]  # config.py's, which lies a floor above


def all_mistakes(
    first: UserError, tree: dict[str, Any], places: Mapping[str, str], origin: str, convert: Convert
) -> UserError:
    """`places` has the line of each dotted key, in the order in which they were given."""
    review = _Review(places, origin, convert)
    sound = review.sound_part(tree, TrainArgs, "")
    review.check_ranges(sound)
    if not review.mistakes:
        return first
    position = {key: index for index, key in enumerate(places)}
    keys = sorted(review.mistakes, key=lambda key: position.get(review.given_as(key), len(places)))
    lines = [f"{review.place_of(key)}: {review.mistakes[key]}" for key in keys[:MAX_SHOWN]]
    if len(keys) > 1:
        count = len(keys) if len(keys) < MAX_SHOWN else f"{MAX_SHOWN} or more"
        lines.insert(0, f"{count} settings need fixing. docs/settings.md lists all that there are.")
    return UserError("\n  ".join(lines))


def _leaf_keys(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaf_keys(item, f"{key}.{name}" if key else str(name))
    else:
        yield key


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


class _Review:
    def __init__(self, places: Mapping[str, str], origin: str, convert: Convert) -> None:
        self.places, self.origin, self.convert = places, origin, convert
        self.mistakes: dict[str, UserError] = {}

    def given_as(self, key: str) -> str:
        """A flag may hold a whole group."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return key

    def place_of(self, key: str) -> str:
        return self.places.get(self.given_as(key), self.origin)

    def sound_part(self, group: dict[str, Any], kind: Any, prefix: str) -> dict[str, Any]:
        """Notes each unknown key and each value of the wrong type, and returns the rest."""
        kinds: dict[str, Any] = {field.name: field.type for field in fields(kind)}
        sound = {}
        for name, value in group.items():
            key = prefix + name
            if name not in kinds:
                self._note_unknown(key, value)
            elif is_dataclass(kinds[name]) and isinstance(value, dict):
                sound[name] = self.sound_part(value, kinds[name], f"{key}.")
            else:
                try:
                    self.convert(value, kinds[name] | None, key)  # an empty value asks for the default
                    sound[name] = value
                except SettingError as error:
                    # To others, `data` and `optim` are single values.
                    advice = _advice(key) if key in ("data", "optim") else ""
                    self.mistakes[key] = SettingError(key, f"{error.problem}. {advice}") if advice else error
        return sound

    def check_ranges(self, sound: dict[str, Any]) -> None:
        """A rule between two settings may fail only because one was set aside, so it counts only alone."""
        while True:
            try:
                self.convert(sound, TrainArgs, "")
                return
            except SettingError as error:
                if error.problem.startswith(("must be a", "is a share")) or not self.mistakes:
                    self.mistakes.setdefault(error.key, error)
                group = sound
                for name in error.key.split(".")[:-1]:
                    group = group.get(name, {})
                if group.pop(_last_part(error.key), None) is None:
                    return
            except UserError:
                return

    def _note_unknown(self, key: str, value: Any) -> None:
        """In a group of another tool's, each key gets its own answer."""
        room = max(MAX_SHOWN - len(self.mistakes), 0)
        answers = {leaf: _advice(leaf) for leaf in islice(_leaf_keys(value, key), room)}
        if not answers:
            return
        is_one_matter = why_not_needed(_last_part(key)) or not any(answers.values())
        if is_one_matter and isinstance(value, dict) and key in self.places:
            answers = {key: _advice(key)}
        for leaf, answer in answers.items():
            problem = f"is not a setting. {answer or _nearest(leaf)}".rstrip()
            self.mistakes[leaf] = SettingError(key_alone(leaf), problem)


def _advice(key: str) -> str:
    name = _last_part(key)
    if why := why_not_needed(name):
        return f"{why}."
    ours = our_key(name)
    if not ours and name not in VAGUE_NAMES:  # the right name in the wrong group
        ours = max((known for known in dotted_keys() if _last_part(known) == name), key=len, default="")
    if ours in NOTES:
        return f"Use `{ours}`. {NOTES[ours]}."
    return f"Use `{ours}`." if ours else ""


def _nearest(key: str) -> str:
    """Only a slip of the fingers. A looser match names a setting that means something else."""
    groups = [field.name for field in fields(TrainArgs)]
    nearest = get_close_matches(key, [*dotted_keys(), *groups], n=1, cutoff=0.8)
    return f"Did you mean `{nearest[0]}`?" if nearest else "See docs/settings.md."


# --- A YAML file and `--key value` overrides, read strictly into TrainArgs.
#
# Values stay as they were typed until the setting's type is known. Left to guess, YAML reads `1e-4`
# as text, `010` as eight and a folder called `no` as false.

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000
NULLS = ("", "~", "null", "Null", "NULL", "None")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Unquoted(str):
    """A scalar whose type the setting decides."""


class Verbatim(str):
    """An override from Python, which is text whatever it looks like."""


def load_config(path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None = None) -> TrainArgs:
    """Without a `path`, the overrides apply to the defaults."""
    places: dict[str, str] = {}  # where each dotted key was given
    tree = {} if path is None else _parse(_read_text(Path(path)), str(path), "", places)
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold settings as `key: value` lines; see example/7B.yaml")
    overrides = overrides or {}
    if "epochs" in overrides:  # either length replaces the file's other one
        tree.pop("max_steps", None)
    if "max_steps" in overrides:
        tree.pop("epochs", None)
    for key, value in overrides.items():
        if isinstance(value, Verbatim):
            value = str(value)
        elif isinstance(value, str) and key not in TEXT_SETTINGS:
            is_collection = value.startswith(("[", "{"))
            value = _parse(value, f"--{key}", f"{key}.", {}) if is_collection else Unquoted(value)
        places[key] = "command line"
        _put(tree, key, value, may_replace=True)
    try:
        return replace(convert(tree, TrainArgs, ""), given=frozenset(_keys_in(tree)))
    except UserError as error:
        raise all_mistakes(error, tree, places, str(path or "command line"), convert) from error


def checked_copy(args: TrainArgs) -> TrainArgs:
    """Puts settings that were built or changed in Python through the checks that a file gets."""
    return replace(convert(asdict(args), TrainArgs, ""), given=args.given_keys)


def _keys_in(tree: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _keys_in(value, f"{prefix}{name}.")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise UserError(f"{path} is over the limit of 1 MiB for settings. Is it a data file?")
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise unreadable(str(path), error) from error


def _parse(text: str, origin: str, prefix: str, places: dict[str, str]) -> Any:
    budget = iter(range(MAX_VALUES))  # aliases can make a small file expand without bound

    def plain(node: yaml.Node, prefix: str, depth: int) -> Any:
        if depth > MAX_DEPTH or next(budget, None) is None:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, prefix, depth + 1) for item in node.value]
        group: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = str(key_node.value)
            place = f"{origin}, line {key_node.start_mark.line + 1}"
            places[prefix + key] = place
            value = plain(value_node, f"{prefix}{key}.", depth + 1)
            try:
                if key == "<<" and isinstance(value, dict):
                    raise SettingError(key, "(a YAML merge) is not supported. Write the keys out")
                _put(group, key, value, may_replace=False)
            except SettingError as error:
                raise UserError(f"{place}: {error}") from error
        return group

    pasted = re.search(r"^(```|( *[\w.]+:)? *\xa0)", text, re.MULTILINE)
    if pasted:
        raise badly_pasted(origin, pasted)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return None if root is None else plain(root, prefix, 0)
    except RecursionError:
        raise UserError(f"{origin} is over the limit of {MAX_DEPTH} levels or {MAX_VALUES} values") from None
    except yaml.YAMLError as error:
        raise unreadable(origin, error) from error


def _put(tree: dict[str, Any], key: str, value: Any, may_replace: bool) -> None:
    """Sets a key that may be dotted, keeping its siblings."""
    name, _, rest = key.partition(".")
    if rest:
        value = {rest: value}
    if isinstance(value, dict):
        if name not in tree or _is_null(tree[name]):
            tree[name] = {}
        if not isinstance(tree[name], dict):
            raise SettingError(name, "is given both as a value and as a group")
        for inner_key, inner_value in value.items():
            _put(tree[name], inner_key, inner_value, may_replace)
    elif name in tree and not may_replace:
        raise SettingError(key_alone(name), "is given twice. Keep one")
    else:
        tree[name] = value


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in NULLS)


def choices_of(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def convert(value: Any, kind: Any, key: str) -> Any:
    if is_dataclass(kind) and isinstance(value, dict):
        return _convert_group(value, kind, key)
    choices = choices_of(kind)
    if NoneType in choices and (_is_null(value) or value == ""):
        return None
    for choice in choices:
        origin = get_origin(choice) or choice
        if origin is list and isinstance(value, list | tuple):
            return [convert(item, get_args(choice)[0], key) for item in value]
        if origin is list and isinstance(value, str) and str not in choices:  # `a,b` on the command line
            return [convert(type(value)(item.strip()), get_args(choice)[0], key) for item in value.split(",")]
        if origin is dict and isinstance(value, dict):
            return {name: convert(item, get_args(choice)[1], f"{key}.{name}") for name, item in value.items()}
        if origin is Literal and value in get_args(choice):
            return str(value)
        if choice is Any:
            return _guess(value)
        scalar = _scalar(value, choice, takes_text=str in choices)
        if scalar is not None:
            return scalar

    raise wrong_type(key, value, choices)


def _convert_group(value: dict[str, Any], kind: Any, key: str) -> Any:
    kinds = {field.name: field.type for field in fields(kind)}
    settings = {}
    for name, item in value.items():
        dotted = f"{key}.{name}" if key else name
        if name not in kinds:
            raise SettingError(key_alone(dotted), "is not a setting")
        # An empty value asks for the default, except where null has a meaning of its own.
        is_empty = _is_null(item) or item == ""
        if not is_empty or NoneType in get_args(kinds[name]):
            settings[name] = convert(item, kinds[name], dotted)
    return kind(**settings)


def _scalar(value: Any, kind: Any, takes_text: bool) -> Any:
    """`value` as a `kind`, or None if it is not one."""
    if kind is str:
        return str(value) if isinstance(value, str | os.PathLike) else None
    if kind is bool:
        return value if isinstance(value, bool) else BOOLEANS.get(str(value).lower())
    if kind not in (int, float) or (takes_text and type(value) is str):  # quotes keep "7" as text
        return None
    try:
        number = float(str(value))
        exact = Decimal(str(value))  # a float would round a long whole number
    except (ValueError, ArithmeticError):
        return None
    if not math.isfinite(number):
        return None
    if kind is float:
        return number
    return int(exact) if exact == exact.to_integral_value() else None


def _guess(value: Any) -> Any:
    """For values that go to a chat template, which have no declared type."""
    if isinstance(value, dict):
        return {name: _guess(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if _is_null(value):
        return None
    guesses = (_scalar(value, kind, takes_text=True) for kind in (bool, int, float, str))
    return next(guess for guess in guesses if guess is not None)


# --- Which of a run's settings may be given as options to a command that uses a saved model.

MODEL_SETTINGS = (
    *("param_dtype", "chat_template", "chat_template_kwargs", "backend", "model_revision"),
    *TEXT_SETTINGS,
)
READING_SETTINGS = ("data.columns", "data.encoding", "data.sheet")


def require_known(settings: Mapping[str, str], allowed: Iterable[str], options: Iterable[str]) -> None:
    for key in settings:
        if not any(key == name or key.startswith(f"{name}.") for name in allowed):
            hint = did_you_mean(key, [*allowed, *options])
            raise UserError(f"--{key} is not an option of this command.{hint} See --help")

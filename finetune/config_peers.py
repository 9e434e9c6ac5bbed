"""What other trainers' keys are called here, and what their values become.

The keys are those of transformers, TRL, PEFT, Unsloth, axolotl, LLaMA-Factory, mlx-lm and torchtune.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from finetune.args import LoraArgs, OptimArgs

# Ours, and theirs that take the same value.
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
    "lora.enable": "use_peft",
    "lora.rank": "r lora_r lora_rank",
    "lora.scaling": "scale",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "target_modules lora_target_modules lora_target lora_attn_modules keys",
    "lora.train_tokens": "trainable_token_indices",
    "optim.lr": "learning_rate",
    "optim.pct_start": "warmup_ratio",
    "optim.eps": "adam_epsilon",
    "max_norm": "max_grad_norm clip_grad_norm",
    "checkpoint": "gradient_checkpointing use_gradient_checkpointing grad_checkpoint "
    "enable_activation_checkpointing",
    "compile": "torch_compile",
    "eval_freq": "eval_steps steps_per_eval",
    "early_stopping.patience": "early_stopping_patience",
    "early_stopping.min_delta": "early_stopping_threshold",
    "ckpt_freq": "save_steps save_every",
    "num_ckpt_keep": "save_total_limit",
    "ckpt_only_lora": "save_adapter_weights_only",
    "log_freq": "logging_steps steps_per_report log_every_n_steps",
    "tensorboard": "use_tensorboard",
    "wandb.project": "wandb_project",
    "wandb.run_name": "wandb_name",
    "preference.beta": "pref_beta rl_beta dpo_beta orpo_alpha",
    "preference.gamma": "simpo_gamma",
    "parallel.tp_degree": "tensor_parallel_size tensor_parallel_dim",
    "parallel.cp_degree": "context_parallel_size sequence_parallel_degree",
}
NOTES = {
    "batch_size": "It counts packs of `seq_len` tokens, each of which holds many short rows",
    "data.instruct_data": "It is a file, a folder or hf://datasets/OWNER/NAME",
}

# Theirs, and the lines that each of their values becomes.
SPELT_OTHERWISE = {
    "load_in_4bit": {"true": "base_dtype: nf4"},
    "load_in_8bit": {"true": "base_dtype: float8"},
    "quantization_bit": {"4": "base_dtype: nf4", "8": "base_dtype: float8"},
    "bf16": {"true": "param_dtype: bfloat16", "auto": "param_dtype: auto"},
    "fp16": {"true": "param_dtype: float16"},
    "dtype torch_dtype": {
        "auto": "param_dtype: auto",
        "bf16 bfloat16": "param_dtype: bfloat16",
        "fp16 float16": "param_dtype: float16",
        "fp32 float32": "param_dtype: float32",
    },
    "adapter finetuning_type fine_tune_type peft_type": {
        "lora": "lora.enable: true",
        "qlora": "base_dtype: nf4",
        "full": "lora.enable: false",
    },
    "full_finetuning": {"true": "lora.enable: false"},
    "lr_scheduler_type lr_scheduler lr_schedule": {
        "cosine one_cycle": "optim.schedule: one_cycle",
        "linear": "optim.schedule: linear",
        "constant constant_with_warmup": "optim.schedule: constant",
    },
    "optim optimizer": {
        "adamw adamw_torch adamw_torch_fused": "optim.name: adamw",
        "schedule_free_adamw": "optim.name: schedule_free",
    },
    "gradient_checkpointing use_gradient_checkpointing": {"unsloth offload": "checkpoint: offload"},
    "enable_activation_offloading activation_offloading": {"true": "checkpoint: offload"},
    "save_strategy": {"epoch": "ckpt_freq: epoch", "no": "no_ckpt: true", "steps": "ckpt_freq: ..."},
    "eval_strategy evaluation_strategy": {"no": "no_eval: true", "steps epoch": "eval_freq: ..."},
    "load_best_model_at_end": {"true": "early_stopping.patience: ..."},
    "rl stage pref_loss loss_type": {
        "dpo sigmoid": "preference.loss: dpo",
        "ipo": "preference.loss: ipo",
        "simpo": "preference.loss: simpo",
        "orpo": "preference.loss: orpo",
    },
    "report_to": {
        "tensorboard": "tensorboard: true",
        "wandb": "wandb.project: ...",
        "mlflow": "mlflow.tracking_uri: ...",
    },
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
    "Metrics go to the run's folder, and to `tensorboard`, `wandb` or `mlflow`": "metric_logger logging_dir",
    "The tokenizer is used as it is, and needs no padding token": "special_tokens pad_token",
    "Set WANDB_ENTITY in the environment": "wandb_entity",
    "Set HF_TOKEN in the environment": "token hub_token hf_token hf_hub_token",
}
RANKS = RENAMED["lora.rank"].split() + ["rank"]


class Advice(NamedTuple):
    settings: dict[str, Any]  # ours. A value of `...` is the user's to choose
    note: str = ""


def advice_for(name: str, value: Any, given: Mapping[str, Any]) -> Advice | None:
    """`given` holds all the user's values, by the last part of their keys."""
    word = str(value).lower()
    if name == "rl" and word[:1].isdigit():  # a slip for `lr`
        return None
    for names, lines in SPELT_OTHERWISE.items():
        for words, line in lines.items():
            if name in names.split() and word in words.split():
                key, spelt = line.split(": ")
                return Advice({key: ... if spelt == "..." else spelt})
    computed = _computed(name, value, given)
    if computed:
        return computed
    for key, names in RENAMED.items():
        if name in names.split():
            return _modules(value, given) if key == "lora.target_modules" else _renamed(key, value)
    for names, lines in SPELT_OTHERWISE.items():
        if name in names.split():
            if word in ("false", "none"):
                return Advice({})
            nearest = " or ".join(f"`{line}`" for line in lines.values())
            return Advice({}, f"Its value has no match here. There is {nearest}")
    why = why_not_needed(name)
    return Advice({}, why) if why else None


def why_not_needed(name: str) -> str:
    return next((why for why, names in NOT_NEEDED.items() if name in names.split()), "")


def _renamed(key: str, value: Any) -> Advice:
    if key == "data.eval_fraction" and (_number(value) or 0) >= 1:
        return Advice({key: ...}, "It is a share of the rows, such as 0.05")
    if key in ("eval_freq", "ckpt_freq", "log_freq") and 0 < (_number(value) or 0) < 1:
        return Advice({key: ...}, "It counts steps, and is no share of the run")
    if key == "max_norm" and _number(value) == 0:
        return Advice({key: "1e9"}, "A large value turns clipping off")
    if key == "num_ckpt_keep" and _number(value) == 0:
        return Advice({key: ...}, "With `null`, all are kept")
    return Advice({key: value}, NOTES.get(key, ""))


def _modules(value: Any, given: Mapping[str, Any]) -> Advice:
    names = value if isinstance(value, list) else str(value).split(",")
    if names in (["all"], ["all-linear"]):
        return Advice({}, "Every linear layer of the blocks gets an adapter by default")
    names = [str(name).strip().rpartition(".")[2].replace("output_proj", "o_proj") for name in names]
    if _is_on(given, "apply_lora_to_mlp"):
        names += ["gate_proj", "up_proj", "down_proj"]
    return Advice({"lora.target_modules": names})


def _computed(name: str, value: Any, given: Mapping[str, Any]) -> Advice | None:
    if name == "adapter" and value in ("", "null", None):  # axolotl's way to train every weight
        return Advice({"lora.enable": "false"})
    if name == "stage" and value in ("sft", "pt"):
        return Advice({}, "The data says whether replies or plain text are trained")
    if name in ("lora_alpha", "alpha"):
        return _scaling(_number(value), given)
    if name in ("use_rslora", "peft_use_rslora"):
        return Advice({}, "`lora.scaling` is the whole factor, and may be alpha / sqrt(rank)")
    if name in ("warmup_steps", "num_warmup_steps", "warmup"):
        return _warm_up(_number(value), _first_number(given, "max_steps", "iters"))
    if name in ("adam_beta1", "adam_beta2"):
        first, second = OptimArgs().betas
        return Advice({"optim.betas": [given.get("adam_beta1", first), given.get("adam_beta2", second)]})
    if name in ("resume_adapter_file", "lora_model_dir", "adapter_name_or_path"):
        return Advice({"resume.path": value, "resume.load": "weights"}, "It reads PEFT's format")
    return None


def _scaling(alpha: float | None, given: Mapping[str, Any]) -> Advice:
    rank = _first_number(given, *RANKS) or LoraArgs.rank
    if _is_on(given, "use_rslora") or _is_on(given, "peft_use_rslora"):
        divisor, formula = math.sqrt(rank), f"alpha / sqrt(rank {rank:g})"
    else:
        divisor, formula = rank, f"alpha / rank {rank:g}"
    return Advice({"lora.scaling": f"{alpha / divisor:g}" if alpha else ...}, f"That is {formula}")


def _warm_up(steps: float | None, total: float | None) -> Advice:
    if steps is not None and steps < 1:  # transformers reads this as a share too
        return Advice({"optim.pct_start": f"{steps:g}"})
    share = f"{min(steps / total, 1):.3g}" if steps and total else ...
    return Advice({"optim.pct_start": share}, "It is the share of all steps that warm up")


def _is_on(given: Mapping[str, Any], name: str) -> bool:
    return str(given.get(name)).lower() == "true"


def _number(value: Any) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _first_number(given: Mapping[str, Any], *names: str) -> float | None:
    return next(filter(None, (_number(given.get(name)) for name in names)), None)

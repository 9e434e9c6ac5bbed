"""Answers an unknown key with the setting to use instead, or with why none is needed.

The keys are those of transformers, TRL, PEFT, Unsloth, axolotl, LLaMA-Factory, mlx-lm and torchtune.
"""

from collections.abc import Collection

from finetune.errors import did_you_mean

# Our key -> other trainers' names for it, separated by spaces.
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
    "reinforcement.rewards": "reward_funcs",
    "reinforcement.weights": "reward_weights",
    "reinforcement.samples": "num_generations",
    "reinforcement.max_tokens": "max_completion_length",
    "reinforcement.teacher": "teacher_model teacher_model_name_or_path",
    "data.image_size": "image_max_pixels max_pixels",
    "parallel.tp_degree": "tensor_parallel_size tensor_parallel_dim",
    "parallel.cp_degree": "context_parallel_size sequence_parallel_degree",
}
# Added to the advice for keys whose value may mean something else in another trainer.
NOTES = {
    "batch_size": "It counts packs of `seq_len` tokens, each of which holds many short rows",
    "data.instruct_data": "It is a file, a folder or hf://datasets/OWNER/NAME",
    "data.eval_fraction": "It is a share of the rows",
    "data.image_size": "It is the longest side, in pixels",
    "lora.scaling": "It is alpha / rank, or for rsLoRA alpha / sqrt(rank)",
    "optim.pct_start": "It is the share of all steps that warm up",
}

# Why we have no such setting -> other trainers' names for it.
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
    "The vision tower is always frozen": "freeze_vision_tower freeze_vit freeze_aligner "
    "freeze_multi_modal_projector finetune_vision_layers",
    "Answers are sampled from the model in training, at temperature 1, and get one update": "use_vllm "
    "vllm_mode temperature top_p top_k num_iterations epsilon_high",
    "Set WANDB_ENTITY in the environment": "wandb_entity",
    "Set HF_TOKEN in the environment": "token hub_token hf_token hf_hub_token",
}

VAGUE_NAMES = ("name", "path", "key", "data", "load", "loss", "steps", "enable")  # too vague to match alone


def what_to_use(key: str, our_keys: Collection[str]) -> str:
    name = key.rpartition(".")[2]
    for why, names in NOT_NEEDED.items():
        if name in names.split():
            return f"{why}."
    matches = [ours for ours, names in RENAMED.items() if name in names.split()]
    if not matches and name not in VAGUE_NAMES:  # the right name in the wrong group
        matches = [ours for ours in our_keys if ours.rpartition(".")[2] == name]
    if matches:
        ours = max(matches, key=len)
        return f"Use `{ours}`. {NOTES[ours]}." if ours in NOTES else f"Use `{ours}`."
    # Only a typo counts. A looser match would name a setting that means something else.
    return did_you_mean(key, our_keys, cutoff=0.8).strip() or "See docs/settings.md."

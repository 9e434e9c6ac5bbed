data:
  data: ''
  instruct_data: data/labels.jsonl
  eval_instruct_data: ''
  shuffle: false
  instruct:
    shuffle: true
    dynamic_chunk_fn_call: true
  eval_fraction: 0.25
  columns: {}
  on_error: stop
  too_long: drop
  share_prefixes: true
  dataset_config: ''
  precompute: true
  encoding: ''
  sheet: ''
  hub_commits: []
  system: ''
  prompt_template: ''
model_id_or_path: ./models/llama
run_dir: runs/transformers
seed: 0
cache_dir: ''
seq_len: 128
batch_size: 1
num_microbatches: 1
packs_per_step: 1
max_steps: 4
epochs: null
chat_template: ''
chat_template_kwargs: {}
lora:
  enable: true
  rank: 2
  scaling: 2.0
  dropout: 0.0
  target_modules:
  - v_proj
  train_tokens: []
optim:
  lr: 0.01
  weight_decay: 0.1
  pct_start: 0.05
  name: adamw
  schedule: one_cycle
  betas:
  - 0.9
  - 0.95
  eps: 0.0001
max_norm: 1.0
param_dtype: float32
base_dtype: ''
checkpoint: auto
compile: false
eval_freq: 0
no_eval: false
eval_fold: 0
early_stopping:
  patience: 0
  min_delta: 0.0
ckpt_freq: 0
ckpt_minutes: 30.0
ckpt_store: ''
num_ckpt_keep: 3
no_ckpt: false
ckpt_only_lora: null
save_adapters: null
resume:
  path: ''
  load: all
  strict: true
parallel:
  dp_degree: null
  dp_shards: null
  tp_degree: 1
  cp_degree: 1
  pp_degree: 1
  reduce_dtype: float32
  local_sgd_steps: 0
log_freq: 1
tensorboard: false
wandb:
  project: ''
  run_name: ''
  key: ''
  offline: false
mlflow:
  tracking_uri: ''
  experiment_name: ''
profile:
  steps: []
  top: 15
cuda_graphs: auto
backend: transformers
model_revision: ''
preference:
  loss: ''
  beta: 0.1
  gamma: 0.5
  sft_weight: 0.0

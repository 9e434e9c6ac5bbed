compile: false
data:
  eval_fraction: 0.3
  instruct_data: data/tickets.csv
  system: Sort.\n Be brief.
log_freq: 25
lora:
  rank: 2
  target_modules:
  - wv
model_id_or_path: ./models/llama
num_ckpt_keep: null
optim:
  eps: 0.0001
  lr: 0.01
  schedule: constant
param_dtype: float32
run_dir: runs/defaults
